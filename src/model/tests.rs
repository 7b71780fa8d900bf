//! A description that no family gives, whose layers differ in all that they can, against plain f64 arithmetic.
#![allow(clippy::disallowed_methods, reason = "f64 results to compare with; they define no bits")]

use super::{Model, Step};
use crate::checkpoint::description::{
    Activation, AttentionSpec, Description, FeedForward, Layer, MatrixSpec, Mixer, MlpSpec, NormSpec, State,
};
use crate::checkpoint::rope::Rope;
use crate::checkpoint::{Checkpoint, Tensors};
use crate::ops::{Outcome, PAGE, Pick, Readout, Sequence, Storage};
use crate::{Device, Numerics, Operand};

const HIDDEN: usize = 40;
const VOCABULARY: usize = 50;
const TOKENS: usize = 70;

fn layer(
    name: &str,
    [heads, kv_heads, head_dim]: [usize; 3],
    theta: Option<f64>,
    window: Option<usize>,
    (activation, width): (Activation, usize),
) -> Layer {
    let matrix = |part: &str, outputs, inputs| MatrixSpec::new(format!("{name}.{part}"), outputs, inputs);
    let norm = |part: &str| NormSpec::rms(&format!("{name}.{part}"), HIDDEN, 1e-6);
    let qkv = matrix("qkv", (heads + 2 * kv_heads) * head_dim, HIDDEN);
    let attention = AttentionSpec {
        rope: theta.map(Rope::new),
        scale: 2.0 / head_dim as f32,
        window,
        ..AttentionSpec::new(qkv, [heads, kv_heads, head_dim], matrix("projection", HIDDEN, heads * head_dim))
    };
    let gated = activation == Activation::SwiGlu;
    let up = MatrixSpec { gated, ..matrix("up", if gated { 2 * width } else { width }, HIDDEN) };
    let mlp = MlpSpec { up, activation, down: matrix("down", HIDDEN, width) };
    Layer::new(norm("first_norm"), attention, norm("second_norm"), FeedForward::Mlp(mlp))
}

fn uneven() -> Description {
    let layers = vec![
        layer("a", [4, 2, 8], Some(100.0), Some(9), (Activation::SwiGlu, 70)),
        layer("b", [3, 1, 20], Some(1e4), None, (Activation::Gelu, 33)),
        layer("c", [2, 2, 7], None, Some(30), (Activation::SwiGlu, 16)),
        layer("d", [4, 2, 8], Some(1e6), None, (Activation::SwiGlu, 70)),
    ];
    Description::new(
        TOKENS,
        MatrixSpec::new("embedding", VOCABULARY, HIDDEN),
        layers,
        NormSpec::rms("norm", HIDDEN, 1e-6),
    )
}

fn token(position: usize) -> u32 {
    (position * position % VOCABULARY) as u32
}

/// The outcome of each position's next token, computed `chunk` rows at a time.
fn score(checkpoint: &Checkpoint, device: Device, chunk: usize) -> Vec<Outcome> {
    let mut model = Model::load(checkpoint, device).unwrap();
    let pages: Vec<u32> = (0..TOKENS.div_ceil(PAGE) as u32).collect();
    let mut cache = model.cache(pages.len(), 1).unwrap();
    let mut outcomes = Vec::new();
    for start in (0..TOKENS).step_by(chunk) {
        let positions = start..TOKENS.min(start + chunk);
        let readout = |position| Readout { pick: Pick::Given(token(position + 1)), top_logprobs: 0, digest: true };
        let step = Step {
            tokens: &positions.clone().map(token).collect::<Vec<_>>(),
            sequences: vec![Sequence { start, rows: positions.len(), pages: pages.clone() }],
            outputs: &(0..positions.len() as u32).collect::<Vec<_>>(),
            readouts: &positions.map(readout).collect::<Vec<_>>(),
        };
        outcomes.extend(model.step_in(step, &mut cache).unwrap().into_iter().map(Result::unwrap));
    }
    outcomes
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// A random model's gains are all 1.
fn rms_norm(x: &[f64]) -> Vec<f64> {
    let rms = (dot(x, x) / x.len() as f64 + 1e-6).sqrt();
    x.iter().map(|x| x / rms).collect()
}

fn rows_of(tensors: &Tensors, matrix: &MatrixSpec) -> Vec<Vec<f64>> {
    let values = tensors.widened(&matrix.parts[0].weight()).unwrap();
    values.chunks(matrix.inputs).map(|row| row.iter().map(|&x| x.into()).collect()).collect()
}

fn times(matrix: &[Vec<f64>], x: &[f64]) -> Vec<f64> {
    matrix.iter().map(|row| dot(row, x)).collect()
}

/// The attention of the last of `qkv`'s rows.
fn attend(attention: &AttentionSpec, qkv: &[Vec<f64>]) -> Vec<f64> {
    let AttentionSpec { heads, kv_heads, head_dim, .. } = *attention;
    let head = |position: usize, index: usize| &qkv[position][index * head_dim..][..head_dim];
    let rotated = |position: usize, index: usize| {
        let (mut x, half) = (head(position, index).to_vec(), head_dim / 2);
        let Some(Rope { theta, .. }) = attention.rope else { return x };
        for pair in 0..half {
            let (sin, cos) = (position as f64 / theta.powf(pair as f64 / half as f64)).sin_cos();
            (x[pair], x[pair + half]) = (x[pair] * cos - x[pair + half] * sin, x[pair + half] * cos + x[pair] * sin);
        }
        x
    };
    let seen = qkv.len().saturating_sub(attention.window.unwrap_or(usize::MAX))..qkv.len();
    let mut out = Vec::new();
    for query in 0..heads {
        let key = heads + query / (heads / kv_heads);
        let score = |position| dot(&rotated(qkv.len() - 1, query), &rotated(position, key));
        let weights: Vec<f64> =
            seen.clone().map(|position| (score(position) * f64::from(attention.scale)).exp()).collect();
        for element in 0..head_dim {
            let values: Vec<f64> = seen.clone().map(|position| head(position, key + kv_heads)[element]).collect();
            out.push(dot(&weights, &values) / weights.iter().sum::<f64>());
        }
    }
    out
}

fn activate(activation: Activation, x: &[f64]) -> Vec<f64> {
    let gelu = |x: &f64| 0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x * x * x)).tanh());
    match activation {
        Activation::Gelu => x.iter().map(gelu).collect(),
        Activation::GeGlu | Activation::ClampedSwiGlu => unreachable!("no layer here has them"),
        Activation::SwiGlu => {
            x.iter().zip(&x[x.len() / 2..]).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
        }
    }
}

fn exact_logprobs(checkpoint: &Checkpoint) -> Vec<f64> {
    let (description, tensors) = checkpoint.weights().unwrap();
    let add = |row: &mut [f64], more: Vec<f64>| row.iter_mut().zip(more).for_each(|(x, more)| *x += more);
    let embedding = rows_of(tensors, &description.embedding);
    let mut residual: Vec<_> = (0..TOKENS).map(|position| embedding[token(position) as usize].clone()).collect();
    for layer in &description.layers {
        let (Mixer::Attention(attention), FeedForward::Mlp(mlp)) = (&layer.mixer, &layer.feed_forward) else {
            panic!("these layers are dense");
        };
        let [qkv, projection, up, down] =
            [&attention.qkv, &attention.projection, &mlp.up, &mlp.down].map(|matrix| rows_of(tensors, matrix));
        let qkv: Vec<_> = residual.iter().map(|row| times(&qkv, &rms_norm(row))).collect();
        for (position, row) in residual.iter_mut().enumerate() {
            add(row, times(&projection, &attend(attention, &qkv[..=position])));
            let activated = activate(mlp.activation, &times(&up, &rms_norm(row)));
            add(row, times(&down, &activated));
        }
    }
    let output = rows_of(tensors, &description.output);
    let logprob = |(position, row): (usize, &Vec<f64>)| {
        let logits = times(&output, &rms_norm(row));
        logits[token(position + 1) as usize] - logits.iter().map(|x| x.exp()).sum::<f64>().ln()
    };
    residual.iter().enumerate().map(logprob).collect()
}

/// Checks that chunks and back ends change no bit, and returns the largest error of a log-probability.
fn largest_error(description: Description) -> f64 {
    let checkpoint = Checkpoint::random(description);
    let outcomes = score(&checkpoint, Device::reference(Numerics::Portable).unwrap(), TOKENS);
    for chunk in [1, 17, TOKENS] {
        assert_eq!(score(&checkpoint, Device::cpu().unwrap(), chunk), outcomes, "in chunks of {chunk}");
    }
    let error = |(outcome, exact): (&Outcome, f64)| (f64::from(outcome.logprob) - exact).abs();
    outcomes.iter().zip(exact_logprobs(&checkpoint)).map(error).max_by(f64::total_cmp).unwrap()
}

#[test]
fn layers_may_differ_in_heads_rope_window_and_width() {
    let mut description = uneven();
    description.widen();
    let error = largest_error(description);
    assert!(error < 1e-4, "{error}");
}

#[test]
fn matrices_and_states_may_differ_in_storage() {
    let mut description = uneven();
    let Mixer::Attention(attention) = &mut description.layers[0].mixer else { unreachable!() };
    attention.projection.storage = Storage::F32;
    description.layers[3].state = State::Paged { operand: Operand::F32 };
    description.output.storage = Storage::F32;
    let error = largest_error(description);
    assert!(error < 0.05, "{error}");
}
