//! Gated DeltaNet, and the batches that name its slots.

use std::collections::HashMap;

use super::Device;
use crate::Result;
use crate::ops::{DeltaNet, Recurrence, Recurrences, Shape, Tensor};

impl Device {
    /// Takes each sequence's state through its rows of `x`, and writes their outputs to `out`, which may have any format.
    ///
    /// `states` is a plain tensor with [`state_len`](crate::ops::DeltaNetShape::state_len) columns. Each row is a slot,
    /// in a layout of the back end's choice. A sequence must start from a slot that a layer of this shape has saved to,
    /// or its results are unspecified. How its rows are divided among calls changes no bit.
    pub fn delta_net(&mut self, x: &Tensor, op: DeltaNet, states: &mut Tensor, out: &mut Tensor) -> Result<()> {
        let check = self.check("delta_net");
        let DeltaNet { shape, batch, .. } = op;
        shape.problem().map_or(Ok(()), |problem| check.that(false, || problem))?;
        check.owned("the batch", batch.device)?;
        check.plain("the input", x)?;
        let expected = Shape::new(batch.rows, shape.inputs());
        check.that(x.shape == expected, || format!("this batch's input must be {expected}, not {}", x.shape))?;
        for (name, vector, len) in [
            ("the convolution", op.convolution, shape.channels().saturating_mul(shape.taps)),
            ("the rate", op.rate, shape.value_heads),
            ("the bias", op.bias, shape.value_heads),
            ("the gain", op.gain, shape.value_dim),
        ] {
            check.beside(x.shape, name, vector, Shape::new(1, len))?;
        }
        let Shape { rows: slots, cols } = states.shape;
        check
            .that(cols == shape.state_len(), || format!("a slot must have {} values, not {cols}", shape.state_len()))?;
        check.that(batch.slots <= slots, || format!("slot {} is outside {slots} slots", batch.slots - 1))?;
        check.plain("the states", states)?;
        check.output(x.shape, states, states.shape)?;
        let written = check.output(x.shape, out, Shape::new(batch.rows, shape.outputs()))?;
        if written { self.backend().delta_net(x, op, states, out) } else { Ok(()) }
    }

    /// Replaces what `batch` holds, reusing its memory.
    pub fn set_recurrences(&mut self, batch: &mut Recurrences, sequences: Vec<Recurrence>) -> Result<()> {
        let check = self.check("set_recurrences");
        // Threads write slots side by side, and a result must not depend on the order of the sequences.
        let mut writers = HashMap::new();
        for (index, Recurrence { rows, saves, .. }) in sequences.iter().enumerate() {
            check.that(*rows > 0, || "a sequence has no rows".into())?;
            let in_range = saves.iter().all(|save| (1..=*rows).contains(&save.rows));
            check.that(in_range && saves.is_sorted_by(|a, b| a.rows < b.rows), || {
                format!("a sequence's saves must follow ascending counts of rows, from 1 to {rows}")
            })?;
            for save in saves {
                let is_first = writers.insert(save.slot, index).is_none();
                check.that(is_first, || format!("slot {} is saved to twice", save.slot))?;
            }
        }
        let sources = || sequences.iter().enumerate().filter_map(|(index, sequence)| Some((index, sequence.from?)));
        for (index, slot) in sources() {
            let is_safe = writers.get(&slot).is_none_or(|&writer| writer == index);
            check.that(is_safe, || format!("one sequence starts from slot {slot}, and another saves to it"))?;
        }
        let rows = sequences.iter().map(|sequence| sequence.rows).fold(0, usize::saturating_add);
        check.that(rows <= i32::MAX as usize, || format!("{rows} rows are more than 2^31 - 1"))?;

        let highest = sources().map(|(_, slot)| slot).chain(writers.into_keys()).max();
        let slots = highest.map_or(0, |slot| slot as usize + 1);
        let data = batch.data.take().filter(|_| batch.device == self.id);
        *batch = Recurrences { sequences, rows, slots, data, device: 0 };
        self.backend().load_recurrences(batch)?;
        batch.device = self.id;
        Ok(())
    }
}
