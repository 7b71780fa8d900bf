//! Gated DeltaNet: its accuracy, its independence of how a sequence is cut, and its checks.

use approx::assert_relative_eq;
use samebits::device::cases::Random;
use samebits::numerics::digest::Digest;
use samebits::ops::{DeltaNet, DeltaNetLayout, DeltaNetShape, Format, Recurrence, Recurrences, Save, Shape, Tensor};
use samebits::{Device, Numerics, Result};

use crate::{bits, devices};

const SHAPE: DeltaNetShape = DeltaNetShape {
    key_heads: 2,
    value_heads: 4,
    key_dim: 72,
    value_dim: 24,
    taps: 4,
    layout: DeltaNetLayout::Stacked,
};
const ROWS: usize = 200;
const RATES: [f32; 4] = [-0.001, -0.03, -1.0, -30.0];

/// The convolution, the rates, the bias and the gain.
fn weights() -> [Vec<f32>; 4] {
    let mut random = Random::named("weights");
    [random.normal(SHAPE.taps * SHAPE.channels()), RATES.to_vec(), random.normal(4), random.normal(SHAPE.value_dim)]
}

fn input() -> Vec<f32> {
    Random::named("input").normal(ROWS * SHAPE.inputs())
}

fn slots(device: &mut Device, count: usize) -> Tensor<'static> {
    device.zeros(Shape::new(count, SHAPE.state_len()), Format::Plain).unwrap()
}

fn sequence(rows: usize, from: Option<u32>, saves: &[(usize, u32)]) -> Recurrence {
    Recurrence { rows, from, saves: saves.iter().map(|&(rows, slot)| Save { rows, slot }).collect() }
}

fn run(
    device: &mut Device,
    shape: DeltaNetShape,
    x: &[f32],
    of: Vec<Recurrence>,
    states: &mut Tensor,
) -> Result<Vec<f32>> {
    let (mut batch, rows) = (Recurrences::default(), x.len() / SHAPE.inputs());
    device.set_recurrences(&mut batch, of)?;
    let [convolution, rate, bias, gain] = &weights().map(|w| device.tensor(&w, Shape::new(1, w.len())).unwrap());
    let x = device.tensor(x, Shape::new(rows, SHAPE.inputs()))?;
    let mut out = device.zeros(Shape::new(rows, SHAPE.outputs()), Format::Plain)?;
    let op = DeltaNet { shape, batch: &batch, convolution, rate, bias, gain, epsilon: 1e-6 };
    device.delta_net(&x, op, states, &mut out)?;
    device.to_vec(&out)
}

fn whole(device: &mut Device) -> Vec<f32> {
    let mut states = slots(device, 0);
    run(device, SHAPE, &input(), vec![sequence(ROWS, None, &[])], &mut states).unwrap()
}

/// The layer as its paper states it, in f64.
fn exact() -> Vec<f64> {
    let DeltaNetShape { key_heads, value_heads, key_dim, value_dim, taps, .. } = SHAPE;
    let widen = |x: Vec<f32>| x.into_iter().map(f64::from).collect::<Vec<_>>();
    let (x, [convolution, rate, bias, gain]) = (widen(input()), weights().map(widen));
    let x: Vec<&[f64]> = x.chunks(SHAPE.inputs()).collect();
    let sigmoid = |x: f64| 1.0 / (1.0 + (-x).exp());
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let scaled = |x: &[f64], factor: f64| x.iter().map(|x| x * factor).collect::<Vec<_>>();
    let unit = |x: &[f64]| scaled(x, (dot(x, x) + 1e-6).powf(-0.5));

    let (mut states, mut out) = (vec![vec![vec![0.0; key_dim]; value_dim]; value_heads], Vec::new());
    for row in 0..ROWS {
        let convolve = |channel: usize| {
            let term =
                |back: usize| convolution[(taps - 1 - back) * SHAPE.channels() + channel] * x[row - back][channel];
            let sum: f64 = (0..taps.min(row + 1)).map(term).sum();
            sum * sigmoid(sum)
        };
        let convolved: Vec<f64> = (0..SHAPE.channels()).map(convolve).collect();
        let (keys, values) = convolved.split_at(2 * key_heads * key_dim);
        let (z, gates) = x[row][SHAPE.channels()..].split_at(SHAPE.outputs());
        for (head, state) in states.iter_mut().enumerate() {
            let key_head = head / (value_heads / key_heads);
            let [q, k] = [key_head, key_heads + key_head].map(|index| unit(&keys[index * key_dim..][..key_dim]));
            let decay = (rate[head] * (gates[value_heads + head] + bias[head]).exp().ln_1p()).exp();
            let mut o = Vec::new();
            for (column, v) in state.iter_mut().zip(&values[head * value_dim..]) {
                *column = scaled(column, decay);
                let delta = sigmoid(gates[head]) * (v - dot(&k, column));
                column.iter_mut().zip(&k).for_each(|(s, k)| *s += k * delta);
                o.push(dot(&q, column) / (key_dim as f64).sqrt());
            }
            let normed = scaled(&o, (dot(&o, &o) / value_dim as f64 + 1e-6).powf(-0.5));
            let gated = normed.iter().zip(&gain).zip(&z[head * value_dim..]);
            out.extend(gated.map(|((o, gain), &z)| o * gain * z * sigmoid(z)));
        }
    }
    out
}

#[test]
fn delta_net_is_accurate() {
    let ours = whole(&mut Device::reference(Numerics::Portable).unwrap());
    let ours: Vec<f64> = ours.into_iter().map(f64::from).collect();
    assert_relative_eq!(ours[..], exact()[..], epsilon = 1e-5, max_relative = 1e-5);
}

/// A change that breaks this needs a new version of every profile, not a new digest.
#[test]
fn delta_net_is_pinned_and_the_same_in_every_profile() {
    for numerics in Numerics::ALL {
        let y = whole(&mut Device::reference(numerics).unwrap());
        assert_eq!(format!("{:.16}", Digest::of_logits(&y)), "8f5a82dcca9260d8", "{numerics}");
    }
}

#[test]
fn no_cut_of_a_sequence_changes_a_bit_of_delta_net() {
    let (x, width, mut random) = (input(), SHAPE.inputs(), Random::named("cuts"));
    for mut device in devices(Numerics::Portable) {
        let (mut states, mut from, mut y) = (slots(&mut device, 2), None, Vec::new());
        while y.len() < ROWS * SHAPE.outputs() {
            // Like a step with a draft, each runs past the rows that it keeps.
            let done = y.len() / SHAPE.outputs();
            let longest = [2, 40][random.below(2)];
            let rows = 1 + random.below(longest.min(ROWS - done));
            let (kept, slot) = (1 + random.below(rows), random.below(2) as u32);
            let batch = vec![sequence(rows, from.replace(slot), &[(kept, slot)])];
            let part = run(&mut device, SHAPE, &x[done * width..][..rows * width], batch, &mut states).unwrap();
            y.extend(&part[..kept * SHAPE.outputs()]);
        }
        assert!(bits(&y) == bits(&whole(&mut device)), "{}", device.name());
    }
}

#[test]
fn each_of_the_control_s_orders_changes_delta_net() {
    let mut device = Device::cpu().unwrap();
    let [few, some, many] = [1, 9, 100].map(|rows| {
        device.set_order(Numerics::Portable.control_order(rows)).unwrap();
        bits(&whole(&mut device))
    });
    assert!(few != some && some != many && few != many);
}

#[test]
fn delta_net_refuses_clashing_slots_and_wrong_sizes() {
    let mut device = Device::cpu().unwrap();
    let (x, mut states) = (&input()[..2 * SHAPE.inputs()], slots(&mut device, 2));
    let plain = || vec![sequence(2, None, &[])];
    for (shape, batch, expected) in [
        (SHAPE, vec![sequence(0, None, &[])], "no rows"),
        (SHAPE, vec![sequence(3, None, &[])], "input must be"),
        (SHAPE, vec![sequence(2, Some(2), &[])], "slot 2 is outside 2 slots"),
        (SHAPE, vec![sequence(2, None, &[(2, 7)])], "slot 7 is outside 2 slots"),
        (SHAPE, vec![sequence(2, None, &[(3, 0)])], "from 1 to 2"),
        (SHAPE, vec![sequence(2, None, &[(2, 0), (1, 1)])], "ascending"),
        (SHAPE, vec![sequence(2, None, &[(1, 0), (2, 0)])], "slot 0 is saved to twice"),
        (SHAPE, vec![sequence(1, Some(1), &[]), sequence(1, None, &[(1, 1)])], "another saves to it"),
        (DeltaNetShape { key_heads: 0, ..SHAPE }, plain(), "can't share 0 key heads"),
        (DeltaNetShape { key_dim: 129, ..SHAPE }, plain(), "not 129"),
        (DeltaNetShape { taps: 0, ..SHAPE }, plain(), "taps, not 0"),
        (DeltaNetShape { taps: 3, ..SHAPE }, plain(), "the convolution must be"),
    ] {
        let error = run(&mut device, shape, x, batch, &mut states).unwrap_err().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
