//! Cases of the sampler. Each row of a case has its own settings.

use std::sync::Arc;

use super::random::{Random, Values};
use super::{Case, output, tensor};
use crate::Result;
use crate::ops::{Format, Indices, Outcome, Pick, Processed, Readout, Sampler, Sampling, Shape, TokenMask};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Logits {
    Flat,
    Peaked,
    /// Few distinct values, both zeros among them.
    Tied,
    /// Most are -inf.
    Masked,
    Special,
}

pub fn cases() -> Vec<Case> {
    let mut cases = Vec::new();
    for (rows, vocabulary) in [(0, 3), (20, 1), (200, 5), (60, 259), (200, 1000), (24, 5003), (6, 49_152)] {
        for logits in [Logits::Flat, Logits::Peaked, Logits::Tied, Logits::Masked, Logits::Special] {
            let case = case(Shape::new(rows, vocabulary), logits, 0);
            cases.push(case.quick_if(vocabulary == 259 && logits == Logits::Peaked));
        }
    }
    // Among five tokens, some rows have every one suppressed or masked.
    for (vocabulary, suppressed) in [(5, 4), (259, 100)] {
        for logits in [Logits::Peaked, Logits::Masked, Logits::Special] {
            cases.push(case(Shape::new(60, vocabulary), logits, suppressed));
        }
    }
    for (rows, vocabulary) in [(40, 5), (60, 259), (12, 5003)] {
        for logits in [Logits::Peaked, Logits::Special] {
            cases.push(masks(Shape::new(rows, vocabulary), logits).quick_if(vocabulary == 5));
        }
    }
    cases.extend([Logits::Flat, Logits::Tied].map(|logits| nuclei(Shape::new(100, 2003), logits)));
    // Around the sizes of BLAKE3's block and its leaf, trees of several shapes, and more leaves than a GPU joins at once.
    for cols in [1, 15, 16, 17, 255, 256, 257, 512, 513, 768, 1024, 1283, 1793, 151_936] {
        cases.push(digests(Shape::new(3, cols)).quick_if([17, 1283].contains(&cols)));
    }
    cases.extend([picks(Shape::new(12, 5)).quick_if(true), picks(Shape::new(300, 33))]);
    cases
}

/// Three rows in four have a mask, which may be shorter or longer than the row.
fn masks(shape: Shape, logits: Logits) -> Case {
    Case::new("read_out", format!("{shape} {logits:?}, with masks"), move |device, random| {
        let values = tensor(device, &logits.draw(random, shape), shape, Format::Plain)?;
        let mut readouts = (0..shape.rows).map(|_| readout(random, shape.cols, 0)).collect::<Result<Vec<_>>>()?;
        for (row, readout) in readouts.iter_mut().enumerate() {
            let words = (0..shape.cols / 32 + random.below(3)).map(|_| {
                let bits = random.below(usize::MAX) as u32;
                one_of(random, &[0, u32::MAX, bits, 1 << (bits % 32)])
            });
            let mask = Arc::new(TokenMask::from_words(words.collect()));
            if let Pick::Sample(draw) | Pick::Processed { draw, .. } = &mut readout.pick {
                *draw = draw.clone().within((row % 4 > 0).then_some(mask));
            }
        }
        Ok(device.read_out(&values, &readouts)?.into_iter().flat_map(bits).collect())
    })
}

/// Top-p alone, from a few tokens to nearly all. The winner of a whole row often lies outside its nucleus.
fn nuclei(shape: Shape, logits: Logits) -> Case {
    Case::new("read_out", format!("{shape} {logits:?}, with top-p"), move |device, random| {
        let values = tensor(device, &logits.draw(random, shape), shape, Format::Plain)?;
        let readout = |row: usize| {
            let sampling = Sampling { top_p: (row + 1) as f64 / (shape.rows + 1) as f64, ..Sampling::default() };
            let draw = Sampler::new(&sampling, shape.cols, &[], row as u64)?.draw();
            let pick = if row % 4 == 3 { Pick::Processed { draw, given: None } } else { Pick::Sample(draw) };
            Ok(Readout { pick, top_logprobs: 0, digest: false })
        };
        let readouts = (0..shape.rows).map(readout).collect::<Result<Vec<_>>>()?;
        Ok(device.read_out(&values, &readouts)?.into_iter().flat_map(bits).collect())
    })
}

/// The digests of every other row.
fn digests(shape: Shape) -> Case {
    Case::new("read_out", format!("digests of {shape}"), move |device, random| {
        let values = tensor(device, &random.normal(shape.elements()), shape, Format::Plain)?;
        let readout = |row| Readout { pick: Pick::Given(0), top_logprobs: 0, digest: row % 2 == 0 };
        let readouts: Vec<Readout> = (0..shape.rows).map(readout).collect();
        Ok(device.read_out(&values, &readouts)?.into_iter().flat_map(bits).collect())
    })
}

/// Tokens that select rows of a table before the host has seen them. The first row of logits fails.
fn picks(shape: Shape) -> Case {
    Case::new("read_out", format!("picks of {shape} as indices"), move |device, random| {
        let mut table = device.zeros(Shape::new(shape.cols, 3), Format::Plain)?;
        for row in 0..shape.cols {
            device.upload_rows(&random.normal(3), row, &mut table)?;
        }
        let mut values = random.normal(shape.elements());
        values[0] = f32::NAN;
        let values = tensor(device, &values, shape, Format::Plain)?;
        let readouts = (0..shape.rows).map(|_| readout(random, shape.cols, 0)).collect::<Result<Vec<_>>>()?;
        let rows: Vec<u32> = (0..shape.rows as u32).rev().filter(|&row| row != 1).collect();

        let (reading, mut tokens) = (device.start_reading(&values, &readouts)?, Indices::default());
        device.set_to_picks(&mut tokens, &reading, &rows)?;
        let selected = output(device, Shape::new(rows.len(), 3), Format::Plain, |device, out| {
            device.copy_rows(&table, Some(&tokens), out)
        })?;
        Ok(device.finish_reading(reading)?.into_iter().flat_map(bits).chain(selected).collect())
    })
}

/// Each row suppresses up to `suppressed` tokens.
fn case(shape: Shape, logits: Logits, suppressed: usize) -> Case {
    let suppressing = if suppressed > 0 { format!(", {suppressed} suppressed") } else { String::new() };
    Case::new("read_out", format!("{shape} {logits:?}{suppressing}"), move |device, random| {
        let values = tensor(device, &logits.draw(random, shape), shape, Format::Plain)?;
        let readouts = (0..shape.rows).map(|_| readout(random, shape.cols, suppressed)).collect::<Result<Vec<_>>>()?;
        Ok(device.read_out(&values, &readouts)?.into_iter().flat_map(bits).collect())
    })
}

impl Logits {
    fn draw(self, random: &mut Random, shape: Shape) -> Vec<f32> {
        let values = if self == Self::Special { Values::Special } else { Values::Normal };
        let shaped = |x: f32| match self {
            Self::Flat | Self::Special => x,
            Self::Peaked => x * x * x,
            Self::Tied => x.round(),
            Self::Masked if x < 0.8 => f32::NEG_INFINITY,
            Self::Masked => x,
        };
        values.draw(random, shape.rows, shape.cols).into_iter().map(shaped).collect()
    }
}

fn one_of<T: Copy>(random: &mut Random, choices: &[T]) -> T {
    choices[random.below(choices.len())]
}

fn readout(random: &mut Random, vocabulary: usize, suppressed: usize) -> Result<Readout> {
    let tokens: Vec<u32> = (0..12).map(|_| random.below(vocabulary) as u32).collect();
    let sampling = Sampling {
        temperature: one_of(random, &[0.0, 1e-40, 0.05, 0.7, 0.7, 1.0, 1.0, 1.4, 1e30]),
        top_k: one_of(random, &[0, 0, 0, 1, 2, 50, 700, u32::MAX]),
        top_p: one_of(random, &[1.0, 1.0, 1.0, 0.0, 0.1, 0.5, 0.9, 0.999]),
        min_p: one_of(random, &[0.0, 0.0, 0.0, 0.05, 0.5, 1.0]),
        repetition_penalty: one_of(random, &[1.0, 1.0, 1.3, 0.2]),
        frequency_penalty: one_of(random, &[0.0, 0.0, 0.7, -2.0]),
        presence_penalty: one_of(random, &[0.0, 0.0, 0.4]),
        logit_bias: tokens[..random.below(3)].iter().copied().zip([4.0, -100.0]).collect(),
        suppress_tokens: (0..suppressed).map(|_| random.below(vocabulary) as u32).collect(),
        seed: random.below(usize::MAX) as u64,
    };
    let mut sampler = Sampler::new(&sampling, vocabulary, &tokens[1..6], random.below(3) as u64)?;
    for _ in 0..random.below(9) {
        sampler.accept(one_of(random, &tokens[4..]));
    }
    let pick = match random.below(8) {
        0 => Pick::Given(tokens[0]),
        1 => Pick::Processed { draw: sampler.draw(), given: Some(tokens[0]) },
        2..5 => Pick::Processed { draw: sampler.draw(), given: None },
        _ => Pick::Sample(sampler.draw()),
    };
    Ok(Readout { pick, top_logprobs: one_of(random, &[0, 0, 0, 1, 20]), digest: random.below(2) == 0 })
}

fn bits(outcome: Result<Outcome>) -> Vec<u32> {
    let Ok(Outcome { token, logprob, top_logprobs, digest, processed }) = outcome else { return vec![u32::MAX] };
    let mut scored = [vec![(token, logprob)], top_logprobs].concat();
    if let Some(Processed { logprob, top_logprobs, last_survivor }) = processed.as_deref() {
        scored.push((*last_survivor, *logprob));
        scored.extend(top_logprobs);
    }
    let tokens = scored.into_iter().flat_map(|(token, logprob)| [token, logprob.to_bits()]);
    tokens.chain(digest.into_iter().flat_map(|digest| bytemuck::cast::<_, [u32; 8]>(digest.0))).collect()
}
