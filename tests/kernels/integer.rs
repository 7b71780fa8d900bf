//! The `int8` profile and GGUF's blocks: accuracy against f64, faults, refusals, and the digests of version 1.

use samebits::device::cases::Random;
use samebits::device::slices;
use samebits::numerics::digest::Digest;
use samebits::numerics::integer::{Grouping, Quantised, rotate, unrotate};
use samebits::ops::{BlockType, Elements, Format, Matrix, Shape, Storage, Unpacked, Weights, WeightsSource};
use samebits::{Device, Isa, Numerics, Operand, bf16};

use crate::open;

fn reference() -> Device {
    Device::reference(Numerics::Int8).unwrap()
}

fn pack(device: &mut Device, storage: Storage, elements: Elements, shape: Shape) -> samebits::Result<Weights> {
    device.weights(&WeightsSource::stored_as(storage, &[Matrix { elements, shape }]))
}

/// Each row of `x` times each row of `w`, in f64.
fn exact(x: &[f32], w: &[f32], cols: usize) -> Vec<f64> {
    let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum();
    x.chunks(cols).flat_map(|x| w.chunks(cols).map(move |w| dot(x, w))).collect()
}

fn relative_error(ours: &[f32], exact: &[f64]) -> f64 {
    assert_eq!(ours.len(), exact.len());
    let errors: f64 = ours.iter().zip(exact).map(|(&ours, exact)| (f64::from(ours) - exact).powi(2)).sum();
    (errors / exact.iter().map(|exact| exact * exact).sum::<f64>()).sqrt()
}

/// Random blocks whose scales, wherever they lie, are finite and of moderate size.
fn blocks(kind: BlockType, shape: Shape) -> (Vec<u8>, Vec<f32>) {
    let (mut random, mut bytes, mut values) = (Random::named(kind.name()), Vec::new(), Vec::new());
    while values.len() < shape.elements() {
        let block: Vec<u8> = (0..kind.bytes()).map(|_| random.below(256) as u8).collect();
        let mut weights = vec![0.0; kind.weights()];
        Elements::Blocks(kind, &block).widen(0, &mut weights);
        if weights.iter().all(|w| w.abs() < 100.0) && weights.iter().any(|w| w.abs() > 0.1) {
            bytes.extend(block);
            values.extend(weights);
        }
    }
    (bytes, values)
}

#[test]
fn rotating_keeps_dot_products_and_can_be_undone() {
    for len in (32..=576).step_by(32) {
        let [x, w] = ["x", "w"].map(|name| Random::named(name).normal(len));
        let [mut rotated_x, mut rotated_w] = [x.clone(), w.clone()];
        rotate(&mut rotated_x);
        rotate(&mut rotated_w);
        assert!((exact(&rotated_x, &rotated_w, len)[0] - exact(&x, &w, len)[0]).abs() < 2e-5, "{len}");
        unrotate(&mut rotated_x);
        assert!(rotated_x.iter().zip(&x).all(|(back, x)| (back - x).abs() < 2e-6), "{len}");
    }
}

#[test]
fn rotating_flattens_an_outlier_and_a_mean() {
    let (mut outlier, mut mean) = ([0.0; 256], [1.0; 256]);
    outlier[77] = 16.0;
    for row in [&mut outlier, &mut mean] {
        rotate(row);
        assert_eq!(row.map(f32::abs), [1.0; 256]);
    }
}

/// Rounding both sides to 8 bits costs about 1%. Without the rotation, these outliers would make that about 3%.
#[test]
fn a_matmul_of_floats_is_accurate_at_any_length_and_with_outliers() {
    for cols in [17, 96, 256, 576, 960, 2049] {
        let (rows, outputs) = (Shape::new(8, cols), Shape::new(64, cols));
        let (mut x, mut w) =
            (Random::named("x").normal(rows.elements()), Random::named("w").normal(outputs.elements()));
        x.iter_mut().step_by(251).for_each(|x| *x *= 100.0);
        w.iter_mut().step_by(241).for_each(|w| *w *= 30.0);
        let mut device = reference();
        let weights = pack(&mut device, Storage::Int8, Elements::F32(&w), outputs).unwrap();
        let error = relative_error(&slices::matmul(&mut device, &x, rows, &weights).unwrap(), &exact(&x, &w, cols));
        assert!(error < 0.011, "{cols}: {error}");
        let row = slices::embed(&mut device, &weights, &[5]).unwrap();
        let error = relative_error(&row, &Vec::from_iter(w[5 * cols..][..cols].iter().map(|&w| f64::from(w))));
        assert!(error < 0.008, "{cols}: {error}");
    }
}

#[test]
fn blocks_are_used_as_stored_so_only_the_input_is_rounded() {
    let (rows, outputs) = (Shape::new(3, 768), Shape::new(8, 768));
    let x = Random::named("x").normal(rows.elements());
    for kind in BlockType::ALL {
        let (mut device, (bytes, values)) = (reference(), blocks(kind, outputs));
        let weights = pack(&mut device, Storage::Blocks(kind), Elements::Blocks(kind, &bytes), outputs).unwrap();
        let grouping = if kind.weights() == 32 { Grouping::By32 } else { Grouping::By256 };
        assert_eq!(weights.input_format(), Format::Quantised(grouping));
        let rounded = Quantised::new(&x, grouping).restore(grouping, x.len());
        let ours = slices::matmul(&mut device, &x, rows, &weights).unwrap();
        assert!(relative_error(&ours, &exact(&rounded, &values, rows.cols)) < 1e-6, "{kind}");
        assert!(relative_error(&ours, &exact(&x, &values, rows.cols)) < 0.012, "{kind}");
        assert_eq!(slices::embed(&mut device, &weights, &[0, 1]).unwrap(), values[..2 * rows.cols], "{kind}");
    }
}

#[test]
fn mxfp4_has_the_bits_of_its_bf16_values_in_the_profiles_of_floats() {
    let (rows, outputs) = (Shape::new(3, 320), Shape::new(40, 320));
    let (x, (bytes, values)) = (Random::named("x").normal(rows.elements()), blocks(BlockType::Mxfp4, outputs));
    let narrow: Vec<bf16> = values.iter().map(|&w| bf16::from_f32(w)).collect();
    for numerics in [Numerics::Portable, Numerics::Hopper, Numerics::Ampere] {
        let mut device = open(*Isa::available().last().unwrap(), 1, numerics);
        let [four_bits, sixteen] =
            [Elements::Blocks(BlockType::Mxfp4, &bytes), Elements::Bf16(&narrow)].map(|elements| {
                let weights = pack(&mut device, elements.storage(), elements, outputs).unwrap();
                Digest::of_logits(&slices::matmul(&mut device, &x, rows, &weights).unwrap())
            });
        assert_eq!(four_bits, sixteen, "{numerics}");
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_its_own_row_alone_and_zeros_give_zero() {
    let (rows, outputs) = (Shape::new(4, 512), Shape::new(20, 512));
    let mut x = Random::named("x").normal(rows.elements());
    (x[300], x[512 + 7]) = (f32::NAN, f32::INFINITY);
    x[1024..1536].fill(0.0);
    let ((bytes, values), kind) = (blocks(BlockType::Q4K, outputs), BlockType::Q4K);
    for isa in Isa::available() {
        let mut device = open(isa, 1, Numerics::Int8);
        for (storage, elements) in [
            (Storage::Int8, Elements::F32(&values)),
            (Storage::Blocks(kind), Elements::Blocks(kind, &bytes)),
            (Storage::Blocks(BlockType::Q8_0), Elements::Blocks(kind, &bytes)),
        ] {
            let weights = pack(&mut device, storage, elements, outputs).unwrap();
            let y = slices::matmul(&mut device, &x, rows, &weights).unwrap();
            assert!(y[..40].iter().all(|y| y.is_nan()) && y[40..60].iter().all(|y| y.to_bits() == 0), "{storage}");
            assert_eq!(y[60..], slices::matmul(&mut device, &x[1536..], Shape::new(1, 512), &weights).unwrap());
        }
    }
}

#[test]
fn the_control_changes_the_bits_of_each_grouping() {
    let (rows, outputs) = (Shape::new(1, 256), Shape::new(16, 256));
    let x = Random::named("x").normal(rows.elements());
    let [(small, values), (large, _)] = [BlockType::Q8_0, BlockType::Q6K].map(|kind| blocks(kind, outputs));
    for (storage, elements) in [
        (Storage::Int8, Elements::F32(&values)),
        (Storage::Blocks(BlockType::Q8_0), Elements::Blocks(BlockType::Q8_0, &small)),
        (Storage::Blocks(BlockType::Q6K), Elements::Blocks(BlockType::Q6K, &large)),
    ] {
        let mut device = reference();
        let weights = pack(&mut device, storage, elements, outputs).unwrap();
        let [few, some, many] = [1, 5, 17].map(|batch| {
            device.set_order(Numerics::Int8.control_order(batch)).unwrap();
            slices::matmul(&mut device, &x, rows, &weights).unwrap()
        });
        assert!(few != some && some != many && few != many, "{storage}");
    }
}

#[test]
fn what_a_profile_or_a_storage_can_t_hold_is_refused() {
    let (mut int8, mut portable, shape) = (reference(), Device::cpu().unwrap(), Shape::new(1, 32));
    let (q8_0, floats) = (Elements::Blocks(BlockType::Q8_0, &[0; 34]), Elements::F32(&[0.0; 32]));
    let (parts, split) = ([Matrix { elements: q8_0, shape }], Elements::Mxfp4 { codes: &[0; 16], scales: &[] });
    let unpacked = Unpacked { elements: floats, shape, transposed: false, stride: 32, bias: None };
    let errors = [
        (pack(&mut portable, q8_0.storage(), q8_0, shape).err(), "use int8"),
        (pack(&mut int8, Storage::Int8, q8_0, shape).err(), "lose precision"),
        (pack(&mut int8, Storage::Blocks(BlockType::Q4K), q8_0, shape).err(), "lose precision"),
        (pack(&mut int8, q8_0.storage(), q8_0, Shape::new(2, 16)).err(), "whole blocks of Q8_0"),
        (pack(&mut int8, split.storage(), split, shape).err(), "whole blocks of MXFP4"),
        (int8.weights(&WeightsSource { row_order: Some(&[1]), ..WeightsSource::new(&parts) }).err(), "order"),
        (int8.zeros(shape, Format::Operand(Operand::Int8)).err(), "Quantised"),
        (slices::matmul_unpacked(&mut int8, &[0.0; 32], shape, &unpacked).err(), "as it packs them"),
    ];
    for (error, cause) in errors {
        let message = error.expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}

/// A change that breaks one needs a new version of the profile, not a new digest.
#[test]
fn the_dot_product_of_floats_and_of_each_type_of_block_is_pinned() {
    let (rows, outputs) = (Shape::new(2, 768), Shape::new(8, 768));
    let (mut device, x) = (reference(), Random::named("x").normal(rows.elements()));
    let mut digest = |storage, elements: Elements, cols| {
        let weights = pack(&mut device, storage, elements, Shape { cols, ..outputs }).unwrap();
        let y = slices::matmul(&mut device, &x[..2 * cols], Shape { cols, ..rows }, &weights).unwrap();
        format!("{:.8}", Digest::of_logits(&y))
    };
    let floats = digest(Storage::Int8, Elements::F32(&Random::named("w").normal(8 * 730)), 730);
    let of_blocks =
        BlockType::ALL.map(|kind| digest(Storage::Blocks(kind), Elements::Blocks(kind, &blocks(kind, outputs).0), 768));
    assert_eq!(floats, "11d5c554");
    assert_eq!(
        of_blocks.join(" "),
        "1997858b de51a6fa f6ec5eb5 6bd5c26d ed6d2e07 23478f2a fef3de66 83461ca4 f54ddde3 7a2826f5 5ced503d 5b755207 cd71b0bc"
    );
}
