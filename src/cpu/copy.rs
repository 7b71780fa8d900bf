//! Moving rows: between tensors, and out of an embedding table.

use super::Cpu;
use super::dot::depth;
use super::integer;
use super::isa::vectorize;
use super::layout::Sink;
use super::memory::with_scratch;
use super::simd::*;
use super::weights::{BLOCK_WORDS, PANEL, Packed};
use crate::numerics::{Operand, SEGMENT};
use crate::ops::{Epilogue, Tensor, Weights};

impl Cpu {
    /// Sets each of `count` rows of `out` to the row of `x` that `rows` gives it, or to the one in its own place.
    pub(super) fn gather(&mut self, x: &Tensor, rows: Option<&[u32]>, count: usize, out: Sink) {
        let (vectors, layout, words, cols) = (self.vectors, self.layout(x), x.host(), x.shape.cols);
        let records = layout.records(words.as_ptr()).zip(out.records());
        self.team.for_rows(count, cols, |range| {
            vectorize!(vectors, simd => for row in range {
                let from = rows.map_or(row, |rows| rows[row] as usize);
                // SAFETY: only this task has the row.
                unsafe {
                    match &records {
                        Some((x, out)) => out.copy_row(simd, row, *x, from),
                        None => out.store_row(row, 0..cols, #[inline(always)] |col| layout.load(simd, words, from, col)),
                    }
                }
            });
        });
    }

    /// The values that a quantised tensor stands for.
    pub(super) fn restore(&self, x: &Tensor, out: &mut [f32]) {
        let records = self.layout(x).records(x.host().as_ptr()).expect("it is quantised");
        for (row, out) in out.chunks_mut(x.shape.cols).enumerate() {
            // SAFETY: the row is in the tensor, which is borrowed.
            out.copy_from_slice(&unsafe { records.restore(row) });
        }
    }

    /// The table is kept only in its packed form, so a lookup expands the blocks of the token's panel.
    pub(super) fn look_up(&mut self, table: &Weights, ids: &[u32], epilogue: Epilogue, out: &mut Tensor) {
        let (vectors, kernels, out) = (self.vectors, self.integers, self.sink(out));
        let cols = out.cols();
        self.team.for_rows(ids.len(), cols * PANEL, |rows| {
            with_scratch([BLOCK_WORDS, cols.next_multiple_of(SEGMENT)], |[scratch, values]| {
                vectorize!(vectors, simd => for row in rows {
                    let id = ids[row] as usize;
                    if table.storage.operand() == Operand::Int8 {
                        let packed = table.data.get::<integer::Packed>();
                        packed.look_up(simd, &kernels, (id, table.input_format), [scratch, values]);
                    } else {
                        read_row(simd, table.data.get(), id, scratch, values);
                    }
                    for col in (0..cols).step_by(WIDTH) {
                        let x = load(simd, values, col, 0.0);
                        // SAFETY: only this task has the row.
                        unsafe { if epilogue == Epilogue::Add { out.add(row, col, x) } else { out.store(row, col, cols, x) } }
                    }
                });
            });
        });
    }
}

#[inline(always)]
fn read_row<S: Simd>(simd: S, packed: &Packed, row: usize, scratch: &mut [f32], values: &mut [f32]) {
    let (panel, column) = (row / PANEL, row % PANEL);
    for block in packed.geometry.blocks(panel) {
        let strip = packed.strip(simd, (&block, column / WIDTH), scratch, 0..0);
        read_column(strip, column % WIDTH, packed.geometry.operand, &mut values[block.inputs]);
    }
}

fn read_column(strip: &[u32], column: usize, operand: Operand, values: &mut [f32]) {
    for (step, values) in strip.chunks_exact(WIDTH).zip(values.chunks_exact_mut(depth(operand))) {
        match values {
            [first, second] => [*first, *second] = [step[column] & HIGH_HALF, step[column] << 16].map(f32::from_bits),
            _ => values[0] = f32::from_bits(step[column]),
        }
    }
}
