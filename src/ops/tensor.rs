//! Two-dimensional arrays on a device.

use std::fmt;

use super::Opaque;
use crate::numerics::Operand;
use crate::numerics::integer::Grouping;
use crate::{Error, Result};

/// The size of a row-major matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shape {
    /// Rows. In a model there is one for each token of the batch.
    pub rows: usize,
    /// Elements in a row.
    pub cols: usize,
}

impl Shape {
    /// `rows` by `cols`.
    pub fn new(rows: usize, cols: usize) -> Self {
        Self { rows, cols }
    }

    /// The number of elements, or `usize::MAX` if that overflows.
    pub fn elements(self) -> usize {
        self.rows.saturating_mul(self.cols)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{} x {}]", self.rows, self.cols)
    }
}

/// How a tensor holds its values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// Dense row-major f32.
    Plain,
    /// The left side of a matmul of floats, in a layout of the back end's choice. An op that writes to such a tensor rounds its
    /// results with [`Operand::round`].
    Operand(Operand),
    /// The left side of an integer matmul. An op that writes to such a tensor quantises each row of its results, as
    /// [`Quantised::new`](crate::numerics::integer::Quantised::new) does.
    Quantised(Grouping),
}

/// The input of weights that were floats and are stored as this operand.
impl From<Operand> for Format {
    fn from(operand: Operand) -> Self {
        match operand {
            Operand::Bf16 | Operand::F32 => Self::Operand(operand),
            Operand::Int8 => Self::Quantised(Grouping::Rotated),
        }
    }
}

impl Format {
    /// The value that a tensor of this format holds once `x` is written to it, before any quantising.
    pub(crate) fn round(self, x: f32) -> f32 {
        match self {
            Self::Plain | Self::Quantised(_) => Operand::F32.round(x),
            Self::Operand(operand) => operand.round(x),
        }
    }
}

/// Where a tensor's values are.
pub(crate) enum Data<'a> {
    Borrowed(&'a [f32]),
    BorrowedMut(&'a mut [f32]),
    /// Host memory. The values begin at `start`, on a cache line.
    Host {
        values: Vec<f32>,
        start: usize,
    },
    /// Memory that only its back end can read.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only a GPU has any"))]
    Device(Opaque),
}

impl Data<'_> {
    /// `len` zeros in host memory.
    pub fn zeroed(len: usize) -> Result<Self> {
        const LINE: usize = 16;
        let values: Vec<f32> = bytemuck::try_zeroed_vec(len.saturating_add(LINE))
            .map_err(|()| Error::OutOfMemory { what: "a tensor", bytes: len.saturating_mul(4) })?;
        let start = values.as_ptr().align_offset(LINE * 4);
        Ok(Self::Host { values, start })
    }
}

/// A matrix on a [`Device`](crate::Device). It may borrow a slice, when the device is a CPU.
pub struct Tensor<'a> {
    pub(crate) shape: Shape,
    /// The rows that were allocated; `shape.rows` may be fewer.
    pub(crate) capacity: usize,
    pub(crate) format: Format,
    pub(crate) data: Data<'a>,
    pub(crate) device: u64,
}

impl Tensor<'_> {
    /// The rows in use, and the columns.
    pub fn shape(&self) -> Shape {
        self.shape
    }

    /// How the values are held.
    pub fn format(&self) -> Format {
        self.format
    }

    /// The most rows that [`set_rows`](Self::set_rows) accepts.
    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// Uses only the first `rows` rows, so that one allocation serves batches of every size.
    pub fn set_rows(&mut self, rows: usize) -> Result<()> {
        if rows > self.capacity {
            let problem = format!("{rows} rows don't fit {}", Shape::new(self.capacity, self.shape.cols));
            return Err(Error::Shape { op: "set_rows", problem });
        }
        self.shape.rows = rows;
        Ok(())
    }

    /// All the memory of a tensor on the host, unused rows included.
    #[inline]
    pub(crate) fn host(&self) -> &[f32] {
        match &self.data {
            Data::Borrowed(values) => values,
            Data::BorrowedMut(values) => values,
            Data::Host { values, start } => &values[*start..],
            Data::Device(_) => unreachable!("a back end is given only its own tensors"),
        }
    }

    pub(crate) fn host_mut(&mut self) -> &mut [f32] {
        match &mut self.data {
            Data::BorrowedMut(values) => values,
            Data::Host { values, start } => &mut values[*start..],
            Data::Borrowed(_) | Data::Device(_) => unreachable!("a back end writes only to its own, mutable tensors"),
        }
    }

    /// One row of a row-major tensor on the host.
    #[inline]
    pub(crate) fn row(&self, row: usize) -> &[f32] {
        &self.host()[row * self.shape.cols..][..self.shape.cols]
    }
}

/// Token ids, positions or row numbers on a device. [`Device::set_indices`](crate::Device::set_indices) fills it.
#[derive(Default)]
pub struct Indices {
    pub(crate) values: Vec<u32>,
    /// The back end's copy, if it needs one. It is kept from one filling to the next.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code, reason = "only a GPU needs one"))]
    pub(crate) data: Option<Opaque>,
    pub(crate) device: u64,
}
