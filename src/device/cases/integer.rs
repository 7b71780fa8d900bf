//! Cases of quantised tensors and weights: the `int8` profile, each type of GGUF, and MXFP4 in the other profiles.

use half::{bf16, f16};

use super::random::{Random, Values};
use super::{Case, bits, output, tensor};
use crate::device::unique_id;
use crate::numerics::integer::Grouping;
use crate::numerics::{Numerics, SEGMENT};
use crate::ops::BlockType::{self, *};
use crate::ops::{Elements, Epilogue, Format, Indices, Matrix, Norm, Shape, Storage, Weights, WeightsSource};
use crate::{Device, Result};

/// Rows, outputs and inputs. Together they have each length of a last segment, and each height of a tile.
const SIZES: [(usize, usize, usize); 20] = [
    (0, 5, 7),
    (2, 0, 7),
    (2, 5, 0),
    (1, 1, 1),
    (1, 33, 4500),
    (2, 31, 255),
    (3, 32, 256),
    (4, 65, 257),
    (5, 259, 96),
    (6, 17, 576),
    (7, 96, 960),
    (8, 16, 2200),
    (9, 130, 17),
    (10, 48, 384),
    (11, 20, 224),
    (12, 520, 40),
    (17, 129, 270),
    (65, 33, 1290),
    (130, 140, 280),
    (270, 270, 70),
];

/// What one part of a stack holds.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Bf16,
    F16,
    F32,
    Blocks(BlockType),
    /// MXFP4 as safetensors have it.
    Split,
}

/// The numbers of one part, as bytes that start on a word.
struct Part {
    kind: Kind,
    shape: Shape,
    words: Vec<u32>,
    len: usize,
}

impl Part {
    fn draw(kind: Kind, shape: Shape, values: Values, random: &mut Random) -> Self {
        let mut floats = || values.draw(random, shape.rows, shape.cols).into_iter();
        let bytes: Vec<u8> = match kind {
            Kind::Bf16 => floats().flat_map(|x| bf16::from_f32(x).to_le_bytes()).collect(),
            Kind::F16 => floats().flat_map(|x| f16::from_f32(x).to_le_bytes()).collect(),
            Kind::F32 => floats().flat_map(f32::to_le_bytes).collect(),
            Kind::Blocks(kind) => blocks(kind, shape, values, random),
            Kind::Split => {
                let blocks = blocks(Mxfp4, shape, values, random);
                let codes = blocks.chunks(Mxfp4.bytes()).flat_map(|block| &block[1..]);
                codes.chain(blocks.iter().step_by(Mxfp4.bytes())).copied().collect()
            }
        };
        let mut words = vec![0; bytes.len().div_ceil(4)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(&bytes);
        Self { kind, shape, words, len: bytes.len() }
    }

    fn matrix(&self) -> Matrix<'_> {
        let bytes: &[u8] = &bytemuck::cast_slice(&self.words)[..self.len];
        let elements = match self.kind {
            Kind::Bf16 => Elements::Bf16(bytemuck::cast_slice(bytes)),
            Kind::F16 => Elements::F16(bytemuck::cast_slice(bytes)),
            Kind::F32 => Elements::F32(bytemuck::cast_slice(bytes)),
            Kind::Blocks(kind) => Elements::Blocks(kind, bytes),
            Kind::Split => {
                let (codes, scales) = bytes.split_at(self.shape.elements() / 2);
                Elements::Mxfp4 { codes, scales }
            }
        };
        Matrix { elements, shape: self.shape }
    }
}

/// Blocks of random codes. With `Huge` each is one byte over and over, often an extreme one, so that sums are at their
/// largest. With `Special` some scales are zero, subnormal, infinite or NaN.
fn blocks(kind: BlockType, shape: Shape, values: Values, random: &mut Random) -> Vec<u8> {
    let halves: &[usize] = match kind {
        Q8_0 | Q4_0 | Q5_0 | Iq4Nl | Iq4Xs => &[0],
        Q4_1 | Q5_1 | Q4K | Q5K => &[0, 2],
        Q2K => &[80, 82],
        Q3K => &[108],
        Q6K => &[208],
        Mxfp4 => &[],
    };
    let mut bytes = vec![0; shape.elements() / kind.weights() * kind.bytes()];
    for block in bytes.chunks_mut(kind.bytes()) {
        match values {
            Values::Huge => block.fill([0x00, 0xff, 0x80, 0x7f, 0x77][random.below(5)]),
            _ => block.fill_with(|| random.below(256) as u8),
        }
        let is_special = values == Values::Special && random.below(2 * shape.cols / kind.weights()) == 0;
        for &at in halves {
            let special = [0, 0x8000, 1, 0x83ff, 0x7bff, 0x7c00, 0xfc00, 0x7d01][random.below(8)];
            let scale = if is_special { special } else { f16::from_f32(random.normal(1)[0] / 2048.0).to_bits() };
            block[at..at + 2].copy_from_slice(&scale.to_le_bytes());
        }
        if kind == Mxfp4 {
            let special = [0, 1, 2, 69, 71, 72, 252, 255][random.below(8)];
            let (least, count) = if matches!(values, Values::Wide | Values::Tiny) { (98, 61) } else { (120, 8) };
            block[0] = if is_special { special } else { least + random.below(count) as u8 };
        }
    }
    bytes
}

#[derive(Clone, Debug)]
struct Layer {
    /// The parts of the stack, which are of about equal height.
    kinds: Vec<Kind>,
    outputs: usize,
    inputs: usize,
    values: Values,
    bias: bool,
    /// Whether the rows are taken from last to first.
    reversed: bool,
}

impl Layer {
    /// With as many more inputs as make whole blocks.
    fn new(kinds: &[Kind], outputs: usize, inputs: usize) -> Self {
        let block = |kind: &Kind| match kind {
            Kind::Bf16 | Kind::F16 | Kind::F32 => 1,
            Kind::Blocks(kind) => kind.weights(),
            Kind::Split => Mxfp4.weights(),
        };
        let inputs = inputs.next_multiple_of(kinds.iter().map(block).fold(1, usize::max));
        Self { kinds: kinds.into(), outputs, inputs, values: Values::Normal, bias: false, reversed: false }
    }

    fn weights(&self, device: &mut Device, random: &mut Random, groups: usize, gated: bool) -> Result<Weights> {
        self.with_source(random, groups, gated, |source| device.weights(source))
    }

    fn with_source<T>(
        &self,
        random: &mut Random,
        groups: usize,
        gated: bool,
        call: impl FnOnce(&WeightsSource) -> T,
    ) -> T {
        let (rows, count) = (self.outputs * groups * (1 + usize::from(gated)), self.kinds.len());
        let shape = |part: usize| Shape::new(rows * (part + 1) / count - rows * part / count, self.inputs);
        let parts =
            self.kinds.iter().enumerate().map(|(part, &kind)| Part::draw(kind, shape(part), self.values, random));
        let parts: Vec<Part> = parts.collect();
        let parts: Vec<Matrix> = parts.iter().map(Part::matrix).collect();
        let (bias, order) = (self.bias.then(|| random.normal(rows)), Vec::from_iter((0..rows as u32).rev()));
        let (source, row_order) = (WeightsSource::new(&parts), self.reversed.then_some(&order[..]));
        let storage = if let Storage::Blocks(_) = source.storage { source.storage } else { Storage::Int8 };
        call(&WeightsSource { storage, bias: bias.as_deref(), groups, gated, row_order, ..source })
    }
}

pub fn cases(numerics: Numerics) -> Vec<Case> {
    let mut cases = Vec::new();
    if numerics != Numerics::Int8 {
        cases.extend(of_one_stack(&[Kind::Split, Kind::Blocks(Mxfp4)], true));
        cases.push(experts(9, Layer::new(&[Kind::Split], 96, 288), &[Kind::Split], 4, 2).quick_if(true));
        // For one row a CPU scales its sums, and not the weights. These scales are the farthest apart that it takes.
        for values in [Values::Wide, Values::Tiny] {
            let layer = Layer { values, ..Layer::new(&[Kind::Split], 64, 600) };
            cases.push(matmul(1, layer, Epilogue::Store, Format::Plain, false));
        }
        return cases;
    }
    for grouping in Grouping::ALL {
        let sizes = SIZES.map(|(rows, _, cols)| (Shape::new(rows.min(9), cols), Values::Normal));
        let odd = [Values::Wide, Values::Tiny, Values::Special].map(|values| (Shape::new(20, 300), values));
        cases.extend(sizes.into_iter().chain(odd).map(|(shape, values)| quantise(shape, values, grouping)));
    }
    for (index, (rows, outputs, inputs)) in SIZES.into_iter().enumerate() {
        let layer = Layer::new(&[Kind::Bf16, Kind::F16, Kind::F32], outputs, inputs);
        cases.push(matmul(rows, layer.clone(), Epilogue::Store, Format::Plain, false).quick_if(rows == 17));
        cases.push(embed(rows * usize::from(outputs > 0), layer, index % 2 == 0));

        let kinds = [Kind::Bf16, Kind::Blocks(Q5_0), Kind::Blocks(Q4K), Kind::Blocks(Q8_0), Kind::Blocks(Q6K)];
        let layer = Layer { bias: index % 2 == 0, ..Layer::new(&[kinds[index % 5]], outputs, inputs) };
        let epilogue = if index % 4 == 0 { Epilogue::Gelu } else { Epilogue::SwiGlu };
        let format = Format::Quantised(Grouping::ALL[index % 3]);
        cases.push(matmul(rows, layer, epilogue, format, false).quick_if([3, 4, 5].contains(&rows)));
    }
    cases.extend(of_one_stack(&[Kind::F32], true));
    for kind in BlockType::ALL {
        cases.extend(of_one_stack(&[Kind::Blocks(kind)], true));
    }
    let [q4_k, q5_0, q6_k, q8_0] = [Q4K, Q5_0, Q6K, Q8_0].map(Kind::Blocks);
    // Enough rows for AVX2 to widen the weights, and to keep a block's sum in the fraction of a float.
    for (rows, values) in [(27, Values::Huge), (26, Values::Special)] {
        let layer = Layer { values, ..Layer::new(&[q8_0], 48, SEGMENT + 96) };
        cases.push(matmul(rows, layer, Epilogue::Store, Format::Plain, false));
    }
    let everything: Vec<Kind> = BlockType::ALL.map(Kind::Blocks).into_iter().chain([Kind::Split, Kind::F16]).collect();
    for kinds in [&[q4_k, q6_k][..], &[q5_0, q5_0, q8_0], &everything] {
        cases.extend(of_one_stack(kinds, kinds.len() > 3));
    }
    // A GPU keeps a few runs of outputs at their own widths, and has tiles for many rows.
    let runs = [(&[q4_k, q6_k, q6_k, q4_k][..], 3, 520), (&[q5_0, q8_0], 20, 256), (&[q5_0, q8_0].repeat(5), 2, 1280)];
    let tiles = [
        (&[Kind::Bf16][..], 40, 60),
        (&[Kind::Bf16], 40, 120),
        (&[Kind::Bf16], 100, 120),
        (&[q4_k], 20, 30),
        (&[q4_k], 40, 60),
    ];
    for (kinds, rows, outputs) in runs.into_iter().chain(tiles) {
        let layer = Layer::new(kinds, outputs, 32);
        cases.push(matmul(rows, layer.clone(), Epilogue::Store, Format::Plain, false).quick_if(kinds.len() == 1));
        cases.extend((kinds.len() > 1).then(|| embed(20, layer, false)));
    }
    for (rows, up, down, count, top_k) in [
        (1, Kind::Bf16, Kind::Bf16, 8, 2),
        (70, Kind::Bf16, Kind::F32, 5, 2),
        (9, q4_k, q5_0, 6, 3),
        (30, q8_0, q6_k, 2, 2),
        (5, Kind::Split, Kind::Split, 4, 4),
    ] {
        let hidden = Layer::new(&[down], 0, 70).inputs;
        let layer = Layer { bias: rows == 5, ..Layer::new(&[up], hidden, 50) };
        cases.push(experts(rows, layer, &[down], count, top_k).quick_if(rows < 10));
    }
    cases.extend([[Kind::Bf16; 2], [q4_k, q6_k]].map(|kinds| refill(Layer::new(&kinds, 40, 300))));
    cases
}

/// Each op on a stack of these kinds, with few rows and with many.
fn of_one_stack(kinds: &[Kind], quick: bool) -> Vec<Case> {
    let layer = Layer::new(kinds, 48, SEGMENT + 96);
    let with = |values| Layer { values, ..layer.clone() };
    let store = |rows, layer, control| matmul(rows, layer, Epilogue::Store, Format::Plain, control);
    vec![
        store(1, Layer::new(kinds, 21, 1100), false).quick_if(quick),
        store(37, Layer { outputs: 20, ..layer.clone() }, false).quick_if(quick),
        store(4, layer.clone(), true),
        store(13, layer.clone(), true),
        store(3, with(Values::Huge), false),
        store(14, with(Values::Huge), false),
        store(1, with(Values::Special), false),
        store(10, with(Values::Special), false),
        matmul(2, Layer { bias: true, ..layer.clone() }, Epilogue::Add, Format::Plain, false),
        matmul(7, Layer { bias: true, reversed: true, ..layer.clone() }, Epilogue::SwiGlu, Format::Plain, false),
        embed(5, Layer { outputs: 20, reversed: true, ..layer.clone() }, true).quick_if(quick),
        embed(30, with(Values::Special), false),
    ]
}

/// A norm into a quantised tensor, and some of its rows into another.
fn quantise(shape: Shape, values: Values, grouping: Grouping) -> Case {
    Case::new("norm", format!("{shape} {values:?} to {grouping:?}"), move |device, random| {
        let (format, mut x) = (Format::Quantised(grouping), values.draw(random, shape.rows, shape.cols));
        if values == Values::Tiny {
            // Around the least magnitude that gets a scale, and then zeros.
            x.iter_mut().enumerate().for_each(|(index, x)| *x /= (1u64 << (40 + index / shape.cols)) as f32);
            x[..SEGMENT].fill(0.0);
        }
        let (quantised, x) = (tensor(device, &x, shape, format)?, tensor(device, &x, shape, Format::Plain)?);
        let gain = device.tensor(&random.normal(shape.cols), Shape::new(1, shape.cols))?;
        let norm = Norm { gain: &gain, bias: None, epsilon: 1e-5 };
        let normed = output(device, shape, format, |device, out| device.norm(&x, norm, out))?;
        let mut rows = Indices::default();
        device.set_indices(&mut rows, &Vec::from_iter((0..shape.rows as u32).rev()))?;
        let copied = output(device, shape, format, |device, out| device.copy_rows(&quantised, Some(&rows), out))?;
        Ok([normed, copied].concat())
    })
    .quick_if(shape.cols == 960 || values == Values::Special)
}

fn matmul(rows: usize, layer: Layer, epilogue: Epilogue, format: Format, control: bool) -> Case {
    let name = format!("{rows} rows, {layer:?}, {epilogue:?} to {format:?}{}", if control { ", control" } else { "" });
    Case::new("matmul", name, move |device, random| {
        let weights = layer.weights(device, random, 1, epilogue.is_gated())?;
        let values = match layer.values {
            // Every integer of a row is 127, or every one -127.
            Values::Huge => random.normal(rows).into_iter().flat_map(|x| vec![x; layer.inputs]).collect(),
            values => values.draw(random, rows, layer.inputs),
        };
        let x = tensor(device, &values, Shape::new(rows, layer.inputs), weights.input_format)?;
        if control {
            device.set_order(device.numerics().control_order(rows))?;
        }
        let shape = Shape::new(rows, layer.outputs);
        output(device, shape, format, |device, out| device.matmul(&x, &weights, epilogue, out))
    })
}

fn embed(rows: usize, layer: Layer, add: bool) -> Case {
    let name = format!("{layer:?}");
    super::matmul::embed_from(rows, name, add, move |device, random| layer.weights(device, random, 1, false))
}

fn experts(rows: usize, up: Layer, down: &[Kind], count: usize, top_k: usize) -> Case {
    let down = Layer { kinds: down.into(), outputs: up.inputs, inputs: up.outputs, ..up.clone() };
    let name = format!("{rows} rows, {top_k} of {count}, {up:?}, down {:?}", down.kinds);
    Case::new("experts", name, move |device, random| {
        let weights = [up.weights(device, random, count, true)?, down.weights(device, random, count, false)?];
        super::matmul::mix(device, random, &weights, (rows, top_k), Values::Normal)
    })
}

/// A recorded matmul must see each refill.
fn refill(layer: Layer) -> Case {
    Case::new("refill", format!("{layer:?}"), move |device, random| {
        let (mut weights, shape) = (layer.weights(device, random, 1, false)?, Shape::new(3, layer.inputs));
        let x = tensor(device, &random.normal(shape.elements()), shape, weights.input_format)?;
        let mut out = device.zeros(Shape::new(shape.rows, layer.outputs), Format::Plain)?;
        let (key, mut all_bits) = (unique_id(), Vec::new());
        for _ in 0..3 {
            layer.with_source(random, 1, false, |source| device.refill(&mut weights, source))?;
            device.repeat(key, |device| device.matmul(&x, &weights, Epilogue::Store, &mut out))?;
            all_bits.extend(bits(device, &out)?);
        }
        Ok(all_bits)
    })
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    /// The count of rows chooses the heights of the tiles, and whether the weights are expanded first.
    #[test]
    fn every_type_has_the_reference_s_bits_at_each_count_of_rows() {
        let open = |isa| Device::new(crate::cpu::open(Some(isa), Some(1), Numerics::Int8).unwrap(), Numerics::Int8);
        let mut devices: Vec<Device> = crate::Isa::available().into_iter().map(open).collect();
        let (reference, devices) = devices.split_first_mut().unwrap();
        for kind in [Kind::F32].into_iter().chain(BlockType::ALL.map(Kind::Blocks)) {
            // These outputs end in a lone strip, and are so many that no band is cut finer for the sake of threads.
            let layer = Layer::new(&[kind], 112, SEGMENT + 32);
            for case in (1..=26).map(|rows| matmul(rows, layer.clone(), Epilogue::Store, Format::Plain, false)) {
                let expected = case.run(reference).unwrap();
                devices.iter_mut().for_each(|device| case.check(device, &expected).unwrap());
            }
        }
    }

    #[test]
    fn vnni_s_kernels_equal_the_reference_with_a_stand_in_for_the_instruction() {
        let mut device = Device::new(crate::cpu::open_vnni_stand_in().unwrap(), Numerics::Int8);
        let mut reference = Device::reference(Numerics::Int8).unwrap();
        let kinds = [Kind::F32].into_iter().chain(BlockType::ALL.map(Kind::Blocks));
        let attention = super::super::attention::cases(crate::Operand::Int8).into_iter().filter(|case| case.quick);
        for case in kinds.flat_map(|kind| of_one_stack(&[kind], false)).chain(attention) {
            case.check(&mut device, &case.run(&mut reference).unwrap()).unwrap();
        }
    }
}
