//! Packing a checkpoint's weights for a device.

use std::collections::HashSet;
use std::fs;
use std::ops::Index;

use bytemuck::Pod;
use rayon::prelude::*;

use super::program::Program;
use crate::checkpoint::description::{Layout, MatrixSpec, VectorForm, VectorSpec};
use crate::checkpoint::{Checkpoint, Tensors};
use crate::cpu::DefaultFloats;
use crate::numerics::math;
use crate::ops::{Elements, Matrix, Shape, Tensor, Weights, WeightsSource};
use crate::{Device, Error, Numerics, Result};

/// The weights on a device, in the order of the program's lists.
pub(super) struct Packed {
    pub matrices: Present<Weights>,
    pub vectors: Present<Tensor<'static>>,
}

/// A list with gaps for the weights that are on other devices.
pub(super) struct Present<T>(pub Vec<Option<T>>);

impl<T> Index<usize> for Present<T> {
    type Output = T;

    fn index(&self, id: usize) -> &T {
        self.0[id].as_ref().expect("a device has the weights of its instructions")
    }
}

/// Refuses a model that the profile can't multiply with.
pub(super) fn check_storage(checkpoint: &Checkpoint, program: &Program, numerics: Numerics) -> Result<()> {
    for matrix in &program.matrices {
        let unsuitable = |error| Error::Model(format!("{}: {error}", checkpoint.name()));
        matrix.storage.input_format(numerics).map_err(unsuitable)?;
    }
    Ok(())
}

/// Packs the weights that have these `names`.
pub(super) fn pack(
    program: &Program,
    tensors: &Tensors,
    names: &HashSet<String>,
    device: &mut Device,
) -> Result<Packed> {
    let matrix = |matrix: &MatrixSpec| names.contains(matrix.name()).then(|| pack_matrix(matrix, tensors, device));
    let matrices = program.matrices.iter().map(matrix).map(Option::transpose).collect::<Result<_>>()?;
    let vector = |vector: &VectorSpec| names.contains(&vector.name).then(|| pack_vector(vector, tensors, device));
    let vectors = program.vectors.iter().map(vector).map(Option::transpose).collect::<Result<_>>()?;
    Ok(Packed { matrices: Present(matrices), vectors: Present(vectors) })
}

/// Gives the weights that a device has new numbers, apart from matrices that the program stores in another way.
pub(super) fn refill(program: &Program, tensors: &Tensors, packed: &mut Packed, device: &mut Device) -> Result<()> {
    for (matrix, weights) in program.matrices.iter().zip(&mut packed.matrices.0) {
        if let Some(weights) = weights.as_mut().filter(|weights| weights.storage() == matrix.storage) {
            with_source(matrix, tensors, &mut |source| device.refill(weights, source))?;
        }
    }
    for (vector, tensor) in program.vectors.iter().zip(&mut packed.vectors.0) {
        if let Some(tensor) = tensor {
            device.upload(&values_as_used(vector, tensors.widened(&vector.name)?), tensor)?;
        }
    }
    Ok(())
}

/// The bytes that a device can still give to weights, or `usize::MAX` if that isn't known.
pub(super) fn free_memory(device: &Device) -> Result<usize> {
    Ok(device.free_memory()?.or_else(free_host_memory).unwrap_or(usize::MAX))
}

/// What Linux says is available, within a container's limit and `ulimit -v`. Other systems don't refuse a model ahead of time.
pub(super) fn free_host_memory() -> Option<usize> {
    let info = fs::read_to_string("/proc/meminfo").ok()?;
    let kib = info.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?.trim().strip_suffix(" kB")?;
    let limits = ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"];
    let limits = limits.into_iter().filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    let own = fs::read_to_string("/proc/self/limits").unwrap_or_default();
    let address_space =
        own.lines().find_map(|line| line.strip_prefix("Max address space")?.split_whitespace().next()?.parse().ok());
    limits.chain(address_space).chain([kib.parse::<usize>().ok()? * 1024]).min()
}

pub(super) fn pack_matrix(matrix: &MatrixSpec, tensors: &Tensors, device: &mut Device) -> Result<Weights> {
    with_source(matrix, tensors, &mut |source| device.weights(source))
}

/// Shows `pack` the numbers of a matrix.
fn with_source<T>(
    matrix: &MatrixSpec,
    tensors: &Tensors,
    pack: &mut dyn FnMut(&WeightsSource) -> Result<T>,
) -> Result<T> {
    let views = matrix.parts.iter().map(|part| tensors.view(&matrix.weight_of(part))).collect::<Result<Vec<_>>>()?;
    let mut bias = Vec::new();
    if matrix.bias {
        for name in matrix.parts.iter().map(|part| matrix.bias_of(part)) {
            bias.extend(tensors.widened(&name)?);
        }
    }

    let row_order = matrix.stored_rows();
    if let Some(order) = row_order.as_ref().filter(|_| matrix.bias) {
        bias = order.iter().map(|&row| bias[row as usize]).collect();
    }
    let scales =
        (matrix.layout == Layout::Mxfp4Experts).then(|| tensors.view(&matrix.parts[0].scales())).transpose()?;

    let mut copies = vec![Vec::new(); views.len()];
    let mut parts = Vec::new();
    for ((part, view), copy) in matrix.parts.iter().zip(&views).zip(&mut copies) {
        let stored = matrix.stored_shape(part);
        let mxfp4 = |scales| Elements::Mxfp4 { codes: view.bytes(), scales };
        let elements = match scales.as_ref().map_or_else(|| view.elements(), |scales| mxfp4(scales.bytes())) {
            elements if !matrix.transposed => elements,
            Elements::Bf16(values) => Elements::Bf16(transpose(values, stored, copy)),
            Elements::F16(values) => Elements::F16(transpose(values, stored, copy)),
            Elements::F32(values) => Elements::F32(transpose(values, stored, copy)),
            Elements::Blocks(..) | Elements::Mxfp4 { .. } => unreachable!("only floats are stored transposed"),
        };
        parts.push(Matrix { elements, shape: Shape::new(part.outputs, matrix.inputs) });
    }
    pack(&WeightsSource {
        bias: matrix.bias.then_some(&bias),
        groups: matrix.groups,
        gated: matrix.gated,
        row_order: row_order.as_deref(),
        ..WeightsSource::stored_as(matrix.storage, &parts)
    })
}

fn pack_vector(vector: &VectorSpec, tensors: &Tensors, device: &mut Device) -> Result<Tensor<'static>> {
    let values = values_as_used(vector, tensors.widened(&vector.name)?);
    device.tensor(&values, Shape::new(1, vector.len))
}

/// The numbers that an op takes for a vector whose tensor holds `stored`.
pub(super) fn values_as_used(vector: &VectorSpec, stored: Vec<f32>) -> Vec<f32> {
    let _floats = DefaultFloats::enter();
    let mut values = match vector.form {
        VectorForm::AsUsed => stored,
        VectorForm::LogOfNegated => stored.into_iter().map(|x| -math::exp(x)).collect(),
        VectorForm::ByChannel { taps } => {
            (0..taps).flat_map(|tap| stored[tap..].iter().step_by(taps)).copied().collect()
        }
    };
    if vector.plus_one {
        values.iter_mut().for_each(|value| *value += 1.0);
    }
    values
}

/// Writes the transpose of each matrix of `values` into `memory`, a strip of columns at a time so that whole cache
/// lines are used.
fn transpose<'a, T: Pod + Send + Sync>(values: &[T], shape: Shape, memory: &'a mut Vec<u32>) -> &'a [T] {
    const STRIP: usize = 16;
    *memory = vec![0; size_of_val(values).div_ceil(4)];
    let out = &mut bytemuck::cast_slice_mut(memory)[..values.len()];
    for (values, out) in values.chunks_exact(shape.elements()).zip(out.chunks_exact_mut(shape.elements())) {
        out.par_chunks_mut(STRIP * shape.rows).enumerate().for_each(|(strip, out): (_, &mut [T])| {
            for (row, values) in values.chunks_exact(shape.cols).enumerate() {
                for (out, &value) in out.chunks_exact_mut(shape.rows).zip(&values[strip * STRIP..]) {
                    out[row] = value;
                }
            }
        });
    }
    out
}
