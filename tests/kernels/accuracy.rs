//! The reference against f64. Every other kernel has the reference's bits, and so its accuracy.

use approx::{assert_abs_diff_eq, assert_relative_eq};
use samebits::device::cases::Random;
use samebits::numerics::Accumulation;
use samebits::ops::{Epilogue, Gate, GateForm, Rescale, Shape};
use samebits::{Numerics, Operand, reference};

const LENGTHS: [usize; 6] = [1, 17, 256, 300, 2049, 100_003];
const PROFILES: [(Numerics, Operand); 4] = [
    (Numerics::Portable, Operand::F32),
    (Numerics::Portable, Operand::Bf16),
    (Numerics::Hopper, Operand::Bf16),
    (Numerics::Ampere, Operand::Bf16),
];

fn row(name: &str, len: usize) -> (Vec<f32>, Vec<f64>) {
    let narrow = Random::named(name).normal(len);
    let wide = narrow.iter().map(|&x| x.into()).collect();
    (narrow, wide)
}

fn assert_near(ours: &[f32], exact: impl IntoIterator<Item = f64>, tolerance: f64) {
    let (ours, exact): (Vec<f64>, Vec<f64>) = (ours.iter().map(|&x| x.into()).collect(), exact.into_iter().collect());
    assert_relative_eq!(ours[..], exact[..], epsilon = tolerance, max_relative = tolerance);
}

fn softmax(x: &[f64]) -> Vec<f64> {
    let total: f64 = x.iter().map(|x| x.exp()).sum();
    x.iter().map(|x| x.exp() / total).collect()
}

#[test]
fn reductions_are_accurate() {
    for len in LENGTHS {
        let (x, exact) = row("x", len);
        let (sum, typical) = (exact.iter().sum::<f64>(), (len as f64).sqrt());
        assert_abs_diff_eq!(f64::from(reference::sum(&x)), sum, epsilon = 4e-7 * typical);
        assert_abs_diff_eq!(f64::from(reference::mean(&x)), sum / len as f64, epsilon = 4e-7 / typical);
        let largest = exact.iter().copied().fold(f64::MIN, f64::max);
        assert_eq!(f64::from(reference::max(&x)), largest);
        assert_eq!(reference::argmax(&x), exact.iter().position(|&x| x == largest));
    }
}

#[test]
fn dot_products_are_accurate() {
    for (len, (numerics, operand)) in LENGTHS.into_iter().flat_map(|len| PROFILES.map(|profile| (len, profile))) {
        let [x, w] = ["x", "w"].map(|name| row(name, len).0.into_iter().map(|x| operand.round(x)).collect::<Vec<_>>());
        let exact: f64 = x.iter().zip(&w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
        // Tensor cores truncate, so their error grows with each block, not with the root of their number.
        let growth = match numerics.accumulation() {
            Accumulation::TensorCore(core) => 1.0 + len as f64 / core.block as f64 / 8.0,
            Accumulation::Fma => 2.0,
        };
        let ours = reference::dot(&x, &w, numerics, numerics.order());
        assert_abs_diff_eq!(f64::from(ours), exact, epsilon = 1e-6 * growth * (len as f64).sqrt());
    }
}

#[test]
fn norms_are_accurate() {
    for len in LENGTHS {
        let [(x, exact), (gain, exact_gain), (bias, exact_bias)] = ["x", "gain", "bias"].map(|name| row(name, len));
        let normalised = |centre: f64| {
            let rms = (exact.iter().map(|x| (x - centre).powi(2)).sum::<f64>() / len as f64 + 0.01).sqrt();
            exact.iter().zip(&exact_gain).map(move |(x, gain)| (x - centre) / rms * gain)
        };
        assert_near(&reference::rms_norm(&x, &gain, 0.01), normalised(0.0), 1e-6);
        let centred = normalised(exact.iter().sum::<f64>() / len as f64);
        assert_near(&reference::layer_norm(&x, &gain, &bias, 0.01), centred.zip(&exact_bias).map(|(y, b)| y + b), 2e-6);
    }
}

#[test]
fn softmax_is_accurate() {
    for len in LENGTHS {
        let (x, exact) = row("x", len);
        let x: Vec<f32> = x.iter().map(|x| x * 8.0).collect();
        let exact = softmax(&exact.iter().map(|x| x * 8.0).collect::<Vec<_>>());
        let ratios: Vec<f32> =
            reference::softmax(&x).iter().zip(&exact).map(|(&p, exact)| (f64::from(p) / exact) as f32).collect();
        assert_near(&ratios, vec![1.0; len], 3e-6);
        assert_near(&reference::log_softmax(&x), exact.iter().map(|p| p.ln()), 5e-7);
    }
}

#[test]
fn activations_are_accurate() {
    let x: Vec<f32> = (-2000..2000).map(|i| i as f32 / 64.0).collect();
    let (up, exact_up) = row("up", x.len());
    let exact = x.iter().map(|&x| f64::from(x));
    assert_near(
        &reference::swiglu(&x, &up),
        exact.clone().zip(exact_up).map(|(x, up)| x / (1.0 + (-x).exp()) * up),
        5e-7,
    );
    let inner = |x: f64| (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
    assert_near(&reference::gelu(&x), exact.map(|x| 0.5 * x * (1.0 + inner(x).tanh())), 5e-7);
}

#[test]
fn gated_activations_are_accurate_on_both_sides_of_the_clamp() {
    let [gate, up] = ["gate", "up"].map(|name| row(name, 4000).0.into_iter().map(|x| 6.0 * x).collect::<Vec<_>>());
    let pairs = gate.iter().zip(&up).map(|(&gate, &up)| (f64::from(gate), f64::from(up)));
    let clamped = pairs.clone().map(|(gate, up)| (gate.min(7.0), up.clamp(-7.0, 7.0)));
    let exact = clamped.map(|(gate, up)| gate / (1.0 + (-1.702 * gate).exp()) * (up + 1.0));
    assert_near(&reference::glu(Epilogue::ClampedSwiGlu, &gate, &up), exact, 1e-6);
    let exact = reference::gelu(&gate).into_iter().zip(pairs).map(|(gelu, (_, up))| f64::from(gelu) * up);
    assert_near(&reference::glu(Epilogue::GeGlu, &gate, &up), exact, 2e-7);
}

#[test]
fn rescaling_is_accurate() -> samebits::Result<()> {
    let device = &mut samebits::Device::reference(Numerics::Portable)?;
    let [(x, exact), (gain, exact_gain), (gate, exact_gate)] =
        [("x", 64), ("gain", 32), ("gate", 70)].map(|(name, len)| row(name, len));
    let mut tensor = |values: &[f32]| device.tensor(values, Shape::new(1, values.len()));
    let (input, gain, gate, mut out) = (tensor(&x)?, tensor(&gain)?, tensor(&gate)?, tensor(&x)?);
    let gate = Some(Gate { values: &gate, form: GateForm::Columns { first: 6 } });
    let rescale = Rescale { norm: Some((&gain, 0.01)), factor: 3.0, gate, soft_cap: Some(2.0), add: true };
    device.rescale(Some(&input), rescale, &mut out)?;
    let rms = |i: usize| (exact[i / 32 * 32..][..32].iter().map(|x| x * x).sum::<f64>() / 32.0 + 0.01).sqrt();
    let gated = |i: usize| exact[i] / rms(i) * exact_gain[i % 32] * 3.0 * exact_gate[i + 6];
    assert_near(&device.to_vec(&out)?, (0..64).map(|i| exact[i] + 2.0 * (gated(i) / 2.0).tanh()), 1e-6);
    Ok(())
}

#[test]
fn rope_turns_each_pair_by_its_angle() {
    let ((head, x), (_, angles)) = (row("head", 64), row("angles", 32));
    let rotation: Vec<f32> =
        angles.iter().map(|a| a.cos() as f32).chain(angles.iter().map(|a| a.sin() as f32)).collect();
    let turned = |i: usize| (x[i].hypot(x[i + 32]), x[i + 32].atan2(x[i]) + angles[i]);
    let exact = (0..32).map(turned).map(|(r, a)| r * a.cos()).chain((0..32).map(turned).map(|(r, a)| r * a.sin()));
    assert_near(&reference::rope(&head, &rotation), exact, 5e-7);
}

#[test]
fn attention_is_accurate() {
    const DIM: usize = 32;
    for (numerics, operand) in PROFILES {
        let operands = |name, len| row(name, len).0.into_iter().map(|x| operand.round(x)).collect::<Vec<f32>>();
        let (query, keys, values) = (operands("q", DIM), operands("k", 1300 * DIM), operands("v", 1300 * DIM));
        let cached = |position: usize| (&keys[position * DIM..][..DIM], &values[position * DIM..][..DIM]);
        for visible in [0..1, 0..65, 0..1300, 500..1100] {
            let score =
                |at| 0.5 * query.iter().zip(cached(at).0).map(|(&q, &k)| f64::from(q) * f64::from(k)).sum::<f64>();
            let weights = softmax(&visible.clone().map(score).collect::<Vec<_>>());
            let mix = |i: usize| visible.clone().zip(&weights).map(|(at, w)| w * f64::from(cached(at).1[i])).sum();
            let (scale, arithmetic) = (0.5 * std::f32::consts::LOG2_E, (numerics, operand, numerics.order()));
            let ours = reference::attend(&query, cached, visible.clone(), reference::Scoring::new(scale), arithmetic);
            // A bf16 weight is off by up to 2^-8.
            assert_near(&ours, (0..DIM).map(mix), if operand == Operand::F32 { 3e-6 } else { 4e-3 });
        }
    }
}

#[test]
fn routing_takes_the_likeliest_experts_and_the_lowest_id_on_a_tie() {
    let logits = [1.0, 3.0, 1.0, 0.0];
    let p = softmax(&logits.map(f64::from));
    for (normalise, total) in [(false, 1.0), (true, p[0] + p[1])] {
        let (experts, shares): (Vec<usize>, Vec<f32>) = reference::route(&logits, 2, normalise).into_iter().unzip();
        assert_eq!(experts, [0, 1]);
        assert_near(&shares, [p[0] / total, p[1] / total], 3e-7);
    }
}
