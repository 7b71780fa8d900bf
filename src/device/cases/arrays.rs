//! Cases of the ops on another library's arrays, which are laid out in the device's own memory.

use half::{bf16, f16};

use super::random::{Random, Values};
use super::{Case, bits};
use crate::device::arrays::{Array, Axis, DenseAttention, Dtype, Kernels};
use crate::ops::{Reduction, Shape, Softmax, Tensor};
use crate::{Device, Numerics, Result};

const FLOATS: [Dtype; 3] = [Dtype::Bf16, Dtype::F16, Dtype::F32];

/// How an array's elements lie.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Strides {
    Dense,
    /// The last two axes are swapped in memory.
    Transposed,
    /// With a gap before the first element and after each axis, so that no two axes merge.
    Padded,
    /// Every other element.
    Spaced,
    /// Every stride is negative.
    Reversed,
}

impl Strides {
    const ALL: [Self; 5] = [Self::Dense, Self::Transposed, Self::Padded, Self::Spaced, Self::Reversed];

    /// The axes, the place of the first element, and the elements' worth of memory that they lie in.
    fn lay_out(self, shape: &[usize]) -> (Vec<Axis>, usize, usize) {
        let mut fastest_first: Vec<usize> = (0..shape.len()).rev().collect();
        if self == Self::Transposed && shape.len() > 1 {
            fastest_first.swap(0, 1);
        }
        let (mut axes, gap) = (vec![Axis::default(); shape.len()], usize::from(self == Self::Padded));
        let (mut extent, sign) =
            (if self == Self::Spaced { 2 } else { 1 }, if self == Self::Reversed { -1 } else { 1 });
        for axis in fastest_first {
            axes[axis] = Axis { size: shape[axis], stride: sign * extent as isize };
            extent = extent * shape[axis].max(1) + gap;
        }
        (axes, if self == Self::Reversed { extent - 1 } else { gap }, extent)
    }
}

/// An array, and the tensor whose memory holds it.
struct Placed {
    array: Array<'static>,
    memory: Tensor<'static>,
}

#[derive(Clone, Copy, Debug)]
struct Form {
    dtype: Dtype,
    strides: Strides,
    values: Values,
}

impl Form {
    /// Its gaps hold NaN, which no op may read into its result or overwrite.
    fn place(self, device: &mut Device, shape: &[usize], values: &[f32]) -> Result<Placed> {
        let ((axes, first, extent), size) = (self.strides.lay_out(shape), self.dtype.size());
        let mut words = vec![f32::from_bits(u32::MAX); (extent * size).div_ceil(4)];
        for (index, &x) in values.iter().enumerate() {
            let (mut rest, mut place) = (index, first);
            for axis in axes.iter().rev() {
                place = place.wrapping_add_signed((rest % axis.size) as isize * axis.stride);
                rest /= axis.size;
            }
            let element = match self.dtype {
                Dtype::F32 => x.to_bits(),
                Dtype::F16 => f16::from_f32(x).to_bits().into(),
                Dtype::Bf16 => bf16::from_f32(x).to_bits().into(),
                Dtype::Bool => u32::from(x != 0.0),
            };
            bytemuck::cast_slice_mut(&mut words)[place * size..][..size]
                .copy_from_slice(&element.to_le_bytes()[..size]);
        }
        let mut memory = device.tensor(&words, Shape::new(1, words.len()))?;
        let address = device.address(&mut memory)? + first * size;
        // SAFETY: the elements are distinct and inside `memory`, which lives as long and is no other array's.
        #[allow(unsafe_code)]
        let array = unsafe { Array::from_raw(address, self.dtype, axes) };
        Ok(Placed { array, memory })
    }

    fn input(self, device: &mut Device, random: &mut Random, shape: &[usize]) -> Result<Placed> {
        let (rows, cols) = shape.split_at(shape.len() - 1);
        self.place(device, shape, &self.values.draw(random, rows.iter().product(), cols[0]))
    }

    /// Runs `op` on a new result, and returns all the bits of its memory.
    fn output(
        self,
        kernels: &mut Kernels<&mut Device>,
        shape: &[usize],
        op: impl FnOnce(&mut Kernels<&mut Device>, &Array) -> Result<()>,
    ) -> Result<Vec<u32>> {
        let out = self.place(kernels.device(), shape, &[])?;
        op(kernels, &out.array)?;
        bits(kernels.device(), &out.memory)
    }

    fn case(
        self,
        detail: impl std::fmt::Debug,
        run: impl Fn(&mut Kernels<&mut Device>, &mut Random) -> Result<Vec<u32>> + Send + Sync + 'static,
    ) -> Case {
        Case::new("arrays", format!("{detail:?} {self:?}"), move |device, random| {
            run(&mut Kernels::new(device)?, random)
        })
    }
}

pub fn cases(numerics: Numerics) -> Vec<Case> {
    let mut cases = Vec::new();
    for (dtype, strides) in FLOATS.into_iter().flat_map(|dtype| Strides::ALL.map(|strides| (dtype, strides))) {
        let normal = Form { dtype, strides, values: Values::Normal };
        let (special, quick) = (Form { values: Values::Special, ..normal }, strides == Strides::Padded);
        cases.extend([rows(normal, [2, 3, 20]).quick_if(quick), rows(special, [3, 4, 37]), rows(normal, [2, 3, 0])]);
        // Sums of two wide values round to subnormal halves, and a long row is read in pieces.
        cases.extend([rows(Form { values: Values::Wide, ..normal }, [2, 9, 2]), rows(normal, [1, 1, 4100])]);
        if numerics.operands().contains(&dtype.storage().operand()) {
            cases.push(matmuls(normal, &[(3, 20, 18)]).quick_if(quick));
            cases.push(matmuls(normal, &[(0, 5, 7), (2, 5, 0), (1, 1, 1), (13, 70, 300), (1, 33, 256), (2, 1, 17)]));
            // The second of each meets what the first left in the working memory.
            cases.extend(
                [Values::Special, Values::Tiny]
                    .map(|values| matmuls(Form { values, ..normal }, &[(5, 9, 32), (5, 40, 17)])),
            );
            cases.push(attention(normal, &[(3, 18, Mask::Padding)]).quick_if(quick));
            cases.push(attention(
                normal,
                &[(3, 0, Mask::None), (6, 70, Mask::None), (35, 35, Mask::Padding), (1, 530, Mask::Padding)],
            ));
            cases.push(attention(special, &[(20, 20, Mask::Window), (2, 3, Mask::None)]));
        }
    }
    cases
}

/// Each op that takes no dot product, along more than one choice of axes.
fn rows(form: Form, shape: [usize; 3]) -> Case {
    form.case(("rows", shape), move |kernels, random| {
        let x = form.input(kernels.device(), random, &shape)?;
        let row = Form { values: Values::Normal, ..form };
        let (gain, bias) =
            (row.input(kernels.device(), random, &shape[2..])?, row.input(kernels.device(), random, &shape[2..])?);
        let (x, gain, bias) = (&x.array, &gain.array, Some(&bias.array));
        let results = [
            form.output(kernels, &shape[..2], |kernels, out| kernels.reduce(x, &[2], Reduction::Sum, out))?,
            form.output(kernels, &shape[1..2], |kernels, out| kernels.reduce(x, &[0, 2], Reduction::Max, out))?,
            form.output(kernels, &shape, |kernels, out| kernels.softmax(x, &[2], Softmax::Probabilities, out))?,
            form.output(kernels, &shape, |kernels, out| kernels.norm(x, gain, bias, 1e-5, out))?,
        ];
        Ok(results.concat())
    })
}

/// For each (rows, outputs, inputs), two items times a matrix for each, and then times one matrix with a bias.
fn matmuls(form: Form, sizes: &'static [(usize, usize, usize)]) -> Case {
    form.case(("matmul", sizes), move |kernels, random| {
        let mut all_bits = Vec::new();
        for &(rows, outputs, inputs) in sizes {
            let mut input = |shape: &[usize]| form.input(kernels.device(), random, shape);
            let (x, each) = (input(&[2, rows, inputs])?, input(&[2, inputs, outputs])?);
            let (shared, bias) = (input(&[outputs, inputs])?, input(&[outputs])?);
            let (x, shape, transposed) = (&x.array, [2, rows, outputs], shared.array.clone().transposed());
            // Rounding to 16 bits would hide small errors, so the first result is f32.
            let wide = Form { dtype: Dtype::F32, ..form };
            all_bits.extend(wide.output(kernels, &shape, |kernels, out| kernels.matmul(x, &each.array, None, out))?);
            let biased = |kernels: &mut Kernels<&mut Device>, out: &Array| {
                kernels.matmul(x, &transposed, Some(&bias.array), out)
            };
            all_bits.extend(form.output(kernels, &shape, biased)?);
        }
        Ok(all_bits)
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Mask {
    None,
    /// Causal, with the second item's first keys hidden, so that its first queries may see none.
    Padding,
    Window,
}

impl Mask {
    /// Whether a query at `position` sees a key.
    fn shows(self, item: usize, position: usize, key: usize) -> bool {
        match self {
            Self::None => true,
            Self::Padding => (5 * item..=position).contains(&key),
            Self::Window => (position.saturating_sub(3)..=position).contains(&key),
        }
    }
}

/// For each (queries, keys, mask), two items with two query heads to each of two key heads.
fn attention(form: Form, sizes: &'static [(usize, usize, Mask)]) -> Case {
    const HEAD_DIM: usize = 24;
    form.case(("attention", sizes), move |kernels, random| {
        let mut all_bits = Vec::new();
        for &(queries, keys, mask) in sizes {
            let (shape, kv_shape) = ([2, 4, queries, HEAD_DIM], [2, 2, keys, HEAD_DIM]);
            let mut input = |shape: &[usize]| form.input(kernels.device(), random, shape);
            let (query, key, value) = (input(&shape)?, input(&kv_shape)?, input(&kv_shape)?);
            let shows = |index: usize| {
                let (item, query, key) = (index / keys / queries, index / keys % queries, index % keys);
                f32::from(mask.shows(item, (keys + query).saturating_sub(queries), key))
            };
            let shown: Vec<f32> = (0..2 * queries * keys).map(shows).collect();
            let shown = Form { dtype: Dtype::Bool, ..form }.place(kernels.device(), &[2, 1, queries, keys], &shown)?;
            let (query, key, value) = (&query.array, &key.array, &value.array);
            let mask = (mask != Mask::None).then_some(&shown.array);
            let call = DenseAttention { query, key, value, mask, causal: false, scale: None };
            let wide = Form { dtype: Dtype::F32, ..form };
            all_bits.extend(wide.output(kernels, &shape, |kernels, out| kernels.attention(call, out))?);
        }
        Ok(all_bits)
    })
}
