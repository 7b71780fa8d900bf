//! The ops on another library's arrays, of any rank and strides, in f32, f16 or bf16. The Python package is built on
//! this.
//!
//! It has no arithmetic of its own: each op views its arrays as matrices, calls [`Device`]'s op, and rounds the result
//! once. Contiguous f32 arrays are read and written in place; others pass through working memory that is kept between
//! calls. Nothing that an array held is kept.
//!
//! ```
//! use samebits::device::arrays::{Array, Axis, Dtype, Kernels};
//! use samebits::ops::Reduction;
//!
//! let (x, mut sums) = ([1.0f32, 2.0, 3.0, 4.0], [0.0f32; 2]);
//! let [rows, cols] = [2, 1].map(|stride| Axis { size: 2, stride });
//! // SAFETY: the axes stay inside the two arrays, which outlive the call.
//! let x = unsafe { Array::from_raw(x.as_ptr() as usize, Dtype::F32, vec![rows, cols]) };
//! let out = unsafe { Array::from_raw(sums.as_mut_ptr() as usize, Dtype::F32, vec![cols]) };
//! Kernels::new(samebits::Device::cpu()?)?.reduce(&x, &[0], Reduction::Sum, &out)?;
//! assert_eq!(sums, [4.0, 6.0]);
//! # Ok::<(), samebits::Error>(())
//! ```

mod attention;
mod mask;
mod matmul;
mod rows;
#[cfg(feature = "engine")]
mod tensors;

use std::borrow::BorrowMut;

pub use attention::DenseAttention;
pub use matmul::product_shape;
#[cfg(feature = "engine")]
pub use tensors::WeightArrays;

use super::Device;
use super::check::require;
use crate::Result;
pub use crate::ops::array::{Array, Axis, Dtype, Parallel};
use crate::ops::strided::Strided;
use crate::ops::{Batch, Format, KvCache, Shape, Tensor};

/// Working memory for more elements than this is given back after each call.
const KEPT_ELEMENTS: usize = 1 << 24;

/// A device, owned or borrowed, with the working memory for its ops on arrays.
pub struct Kernels<D = Device> {
    device: D,
    spare: [Option<Tensor<'static>>; 4],
    cache: Option<KvCache>,
    batch: Batch,
}

/// What a piece of working memory is for.
#[derive(Clone, Copy)]
enum Role {
    Input,
    Gain,
    Bias,
    Output,
}

/// A tensor that stands for an array during one call.
struct Staged {
    tensor: Tensor<'static>,
    /// Absent if the tensor is the array's own memory.
    role: Option<Role>,
}

impl<D: BorrowMut<Device>> Kernels<D> {
    /// It has no working memory until an op needs some.
    pub fn new(device: D) -> Result<Self> {
        Ok(Self { device, spare: Default::default(), cache: None, batch: Batch::default() })
    }

    /// The device, whose threads can be set.
    pub fn device(&mut self) -> &mut Device {
        self.device.borrow_mut()
    }

    /// Makes a CPU work on the host program's own threads, which would otherwise compete with ours as they spin.
    pub fn use_threads(&mut self, threads: usize, parallel: Parallel) {
        self.device().use_threads(threads, parallel);
    }

    /// Makes a GPU queue `ops` on the stream with this handle. It doesn't wait for them.
    ///
    /// # Safety
    /// The handle must be a live `CUstream` of the GPU's primary context, or that of a default stream.
    #[allow(unsafe_code)]
    pub unsafe fn on_stream<T>(&mut self, stream: usize, ops: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        self.device().use_stream(Some(stream))?;
        let result = ops(self);
        self.device().use_stream(None).and(result)
    }

    /// The array's own memory if it has the format, or else working memory.
    fn stage(&mut self, array: &Strided, format: Format, role: Role) -> Result<Staged> {
        if format == Format::Plain
            && let Some(tensor) = self.device().borrow_array(array, matches!(role, Role::Output))?
        {
            return Ok(Staged { tensor, role: None });
        }
        let spare = self.spare[role as usize].take();
        Ok(Staged { tensor: self.device().recycle(spare, array.shape(), format)?, role: Some(role) })
    }

    fn release(&mut self, Staged { tensor, role }: Staged) {
        if let Some(role) = role.filter(|_| tensor.shape.elements() <= KEPT_ELEMENTS) {
            self.spare[role as usize] = Some(tensor);
        }
    }

    /// Calls `op` with a tensor that holds the array's values.
    fn read<T>(
        &mut self,
        array: &Strided,
        (role, format): (Role, Format),
        op: impl FnOnce(&mut Self, &Tensor) -> Result<T>,
    ) -> Result<T> {
        let mut staged = self.stage(array, format, role)?;
        if staged.role.is_some() {
            self.device().import(array, &mut staged.tensor)?;
        }
        let result = op(self, &staged.tensor);
        self.release(staged);
        result
    }

    /// [`read`](Self::read) of a plain row that may be absent.
    fn read_bias(
        &mut self,
        bias: Option<&Array>,
        op: impl FnOnce(&mut Self, Option<&Tensor>) -> Result<()>,
    ) -> Result<()> {
        let Some(bias) = bias else { return op(self, None) };
        self.read(&bias.rows_of(bias.axes.len())?, (Role::Bias, Format::Plain), |kernels, bias| op(kernels, Some(bias)))
    }

    /// Calls `op` on `x` and on a plain tensor whose values then go to `out`, unless that is empty.
    fn map(
        &mut self,
        (x, format): (&Strided, Format),
        out: &Strided,
        op: impl FnOnce(&mut Self, &Tensor, &mut Tensor) -> Result<()>,
    ) -> Result<()> {
        if out.shape().elements() == 0 {
            return Ok(());
        }
        let mut staged = self.stage(out, Format::Plain, Role::Output)?;
        self.read(x, (Role::Input, format), |kernels, x| op(kernels, x, &mut staged.tensor))?;
        if staged.role.is_some() {
            self.device().export(&staged.tensor, out)?;
        }
        self.release(staged);
        Ok(())
    }
}

/// The rows of `shape` that keep working memory within its bound, but at least `least`.
fn rows_at_once(shape: Shape, least: usize) -> usize {
    (KEPT_ELEMENTS / 4 / shape.cols.max(1)).max(least)
}

fn require_floats<'a>(op: &'static str, arrays: impl IntoIterator<Item = &'a Array<'a>>) -> Result<()> {
    require(op, arrays.into_iter().all(|array| array.dtype != Dtype::Bool), || "it takes floats, not booleans".into())
}

fn require_result(op: &'static str, out: &Array, shape: &[usize]) -> Result<()> {
    require_floats(op, [out])?;
    require(op, out.shape() == shape, || format!("the result must be {shape:?}, not {out}"))
}
