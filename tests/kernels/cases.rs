//! The table of cases on every instruction set and thread count.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use samebits::device::cases::{self, Random};
use samebits::device::slices;
use samebits::ops::Shape;
use samebits::{Device, Isa, Numerics, Operand};

use crate::{bits, devices, open, weights};

fn every_cpu_kernel_equals_the_reference(numerics: Numerics) {
    let vectorised = Isa::available().into_iter().filter(|&isa| isa != Isa::Scalar);
    let mut devices: Vec<Device> =
        vectorised.flat_map(|isa| [1, 2, 3, 7].map(|threads| open(isa, threads, numerics))).collect();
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
    every_cpu_kernel_equals_the_reference(Numerics::Portable);
}

#[test]
fn every_hopper_kernel_equals_the_reference() {
    every_cpu_kernel_equals_the_reference(Numerics::Hopper);
}

#[test]
fn the_cases_tell_one_profile_from_the_other() {
    let [mut portable, mut hopper] = Numerics::ALL.map(|numerics| Device::reference(numerics).unwrap());
    for op in ["matmul", "attend", "experts"] {
        let mut quick = cases::all(Numerics::Hopper).into_iter().filter(|case| case.quick && case.op == op);
        assert!(quick.any(|case| case.check(&mut hopper, &case.run(&mut portable).unwrap()).is_err()), "{op}");
    }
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
}

#[test]
#[allow(unsafe_code)]
fn a_host_that_flushes_subnormals_changes_no_bit() {
    use std::arch::asm;
    use std::hint::black_box;

    let tiny = || black_box(f32::MIN_POSITIVE) / black_box(4.0);
    let x = vec![tiny(); 64 * 1024];
    let sums = || {
        let sum =
            |mut device: Device| slices::reduce(&mut device, &x, Shape::new(64, 1024), samebits::ops::Reduction::Sum);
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
