//! The op that stands between matmuls.

use super::Device;
use crate::Result;
use crate::ops::{Gate, GateForm, Rescale, Shape, Tensor};

impl Device {
    /// Normalises, multiplies, gates and caps each row of `x`, as far as `rescale` asks. With no `x` it changes a plain
    /// `out` in place. Otherwise `out` may have any format, unless it is added to.
    pub fn rescale(&mut self, x: Option<&Tensor>, rescale: Rescale, out: &mut Tensor) -> Result<()> {
        let check = self.check("rescale");
        let input = x.unwrap_or(out);
        let shape = input.shape;
        check.plain("the input", input)?;
        if rescale.add {
            check.plain("the output", out)?;
        }
        if let Some((gain, _)) = rescale.norm {
            let run = gain.shape.cols;
            check.beside(shape, "the gain", gain, Shape::new(1, run))?;
            check.that(
                run == shape.cols || (run > 0 && run.is_multiple_of(4) && shape.cols.is_multiple_of(run)),
                || format!("{run} gains must span a row of {shape}, or be a multiple of 4 that divides it"),
            )?;
        }
        if let Some(Gate { values, form }) = rescale.gate {
            let Shape { rows, cols: gates } = values.shape;
            check.plain("the gate", values)?;
            let fits = match form {
                GateForm::Columns { first } => first.saturating_add(shape.cols) <= gates,
                GateForm::Scalar { cols } => gates > 0 && cols <= shape.cols,
                GateForm::Sigmoid => gates > 0,
            };
            check.that(fits && (rows == 1 || rows == shape.rows), || {
                format!("the gate {} doesn't fit {shape} as {form:?}", values.shape)
            })?;
        }
        if let Some(cap) = rescale.soft_cap {
            check.that(cap > 0.0 && cap.is_finite(), || format!("the soft cap {cap} is out of range"))?;
        }
        if check.output(shape, out, shape)? { self.backend().rescale(x, rescale, out) } else { Ok(()) }
    }
}
