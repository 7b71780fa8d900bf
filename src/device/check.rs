//! The checks that stand between a caller and a back end's unchecked kernels.

use super::Device;
use crate::numerics::{Numerics, Operand};
use crate::ops::{Data, Format, Indices, Shape, Tensor, Weights};
use crate::{Error, Result};

pub(super) fn require(op: &'static str, holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Shape { op, problem: problem() }) }
}

/// Checks the arguments of one call.
#[derive(Clone, Copy)]
pub(super) struct Check {
    op: &'static str,
    device: u64,
    numerics: Numerics,
}

impl Device {
    pub(super) fn check(&self, op: &'static str) -> Check {
        Check { op, device: self.id, numerics: self.numerics }
    }
}

impl Check {
    pub fn that(self, holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
        require(self.op, holds, problem)
    }

    pub fn owned(self, name: &str, device: u64) -> Result<()> {
        self.that(device == self.device, || format!("{name} was not made by this device"))
    }

    pub fn operand(self, operand: Operand) -> Result<()> {
        self.that(self.numerics != Numerics::Hopper || operand == Operand::Bf16, || {
            "the hopper profile takes only bf16 operands; use portable for f16 and f32".into()
        })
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

    /// `weights` can multiply rows of shape `x`.
    pub fn weights(self, x: Shape, weights: &Weights, groups: usize, gated: bool) -> Result<()> {
        let Weights { shape, device, .. } = *weights;
        self.owned("the weights", device)?;
        self.that(x.cols == shape.cols, || format!("the input {x} and the weights {shape} differ in columns"))?;
        self.that(weights.groups == groups, || format!("the weights have {} groups, not {groups}", weights.groups))?;
        self.that(weights.gated == gated, || "SwiGLU needs gated weights, and nothing else takes them".into())
    }

    fn shape(self, input: Shape, name: &str, x: &Tensor, expected: Shape) -> Result<()> {
        self.that(x.shape == expected, || format!("for the input {input}, {name} must be {expected}, not {}", x.shape))
    }
}
