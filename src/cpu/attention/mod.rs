//! Paged attention: writing the batch's keys and values, and sharing the queries among threads.
//!
//! A *unit* is a few consecutive rows of one sequence with all the query heads of one key head, so that they read each
//! tile of the cache once. When units are too few for the threads, each span of a unit is a task of its own.
//!
//! A decode waits for memory, which is fastest in long runs. Its unit therefore takes several key heads, which are
//! neighbours in each page, and goes through all of them for one tile before the next.

mod cache;
mod floats;
mod heads;
mod integer;
mod stored;
mod tiles;

use std::ops::Range;
use std::sync::Mutex;

pub(super) use cache::Cache;
use heads::Head;
pub(super) use integer::Products;
#[cfg(all(test, target_arch = "x86_64"))]
pub(super) use integer::VNNI_STAND_IN;
pub(super) use stored::store_pages;
use tiles::Partials;

use super::Cpu;
use super::dot::Dot;
use super::isa::{Vectors, vectorize};
use super::layout::Sink;
use super::memory::with_scratch;
use crate::numerics::{Accumulation, Operand};
use crate::ops::{Attention, Columns, KvSource, PAGE, Pool, PoolShape, Sequence, Tensor};

/// Queries in a unit, unless one row alone has more.
const UNIT_QUERIES: usize = 48;

#[derive(Clone, Copy)]
enum Kernels<'a> {
    Floats {
        dot: &'a Dot,
        /// Whether each segment of a long head is a chain of its own.
        has_segments: bool,
    },
    Integers(Products),
}

/// One call of the op.
struct AttentionCall<'a> {
    vectors: Vectors,
    kernels: Kernels<'a>,
    qkv: &'a Tensor<'a>,
    columns: Columns,
    /// The inverse RMS of each row's queries and of its keys, if those are normalised whole.
    row_scales: Vec<[f32; 2]>,
    attention: Attention<'a>,
    cache: &'a Cache,
    shape: PoolShape,
    /// The head's length, with its padding.
    width: usize,
    /// Query heads to a key head.
    group: usize,
    span: usize,
}

struct Unit<'a> {
    sequence: &'a Sequence,
    first_row: usize,
    positions: Range<usize>,
    kv_heads: Range<usize>,
    /// The first pages that the next unit reads, and its first key head.
    next: (&'a [u32], usize),
}

impl Cpu {
    pub(super) fn attention(&mut self, qkv: &Tensor, attention: Attention, cache: &mut Pool, out: &mut Tensor) {
        let (shape, out) = (cache.shape, self.sink(out));
        let columns = attention.columns(shape.kv_heads, shape.head_dim);
        let row_scales = self.row_scales(qkv, attention, &columns);
        let kernels = match shape.operand {
            Operand::Int8 => Kernels::Integers(self.attention_products),
            Operand::Bf16 | Operand::F32 => {
                let has_segments = self.numerics.accumulation() == Accumulation::Fma;
                Kernels::Floats { dot: self.dots.of(shape.operand), has_segments }
            }
        };
        let call = AttentionCall {
            vectors: self.vectors,
            kernels,
            qkv,
            columns,
            row_scales,
            attention,
            cache: cache.data.get(),
            shape,
            width: shape.width(),
            group: attention.heads / shape.kv_heads,
            span: self.order.span,
        };
        // A unit with all of its sequence's rows writes each tile just before it reads it, when it is in the cache.
        let unit_rows = (UNIT_QUERIES / call.group).max(1);
        let pages = call.units(|sequence| (sequence.rows > unit_rows).then_some((PAGE, 1)));
        self.team.for_rows(pages.len(), 4 * PAGE * call.width, |range| {
            with_scratch([2 * call.width], |[scratch]| {
                pages[range]
                    .iter()
                    .for_each(|unit| call.write_cache(unit, unit.kv_heads.start, unit.positions.clone(), scratch));
            });
        });

        let threads = self.team.threads();
        // Key heads are divided only until one span of them is a thread's share of the work.
        let seen =
            attention.batch.sequences.iter().map(|sequence| sequence.end() - attention.first_visible(sequence.start));
        let most_heads = shape.kv_heads.div_ceil((threads * call.span).div_ceil(seen.sum()));
        let units = call.units(|sequence| match unit_rows / sequence.rows {
            0 => Some((unit_rows, 1)),
            heads => Some((sequence.end(), heads.min(most_heads))),
        });
        // A unit of many heads is long, so it takes more of them to keep the threads even.
        let enough = 4 * threads * units[0].kv_heads.len().min(4);
        if threads == 1 || units.len() >= enough || units.iter().all(|unit| call.spans(unit).len() == 1) {
            return self.team.run(units.len(), |unit| call.attend_whole(&units[unit], out));
        }
        let tasks: Vec<_> = units.iter().flat_map(|unit| call.spans(unit).map(move |span| (unit, span))).collect();
        let attend = |task: usize| call.attend_span(tasks[task].0, tasks[task].1);
        let mut results = self.team.map(tasks.len(), call.span * call.width, attend).into_iter();
        let results: Vec<Mutex<Vec<_>>> =
            units.iter().map(|unit| Mutex::new(results.by_ref().take(call.spans(unit).len()).collect())).collect();
        self.team.for_rows(units.len(), 8 * call.queries(&units[0]) * call.width, |range| {
            for unit in range {
                call.merge_spans(&units[unit], &mut results[unit].lock().expect("only this task locks it"), out);
            }
        });
    }
}

impl<'a> AttentionCall<'a> {
    /// Cuts each sequence at the multiples of the positions and of the key heads that `size` gives it, or leaves it out.
    fn units(&self, size: impl Fn(&Sequence) -> Option<(usize, usize)>) -> Vec<Unit<'a>> {
        let (mut units, mut rows) = (Vec::<Unit>::new(), 0);
        for sequence in &self.attention.batch.sequences {
            rows += sequence.rows;
            let Some((size, heads)) = size(sequence) else { continue };
            for kv_head in (0..self.shape.kv_heads).step_by(heads) {
                for piece in sequence.start / size..sequence.end().div_ceil(size) {
                    let positions = sequence.start.max(piece * size)..sequence.end().min((piece + 1) * size);
                    if let Some(previous) = units.last_mut() {
                        previous.next =
                            (&sequence.pages[self.attention.first_visible(positions.start) / PAGE..], kv_head);
                    }
                    let first_row = rows - (sequence.end() - positions.start);
                    let kv_heads = kv_head..self.shape.kv_heads.min(kv_head + heads);
                    units.push(Unit { sequence, first_row, positions, kv_heads, next: (&[], 0) });
                }
            }
        }
        units
    }

    /// The positions that any query of a unit sees.
    fn visible(&self, unit: &Unit) -> Range<usize> {
        self.attention.first_visible(unit.positions.start)..unit.positions.end
    }

    fn spans(&self, unit: &Unit) -> Range<usize> {
        let visible = self.visible(unit);
        visible.start / self.span..visible.end.div_ceil(self.span)
    }

    /// They are numbered by key head, then by row, then by query head.
    fn queries(&self, unit: &Unit) -> usize {
        unit.kv_heads.len() * unit.positions.len() * self.group
    }

    /// Stores the keys and values of some of a unit's positions, whose pages no other task may be using.
    fn write_cache(&self, unit: &Unit, kv_head: usize, positions: Range<usize>, scratch: &mut [f32]) {
        if self.attention.source == KvSource::Cache {
            return;
        }
        let pair = &mut scratch[..2 * self.width];
        for head in [Head::Key, Head::Value] {
            self.prefetch_heads(unit, positions.clone(), head, kv_head..kv_head + 1);
        }
        vectorize!(self.vectors, simd => for position in positions {
            let row = unit.first_row + position - unit.positions.start;
            let (key, value) = pair.split_at_mut(self.width);
            self.prepare_head(simd, row, (Head::Key, kv_head), key);
            self.prepare_head(simd, row, (Head::Value, kv_head), value);
            let keys = self.cache.keys(unit.sequence.pages[position / PAGE], self.attention.layer, kv_head);
            // SAFETY: `Device` has checked that the page is in the cache and that no other sequence has it.
            unsafe {
                match self.kernels {
                    Kernels::Floats { .. } => self.cache.write(simd, keys, position % PAGE, key, value),
                    Kernels::Integers(products) => integer::write(simd, products.depth, (keys, position % PAGE), pair),
                }
            }
        });
    }

    fn attend_whole(&self, unit: &Unit, out: Sink) {
        self.with_workspace(unit, |workspace, [mut span, mut all]| {
            self.load_queries(unit, workspace);
            self.prefetch_output(unit, out);
            let mut spans = self.spans(unit);
            // Merging into an empty partial changes nothing but the sign of a zero, which the last step drops.
            self.run_span(unit, spans.next().expect("a row sees itself"), workspace, &mut all);
            for index in spans {
                self.run_span(unit, index, workspace, &mut span);
                all.merge(self.vectors, &span);
            }
            self.write_output(unit, &mut all, out);
        });
    }

    fn attend_span(&self, unit: &Unit, index: usize) -> Vec<f32> {
        self.with_workspace(unit, |workspace, [mut span, _]| {
            self.load_queries(unit, workspace);
            self.run_span(unit, index, workspace, &mut span);
            span.to_vec()
        })
    }

    fn merge_spans(&self, unit: &Unit, spans: &mut [Vec<f32>], out: Sink) {
        let (first, later) = spans.split_first_mut().expect("a row sees itself");
        let mut all = Partials::new(first, self.queries(unit));
        for span in later {
            all.merge(self.vectors, &Partials::new(span, self.queries(unit)));
        }
        self.write_output(unit, &mut all, out);
    }
}
