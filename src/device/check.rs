//! The checks that stand between a caller and a back end's unchecked kernels.

use super::Device;
use crate::ops::{Data, Format, Indices, Shape, Tensor, Weights, WeightsSource};
use crate::{Error, Result};

/// More bytes than any machine has. Below it, no size or offset that a back end works out can overflow.
const MAX_BYTES: usize = 1 << 46;

/// Rows with no elements cost their caller nothing, but a back end keeps a little for each.
const MAX_EMPTY_ROWS: usize = 1 << 24;

pub(super) fn check_size(what: &'static str, bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES { Err(Error::OutOfMemory { what, bytes }) } else { Ok(()) }
}

pub(super) fn check_tensor_size(what: &'static str, shape: Shape) -> Result<()> {
    check_size(what, shape.rows.max(1).saturating_mul(shape.cols.max(1)).saturating_mul(4))
}

pub(super) fn require(op: &'static str, holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Shape { op, problem: problem() }) }
}

/// Checks the arguments of one call.
#[derive(Clone, Copy)]
pub(super) struct Check {
    op: &'static str,
    device: u64,
}

impl Device {
    pub(super) fn check(&self, op: &'static str) -> Check {
        Check { op, device: self.id }
    }
}

impl Check {
    pub fn that(self, holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
        require(self.op, holds, problem)
    }

    pub fn owned(self, name: &str, device: u64) -> Result<()> {
        self.that(device == self.device, || format!("{name} was not made by this device"))
    }

    pub fn length(self, len: usize, shape: Shape) -> Result<()> {
        self.that(len == shape.elements(), || format!("{len} values don't fill the shape {shape}"))
    }

    pub fn format(self, name: &str, x: &Tensor, format: Format) -> Result<()> {
        self.owned(name, x.device)?;
        self.that(x.format == format, || format!("{name} {} must be {format:?}, not {:?}", x.shape, x.format))
    }

    pub fn plain(self, name: &str, x: &Tensor) -> Result<()> {
        self.format(name, x, Format::Plain)
    }

    /// `x` is plain and has the shape that the op's main input implies.
    pub fn beside(self, input: Shape, name: &str, x: &Tensor, expected: Shape) -> Result<()> {
        self.plain(name, x)?;
        self.shape(input, name, x, expected)
    }

    /// `out` can be written and has the shape that the op's main input implies. Returns whether it holds anything.
    pub fn output(self, input: Shape, out: &Tensor, expected: Shape) -> Result<bool> {
        self.owned("the output", out.device)?;
        self.that(!matches!(out.data, Data::Borrowed(_)), || "the output is a read-only view".into())?;
        self.shape(input, "the output", out, expected)?;
        Ok(expected.elements() > 0)
    }

    pub fn plain_output(self, input: Shape, out: &Tensor, expected: Shape) -> Result<bool> {
        self.plain("the output", out)?;
        self.output(input, out, expected)
    }

    pub fn indices(self, indices: &Indices, rows_of: Shape) -> Result<()> {
        self.owned("the list of indices", indices.device)?;
        let highest = indices.values.iter().max();
        self.that(highest.is_none_or(|&index| (index as usize) < rows_of.rows), || {
            format!("index {} is outside the rows of {rows_of}", highest.unwrap_or(&0))
        })
    }

    /// The parts of `source` stack up, and fit its storage, its groups and its bias.
    pub fn source(self, source: &WeightsSource) -> Result<()> {
        let WeightsSource { parts, storage, groups, .. } = *source;
        self.that(!parts.is_empty() && groups > 0, || "there must be at least one matrix and one group".into())?;
        for part in parts {
            let (first, shape) = (parts[0].shape, part.shape);
            check_size("weights", shape.rows.max(shape.cols).saturating_mul(256))?;
            self.that(part.elements.has_whole_blocks(shape.cols), || {
                format!("the rows of {shape} are not whole blocks of {}", part.elements.storage())
            })?;
            self.length(part.elements.len(), shape)?;
            self.that(shape.cols > 0 || shape.rows <= MAX_EMPTY_ROWS, || format!("{shape} has too many empty rows"))?;
            self.that(shape.cols == first.cols, || format!("{first} and {shape} differ in columns"))?;
            self.that(storage.holds(part.elements.storage()), || {
                format!("the matrix {shape} would lose precision as {storage}")
            })?;
        }
        self.stack(source)
    }

    /// All of a source that doesn't concern its elements.
    pub fn stack(self, &WeightsSource { parts, bias, groups, gated, row_order, .. }: &WeightsSource) -> Result<()> {
        let rows: usize = parts.iter().map(|part| part.shape.rows).sum();
        let pieces = groups.saturating_mul(1 + usize::from(gated));
        self.that(rows.is_multiple_of(pieces), || format!("{rows} rows don't make {pieces} equal matrices"))?;
        if let Some(order) = row_order {
            self.that(order.len() == rows && order.iter().all(|&row| (row as usize) < rows), || {
                format!("the order of {rows} rows must have as many indices, each below that")
            })?;
        }
        if let Some(bias) = bias {
            self.that(bias.len() == rows, || format!("{rows} rows have a bias of {} values", bias.len()))?;
        }
        Ok(())
    }

    /// `weights` can multiply rows of shape `x`.
    pub fn weights(self, x: Shape, weights: &Weights, groups: usize, gated: bool) -> Result<()> {
        let Weights { shape, device, .. } = *weights;
        self.owned("the weights", device)?;
        self.columns(x, shape)?;
        self.that(weights.groups == groups, || format!("the weights have {} groups, not {groups}", weights.groups))?;
        self.that(weights.gated == gated, || "a gated epilogue needs gated weights, and nothing else takes them".into())
    }

    pub fn columns(self, x: Shape, weights: Shape) -> Result<()> {
        self.that(x.cols == weights.cols, || format!("the input {x} and the weights {weights} differ in columns"))
    }

    fn shape(self, input: Shape, name: &str, x: &Tensor, expected: Shape) -> Result<()> {
        self.that(x.shape == expected, || format!("for the input {input}, {name} must be {expected}, not {}", x.shape))
    }
}
