//! The arguments of the op that stands between matmuls: norms of branches, factors, gates and soft caps.

use super::Tensor;

/// What [`Device::rescale`](crate::Device::rescale) does to each row, in the order of these fields.
#[derive(Clone, Copy)]
pub struct Rescale<'a> {
    /// RMSNorm with these gains, as one row, and this epsilon. Each run of as many columns is normalised alone, and
    /// if there are several, their width must be a multiple of 4.
    pub norm: Option<(&'a Tensor<'a>, f32)>,
    /// Multiplies every element.
    pub factor: f32,
    /// Multiplies by another tensor.
    pub gate: Option<Gate<'a>>,
    /// `cap * tanh(x / cap)`.
    pub soft_cap: Option<f32>,
    /// Whether the result is added to what a plain output holds.
    pub add: bool,
}

impl Rescale<'_> {
    /// Only a factor.
    pub fn by(factor: f32) -> Self {
        Self { norm: None, factor, gate: None, soft_cap: None, add: false }
    }
}

/// Factors from a tensor.
#[derive(Clone, Copy)]
pub struct Gate<'a> {
    /// A row for each row of the input, or one for all.
    pub values: &'a Tensor<'a>,
    /// Which value of that row meets which column.
    pub form: GateForm,
}

/// How a row of a [`Gate`] meets a row of the input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateForm {
    /// Column i takes the value `first + i`.
    Columns {
        /// Where the values that are used begin.
        first: usize,
    },
    /// The first `cols` columns take the first value, and the rest stay as they are.
    Scalar {
        /// How many columns it multiplies.
        cols: usize,
    },
    /// Every column takes the sigmoid of the first value.
    Sigmoid,
}

impl Gate<'_> {
    /// The values for one row of the input, on the host.
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        self.values.row(if self.values.shape.rows == 1 { 0 } else { row })
    }
}
