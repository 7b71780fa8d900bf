//! Digests that pin version 1 of each profile, on rows long enough to meet every constant of the order. A change that
//! breaks one needs a new version, not a new digest.

use samebits::device::cases::Random;
use samebits::numerics::digest::Digest;
use samebits::ops::{Sampler, Sampling};
use samebits::{Numerics, Operand, reference};

fn row(name: &str, len: usize) -> Vec<f32> {
    Random::named(name).normal(len)
}

fn digest(values: &[f32]) -> String {
    format!("{:.16}", Digest::of_logits(values))
}

fn dots_and_attention(numerics: Numerics, operand: Operand) -> [String; 2] {
    const DIM: usize = 48;
    let [x, w] = ["x", "w"].map(|name| row(name, 1700 * DIM).into_iter().map(|x| operand.round(x)).collect::<Vec<_>>());
    let dots: Vec<f32> =
        (1..100).map(|n| reference::dot(&x[..37 * n], &w[..37 * n], numerics, numerics.order())).collect();
    let cached = |position: usize| (&x[position * DIM..][..DIM], &w[position * DIM..][..DIM]);
    let attend = |visible| {
        reference::attend(
            &w[..DIM],
            cached,
            visible,
            reference::Scoring::new(0.3),
            (numerics, operand, numerics.order()),
        )
    };
    [digest(&dots), digest(&[0..70, 0..1700, 300..1500].map(attend).concat())]
}

#[test]
fn the_dot_products_and_attention_are_pinned() {
    assert_eq!(Numerics::ALL.map(Numerics::version), [1, 1, 1, 1]);
    assert_eq!(dots_and_attention(Numerics::Portable, Operand::Bf16), ["b52c94e45615c16e", "73d38a0e3104f6bd"]);
    assert_eq!(dots_and_attention(Numerics::Portable, Operand::F32), ["ea1aebdec2395c6a", "6c2ffc4a0f268513"]);
    assert_eq!(dots_and_attention(Numerics::Hopper, Operand::Bf16), ["62825830499254aa", "2c9064dfde4e9794"]);
    assert_eq!(dots_and_attention(Numerics::Ampere, Operand::Bf16), ["3708911ab95f7b6b", "1361d1515a3b9677"]);
}

#[test]
fn the_ops_that_all_profiles_share_are_pinned() {
    let [x, y] = ["x", "y"].map(|name| row(name, 15_000).into_iter().map(|x| 5.0 * x).collect::<Vec<_>>());
    let mut sampler =
        Sampler::new(&Sampling { top_p: 0.9, temperature: 3.0, ..Sampling::default() }, 15_000, &[1], 2).unwrap();
    let token = |_| (reference::sample(&x, &sampler.draw()).unwrap() as f32, sampler.accept(0)).0;
    let results = [
        (1..=100).map(|n| reference::sum(&x[..150 * n])).collect(),
        [reference::rms_norm(&x, &y, 1e-5), reference::layer_norm(&x, &y, &y, 1e-5)].concat(),
        [reference::softmax(&x), reference::log_softmax(&x)].concat(),
        [reference::swiglu(&x, &y), reference::gelu(&x), reference::rope(&x, &y)].concat(),
        (0..20).map(token).collect(),
    ];
    assert_eq!(
        results.map(|values| digest(&values)),
        ["684f07958e15dc52", "8696a927434515f6", "eeec6cb9f75eee65", "fdc186602543ecba", "1ffe8deb32f9aab3"]
    );
}
