//! What a trainer needs besides: whole arrays to and from tensors and packed weights, and an activation alone.

use std::borrow::BorrowMut;

use super::{Array, Kernels, Role, require, require_floats};
use crate::ops::{Format, Matrix, Tensor, Weights, WeightsSource};
use crate::{Device, Result};

/// The weights of a matmul, in the device's own memory.
pub struct WeightArrays<'a> {
    /// A dense matrix with a row for each output of each group, of the type that it is to be kept in.
    pub rows: Array<'a>,
    /// One number for each of those rows.
    pub bias: Option<Array<'a>>,
}

impl<D: BorrowMut<Device>> Kernels<D> {
    /// Copies the rows of an array of floats, from `first` on, into those in use of a tensor of any format.
    pub(crate) fn import(&mut self, from: &Array, first: usize, to: &mut Tensor) -> Result<()> {
        require_floats("import", [from])?;
        let (matrix, rows) = (from.rows_of(from.axes.len().min(1))?, first..first + to.shape.rows);
        require("import", rows.end <= matrix.shape().rows, || format!("{from} doesn't have the rows {rows:?}"))?;
        self.device().import(&matrix.slice(rows), to)
    }

    /// Rounds a tensor of any format into a matrix.
    pub(crate) fn export(&mut self, from: &Tensor, to: &Array) -> Result<()> {
        let to = to.rows_of(to.axes.len().min(1))?;
        if from.format == Format::Plain {
            return self.device().export(from, &to);
        }
        let mut plain = self.stage(&to, Format::Plain, Role::Output)?;
        self.device().copy_rows(from, None, &mut plain.tensor)?;
        if plain.role.is_some() {
            self.device().export(&plain.tensor, &to)?;
        }
        self.release(plain);
        Ok(())
    }

    /// SiLU(gate) * up, for matrices.
    pub fn swiglu(&mut self, gate: &Array, up: &Array, out: &Array) -> Result<()> {
        require_floats("swiglu", [gate, up, out])?;
        let [gate, up, out] = [gate, up, out].map(|array| array.rows_of(array.axes.len().min(1)));
        self.read(&up?, (Role::Gain, Format::Plain), |kernels, up| {
            kernels.map((&gate?, Format::Plain), &out?, |kernels, gate, out| kernels.device().swiglu(gate, up, out))
        })
    }

    /// Every element of an array of floats, on the host.
    pub(crate) fn download(&mut self, array: &Array) -> Result<Vec<f32>> {
        require_floats("download", [array])?;
        self.read(&array.rows_of(array.axes.len())?, (Role::Bias, Format::Plain), |kernels, x| {
            kernels.device().to_vec(x)
        })
    }

    /// Packs weights, in the memory of `spare` if there is one. It must then have been packed from the same shape.
    pub(crate) fn pack(
        &mut self,
        WeightArrays { rows, bias }: &WeightArrays,
        (groups, gated): (usize, bool),
        spare: Option<Weights>,
    ) -> Result<Weights> {
        require_floats("weights", [rows])?;
        require("weights", rows.axes.len() == 2, || format!("{rows} is not a matrix"))?;
        let bias = bias.as_ref().map(|bias| self.download(bias)).transpose()?;
        let (device, strided) = (self.device(), rows.rows_of(1)?);
        let (shape, storage, on_host) = (strided.shape(), rows.dtype.storage(), device.is_cpu());
        let is_dense = rows.axes[0].stride == shape.cols as isize && rows.axes[1].stride == 1;
        require("weights", is_dense && shape.elements() > 0, || format!("{rows} must be dense, and not empty"))?;
        // SAFETY: a CPU's arrays are in host memory, and this one has no gaps. Of a GPU's, the slice is empty.
        #[allow(unsafe_code)]
        let elements = unsafe { rows.dtype.slice(rows.address, if on_host { shape.elements() } else { 0 }) };
        let parts = [Matrix { elements, shape }];
        let source =
            WeightsSource { bias: bias.as_deref(), groups, gated, ..WeightsSource::stored_as(storage, &parts) };
        match spare {
            Some(mut spare) if on_host => device.refill(&mut spare, &source).map(|()| spare),
            None if on_host => device.weights(&source),
            spare => device.pack_strided(&strided, &source, spare),
        }
    }
}
