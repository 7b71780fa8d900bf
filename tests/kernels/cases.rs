//! The table of cases on every instruction set and thread count.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use samebits::device::cases::{self, Random};
use samebits::device::slices;
use samebits::ops::{
    Attention, Batch, CacheShape, Elements, Epilogue, Format, KvShape, Matrix, Norm, Reduction, Sequence, Shape,
    Unpacked, WeightsSource,
};
use samebits::{Device, Isa, Numerics, Operand, bf16, f16};

use crate::{bits, devices, open, weights};

fn every_cpu_kernel_equals_the_reference(numerics: Numerics, threads: &[usize]) {
    let vectorised = Isa::available().into_iter().filter(|&isa| isa != Isa::Scalar);
    let mut devices: Vec<Device> =
        vectorised.flat_map(|isa| threads.iter().map(move |&threads| open(isa, threads, numerics))).collect();
    let mut reference = Device::reference(numerics).unwrap();
    for case in cases::all(numerics) {
        let expected = case.run(&mut reference).unwrap();
        for device in &mut devices {
            case.check(device, &expected).unwrap();
        }
    }
}

#[test]
fn every_portable_kernel_equals_the_reference() {
    every_cpu_kernel_equals_the_reference(Numerics::Portable, &[1, 2, 3, 7]);
}

#[test]
fn every_hopper_kernel_equals_the_reference() {
    every_cpu_kernel_equals_the_reference(Numerics::Hopper, &[1, 2, 3, 7]);
}

#[test]
fn every_int8_kernel_equals_the_reference() {
    every_cpu_kernel_equals_the_reference(Numerics::Int8, &[1, 2, 7]);
}

/// Threads share its work just as they do `hopper`'s.
#[test]
fn every_ampere_kernel_equals_the_reference() {
    every_cpu_kernel_equals_the_reference(Numerics::Ampere, &[3]);
}

#[test]
fn the_quick_cases_tell_a_tensor_core_s_profile_from_every_other() {
    for own in [Numerics::Hopper, Numerics::Ampere] {
        for other in Numerics::ALL.into_iter().filter(|&other| other != own) {
            let [mut right, mut wrong] = [own, other].map(|numerics| Device::reference(numerics).unwrap());
            for op in ["matmul", "attend", "experts", "tensor_core"] {
                let mut quick = cases::all(own).into_iter().filter(|case| case.quick && case.op == op);
                let told = quick.any(|case| case.check(&mut wrong, &case.run(&mut right).unwrap()).is_err());
                assert!(told, "{op} takes {other} for {own}");
            }
        }
    }
}

/// Too large for the table, which the GPU simulator runs too.
#[test]
fn outputs_that_bypass_the_caches_equal_the_reference() {
    let (narrow, wide, mut random) = (Shape::new(2077, 3), Shape::new(2077, 1040), Random::named("bypass"));
    let [x, w, gain] = [narrow.elements(), wide.cols * narrow.cols, wide.cols].map(|count| random.normal(count));
    let results = devices(Numerics::Portable).into_iter().map(|mut device| {
        let w = weights(&mut device, &w, Shape::new(wide.cols, narrow.cols), Operand::Bf16);
        let (x, gain) = (device.view(&x, narrow).unwrap(), device.view(&gain, Shape::new(1, wide.cols)).unwrap());
        let mut operands = device.zeros(narrow, Format::Operand(Operand::Bf16)).unwrap();
        let [mut product, mut normed] = [wide; 2].map(|shape| device.zeros(shape, Format::Plain).unwrap());
        device.copy_rows(&x, None, &mut operands).unwrap();
        device.matmul(&operands, &w, Epilogue::Store, &mut product).unwrap();
        device.norm(&product, Norm { gain: &gain, bias: None, epsilon: 1e-5 }, &mut normed).unwrap();
        [product, normed].map(|tensor| bits(&device.to_vec(&tensor).unwrap()))
    });
    let results: Vec<_> = results.collect();
    assert!(results.iter().all(|result| *result == results[0]));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// The share of outliers decides whether weights are stored in 12 bits, and how many must then be patched.
    #[test]
    fn matmul_of_any_shape_and_outliers_equals_the_reference(
        rows in 1usize..40,
        outputs in 1usize..100,
        inputs in 1usize..900,
        outliers_in_1000 in prop::sample::select(vec![0, 1, 4, 9, 30, 500]),
    ) {
        let mut random = Random::named(&format!("{rows} {outputs} {inputs}"));
        let (x, mut w) = (random.normal(rows * inputs), random.normal(outputs * inputs));
        for w in &mut w {
            if random.below(1000) < outliers_in_1000 {
                *w *= [0.0, 1e-6, 1e-12][random.below(3)];
            }
        }
        let results = devices(Numerics::Portable).into_iter().map(|mut device| {
            let w = weights(&mut device, &w, Shape::new(outputs, inputs), Operand::Bf16);
            let table = slices::embed(&mut device, &w, &(0..outputs as u32).collect::<Vec<_>>()).unwrap();
            bits(&[slices::matmul(&mut device, &x, Shape::new(rows, inputs), &w).unwrap(), table].concat())
        });
        let results: Vec<_> = results.collect();
        prop_assert!(results.iter().all(|result| *result == results[0]));
    }

    #[test]
    fn unpacked_weights_in_any_layout_give_the_bits_of_packed_ones(
        rows in 1usize..15,
        outputs in 0usize..100,
        inputs in prop::sample::select(vec![0, 1, 17, 32, 255, 256, 300, 576]),
        (transposed, gap, kind) in (any::<bool>(), 0usize..3, 0usize..3),
    ) {
        let mut random = Random::named(&format!("{rows} {outputs} {inputs}"));
        let stride = gap + if transposed { outputs } else { inputs };
        let (x, bias) = (random.normal(rows * inputs), random.normal(outputs));
        let mut stored = random.normal(stride * if transposed { inputs } else { outputs });
        stored.iter_mut().step_by(7).for_each(|w| *w *= 1e-17);
        let place = |i: usize| if transposed { i % inputs * stride + i / inputs } else { i / inputs * stride + i % inputs };
        let dense: Vec<f32> = (0..outputs * inputs).map(|i| stored[place(i)]).collect();
        let bf16s = [&stored, &dense].map(|values| values.iter().map(|&x| bf16::from_f32(x)).collect::<Vec<_>>());
        let f16s = [&stored, &dense].map(|values| values.iter().map(|&x| f16::from_f32(x)).collect::<Vec<_>>());
        let typed = |i: usize| [Elements::Bf16(&bf16s[i]), Elements::F16(&f16s[i]), Elements::F32([&stored, &dense][i])][kind];

        let (shape, x_shape, bias) = (Shape::new(outputs, inputs), Shape::new(rows, inputs), Some(&bias[..]));
        for mut device in devices(Numerics::Portable) {
            let packed = device.weights(&WeightsSource { bias, ..WeightsSource::new(&[Matrix { elements: typed(1), shape }]) })?;
            let unpacked = Unpacked { elements: typed(0), shape, transposed, stride, bias };
            let expected = slices::matmul(&mut device, &x, x_shape, &packed)?;
            prop_assert_eq!(bits(&slices::matmul_unpacked(&mut device, &x, x_shape, &unpacked)?), bits(&expected));
        }
    }
}

#[test]
#[allow(unsafe_code)]
fn a_host_that_flushes_subnormals_changes_no_bit() {
    use std::arch::asm;
    use std::hint::black_box;

    let tiny = || black_box(f32::MIN_POSITIVE) / black_box(4.0);
    let x = vec![tiny(); 64 * 1024];
    let sums = || {
        let sum = |mut device: Device| slices::reduce(&mut device, &x, Shape::new(64, 1024), Reduction::Sum);
        devices(Numerics::Portable).into_iter().map(|device| bits(&sum(device).unwrap())).collect::<Vec<_>>()
    };
    let expected = sums();
    assert_eq!(expected[0][0], (256.0 * f32::MIN_POSITIVE).to_bits());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            // SAFETY: only this thread, and the workers that it starts, get the flags, and it ends with the test.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!("ldmxcsr [{}]", in(reg) &0x9fc0u32);
                #[cfg(target_arch = "aarch64")]
                asm!("msr fpcr, {}", in(reg) 1u64 << 24);
            }
            assert_eq!(sums(), expected);
            assert_eq!(tiny().to_bits(), 0, "the host's flags are restored");
        });
    });
}

#[test]
fn layers_of_different_shapes_in_one_cache_give_the_bits_of_a_cache_each() {
    let narrow = KvShape { kv_heads: 2, head_dim: 8, operand: Operand::Bf16 };
    let wide = KvShape { kv_heads: 1, head_dim: 40, operand: Operand::F32 };
    let layers = [narrow, wide, wide, narrow];
    for mut device in devices(Numerics::Portable) {
        let mut cache = |layers: &[KvShape]| device.kv_cache(CacheShape { pages: 2, layers: layers.into() }).unwrap();
        let (mut together, mut apart) = (cache(&layers), layers.map(|layer| cache(&[layer])));
        let (mut batch, mut random) = (Batch::default(), Random::named("layers"));
        // The second step reads what every layer wrote in the first.
        for (start, rows) in [(0, 20), (20, 1)] {
            device.set_batch(&mut batch, vec![Sequence { start, rows, pages: vec![1, 0] }]).unwrap();
            for (index, KvShape { kv_heads, head_dim, .. }) in layers.into_iter().enumerate() {
                let input = Shape::new(rows, (2 + 2 * kv_heads) * head_dim);
                let qkv = device.tensor(&random.normal(input.elements()), input).unwrap();
                let [shared, own] = [(&mut together, index), (&mut apart[index], 0)].map(|(cache, layer)| {
                    let mut out = device.zeros(Shape::new(rows, 2 * head_dim), Format::Plain).unwrap();
                    let attention = Attention::new(&batch, layer, 2, 0.3);
                    device.attend(&qkv, attention, cache, &mut out).unwrap();
                    bits(&device.to_vec(&out).unwrap())
                });
                assert_eq!(shared, own, "layer {index} on {}", device.name());
            }
        }
    }
}
