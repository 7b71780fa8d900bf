//! Faults that other engines' kernels have shipped.

use samebits::device::cases::Random;
use samebits::device::slices;
use samebits::ops::{
    Attention, Batch, CacheShape, Format, Indices, KvCache, KvShape, Pick, Readout, Reduction, Sampler, Sampling,
    Sequence, Shape, Softmax,
};
use samebits::{Device, Isa, Numerics, Operand, Result};

use crate::{bits, devices, open, weights};

type Op = Box<dyn Fn(&mut Device, &[f32], Shape) -> Result<Vec<f32>>>;

fn row_ops(device: &mut Device, cols: usize) -> Vec<(&'static str, Op)> {
    let (w, gain) = (Random::named("w").normal(40 * cols), Random::named("gain").normal(cols));
    let [narrow, wide] =
        [Operand::Bf16, Operand::F32].map(|operand| weights(device, &w, Shape::new(40, cols), operand));
    let rotation = gain[..64].to_vec();
    let draw = Sampler::new(&Sampling { top_p: 0.9, ..Sampling::default() }, cols, &[], 0).unwrap().draw();
    let sample = move |device: &mut Device, x: &[f32], shape: Shape| {
        let readout = Readout { pick: Pick::Sample(draw.clone()), top_logprobs: 0, digest: false };
        let logits = device.view(x, shape)?;
        let outcomes = device.read_out(&logits, &vec![readout; shape.rows])?;
        outcomes.into_iter().map(|outcome| Ok(outcome?.logprob)).collect()
    };
    vec![
        ("bf16 matmul", Box::new(move |device, x, shape| slices::matmul(device, x, shape, &narrow))),
        ("f32 matmul", Box::new(move |device, x, shape| slices::matmul(device, x, shape, &wide))),
        ("sum", Box::new(|device, x, shape| slices::reduce(device, x, shape, Reduction::Sum))),
        ("mean", Box::new(|device, x, shape| slices::reduce(device, x, shape, Reduction::Mean))),
        ("max", Box::new(|device, x, shape| slices::reduce(device, x, shape, Reduction::Max))),
        (
            "argmax",
            Box::new(|device, x, shape| Ok(slices::argmax(device, x, shape)?.iter().map(|&i| i as f32).collect())),
        ),
        ("softmax", Box::new(|device, x, shape| slices::softmax(device, x, shape, Softmax::Probabilities))),
        ("log-softmax", Box::new(|device, x, shape| slices::softmax(device, x, shape, Softmax::Log))),
        ("rms_norm", Box::new(move |device, x, shape| slices::rms_norm(device, x, shape, &gain, 1e-5))),
        ("rope", Box::new(move |device, x, shape| slices::rope(device, x, shape, &rotation.repeat(shape.rows), 64))),
        ("swiglu", Box::new(|device, x, shape| slices::swiglu(device, x, x, shape))),
        ("sampler", Box::new(sample)),
    ]
}

#[test]
fn row_is_unchanged_by_the_row_count_and_its_slot() {
    const COLS: usize = 4096;
    // Three different rows, at each of three offsets, put every one of them in every slot.
    let rows = Random::named("rows").normal(3 * COLS).repeat(87);
    for isa in Isa::available().into_iter().filter(|&isa| isa != Isa::Scalar) {
        let mut device = open(isa, 2, Numerics::Portable);
        for (name, op) in row_ops(&mut device, COLS) {
            let mut run = |first: usize, count| {
                bits(&op(&mut device, &rows[first * COLS..][..count * COLS], Shape::new(count, COLS)).unwrap())
            };
            let alone = [0, 1, 2].map(|row| run(row, 1));
            for (count, first) in
                [1, 2, 15, 16, 17, 33, 255, 256, 257].into_iter().flat_map(|n| [(n, 0), (n, 1), (n, 2)])
            {
                for (slot, result) in run(first, count).chunks(alone[0].len()).enumerate() {
                    assert!(result == alone[(first + slot) % 3], "{name} on {isa}: slot {slot} of {count}");
                }
            }
        }
    }
}

#[test]
fn f32_operands_lose_no_precision() {
    for mut device in devices(Numerics::Portable) {
        let w = weights(&mut device, &[2049.0], Shape::new(1, 1), Operand::F32);
        assert_eq!(slices::matmul(&mut device, &[1.0], Shape::new(1, 1), &w).unwrap(), [2049.0]);
    }
}

const DIM: usize = 16;

fn attend(device: &mut Device, cache: &mut KvCache, start: usize, qkv: &[f32]) -> Vec<f32> {
    let (rows, mut batch) = (qkv.len() / (3 * DIM), Batch::default());
    device.set_batch(&mut batch, vec![Sequence { start, rows, pages: (0..8).collect() }]).unwrap();
    let qkv = device.tensor(qkv, Shape::new(rows, 3 * DIM)).unwrap();
    let mut out = device.zeros(Shape::new(rows, DIM), Format::Plain).unwrap();
    let attention = Attention::new(&batch, 0, 1, 0.25);
    device.attend(&qkv, attention, cache, &mut out).unwrap();
    device.to_vec(&out).unwrap()
}

fn cache(device: &mut Device, operand: Operand) -> KvCache {
    device.kv_cache(CacheShape { pages: 8, layers: vec![KvShape { kv_heads: 1, head_dim: DIM, operand }] }).unwrap()
}

#[test]
fn one_token_is_unchanged_by_a_cache_full_of_nan() {
    let token = Random::named("token").normal(3 * DIM);
    for (mut device, operand) in [Operand::Bf16, Operand::F32]
        .into_iter()
        .flat_map(|operand| devices(Numerics::Portable).into_iter().map(move |device| (device, operand)))
    {
        let (mut clean, mut used) = (cache(&mut device, operand), cache(&mut device, operand));
        assert!(attend(&mut device, &mut used, 0, &[f32::NAN; 128 * 3 * DIM]).iter().all(|x| x.is_nan()));
        let expected = attend(&mut device, &mut clean, 0, &token);
        assert!(expected.iter().all(|x| x.is_finite()));
        assert_eq!(bits(&attend(&mut device, &mut used, 0, &token)), bits(&expected));
    }
}

#[test]
fn an_infinite_value_spoils_only_the_positions_from_its_own_on() {
    let mut qkv = Random::named("qkv").normal(20 * 3 * DIM);
    for mut device in devices(Numerics::Portable) {
        let mut cache = cache(&mut device, Operand::Bf16);
        qkv[(9 * 3 + 2) * DIM] = 1.0;
        let expected = attend(&mut device, &mut cache, 0, &qkv);
        qkv[(9 * 3 + 2) * DIM] = f32::INFINITY;
        let spoilt = attend(&mut device, &mut cache, 0, &qkv);
        assert_eq!(bits(&spoilt[..9 * DIM]), bits(&expected[..9 * DIM]));
        assert!(spoilt[9 * DIM..].iter().all(|x| x.is_nan()));
    }
}

/// Zeros that are never written take address space but no memory.
#[test]
fn a_row_that_starts_past_2_to_the_31_has_the_right_values() {
    const COLS: usize = 4096;
    let shape = Shape::new((1 << 31) / COLS + 2, COLS);
    let mut zeros = memmap2::MmapOptions::new().len(4 * shape.elements()).no_reserve_swap().map_anon().unwrap();
    let x: &mut [f32] = bytemuck::cast_slice_mut(&mut zeros);
    x[shape.elements() - COLS..].fill(0.5);
    let mut device = Device::cpu().unwrap();
    let sums = slices::reduce(&mut device, x, shape, Reduction::Sum).unwrap();
    assert_eq!(sums[shape.rows - 2..], [0.0, 2048.0]);

    let (x, mut last) = (device.view(x, shape).unwrap(), Indices::default());
    let mut row = device.zeros(Shape::new(1, COLS), Format::Plain).unwrap();
    device.set_indices(&mut last, &[shape.rows as u32 - 1]).unwrap();
    device.copy_rows(&x, Some(&last), &mut row).unwrap();
    assert_eq!(device.to_vec(&row).unwrap(), [0.5; COLS]);
}
