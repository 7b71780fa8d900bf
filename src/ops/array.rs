//! Strided arrays in another library's memory.

use std::fmt;
use std::marker::PhantomData;

use super::{Elements, Storage};

/// The type of an [`Array`]'s elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Dtype {
    /// Single floats.
    F32,
    /// IEEE half floats.
    F16,
    /// Brain floats.
    Bf16,
    /// One byte, which is false if 0. Only masks have this type.
    Bool,
}

impl Dtype {
    /// The bytes of an element.
    #[inline]
    pub fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
            Self::Bool => 1,
        }
    }

    /// The narrowest storage that holds such elements exactly.
    #[inline]
    pub(crate) fn storage(self) -> Storage {
        match self {
            Self::Bf16 => Storage::Bf16,
            Self::F32 | Self::F16 | Self::Bool => Storage::F32,
        }
    }
}

/// One dimension of an [`Array`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Axis {
    /// Its length.
    pub size: usize,
    /// Elements from one index to the next. It may be 0 or negative.
    pub stride: isize,
}

/// An array of any rank and any strides, such as NumPy and PyTorch have.
#[derive(Clone, Debug)]
pub struct Array<'a> {
    pub(crate) address: usize,
    pub(crate) dtype: Dtype,
    pub(crate) axes: Vec<Axis>,
    borrow: PhantomData<&'a [u8]>,
}

impl Array<'_> {
    /// The array whose first element is at `address`.
    ///
    /// # Safety
    /// While it lives, every element must be aligned and readable by the device that it is given to, and nothing else
    /// may write one during an op. As a result, its elements must be writable, distinct and part of no input. Memory
    /// between the elements is never touched or borrowed.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(address: usize, dtype: Dtype, axes: Vec<Axis>) -> Self {
        Self { address, dtype, axes, borrow: PhantomData }
    }

    /// The length of each axis.
    pub fn shape(&self) -> Vec<usize> {
        self.axes.iter().map(|axis| axis.size).collect()
    }

    /// Its floats, if they lie row by row with no gap.
    ///
    /// # Safety
    /// It must be in host memory, which nothing writes while the result lives.
    #[allow(unsafe_code)]
    pub unsafe fn elements(&self) -> Option<Elements<'_>> {
        let follows =
            |len: usize, axis: &Axis| (axis.size == 1 || axis.stride == len as isize).then(|| len * axis.size);
        let len = self.axes.iter().rev().try_fold(1, follows)?;
        // An empty array may have no memory.
        let start = if len == 0 { align_of::<f32>() } else { self.address };
        // SAFETY: these are exactly its elements, which are aligned and readable.
        let bytes = unsafe { std::slice::from_raw_parts(start as *const u8, len * self.dtype.size()) };
        match self.dtype {
            Dtype::F32 => Some(Elements::F32(bytemuck::cast_slice(bytes))),
            Dtype::F16 => Some(Elements::F16(bytemuck::cast_slice(bytes))),
            Dtype::Bf16 => Some(Elements::Bf16(bytemuck::cast_slice(bytes))),
            Dtype::Bool => None,
        }
    }

    /// The same elements with the order of the axes reversed.
    #[must_use]
    pub fn transposed(mut self) -> Self {
        self.axes.reverse();
        self
    }

    /// The array stretched to `shape` by NumPy's rule, if that is possible.
    pub(crate) fn broadcast(&self, shape: &[usize]) -> Option<Self> {
        let missing = std::iter::repeat_n(Axis { size: 1, stride: 0 }, shape.len().checked_sub(self.axes.len())?);
        let stretch = |(axis, &size): (Axis, &usize)| match axis.size {
            own if own == size => Some(axis),
            1 => Some(Axis { size, stride: 0 }),
            _ => None,
        };
        let axes = missing.chain(self.axes.iter().copied()).zip(shape).map(stretch).collect::<Option<_>>()?;
        Some(Self { axes, ..*self })
    }
}

impl fmt::Display for Array<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.shape())
    }
}

/// Calls a function once on each of up to so many threads, and returns when all have finished.
pub type Parallel = fn(usize, &(dyn Fn() + Sync));
