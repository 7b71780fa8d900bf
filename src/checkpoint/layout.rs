//! The weight map of each family: which tensors make up which part of the decoder.
//!
//! The map is walked twice: once to list the tensors that a config implies, and once to load them.

use super::{Config, Family};
use crate::Result;
use crate::ops::Shape;

pub(super) const OUTPUT: &str = "lm_head";

/// Matrices that are packed as one. Each part is the stem of a tensor's name, with its count of outputs.
pub(crate) struct Stack {
    pub parts: Vec<(String, usize)>,
    pub inputs: usize,
    pub bias: bool,
    /// The parts are stored inputs by outputs.
    pub transposed: bool,
    pub groups: usize,
    pub gated: bool,
}

impl Stack {
    fn new(parts: impl IntoIterator<Item = (String, usize)>, inputs: usize, bias: bool) -> Self {
        Self { parts: parts.into_iter().collect(), inputs, bias, transposed: false, groups: 1, gated: false }
    }

    fn table(stem: &str, rows: usize, cols: usize) -> Self {
        Self::new([(stem.into(), rows)], cols, false)
    }

    /// The shape in which a part with this many outputs is stored.
    pub fn stored(&self, outputs: usize) -> Shape {
        if self.transposed { Shape::new(self.inputs, outputs) } else { Shape::new(outputs, self.inputs) }
    }
}

/// Turns the entries of the map into values.
pub(crate) trait Loader {
    type Matrix;
    type Vector;

    fn matrix(&mut self, stack: Stack) -> Result<Self::Matrix>;
    fn vector(&mut self, name: String, len: usize) -> Result<Self::Vector>;
}

pub(crate) struct Parameters<M, V> {
    pub embedding: M,
    /// `None` if it is the embedding.
    pub output: Option<M>,
    pub positions: Option<M>,
    pub layers: Vec<Layer<M, V>>,
    pub final_norm: Gains<V>,
}

pub(crate) struct Layer<M, V> {
    pub attention_norm: Gains<V>,
    pub qkv: M,
    /// The gains of query heads and of key heads.
    pub head_norms: Option<(V, V)>,
    pub projection: M,
    pub mlp_norm: Gains<V>,
    /// With a router, `up` and `down` have a group for each expert.
    pub router: Option<M>,
    pub up: M,
    pub down: M,
}

pub(crate) struct Gains<V> {
    pub gain: V,
    pub bias: Option<V>,
}

impl<M, V> Parameters<M, V> {
    pub fn load(config: &Config, tied: bool, loader: &mut impl Loader<Matrix = M, Vector = V>) -> Result<Self> {
        let gpt2 = config.family == Family::Gpt2;
        let Config { vocabulary, context, hidden, .. } = *config;
        // The largest matrices come first, so that a source and its packed copy coexist while little else is loaded.
        let embedding = loader.matrix(Stack::table(embedding_stem(config), vocabulary, hidden))?;
        let output = (!tied).then(|| loader.matrix(Stack::table(OUTPUT, vocabulary, hidden))).transpose()?;
        let positions = gpt2.then(|| loader.matrix(Stack::table("wpe", context, hidden))).transpose()?;
        let layer = |layer| if gpt2 { gpt2_layer(config, layer, loader) } else { llama_layer(config, layer, loader) };
        let layers = (0..config.layers).map(layer).collect::<Result<_>>()?;
        let final_norm = gains(config, if gpt2 { "ln_f" } else { "model.norm" }, loader)?;
        Ok(Self { embedding, output, positions, layers, final_norm })
    }
}

pub(super) fn embedding_stem(config: &Config) -> &'static str {
    if config.family == Family::Gpt2 { "wte" } else { "model.embed_tokens" }
}

fn gains<L: Loader>(config: &Config, stem: &str, loader: &mut L) -> Result<Gains<L::Vector>> {
    let gain = loader.vector(format!("{stem}.weight"), config.hidden)?;
    let bias = (config.family == Family::Gpt2).then(|| loader.vector(format!("{stem}.bias"), config.hidden));
    Ok(Gains { gain, bias: bias.transpose()? })
}

fn llama_layer<L: Loader>(config: &Config, layer: usize, loader: &mut L) -> Result<Layer<L::Matrix, L::Vector>> {
    let Config { hidden, head_dim, .. } = *config;
    let name = |part: &str| format!("model.layers.{layer}.{part}");
    let (queries, keys) = (config.heads * head_dim, config.kv_heads * head_dim);
    let qkv = [("q", queries), ("k", keys), ("v", keys)].map(|(x, rows)| (name(&format!("self_attn.{x}_proj")), rows));

    let mixture = config.mixture.filter(|_| config.each_layer[layer].sparse);
    let (mlps, inner) = match mixture {
        Some(mixture) => {
            ((0..mixture.experts).map(|e| name(&format!("mlp.experts.{e}"))).collect(), mixture.intermediate)
        }
        None => (vec![name("mlp")], config.intermediate),
    };
    let up = mlps.iter().flat_map(|mlp| [(format!("{mlp}.gate_proj"), inner), (format!("{mlp}.up_proj"), inner)]);
    let down = mlps.iter().map(|mlp| (format!("{mlp}.down_proj"), hidden));

    let mut head_norm = |part| loader.vector(name(part), head_dim);
    let head_norms = match config.family {
        Family::Qwen3 | Family::Qwen3Moe => {
            Some((head_norm("self_attn.q_norm.weight")?, head_norm("self_attn.k_norm.weight")?))
        }
        _ => None,
    };
    Ok(Layer {
        attention_norm: gains(config, &name("input_layernorm"), loader)?,
        qkv: loader.matrix(Stack::new(qkv, hidden, config.qkv_bias))?,
        head_norms,
        projection: loader.matrix(Stack::new([(name("self_attn.o_proj"), hidden)], queries, config.projection_bias))?,
        mlp_norm: gains(config, &name("post_attention_layernorm"), loader)?,
        router: mixture.map(|m| loader.matrix(Stack::table(&name("mlp.gate"), m.experts, hidden))).transpose()?,
        up: loader.matrix(Stack { groups: mlps.len(), gated: true, ..Stack::new(up, hidden, config.mlp_bias) })?,
        down: loader.matrix(Stack { groups: mlps.len(), ..Stack::new(down, inner, config.mlp_bias) })?,
    })
}

fn gpt2_layer<L: Loader>(config: &Config, layer: usize, loader: &mut L) -> Result<Layer<L::Matrix, L::Vector>> {
    let Config { hidden, intermediate, .. } = *config;
    let name = |part: &str| format!("h.{layer}.{part}");
    let linear =
        |part, outputs, inputs| Stack { transposed: true, ..Stack::new([(name(part), outputs)], inputs, true) };
    Ok(Layer {
        attention_norm: gains(config, &name("ln_1"), loader)?,
        qkv: loader.matrix(linear("attn.c_attn", 3 * hidden, hidden))?,
        head_norms: None,
        projection: loader.matrix(linear("attn.c_proj", hidden, hidden))?,
        mlp_norm: gains(config, &name("ln_2"), loader)?,
        router: None,
        up: loader.matrix(linear("mlp.c_fc", intermediate, hidden))?,
        down: loader.matrix(linear("mlp.c_proj", hidden, intermediate))?,
    })
}

/// The name and shape of every tensor that a config implies.
pub(super) struct Inventory(pub Vec<(String, Vec<usize>)>);

impl Inventory {
    pub fn of(config: &Config, tied: bool) -> Result<Self> {
        let mut inventory = Self(Vec::new());
        Parameters::load(config, tied, &mut inventory)?;
        Ok(inventory)
    }

    pub fn elements(&self) -> usize {
        let elements = |shape: &[usize]| shape.iter().fold(1_usize, |product, &size| product.saturating_mul(size));
        self.0.iter().fold(0, |sum, (_, shape)| sum.saturating_add(elements(shape)))
    }
}

impl Loader for Inventory {
    type Matrix = ();
    type Vector = ();

    fn matrix(&mut self, stack: Stack) -> Result<()> {
        for (stem, outputs) in &stack.parts {
            let Shape { rows, cols } = stack.stored(*outputs);
            self.0.push((format!("{stem}.weight"), vec![rows, cols]));
            self.0.extend(stack.bias.then(|| (format!("{stem}.bias"), vec![*outputs])));
        }
        Ok(())
    }

    fn vector(&mut self, name: String, len: usize) -> Result<()> {
        self.0.push((name, vec![len]));
        Ok(())
    }
}

/// Whether a tensor is a constant that old versions of transformers saved beside the weights.
pub(super) fn is_buffer(name: &str) -> bool {
    [".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"].iter().any(|suffix| name.ends_with(suffix))
}
