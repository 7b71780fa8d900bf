//! The ops. In each, a row of the output depends on no other row of the input.

use super::Device;
use crate::Result;
use crate::ops::{
    Epilogue, Experts, Format, Indices, MAX_VOCABULARY, Norm, Outcome, Readout, Reduction, Shape, Softmax, Tensor,
    Weights,
};

impl Device {
    /// Copies the rows of `x` that `rows` lists, or all of them. Both tensors may have any format, so this also turns
    /// plain values into a matmul's operands. But quantised rows keep their format.
    pub fn copy_rows(&mut self, x: &Tensor, rows: Option<&Indices>, out: &mut Tensor) -> Result<()> {
        let check = self.check("copy_rows");
        check.owned("the input", x.device)?;
        if let Format::Quantised(_) = x.format {
            check.format("the output", out, x.format)?;
        }
        rows.map_or(Ok(()), |rows| check.indices(rows, x.shape))?;
        let shape = Shape::new(rows.map_or(x.shape.rows, |rows| rows.values.len()), x.shape.cols);
        if check.output(x.shape, out, shape)? { self.backend().copy_rows(x, rows, out) } else { Ok(()) }
    }

    /// Looks up the rows `ids` of `table`, and stores them in `out` or adds them to it.
    pub fn embed(&mut self, table: &Weights, ids: &Indices, epilogue: Epilogue, out: &mut Tensor) -> Result<()> {
        let check = self.check("embed");
        check.weights(table.shape, table, 1, false)?;
        check.indices(ids, table.shape)?;
        check.that(matches!(epilogue, Epilogue::Store | Epilogue::Add), || format!("{epilogue:?} doesn't apply"))?;
        let shape = Shape::new(ids.values.len(), table.shape.cols);
        if check.plain_output(table.shape, out, shape)? {
            self.backend().embed(table, ids, epilogue, out)
        } else {
            Ok(())
        }
    }

    /// Reduces each row to one number. `out` has one column.
    pub fn reduce(&mut self, x: &Tensor, reduction: Reduction, out: &mut Tensor) -> Result<()> {
        let check = self.check("reduce");
        check.plain("the input", x)?;
        let shape = Shape::new(x.shape.rows, 1);
        if check.plain_output(x.shape, out, shape)? { self.backend().reduce(x, reduction, out) } else { Ok(()) }
    }

    /// For each row, the column of its first NaN, or else of its first largest element.
    pub fn argmax(&mut self, x: &Tensor) -> Result<Vec<usize>> {
        let check = self.check("argmax");
        check.plain("the input", x)?;
        check.that((1..=u32::MAX as usize).contains(&x.shape.cols), || {
            format!("the rows of {} must have from 1 to 2^32 - 1 elements", x.shape)
        })?;
        if x.shape.rows > 0 { self.backend().argmax(x) } else { Ok(Vec::new()) }
    }

    /// The softmax or log-softmax of each row.
    pub fn softmax(&mut self, x: &Tensor, form: Softmax, out: &mut Tensor) -> Result<()> {
        let check = self.check("softmax");
        check.plain("the input", x)?;
        if check.plain_output(x.shape, out, x.shape)? { self.backend().softmax(x, form, out) } else { Ok(()) }
    }

    /// RMSNorm or LayerNorm of each row. `out` may have any format.
    pub fn norm(&mut self, x: &Tensor, norm: Norm, out: &mut Tensor) -> Result<()> {
        let check = self.check("norm");
        let row = Shape::new(1, x.shape.cols);
        check.plain("the input", x)?;
        check.beside(x.shape, "the gain", norm.gain, row)?;
        norm.bias.map_or(Ok(()), |bias| check.beside(x.shape, "the bias", bias, row))?;
        if check.output(x.shape, out, x.shape)? { self.backend().norm(x, norm, out) } else { Ok(()) }
    }

    /// Rotates each head of each row. A row of `rotation` is as long as a head, and holds the cosines and then the
    /// sines for that row of `x`. Element i of a head pairs with element i + head_dim / 2.
    pub fn rope(&mut self, x: &Tensor, rotation: &Tensor, out: &mut Tensor) -> Result<()> {
        let check = self.check("rope");
        let head_dim = rotation.shape.cols;
        check.plain("the input", x)?;
        check.beside(x.shape, "the rotation", rotation, Shape::new(x.shape.rows, head_dim))?;
        check.that(head_dim.is_multiple_of(2) && x.shape.cols.is_multiple_of(head_dim), || {
            format!("the rotation {} needs an even width that divides the input's {}", rotation.shape, x.shape)
        })?;
        if check.plain_output(x.shape, out, x.shape)? { self.backend().rope(x, rotation, out) } else { Ok(()) }
    }

    /// SiLU(gate) * up, element by element.
    pub fn swiglu(&mut self, gate: &Tensor, up: &Tensor, out: &mut Tensor) -> Result<()> {
        let check = self.check("swiglu");
        check.plain("the gate", gate)?;
        check.beside(gate.shape, "up", up, gate.shape)?;
        if check.plain_output(gate.shape, out, gate.shape)? {
            self.backend().activate(gate, Some(up), out)
        } else {
            Ok(())
        }
    }

    /// GELU in its tanh form, element by element.
    pub fn gelu(&mut self, x: &Tensor, out: &mut Tensor) -> Result<()> {
        let check = self.check("gelu");
        check.plain("the input", x)?;
        if check.plain_output(x.shape, out, x.shape)? { self.backend().activate(x, None, out) } else { Ok(()) }
    }

    /// `x` times the transpose of `weights`, plus their bias, through `epilogue`.
    ///
    /// `x` must have the format [`Weights::input_format`]. After an activation `out` may have any format.
    pub fn matmul(&mut self, x: &Tensor, weights: &Weights, epilogue: Epilogue, out: &mut Tensor) -> Result<()> {
        let check = self.check("matmul");
        check.weights(x.shape, weights, 1, epilogue.is_gated())?;
        check.format("the input", x, weights.input_format)?;
        if matches!(epilogue, Epilogue::Store | Epilogue::Add) {
            check.plain("the output", out)?;
        }
        let shape = Shape::new(x.shape.rows, weights.outputs());
        if check.output(x.shape, out, shape)? { self.backend().matmul(x, weights, epilogue, out) } else { Ok(()) }
    }

    /// Sends each row of `x` through its experts, and puts their mixture in `out`. `x` holds operands, as for a matmul.
    pub fn experts(&mut self, x: &Tensor, experts: Experts, out: &mut Tensor) -> Result<()> {
        let check = self.check("experts");
        let Experts { router, gate_up, down, top_k, scales, activation, .. } = experts;
        let (rows, count) = (x.shape.rows, gate_up.groups);
        check.weights(x.shape, gate_up, count, true)?;
        check.weights(Shape::new(rows, gate_up.outputs()), down, count, false)?;
        check.format("the input", x, gate_up.input_format)?;
        let [first, second] = [gate_up, down].map(|weights| weights.storage.operand());
        check.that(first == second, || "the two sets of weights differ in storage".into())?;
        check.beside(x.shape, "the router's logits", router, Shape::new(rows, count))?;
        check.that((1..=count).contains(&top_k), || format!("top_k must be from 1 to {count}, not {top_k}"))?;
        check.that(activation.is_gated(), || format!("experts need a gated activation, not {activation:?}"))?;
        scales.map_or(Ok(()), |scales| check.beside(x.shape, "the experts' scales", scales, Shape::new(1, count)))?;
        let shape = Shape::new(rows, down.outputs());
        if check.plain_output(x.shape, out, shape)? { self.backend().experts(x, experts, out) } else { Ok(()) }
    }

    /// Picks a token from each row of `logits` as its readout says. A row that holds NaN or +inf, or has every token
    /// masked, gets [`Error::Logits`](crate::Error::Logits) and affects no other row.
    pub fn read_out(&mut self, logits: &Tensor, readouts: &[Readout]) -> Result<Vec<Result<Outcome>>> {
        self.check_readouts(logits, readouts)?;
        if readouts.is_empty() { Ok(Vec::new()) } else { self.backend().read_out(logits, readouts) }
    }

    pub(super) fn check_readouts(&self, logits: &Tensor, readouts: &[Readout]) -> Result<()> {
        let check = self.check("read_out");
        let shape = logits.shape;
        check.plain("the logits", logits)?;
        check.that(readouts.len() == shape.rows, || format!("{} readouts don't fit {shape}", readouts.len()))?;
        check.that((1..=MAX_VOCABULARY).contains(&shape.cols), || {
            format!("the rows of {shape} must have from 1 to {MAX_VOCABULARY} logits")
        })?;
        for readout in readouts {
            let adjusted = readout.pick.draw().and_then(|draw| draw.adjustments.last()).map(|last| last.token);
            let highest = adjusted.max(readout.pick.given()).unwrap_or(0);
            check.that((highest as usize) < shape.cols, || format!("token {highest} is outside the logits {shape}"))?;
        }
        Ok(())
    }
}
