//! The audit's instruments: a control that isn't batch-invariant, and a view of each op's output.

use std::fmt;

/// One op of the forward pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    /// The token's embedding, plus its position's if positions are learned.
    Embed,
    /// The norm before attention or DeltaNet.
    AttentionNorm,
    /// The matmul that makes queries, keys and values.
    Qkv,
    /// Attention, with the norms of heads and RoPE.
    Attention,
    /// Gated DeltaNet, in place of attention, with its convolution and its gated norm.
    DeltaNet,
    /// The output projection of either, added to the residual stream.
    Projection,
    /// The norm before the MLP.
    MlpNorm,
    /// The logits of a mixture's router.
    Router,
    /// A mixture's experts, added to the residual stream.
    Experts,
    /// A dense MLP's first matmul, with its activation.
    GateUp,
    /// A dense MLP's second matmul, added to the residual stream.
    Down,
    /// A branch's norm, factor or gate, with its addition to the residual stream; or a factor on that stream.
    Residual,
    /// One of the ops that make or use a layer's own embedding of the token.
    LayerInput,
    /// The norm after the last layer.
    FinalNorm,
    /// The output matmul.
    Logits,
    /// A factor or a soft cap on the logits.
    LogitScale,
}

impl Op {
    /// The ops whose sums a [`Control`] can cut differently.
    pub const ORDERED: [Self; 9] = [
        Self::Qkv,
        Self::Attention,
        Self::DeltaNet,
        Self::Projection,
        Self::Router,
        Self::Experts,
        Self::GateUp,
        Self::Down,
        Self::Logits,
    ];

    /// Whether its output is logits. Those of the last such op are the model's.
    pub(crate) fn makes_logits(self) -> bool {
        matches!(self, Self::Logits | Self::LogitScale)
    }

    /// The name that reports use.
    pub fn name(self) -> &'static str {
        match self {
            Self::Embed => "embed",
            Self::AttentionNorm => "attention_norm",
            Self::Qkv => "qkv",
            Self::Attention => "attention",
            Self::DeltaNet => "delta_net",
            Self::Projection => "projection",
            Self::MlpNorm => "mlp_norm",
            Self::Router => "router",
            Self::Experts => "experts",
            Self::GateUp => "gate_up",
            Self::Down => "down",
            Self::Residual => "residual",
            Self::LayerInput => "layer_input",
            Self::FinalNorm => "final_norm",
            Self::Logits => "logits",
            Self::LogitScale => "logit_scale",
        }
    }
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// Which ops vary the order of their sums with their count of rows, on purpose, so that an audit has something to catch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Control {
    /// None: the model is batch-invariant.
    #[default]
    Off,
    /// Every matmul, attention and DeltaNet.
    All,
    /// One of [`Op::ORDERED`], in every layer.
    Only(Op),
}

impl Control {
    pub(super) fn applies_to(self, op: Op) -> bool {
        self == Self::All || self == Self::Only(op)
    }
}

/// The output of one op.
#[derive(Clone, Copy, Debug)]
pub struct Probed<'a> {
    /// The op's place in the forward pass, from 0. For one position, it reads only what ops before it wrote.
    pub index: usize,
    /// The layer, for an op that is in one.
    pub layer: Option<usize>,
    /// The op.
    pub op: Op,
    /// The step's row that each row of `values` belongs to, ascending. After the last mixer that keeps a state, these
    /// are only the step's outputs, and logits may come in several parts.
    pub rows: &'a [u32],
    /// The output, row by row.
    pub values: &'a [f32],
}

impl<'a> Probed<'a> {
    /// The output for one of the step's rows, if the op computed it.
    pub fn row(&self, row: u32) -> Option<&'a [f32]> {
        let index = self.rows.binary_search(&row).ok()?;
        self.values.chunks_exact(self.values.len() / self.rows.len()).nth(index)
    }
}

/// A listener to the output of every op.
pub type Probe = Box<dyn FnMut(Probed) + Send>;
