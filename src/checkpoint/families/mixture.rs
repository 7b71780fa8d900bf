//! What the families with a mixture of experts share.

use super::llama_like::LlamaLike;
use crate::Result;
use crate::checkpoint::description::{Layout, MatrixSpec, MixtureSpec, MlpSpec};
use crate::checkpoint::fields::Fields;

/// A description may name each expert's tensors, so this bounds its size.
const MAX_EXPERTS_IN_ALL: usize = 1 << 17;

/// How many experts a layer has, and how many a token takes.
#[derive(Clone, Copy)]
pub(super) struct Routing {
    pub experts: usize,
    pub top_k: usize,
}

/// A field's name and its default.
type Field<'a> = (&'a str, Option<usize>);

impl Routing {
    pub fn read(config: &Fields, layers: usize, experts: Field, (key, default): Field) -> Result<Self> {
        let (experts, top_k) = (config.size(experts.0, experts.1)?, config.size(key, default)?);
        if top_k > experts {
            return Err(config.error(format_args!("{key} = {top_k} is more than the {experts} experts")));
        }
        if experts * layers > MAX_EXPERTS_IN_ALL {
            let problem =
                format!("{layers} layers of {experts} experts are more than {MAX_EXPERTS_IN_ALL} experts in all");
            return Err(config.error(problem));
        }
        Ok(Self { experts, top_k })
    }

    /// A mixture whose router is the module `router`, and whose shares sum to 1.
    pub fn mixture(self, router: String, experts: MlpSpec) -> MixtureSpec {
        let router = MatrixSpec::new(router, self.experts, experts.up.inputs);
        MixtureSpec { router, experts, top_k: self.top_k, normalise: true, scales: None, dense: None }
    }
}

/// Tells which layers have experts, in Qwen's families.
pub(super) fn sparse_layers(config: &Fields) -> Result<impl Fn(usize) -> bool> {
    let step = config.size("decoder_sparse_step", Some(1))?;
    let dense_layers: Vec<usize> = config.or("mlp_only_layers", vec![])?;
    Ok(move |layer: usize| (layer + 1).is_multiple_of(step) && !dense_layers.contains(&layer))
}

impl LlamaLike {
    /// Experts in the tensors `MODULE.gate_up_proj` and `MODULE.down_proj`, which have a matrix for each.
    pub fn stacked_experts(&self, module: &str, groups: usize, width: usize) -> MlpSpec {
        let stack = |name: &str, outputs: usize, inputs| MatrixSpec {
            groups,
            layout: Layout::Experts,
            ..MatrixSpec::new(format!("{module}.{name}"), groups * outputs, inputs)
        };
        MlpSpec {
            up: MatrixSpec { gated: true, ..stack("gate_up_proj", 2 * width, self.hidden) },
            activation: self.activation,
            down: stack("down_proj", self.hidden, width),
        }
    }
}
