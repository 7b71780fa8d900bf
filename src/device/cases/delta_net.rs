//! Cases of gated DeltaNet. Each runs several steps over one set of slots.

use super::random::{Random, Values};
use super::{Case, FORMATS, output, tensor};
use crate::numerics::Numerics;
use crate::numerics::integer::Grouping;
use crate::ops::{DeltaNet, DeltaNetLayout, DeltaNetShape, Format, Recurrence, Recurrences, Save, Shape};
use crate::{Device, Result};

pub const OP: &str = "delta_net";
const SLOTS: usize = 6;

/// A sequence's rows, the slot that it starts from, and the rows and slot of each save.
type Piece = (usize, Option<u32>, &'static [(usize, u32)]);

/// Saves in place, elsewhere and midway, two sequences from one slot, and rows that aren't kept. Each save is read again.
const MIXED: &[&[Piece]] = &[
    &[(1, None, &[(1, 3)]), (37, None, &[(16, 1), (35, 0)]), (2, None, &[])],
    &[(1, Some(3), &[(1, 3)]), (3, Some(1), &[(1, 2), (3, 4)]), (17, Some(1), &[(17, 5)])],
    &[(4, Some(0), &[(1, 0), (2, 1)]), (2, Some(2), &[(2, 2)]), (3, Some(4), &[(1, 3), (2, 4)]), (1, Some(5), &[])],
    &[(1, Some(0), &[]), (1, Some(1), &[]), (1, Some(2), &[]), (1, Some(3), &[]), (1, Some(4), &[])],
];
const SHORT: &[&[Piece]] = &[&[(18, None, &[(18, 1)])], &[(1, Some(1), &[(1, 1)])], &[(2, Some(1), &[])]];

#[derive(Clone, Copy, Debug)]
struct Setup {
    shape: DeltaNetShape,
    steps: &'static [&'static [Piece]],
    values: Values,
    /// The output's format in the first step. Rounding would hide small errors, so the others are plain.
    format: Format,
    control: bool,
}

pub fn cases(numerics: Numerics) -> Vec<Case> {
    let layout = DeltaNetLayout::Stacked;
    let small = DeltaNetShape { key_heads: 2, value_heads: 4, key_dim: 16, value_dim: 16, taps: 4, layout };
    let published = DeltaNetShape { key_heads: 1, value_heads: 2, key_dim: 128, value_dim: 128, ..small };
    let odd = DeltaNetShape { key_heads: 2, value_heads: 6, key_dim: 37, value_dim: 19, taps: 3, layout };
    let mixed = Setup { shape: small, steps: MIXED, values: Values::Normal, format: Format::Plain, control: false };
    let short = Setup { steps: SHORT, ..mixed };
    let single = DeltaNetShape { value_heads: 1, value_dim: 20, ..published };
    let setups = [
        Setup { steps: &[&[]], ..mixed },
        mixed,
        Setup { shape: published, ..short },
        Setup { shape: DeltaNetShape { layout: DeltaNetLayout::ByKeyHead, ..odd }, ..mixed },
        Setup { shape: DeltaNetShape { layout: DeltaNetLayout::Tiled, ..odd }, ..short },
        Setup { shape: DeltaNetShape { key_dim: 1, value_dim: 1, taps: 1, ..small }, ..short },
        Setup { shape: DeltaNetShape { key_dim: 80, value_dim: 3, taps: 16, ..single }, ..mixed },
        Setup { values: Values::Wide, ..short },
        Setup { values: Values::Tiny, ..short },
        Setup { values: Values::Huge, ..short },
        Setup { values: Values::Special, ..mixed },
        Setup { shape: single, control: true, steps: &[&[(7, None, &[(7, 0)])], &[(2, Some(0), &[])]], ..short },
    ];
    let quantised = Grouping::ALL.map(Format::Quantised).into_iter().filter(|_| numerics == Numerics::Int8);
    // Its heads straddle the groups of a quantised output.
    let shape = DeltaNetShape { value_dim: 51, ..odd };
    let in_format = |format| Setup { shape, format, steps: &[&[(3, None, &[]), (2, None, &[])]], ..short };
    let in_formats = FORMATS.into_iter().chain(quantised).map(in_format);
    let case = |setup: Setup| Case::new(OP, format!("{setup:?}"), move |device, random| setup.run(device, random));
    let quick = case(Setup { shape: single, ..short }).quick_if(true);
    setups.into_iter().chain(in_formats).map(case).chain([quick]).collect()
}

impl Setup {
    fn run(self, device: &mut Device, random: &mut Random) -> Result<Vec<u32>> {
        let shape = self.shape;
        let mut vector = |values: Vec<f32>| device.tensor(&values, Shape::new(1, values.len()));
        let convolution = vector(random.normal(shape.taps * shape.channels()))?;
        // From heads that remember for long to one whose decay is often 0.
        let rate = vector((0..shape.value_heads).map(|head| [-0.05, -0.7, -0.002, -50.0][head % 4]).collect())?;
        let (bias, gain) = (vector(random.normal(shape.value_heads))?, vector(random.normal(shape.value_dim))?);
        // No result may depend on what a slot held before it was saved to.
        let slots = Shape::new(SLOTS, shape.state_len());
        let mut states = device.tensor(&vec![f32::NAN; slots.elements()], slots)?;

        let (mut batch, mut bits) = (Recurrences::default(), Vec::new());
        for (step, pieces) in self.steps.iter().enumerate() {
            let sequence = |&(rows, from, saves): &Piece| Recurrence {
                rows,
                from,
                saves: saves.iter().map(|&(rows, slot)| Save { rows, slot }).collect(),
            };
            device.set_recurrences(&mut batch, pieces.iter().map(sequence).collect())?;
            let (rows, width) = (batch.rows, shape.inputs());
            let x = tensor(device, &self.values.draw(random, rows, width), Shape::new(rows, width), Format::Plain)?;
            let (convolution, rate, bias, gain) = (&convolution, &rate, &bias, &gain);
            let op = DeltaNet { shape, batch: &batch, convolution, rate, bias, gain, epsilon: 1e-6 };
            if self.control {
                device.set_order(device.numerics().control_order(rows))?;
            }
            let (outputs, format) =
                (Shape::new(rows, shape.outputs()), if step == 0 { self.format } else { Format::Plain });
            bits.extend(output(device, outputs, format, |device, out| device.delta_net(&x, op, &mut states, out))?);
        }
        Ok(bits)
    }
}
