//! Cases of the ops that take weights: matmul, refilling, embedding and experts.

use half::bf16;

use super::random::{Random, Values};
use super::{Case, bits, output, tensor};
use crate::device::unique_id;
use crate::numerics::Operand;
use crate::ops::{Elements, Epilogue, Experts, Format, Indices, Matrix, Shape, Unpacked, Weights, WeightsSource};
use crate::{Device, Result};

/// Rows, outputs and inputs, on both sides of each size at which some kernel changes its tiles.
const SIZES: [(usize, usize, usize); 31] = [
    (0, 5, 7),
    (2, 0, 7),
    (2, 5, 0),
    (1, 1, 1),
    (1, 33, 2049),
    (2, 31, 255),
    (3, 32, 256),
    (4, 65, 257),
    (5, 259, 96),
    (6, 17, 15),
    (7, 96, 300),
    (8, 16, 513),
    (9, 130, 17),
    (12, 48, 1040),
    (13, 64, 16),
    (16, 40, 770),
    (17, 129, 270),
    (33, 70, 300),
    (64, 50, 130),
    (65, 33, 290),
    (130, 140, 280),
    (530, 35, 33),
    // Deep enough to go round each of a GPU's rings of copies, or to need a second round of segments.
    (1, 40, 4500),
    (8, 20, 4200),
    (15, 70, 1400),
    (20, 30, 1000),
    (31, 70, 700),
    (64, 60, 520),
    (100, 120, 330),
    (70, 250, 400),
    // Several of the largest tiles, which one persistent block takes in turn.
    (260, 250, 70),
];

#[derive(Clone, Copy, Debug)]
struct Layer {
    operand: Operand,
    outputs: usize,
    inputs: usize,
    values: Values,
    bias: bool,
}

impl Layer {
    fn weights(self, device: &mut Device, random: &mut Random, groups: usize, gated: bool) -> Result<Weights> {
        self.with_source(random, groups, gated, |source| device.weights(source))
    }

    fn with_source<T>(
        self,
        random: &mut Random,
        groups: usize,
        gated: bool,
        call: impl FnOnce(&WeightsSource) -> T,
    ) -> T {
        let (rows, cols) = (self.outputs * groups * (1 + usize::from(gated)), self.inputs);
        let wide = self.values.draw(random, rows, cols);
        let narrow: Vec<bf16> = wide.iter().map(|&x| bf16::from_f32(x)).collect();
        // Two unequal parts, the first always bf16, so that f32 weights are also made by widening.
        let split = rows / 3;
        let rest = match self.operand {
            Operand::Bf16 => Elements::Bf16(&narrow[split * cols..]),
            Operand::F32 | Operand::Int8 => Elements::F32(&wide[split * cols..]),
        };
        let parts = [
            Matrix { elements: Elements::Bf16(&narrow[..split * cols]), shape: Shape::new(split, cols) },
            Matrix { elements: rest, shape: Shape::new(rows - split, cols) },
        ];
        let bias = self.bias.then(|| random.normal(rows));
        call(&WeightsSource {
            bias: bias.as_deref(),
            groups,
            gated,
            ..WeightsSource::stored_as(self.operand.into(), &parts)
        })
    }
}

pub fn cases(operand: Operand) -> Vec<Case> {
    let layer = |outputs, inputs, values, bias| Layer { operand, outputs, inputs, values, bias };
    let mut cases = Vec::new();
    for (index, (rows, outputs, inputs)) in SIZES.into_iter().enumerate() {
        let fused = [Epilogue::Add, Epilogue::SwiGlu, Epilogue::Gelu][index % 3];
        let plain = layer(outputs, inputs, Values::Normal, false);
        cases.push(matmul(rows, plain, Epilogue::Store, Format::Plain, false).quick_if([4, 33].contains(&rows)));
        let format = if fused == Epilogue::Add { Format::Plain } else { Format::Operand(operand) };
        cases.push(matmul(rows, Layer { bias: index % 2 == 0, ..plain }, fused, format, false).quick_if(rows == 7));
        cases.push(embed(rows * usize::from(outputs > 0), plain, fused == Epilogue::Add).quick_if(rows == 7));
    }
    for values in [Values::Wide, Values::Tiny, Values::Huge, Values::Special] {
        for (rows, inputs) in [(3, 18), (5, 300), (40, 35)] {
            let layer = layer(70, inputs, values, false);
            cases.push(matmul(rows, layer, Epilogue::Store, Format::Plain, false).quick_if(rows == 3));
            cases.push(matmul(rows, layer, Epilogue::SwiGlu, Format::Plain, false));
            for epilogue in [Epilogue::GeGlu, Epilogue::ClampedSwiGlu] {
                cases.push(matmul(rows, layer, epilogue, Format::Plain, false));
            }
            cases.push(embed(rows, layer, false));
        }
    }
    for (rows, outputs) in [(1, 40), (13, 40), (20, 30), (20, 60), (65, 70), (65, 130)] {
        let layer = layer(outputs, 70, Values::Normal, false);
        cases.push(matmul(rows, layer, Epilogue::Store, Format::Plain, false).quick_if(true));
    }
    for epilogue in [Epilogue::GeGlu, Epilogue::ClampedSwiGlu] {
        let layer = layer(20, 70, Values::Normal, true);
        cases.extend(
            [2, 70].map(|rows| matmul(rows, layer, epilogue, Format::Operand(operand), false).quick_if(rows == 2)),
        );
    }
    for rows in [1, 4, 5, 16, 17] {
        cases.push(
            matmul(rows, layer(40, 600, Values::Normal, true), Epilogue::Add, Format::Plain, true).quick_if(rows == 1),
        );
    }
    for (rows, count, top_k, hidden) in
        [(0, 2, 1, 8), (1, 8, 2, 40), (3, 1, 1, 0), (5, 4, 4, 17), (70, 5, 2, 260), (9, 130, 8, 8)]
    {
        for values in [Values::Normal, Values::Special] {
            cases.push(experts(rows, layer(hidden, 50, values, rows == 5), count, top_k).quick_if(rows == 1));
        }
    }
    cases.push(experts(140, layer(130, 70, Values::Normal, true), 3, 2));
    for (outputs, inputs, bias) in [(0, 7, true), (5, 0, true), (20, 18, true), (70, 300, false)] {
        cases.extend([false, true].map(|gated| refill(layer(outputs, inputs, Values::Normal, bias), gated)));
        cases
            .extend([false, true].map(|transposed| unpacked(layer(outputs, inputs, Values::Normal, bias), transposed)));
    }
    cases
}

/// The f32 matrices of the `int8` profile.
pub fn router_cases() -> Vec<Case> {
    let layer = Layer { operand: Operand::F32, outputs: 20, inputs: 300, values: Values::Normal, bias: true };
    let store = |(rows, control)| matmul(rows, layer, Epilogue::Store, Format::Plain, control).quick_if(rows == 2);
    [(2, false), (3, true), (40, false)].map(store).into_iter().chain([embed(3, layer, true)]).collect()
}

fn matmul(rows: usize, layer: Layer, epilogue: Epilogue, format: Format, control: bool) -> Case {
    let name = format!("{rows} rows, {layer:?}, {epilogue:?} to {format:?}{}", if control { ", control" } else { "" });
    Case::new("matmul", name, move |device, random| {
        let weights = layer.weights(device, random, 1, epilogue.is_gated())?;
        let values = layer.values.draw(random, rows, layer.inputs);
        let x = tensor(device, &values, Shape::new(rows, layer.inputs), Format::Operand(layer.operand))?;
        if control {
            device.set_order(device.numerics().control_order(rows))?;
        }
        output(device, Shape::new(rows, layer.outputs), format, |device, out| {
            device.matmul(&x, &weights, epilogue, out)
        })
    })
}

/// The stored rows have gaps between them.
fn unpacked(layer: Layer, transposed: bool) -> Case {
    Case::new("matmul", format!("unpacked {layer:?}, transposed: {transposed}"), move |device, random| {
        let Layer { outputs, inputs, .. } = layer;
        let (lines, stride) = if transposed { (inputs, outputs + 3) } else { (outputs, inputs + 3) };
        let (wide, bias) = (layer.values.draw(random, lines, stride), layer.bias.then(|| random.normal(outputs)));
        let narrow: Vec<bf16> = wide.iter().map(|&x| bf16::from_f32(x)).collect();
        let elements = match layer.operand {
            Operand::Bf16 => Elements::Bf16(&narrow),
            Operand::F32 | Operand::Int8 => Elements::F32(&wide),
        };
        let weights =
            Unpacked { elements, shape: Shape::new(outputs, inputs), transposed, stride, bias: bias.as_deref() };
        let x = tensor(device, &random.normal(3 * inputs), Shape::new(3, inputs), Format::Operand(layer.operand))?;
        output(device, Shape::new(3, outputs), Format::Plain, |device, out| device.matmul_unpacked(&x, &weights, out))
    })
}

/// A recorded matmul must see each refill. On a CPU, the wide values take bf16 weights out of their compact form, and
/// the normal ones back into it.
fn refill(layer: Layer, gated: bool) -> Case {
    let epilogue = if gated { Epilogue::SwiGlu } else { Epilogue::Store };
    Case::new("refill", format!("{layer:?}, {epilogue:?}"), move |device, random| {
        let (mut weights, shape) = (layer.weights(device, random, 1, gated)?, Shape::new(3, layer.inputs));
        let x = tensor(device, &random.normal(shape.elements()), shape, weights.input_format)?;
        let mut out = device.zeros(Shape::new(shape.rows, layer.outputs), Format::Plain)?;
        let (key, mut all_bits) = (unique_id(), Vec::new());
        for values in [Values::Normal, Values::Normal, Values::Wide, Values::Normal, Values::Special] {
            Layer { values, ..layer }.with_source(random, 1, gated, |source| device.refill(&mut weights, source))?;
            device.repeat(key, |device| device.matmul(&x, &weights, epilogue, &mut out))?;
            all_bits.extend(bits(device, &out)?);
        }
        Ok(all_bits)
    })
    .quick_if(layer.outputs == 20 && !gated)
}

fn embed(rows: usize, layer: Layer, add: bool) -> Case {
    embed_from(rows, format!("{layer:?}"), add, move |device, random| layer.weights(device, random, 1, false))
}

pub(super) fn embed_from(
    rows: usize,
    name: String,
    add: bool,
    table: impl Fn(&mut Device, &mut Random) -> Result<Weights> + Send + Sync + 'static,
) -> Case {
    let epilogue = if add { Epilogue::Add } else { Epilogue::Store };
    Case::new("embed", format!("{rows} rows, {name}, {epilogue:?}"), move |device, random| {
        let (table, mut ids) = (table(device, random)?, Indices::default());
        device.set_indices(&mut ids, &(0..rows).map(|_| random.below(table.shape.rows) as u32).collect::<Vec<_>>())?;
        let shape = Shape::new(rows, table.shape.cols);
        output(device, shape, Format::Plain, |device, out| device.embed(&table, &ids, epilogue, out))
    })
}

/// `layer.values` describes the router's logits; the experts' weights are always normal.
fn experts(rows: usize, layer: Layer, count: usize, top_k: usize) -> Case {
    Case::new("experts", format!("{rows} rows, {top_k} of {count}, {layer:?}"), move |device, random| {
        let up = Layer { values: Values::Normal, ..layer };
        let gate_up = up.weights(device, random, count, true)?;
        let down = Layer { outputs: up.inputs, inputs: up.outputs, ..up }.weights(device, random, count, false)?;
        mix(device, random, &[gate_up, down], (rows, top_k), layer.values)
    })
}

/// Sends random rows through experts. The router's `logits` have many ties.
pub(super) fn mix(
    device: &mut Device,
    random: &mut Random,
    [gate_up, down]: &[Weights; 2],
    (rows, top_k): (usize, usize),
    logits: Values,
) -> Result<Vec<u32>> {
    let (shape, count) = (Shape::new(rows, gate_up.shape.cols), gate_up.groups);
    let x = tensor(device, &random.normal(shape.elements()), shape, gate_up.input_format)?;
    let tied: Vec<f32> = logits.draw(random, rows, count).iter().map(|x| (x * 2.0).round()).collect();
    let router = tensor(device, &tied, Shape::new(rows, count), Format::Plain)?;
    let scales = tensor(device, &random.normal(count), Shape::new(1, count), Format::Plain)?;
    // Gemma 4's options, gpt-oss's, or Qwen's.
    let (activation, scales) = match count {
        5 | 8 => (Epilogue::GeGlu, Some(&scales)),
        4 => (Epilogue::ClampedSwiGlu, None),
        _ => (Epilogue::SwiGlu, None),
    };
    let (normalise, add) = (count != 5, scales.is_none());
    let experts = Experts { router: &router, gate_up, down, top_k, normalise, scales, activation, add };
    output(device, shape, Format::Plain, |device, out| device.experts(&x, experts, out))
}
