//! Reductions of rows, and softmax. A row longer than one block's part takes a second launch to join its parts.

use super::driver::Address;
use super::view::View;
use super::{Cuda, WARP};
use crate::Result;
use crate::numerics::CHUNK;
use crate::ops::{Reduction, Softmax};

#[derive(Clone, Copy)]
#[repr(C)]
struct SumArgs {
    x: View,
    sums: View,
    best: Address,
    divisor: f32,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct BestArgs {
    x: View,
    maxima: View,
    best: Address,
    of_parts: Address,
    parts: usize,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct SoftmaxArgs {
    x: View,
    out: View,
    totals: View,
    best: Address,
    logarithms: u32,
}

/// The working memory for reducing the rows of `x`.
#[derive(Clone, Copy)]
pub struct Reducing {
    x: View,
    parts: usize,
    /// 8 bytes for each part of each row.
    of_parts: Address,
    /// Each row's first key in rank: 64 bits, of which the low 32 are the index.
    pub best: Address,
    /// Each row's sum of exponentials.
    pub totals: View,
}

impl Cuda {
    /// Also returns `extra` bytes of working memory for the caller.
    pub(super) fn reducing(&mut self, x: View, extra: usize) -> Result<(Reducing, Address)> {
        let parts = x.cols.div_ceil(self.kernel("sum_parts")?.columns).max(1);
        let totals = View::plain(x.rows, 1);
        let [of_parts, best, totals_data, extra] =
            self.scratch([2 * View::plain(x.rows, parts).bytes(), 8 * x.rows, totals.bytes(), extra])?;
        Ok((Reducing { x, parts, of_parts, best, totals: totals.at(totals_data) }, extra))
    }

    /// Fills `best` and `totals`.
    pub(super) fn normalisers(&mut self, reducing: Reducing) -> Result<()> {
        self.find_best(reducing, View::default())?;
        self.sum("sum_exponentials", reducing, 1.0, reducing.totals)
    }

    pub(super) fn reduce_rows(&mut self, x: View, reduction: Reduction, out: View) -> Result<()> {
        let (reducing, _) = self.reducing(x, 0)?;
        match reduction {
            Reduction::Sum => self.sum("sum_parts", reducing, 1.0, out),
            Reduction::Mean => self.sum("sum_parts", reducing, x.cols as f32, out),
            Reduction::Max => self.find_best(reducing, out),
        }
    }

    pub(super) fn argmax_rows(&mut self, x: View) -> Result<Vec<usize>> {
        let (reducing, _) = self.reducing(x, 0)?;
        self.find_best(reducing, View::default())?;
        let mut keys = vec![0u64; x.rows];
        self.stream.download(reducing.best, &mut keys)?;
        Ok(keys.into_iter().map(|key| key as u32 as usize).collect())
    }

    pub(super) fn softmax_rows(&mut self, x: View, form: Softmax, out: View) -> Result<()> {
        let (reducing, _) = self.reducing(x, 0)?;
        self.normalisers(reducing)?;
        let Reducing { best, totals, .. } = reducing;
        self.launch_over(
            "softmax",
            out,
            SoftmaxArgs { x, out, totals, best, logarithms: (form == Softmax::Log).into() },
        )
    }

    fn sum(&mut self, kernel: &'static str, reducing: Reducing, divisor: f32, out: View) -> Result<()> {
        let Reducing { x, parts, of_parts, best, .. } = reducing;
        if parts == 1 {
            return self.launch(kernel, x.rows, warp_a_chunk(x), SumArgs { x, sums: out, best, divisor });
        }
        let sums = View::plain(x.rows, parts).at(of_parts);
        self.launch(kernel, x.rows * parts, warp_a_chunk(x), SumArgs { x, sums, best, divisor: 1.0 })?;
        self.launch("join_sums", x.rows, parts.div_ceil(4), SumArgs { x: sums, sums: out, best, divisor })
    }

    fn find_best(&mut self, reducing: Reducing, maxima: View) -> Result<()> {
        let Reducing { x, parts, of_parts, best, .. } = reducing;
        let args = BestArgs { x, maxima, best, of_parts, parts };
        self.launch("best_of_parts", x.rows * parts, warp_a_chunk(x), args)?;
        if parts > 1 { self.launch("join_best", x.rows, parts, args) } else { Ok(()) }
    }
}

/// Threads enough to give each chunk of a row its own warp.
fn warp_a_chunk(x: View) -> usize {
    x.cols.div_ceil(CHUNK) * WARP
}
