//! The tensor of a GGUF that plays each role in a description.

use super::Gguf;
use super::architectures::Architecture;
use super::slices::{Member, Slice, Slices};
use crate::checkpoint::description::{
    AttentionSpec, DeltaNetSpec, Dense, Description, FeedForward, Layer, LayerEmbeddingsSpec, LayerInputSpec,
    MatrixSpec, Mixer, MixtureSpec, MlpSpec, NormSpec, VectorForm, VectorSpec,
};
use crate::ops::{DeltaNetLayout, KvSource};
use crate::{Error, Result};

/// Tensors that have become fields of the config.
const SETTINGS: [&str; 3] = ["rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight"];

/// Points a family's description at a GGUF's tensors, and checks each name and shape.
pub(super) fn lay_out(gguf: &Gguf, architecture: &Architecture, description: &mut Description) -> Result<Vec<Slice>> {
    let mut slices = Slices { gguf, list: Vec::new(), used: SETTINGS.into() };
    slices.matrix(&mut description.embedding, "token_embd".into())?;
    if !description.tied {
        slices.matrix(&mut description.output, "output".into())?;
    }
    if let Some(positions) = &mut description.positions {
        slices.matrix(positions, "position_embd".into())?;
    }
    if let Some(LayerEmbeddingsSpec { table, projection, norm, .. }) = &mut description.layer_embeddings {
        slices.matrix(table, "per_layer_token_embd".into())?;
        slices.matrix(projection, "per_layer_model_proj".into())?;
        slices.norm(norm, "per_layer_proj_norm")?;
    }
    slices.norm(&mut description.final_norm, "output_norm")?;
    for (index, layer) in description.layers.iter_mut().enumerate() {
        Block { slices: &mut slices, architecture, index }.layer(layer)?;
    }

    // The blocks after the decoder's predict further tokens, and take no part in making logits.
    let block = |name: &str| name.strip_prefix("blk.")?.split_once('.')?.0.parse::<usize>().ok();
    let predictors = description.layers.len()..gguf.metadata.or(&format!("{}.block_count", architecture.name), 0)?;
    let is_unused = |name: &str| !slices.used.contains(name) && !block(name).is_some_and(|at| predictors.contains(&at));
    match gguf.tensors.keys().find(|name| is_unused(name)) {
        Some(name) => Err(Error::Model(format!("the tensor {name:?} is unexpected: the metadata has no use for it"))),
        None => Ok(slices.list),
    }
}

/// The tensors `blk.INDEX.*`, which are one layer's.
struct Block<'a, 'g> {
    slices: &'a mut Slices<'g>,
    architecture: &'a Architecture,
    index: usize,
}

impl Block<'_, '_> {
    fn name(&self, module: &str) -> String {
        format!("blk.{}.{module}", self.index)
    }

    fn norm<'n>(&mut self, norm: impl Into<Option<&'n mut NormSpec>>, module: &str) -> Result<()> {
        norm.into().map_or(Ok(()), |norm| self.slices.norm(norm, &self.name(module)))
    }

    fn vector<'v>(&mut self, vector: impl Into<Option<&'v mut VectorSpec>>, name: &str) -> Result<()> {
        vector.into().map_or(Ok(()), |vector| self.slices.vector(vector, &self.name(name)))
    }

    fn matrix(&mut self, matrix: &mut MatrixSpec, module: &str) -> Result<()> {
        self.slices.matrix(matrix, self.name(module))
    }

    fn layer(&mut self, layer: &mut Layer) -> Result<()> {
        self.norm(&mut layer.mixer_norm, "attn_norm")?;
        match &mut layer.mixer {
            Mixer::Attention(attention) => self.attention(attention)?,
            Mixer::DeltaNet(delta_net) => self.delta_net(delta_net)?,
        }
        self.norm(&mut layer.mixer_post_norm, "post_attention_norm")?;
        // gpt-oss and Qwen's hybrids keep transformers' name for the norm before the feed-forward.
        let is_renamed = layer.mixer_post_norm.is_none() && self.slices.has(&self.name("post_attention_norm"));
        self.norm(&mut layer.feed_forward_norm, if is_renamed { "post_attention_norm" } else { "ffn_norm" })?;
        match &mut layer.feed_forward {
            FeedForward::Mlp(mlp) => self.mlp(mlp, "")?,
            FeedForward::Mixture(mixture) => self.mixture(mixture)?,
        }
        self.norm(&mut layer.feed_forward_post_norm, "post_ffw_norm")?;
        if let Some(LayerInputSpec { gate, projection, post_norm, .. }) = &mut layer.layer_input {
            self.matrix(gate, "inp_gate")?;
            self.matrix(projection, "proj")?;
            self.norm(post_norm, "post_norm")?;
        }
        self.vector(&mut layer.output_factor, "layer_output_scale.weight")
    }

    fn attention(&mut self, attention: &mut AttentionSpec) -> Result<()> {
        let AttentionSpec { heads, kv_heads, head_dim, gated, source, .. } = *attention;
        let paired_heads = self.architecture.pairs_are_neighbours.then_some(head_dim);
        let queries = if gated { 2 * heads * head_dim } else { heads * head_dim };
        let members = [
            Member { paired_heads, ..Member::new(self.name("attn_q"), queries) },
            Member { paired_heads, ..Member::new(self.name("attn_k"), kv_heads * head_dim) },
            Member::new(self.name("attn_v"), kv_heads * head_dim),
        ];
        let members = match source {
            KvSource::KeysAndValues => &members[..],
            KvSource::Keys => &members[..2],
            KvSource::Cache => {
                // Published files have these, though nothing reads them.
                let unread = ["attn_k.weight", "attn_v.weight", "attn_k_norm.weight"].map(|name| self.name(name));
                let unread = unread.iter().filter_map(|name| self.slices.gguf.tensor(name));
                self.slices.used.extend(unread.map(|tensor| tensor.name.as_str()));
                &members[..1]
            }
        };
        self.slices.stack(&mut attention.qkv, members, Some(&self.name("attn_qkv")))?;
        if let Some(norms) = &mut attention.head_norms {
            self.vector(&mut norms.query, "attn_q_norm.weight")?;
            self.vector(&mut norms.key, "attn_k_norm.weight")?;
        }
        self.vector(&mut attention.sinks, "attn_sinks.weight")?;
        self.matrix(&mut attention.projection, "attn_output")
    }

    fn delta_net(&mut self, spec: &mut DeltaNetSpec) -> Result<()> {
        let (shape, heads) = (spec.shape, spec.shape.value_heads);
        let member = |module, rows| Member::new(self.name(module), rows);
        // Newer files have two matrices as one.
        let pair = |both, [first, second]: [Member; 2]| match self.slices.has(&self.name(both)) {
            true => vec![member(both, first.rows + second.rows)],
            false => vec![first, second],
        };
        let mut members =
            pair("attn_qkv_gate", [member("attn_qkv", shape.channels()), member("attn_gate", shape.outputs())]);
        spec.shape.layout = if shape.layout != DeltaNetLayout::ByKeyHead {
            // Qwen3.5. The converter reorders its value heads, and with them columns inside quantised blocks.
            members.extend(pair("ssm_beta_alpha", [member("ssm_beta", heads), member("ssm_alpha", heads)]));
            DeltaNetLayout::Tiled
        } else if self.slices.has(&self.name("ssm_in")) {
            // The first files of Qwen3-Next have transformers' matrices.
            members = vec![member("ssm_in", shape.channels() + shape.outputs()), member("ssm_ba", 2 * heads)];
            DeltaNetLayout::ByKeyHead
        } else {
            // In later ones, only b and a are still interleaved by key head.
            let run = heads / shape.key_heads;
            let firsts = [0, run].into_iter().flat_map(|first| (first..2 * heads).step_by(2 * run));
            members.extend(firsts.map(|first| Member { within: Some((first, 2 * heads)), ..member("ssm_ba", run) }));
            DeltaNetLayout::Stacked
        };
        self.slices.stack(&mut spec.input, &members, None)?;
        spec.rate.form = VectorForm::AsUsed;
        self.vector(&mut spec.rate, "ssm_a")?;
        self.vector(&mut spec.bias, "ssm_dt.bias")?;
        self.vector(&mut spec.convolution, "ssm_conv1d.weight")?;
        self.vector(&mut spec.gain, "ssm_norm.weight")?;
        self.matrix(&mut spec.projection, "ssm_out")
    }

    fn mixture(&mut self, mixture: &mut MixtureSpec) -> Result<()> {
        self.matrix(&mut mixture.router, "ffn_gate_inp")?;
        self.mlp(&mut mixture.experts, "_exps")?;
        self.vector(&mut mixture.scales, "ffn_down_exps.scale")?;
        match mixture.dense.as_deref_mut() {
            None => Ok(()),
            Some(Dense::Shared { mlp, gate }) => {
                self.mlp(mlp, "_shexp")?;
                self.matrix(gate, "ffn_gate_inp_shexp")
            }
            Some(Dense::Parallel { mlp, mlp_post_norm, router_norm, experts_norm, experts_post_norm, .. }) => {
                self.mlp(mlp, "")?;
                self.norm(mlp_post_norm, "post_ffw_norm_1")?;
                self.vector(&mut router_norm.gain, "ffn_gate_inp.scale")?;
                self.norm(experts_norm, "pre_ffw_norm_2")?;
                self.norm(experts_post_norm, "post_ffw_norm_2")
            }
        }
    }

    /// `kind` ends the names of its modules: `_exps` for experts, and `_shexp` for a shared one.
    fn mlp(&mut self, mlp: &mut MlpSpec, kind: &str) -> Result<()> {
        let [gate, up, down, both] =
            ["gate", "up", "down", "gate_up"].map(|name| self.name(&format!("ffn_{name}{kind}")));
        if mlp.up.gated {
            // Phi-3 keeps both halves under the name of the second.
            let fused = if self.slices.has(&both) { both } else { up.clone() };
            let members = [gate, up].map(|module| Member::new(module, mlp.up.outputs()));
            self.slices.stack(&mut mlp.up, &members, Some(&fused))?;
        } else {
            self.slices.matrix(&mut mlp.up, up)?;
        }
        self.slices.matrix(&mut mlp.down, down)
    }
}
