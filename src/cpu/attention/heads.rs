//! A head on its way in, through its norm and RoPE, and on its way out, through its sink and gates.

use std::ops::Range;

use super::tiles::Partials;
use super::{AttentionCall, Unit};
use crate::cpu::Cpu;
use crate::cpu::integer::unrotate;
use crate::cpu::isa::vectorize;
use crate::cpu::layout::Sink;
use crate::cpu::memory::{Purpose, prefetch};
use crate::cpu::norm::inverse_rms;
use crate::cpu::rope::rotate;
use crate::cpu::simd::*;
use crate::numerics::Operand;
use crate::numerics::math::sink_weight;
use crate::ops::{Attention, Columns, NormScope, Tensor};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Head {
    Query,
    Key,
    Value,
}

impl Cpu {
    pub(super) fn row_scales(&mut self, qkv: &Tensor, attention: Attention, columns: &Columns) -> Vec<[f32; 2]> {
        let Some(norms) = attention.norms.filter(|norms| norms.scope == NormScope::Row) else { return Vec::new() };
        let vectors = self.vectors;
        self.team.map(qkv.shape.rows, columns.keys.end, |row| {
            [&columns.queries, &columns.keys].map(
                |cols| vectorize!(vectors, simd => inverse_rms(simd, &qkv.row(row)[cols.clone()], 0.0, norms.epsilon)),
            )
        })
    }
}

impl AttentionCall<'_> {
    /// Where a head starts in a row.
    #[inline(always)]
    fn column(&self, head: Head, number: usize) -> usize {
        match head {
            Head::Query => number * self.columns.query_stride,
            Head::Key => self.columns.keys.start + number * self.shape.head_dim,
            Head::Value => self.columns.values.start + number * self.shape.head_dim,
        }
    }

    /// Starts to fetch some heads of some of a unit's positions. Another core may have written them, far apart.
    pub(super) fn prefetch_heads(&self, unit: &Unit, positions: Range<usize>, head: Head, numbers: Range<usize>) {
        let cols = self.column(head, numbers.start)..self.column(head, numbers.end);
        for position in positions {
            let row = self.qkv.row(unit.first_row + position - unit.positions.start);
            row[cols.clone()].iter().step_by(WIDTH).for_each(|line| prefetch(line, Purpose::Soon));
        }
    }

    /// The row of one of a unit's queries, and its number among that row's query heads.
    #[inline(always)]
    pub(super) fn locate(&self, unit: &Unit, query: usize) -> (usize, usize) {
        // Dividing in 32 bits is faster.
        let (query, group, rows) = (query as u32, self.group as u32, unit.positions.len() as u32);
        let (kv_head, row) = (unit.kv_heads.start + (query / group / rows) as usize, (query / group % rows) as usize);
        (unit.first_row + row, kv_head * self.group + (query % group) as usize)
    }

    pub(super) fn prefetch_output(&self, unit: &Unit, out: Sink) {
        let cols = self.group * self.shape.head_dim;
        for row in unit.first_row..unit.first_row + unit.positions.len() {
            (unit.kv_heads.start * cols..unit.kv_heads.end * cols)
                .step_by(WIDTH)
                .for_each(|col| out.prefetch(row, col));
        }
    }

    /// Puts a head in `out`, after its norm and rotation, with zeros after it.
    #[inline(always)]
    pub(super) fn prepare_head<S: Simd>(&self, simd: S, row: usize, (head, number): (Head, usize), out: &mut [f32]) {
        let head_dim = self.shape.head_dim;
        let values = &self.qkv.row(row)[self.column(head, number)..][..head_dim];
        let (whole, rest) = values.as_chunks::<WIDTH>();
        for (lanes, out) in whole.iter().zip(out.as_chunks_mut().0) {
            f32x16::load_array_ref(simd, lanes).store_array(out);
        }
        if head_dim < self.width {
            out[head_dim - rest.len()..head_dim].copy_from_slice(rest);
            out[head_dim..self.width].fill(0.0);
        }
        let out = &mut out[..head_dim];
        let applies = |scope| head != Head::Value || scope == NormScope::HeadAndValue;
        if let Some(norms) = self.attention.norms.filter(|norms| applies(norms.scope)) {
            let (scale, first_gain) = match norms.scope {
                NormScope::Row => (self.row_scales[row][usize::from(head == Head::Key)], number * head_dim),
                NormScope::Head | NormScope::HeadAndValue => (inverse_rms(simd, out, 0.0, norms.epsilon), 0),
            };
            let gain = match head {
                Head::Query => Some(&norms.query.row(0)[first_gain..]),
                Head::Key => Some(&norms.key.row(0)[first_gain..]),
                Head::Value => None,
            };
            for start in (0..head_dim).step_by(WIDTH) {
                let scaled = load(simd, out, start, 0.0) * scale;
                store(if let Some(gain) = gain { scaled * load(simd, gain, start, 0.0) } else { scaled }, out, start);
            }
        }
        if let Some(rotation) = self.attention.rotation.filter(|_| head != Head::Value) {
            rotate(simd, &mut out[..rotation.shape.cols], rotation.row(row));
        }
    }

    pub(super) fn write_output(&self, unit: &Unit, all: &mut Partials, out: Sink) {
        let head_dim = self.shape.head_dim;
        vectorize!(self.vectors, simd => for (query, output) in all.outputs.chunks_exact_mut(self.width).enumerate() {
            let (row, head) = self.locate(unit, query);
            let mut total = all.totals[query];
            if let Some(sinks) = self.attention.sinks {
                total += sink_weight(sinks.row(0)[head], all.maxima[query]);
            }
            for lanes in output.as_chunks_mut::<WIDTH>().0 {
                (f32x16::load_array_ref(simd, lanes) / total).store_array(lanes);
            }
            if self.shape.operand == Operand::Int8 {
                unrotate(simd, output);
            }
            let gates = &self.qkv.row(row)[self.column(Head::Query, head) + head_dim..];
            for at in (0..head_dim).step_by(WIDTH) {
                let y = load(simd, output, at, 0.0) + 0.0;
                store(if self.attention.gated { gate(y, -load(simd, gates, at, 0.0)) } else { y }, output, at);
            }
            // SAFETY: only this unit has these heads of the row.
            unsafe { out.store_row(row, head * head_dim..(head + 1) * head_dim, #[inline(always)] |at| load(simd, output, at, 0.0)) };
        });
    }
}
