//! RoPE's table on a device, from which a step gathers the rows of its positions.

use super::rope::Frequencies;
use crate::ops::{Format, Indices, Shape, Tensor};
use crate::{Device, Result};

/// The positions that a table has room for at first. On a CPU a row takes memory only once it is written.
const FIRST_CAPACITY: usize = 4096;
/// A table is filled this many positions at a time.
const POSITIONS_AT_ONCE: usize = 64;

pub(super) struct Rotations {
    /// The cosines and sines of each row of the step.
    pub of_rows: Tensor<'static>,
    frequencies: Frequencies,
    /// Those of each position up to `filled`.
    table: Tensor<'static>,
    filled: usize,
}

impl Rotations {
    /// Rotations for steps of up to `rows` rows.
    pub fn new(device: &mut Device, frequencies: Frequencies, rows: usize) -> Result<Self> {
        let mut zeros = |rows| device.zeros(Shape::new(rows, frequencies.head_dim()), Format::Plain);
        Ok(Self { of_rows: zeros(rows)?, table: zeros(FIRST_CAPACITY)?, frequencies, filled: 0 })
    }

    /// Makes room for steps of up to `rows` rows.
    pub fn reserve(&mut self, device: &mut Device, rows: usize) -> Result<()> {
        self.of_rows = device.zeros(Shape::new(rows, self.frequencies.head_dim()), Format::Plain)?;
        Ok(())
    }

    /// The positions that the table has room for. It changes whenever the table moves.
    pub fn capacity(&self) -> usize {
        self.table.capacity()
    }

    /// Fills the table at least up to the position `end`.
    pub fn reach(&mut self, device: &mut Device, end: usize) -> Result<()> {
        if end > self.capacity() {
            let shape = Shape::new(end.next_power_of_two(), self.frequencies.head_dim());
            let mut larger = device.zeros(shape, Format::Plain)?;
            larger.set_rows(self.capacity())?;
            device.copy_rows(&self.table, None, &mut larger)?;
            larger.set_rows(shape.rows)?;
            self.table = larger;
        }
        while self.filled < end {
            let values = self.frequencies.rotations(self.filled..self.filled + POSITIONS_AT_ONCE);
            device.upload_rows(&values, self.filled, &mut self.table)?;
            self.filled += POSITIONS_AT_ONCE;
        }
        Ok(())
    }

    /// Sets `of_rows` from the table.
    pub fn gather(&mut self, device: &mut Device, positions: &Indices) -> Result<()> {
        device.copy_rows(&self.table, Some(positions), &mut self.of_rows)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::rope::Rope;

    #[test]
    fn a_table_keeps_its_rows_as_it_grows_and_fills_few_that_are_not_needed() -> Result<()> {
        let frequencies = || Frequencies::new(&Rope::new(1e4), 6);
        let (device, mut indices) = (&mut Device::cpu()?, Indices::default());
        let mut rotations = Rotations::new(device, frequencies(), 3)?;
        for end in [1, 65, FIRST_CAPACITY, FIRST_CAPACITY + 1, 5 * FIRST_CAPACITY] {
            rotations.reach(device, end)?;
            assert!((end..end + POSITIONS_AT_ONCE).contains(&rotations.filled));
            let positions = [end - 1, 0, end / 2];
            device.set_indices(&mut indices, &positions.map(|position| position as u32))?;
            rotations.gather(device, &indices)?;
            let expected = positions.map(|position| frequencies().rotations(position..position + 1)).concat();
            assert_eq!(device.to_vec(&rotations.of_rows)?, expected);
        }
        Ok(())
    }
}
