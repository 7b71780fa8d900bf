//! From a GGUF's metadata to the config.json and generation_config.json that it was converted from.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::Gguf;
use super::architectures::Architecture;
use super::header::decimal;
use crate::Result;
use crate::checkpoint::families::MAX_LAYERS;
use crate::checkpoint::fields::Fields;
use crate::checkpoint::source::Source;

/// Keys by which llama.cpp changes the arithmetic of any architecture, each with the one value that is supported.
const NEUTRAL: [(&str, u32); 4] = [
    ("expert_group_count", 1),
    ("expert_weights_scale", 1),
    ("rope.scaling.alpha", 0),
    ("rope.scaling.yarn_ext_factor", 1),
];

/// A config.json in the making. Its methods take the metadata's keys without the architecture's name before them.
pub(super) struct Translation<'a> {
    pub gguf: &'a Gguf,
    source: &'a Source,
    architecture: &'static str,
    config: Map<String, Value>,
    /// The decoder's layers. The file's blocks after them predict further tokens.
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub head_dim: usize,
    pub context: usize,
}

impl<'a> Translation<'a> {
    /// The whole config.json.
    pub fn run(gguf: &'a Gguf, source: &'a Source, architecture: &Architecture) -> Result<Fields> {
        let size = |key: &str, default| gguf.metadata.size(&format!("{}.{key}", architecture.name), default);
        let (blocks, hidden, heads) =
            (size("block_count", None)?, size("embedding_length", None)?, size("attention.head_count", None)?);
        let predictors = gguf.metadata.or(&format!("{}.nextn_predict_layers", architecture.name), 0)?;
        if blocks > MAX_LAYERS || predictors >= blocks {
            return Err(gguf.metadata.error(format_args!("block_count must give 1 to {MAX_LAYERS} layers")));
        }
        let mut translation = Self {
            gguf,
            source,
            architecture: architecture.name,
            config: Map::new(),
            layers: blocks - predictors,
            hidden,
            heads,
            head_dim: size("attention.key_length", Some(hidden / heads))?,
            context: size("context_length", None)?,
        };
        translation.common(architecture.model_type)?;
        (architecture.translate)(&mut translation)?;
        Ok(Fields::new("the GGUF's config", translation.config))
    }

    fn common(&mut self, model_type: &str) -> Result<()> {
        let metadata = &self.gguf.metadata;
        metadata.only("prism.hadamard.version", Value::Null)?;
        metadata.only(&self.key("attention.causal"), true)?;
        metadata.only(&self.key("attention.value_length"), self.head_dim)?;
        for (key, neutral) in NEUTRAL {
            // Converters write 0 for a setting that a model lacks.
            if self.get::<f64>(key)? != Some(0.0) {
                metadata.only(&self.key(key), neutral)?;
            }
        }
        let embedding = self.gguf.required("token_embd.weight")?;
        self.set(json!({
            "model_type": model_type,
            "vocab_size": embedding.shape[0],
            "tie_word_embeddings": self.gguf.tensor("output.weight").is_none(),
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.value("attention.head_count_kv"),
            "head_dim": self.head_dim,
            "intermediate_size": self.value("feed_forward_length"),
            "max_position_embeddings": self.context,
            "rms_norm_eps": self.value("attention.layer_norm_rms_epsilon"),
        }));
        Ok(())
    }

    fn key(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    /// Sets the fields of this object.
    pub fn set(&mut self, fields: Value) {
        if let Value::Object(fields) = fields {
            self.config.extend(fields);
        }
    }

    /// A key's value, to be checked by the family; null if it is absent. A list of equal values counts as one.
    pub fn value(&self, key: &str) -> Value {
        match self.gguf.metadata.value(&self.key(key)) {
            Some(Value::Array(list)) if list.len() >= self.layers && list.iter().all(|each| *each == list[0]) => {
                list[0].clone()
            }
            value => value.cloned().unwrap_or_default(),
        }
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        self.gguf.metadata.get(&self.key(key))
    }

    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        self.gguf.metadata.size(&self.key(key), default)
    }

    /// A key that has one value for all layers, or one for each.
    pub fn per_layer<T: DeserializeOwned + Clone>(&self, key: &str) -> Result<Option<Vec<T>>> {
        if !self.gguf.metadata.value(&self.key(key)).is_some_and(Value::is_array) {
            return Ok(self.get(key)?.map(|value| vec![value; self.layers]));
        }
        let wrong = || self.gguf.metadata.error(format_args!("{} must have a value for each layer", self.key(key)));
        let values: Vec<T> = self.get(key)?.unwrap_or_default();
        Ok(Some(values.get(..self.layers).ok_or_else(wrong)?.to_vec()))
    }

    /// True for all layers but every `period`th.
    pub fn all_but_every(&self, period: usize) -> Vec<bool> {
        (1..=self.layers).map(|count| !count.is_multiple_of(period)).collect()
    }

    /// The window, if there is one.
    pub fn window(&self) -> Result<Option<usize>> {
        Ok(self.get("attention.sliding_window")?.filter(|&window| window > 0))
    }

    /// Sets the window and `layer_types`, and returns which layers slide. Unless the file says otherwise, all do but
    /// every `period`th.
    pub fn sliding_layers(&mut self, period: usize) -> Result<Vec<bool>> {
        const PATTERN: &str = "attention.sliding_window_pattern";
        let window = self.window()?;
        let slides = match self.gguf.metadata.value(&self.key(PATTERN)) {
            _ if window.is_none() => vec![false; self.layers],
            Some(Value::Array(_)) => self.per_layer(PATTERN)?.unwrap_or_default(),
            _ => self.all_but_every(self.get(PATTERN)?.unwrap_or(period)),
        };
        self.set(json!({"sliding_window": window, "layer_types": layer_types(&slides, "sliding_attention")}));
        Ok(slides)
    }

    /// A short tensor of f32 that stands for a setting.
    pub fn factors(&self, tensor: &str) -> Result<Option<Vec<Value>>> {
        let factors = self.gguf.settings(self.source, tensor)?;
        Ok(factors.map(|factors| factors.into_iter().map(|factor| decimal(factor.into())).collect()))
    }

    /// Sets RoPE as [`rope_parameters`](Self::rope_parameters) gives it, for every layer.
    pub fn rope(&mut self) -> Result<()> {
        let parameters = self.rope_parameters()?;
        self.set(json!({"rope_parameters": parameters}));
        Ok(())
    }

    /// RoPE's base, scaling and width.
    pub fn rope_parameters(&self) -> Result<Value> {
        let mut rope = self.scaling()?;
        rope["rope_theta"] = self.value("rope.freq_base");
        let width = self.size("rope.dimension_count", Some(self.head_dim))?;
        if width != self.head_dim {
            // transformers rounds the product down.
            rope["partial_rotary_factor"] = ((width as f64 + 0.5) / self.head_dim as f64).into();
        }
        Ok(rope)
    }

    fn scaling(&self) -> Result<Value> {
        let (metadata, kind) = (&self.gguf.metadata, self.key("rope.scaling.type"));
        metadata.one_of(&kind, &["none", "linear", "yarn", "longrope"])?;
        let kind = metadata.or(&kind, String::from("linear"))?;
        let factor = self.get::<f64>("rope.scaling.factor")?.or(self.get("rope.scale_linear")?);
        let factor = factor.filter(|&factor| kind != "none" && factor != 0.0 && factor != 1.0);
        let original = self.size("rope.scaling.original_context_length", Some(self.context))?;
        let magnitude = self.get("rope.scaling.attn_factor")?.unwrap_or(1.0);

        // Llama 3's scaling is stored as its effect: a divisor for each frequency, just like longrope's factors.
        let divisors = match self.factors("rope_freqs.weight")? {
            Some(divisors) => Some((divisors.clone(), divisors, self.context)),
            None => self
                .factors("rope_factors_short.weight")?
                .zip(self.factors("rope_factors_long.weight")?)
                .map(|(short, long)| (short, long, original)),
        };
        if let Some((short, long, original)) = divisors {
            if factor.is_some() {
                return Err(metadata.error("rope.scaling.factor is not supported beside a tensor of RoPE's factors"));
            }
            return Ok(json!({
                "rope_type": "longrope", "short_factor": short, "long_factor": long, "attention_factor": magnitude,
                "original_max_position_embeddings": original,
            }));
        }
        // The first converters of OLMo 3 put YaRN's `attention_factor` under this key.
        if self.architecture != "olmo2" || kind != "yarn" || factor.is_none() {
            metadata.only(&self.key("rope.scaling.attn_factor"), 1)?;
        }
        Ok(match factor {
            None => json!({"rope_type": "default"}),
            Some(factor) if kind != "yarn" => json!({"rope_type": "linear", "factor": factor}),
            Some(factor) => {
                let all_dim = self.get::<f64>("rope.scaling.yarn_log_multiplier")?;
                json!({
                    "rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original,
                    "beta_fast": self.value("rope.scaling.yarn_beta_fast"),
                    "beta_slow": self.value("rope.scaling.yarn_beta_slow"),
                    "truncate": self.value("rope.scaling.yarn_truncate"),
                    "mscale": all_dim.map(|_| 1), "mscale_all_dim": all_dim,
                    // The key also takes `attn_factor`, which is at most 1, and which transformers doesn't read.
                    "attention_factor": self.get::<f64>("rope.scaling.yarn_attn_factor")?.filter(|&factor| factor > 1.0).or((magnitude != 1.0).then_some(magnitude)),
                })
            }
        })
    }
}

/// `layer_types`, with `name` for the layers that aren't full attention.
pub(super) fn layer_types(is_other: &[bool], name: &'static str) -> Vec<&'static str> {
    is_other.iter().map(|&is_other| if is_other { name } else { "full_attention" }).collect()
}

/// The settings that the file recommends. It is decoded greedily unless it has one for sampling.
pub(super) fn generation(metadata: &Fields) -> Fields {
    let value = |key: &str| metadata.value(key).cloned().unwrap_or_default();
    let sampling = [("temperature", "temp"), ("top_k", "top_k"), ("top_p", "top_p"), ("min_p", "min_p")];
    let mut fields: Map<_, _> =
        sampling.into_iter().map(|(name, key)| (name.into(), value(&format!("general.sampling.{key}")))).collect();
    fields.insert("do_sample".into(), fields.values().any(|value| !value.is_null()).into());
    fields.insert("repetition_penalty".into(), value("general.sampling.penalty_repeat"));
    fields.insert("suppress_tokens".into(), value("tokenizer.ggml.suppress_tokens"));
    Fields::new("the GGUF's recommended settings", fields)
}
