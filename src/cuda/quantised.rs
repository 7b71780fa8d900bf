//! Writing and reading quantised tensors, whose layout `kernels/quantise.cuh` describes.

use super::Cuda;
use super::driver::Address;
use super::view::View;
use crate::Result;
use crate::numerics::SEGMENT;
use crate::numerics::integer::{BLOCK, Grouping, Quantised};

impl Cuda {
    /// Runs an op whose kernels can write only floats. If `out` is quantised, the op gets a plain tensor in its place,
    /// which one more launch then quantises.
    pub(super) fn writing(&mut self, out: View, op: impl FnOnce(&mut Self, View) -> Result<()>) -> Result<()> {
        if out.grouping().is_none() {
            return op(self, out);
        }
        let plain = View::plain(out.rows, out.cols);
        let plain = plain.at(self.unquantised.reserve(&self.context, plain.bytes(), "the GPU's working memory")?);
        op(self, plain)?;
        self.copy(plain, Address::default(), out)
    }

    /// The values that a quantised tensor stands for.
    pub(super) fn restore(&mut self, x: View, grouping: Grouping, out: &mut [f32]) -> Result<()> {
        let mut words = vec![0.0f32; x.rows * x.stride];
        self.stream.download(x.data, &mut words)?;
        let (padded, integer_words) = (x.cols.next_multiple_of(BLOCK), x.cols.next_multiple_of(SEGMENT) / 4);
        for (out, row) in out.chunks_mut(x.cols.max(1)).zip(words.chunks(x.stride.max(1))) {
            let (integers, scales) = row.split_at(integer_words);
            let scales = scales[..padded / BLOCK].iter().step_by(grouping.width() / BLOCK).copied().collect();
            let quantised = Quantised { integers: bytemuck::cast_slice(integers)[..padded].to_vec(), scales };
            out.copy_from_slice(&quantised.restore(grouping, x.cols));
        }
        Ok(())
    }
}
