//! The kernel API on the simulator.

use std::{env, thread};

use samebits::device::cases::Random;
use samebits::ops::{Attention, Batch, CacheShape, Format, Indices, PAGE, Sequence, Shape};
use samebits::{Device, DeviceOptions, Error, Numerics, Operand, Target};

use super::SIMULATOR;
use crate::{command, exits, text};

/// Runs `test` on the simulator, by starting this test again in a process that finds it. Its memory is 64 GiB, of
/// which only what is written is real.
fn on_the_simulator(test: impl FnOnce()) {
    const MEMORY: &str = "CUDA_SIM_MEMORY_MIB";
    if env::var_os(MEMORY).is_some() {
        return test();
    }
    let mut again = command(SIMULATOR, "");
    again.arg(env::current_exe().unwrap()).args(["--ignored", "--exact", thread::current().name().unwrap()]);
    assert!(text(&exits(again.env(MEMORY, "65536"), 0).stdout).contains("1 passed"));
}

fn gpu(numerics: Numerics) -> Device {
    Device::open(DeviceOptions { target: Target::Cuda(0), numerics, ..DeviceOptions::default() }).unwrap()
}

/// The bits of attention over three rows and then a fourth, in one page of the last layer of an otherwise unused cache.
fn attend(device: &mut Device, shape: CacheShape, page: usize) -> Vec<u32> {
    let (mut cache, mut batch, mut bits) = (device.kv_cache(shape).unwrap(), Batch::default(), Vec::new());
    for (start, rows) in [(0, 3), (3, 1)] {
        device.set_batch(&mut batch, vec![Sequence { start, rows, pages: vec![page as u32] }]).unwrap();
        let input = Shape::new(rows, 3 * shape.head_dim);
        let qkv = device.tensor(&Random::named("qkv").normal(input.elements()), input).unwrap();
        let mut out = device.zeros(Shape::new(rows, shape.head_dim), Format::Plain).unwrap();
        let layer = shape.layers - 1;
        let attention =
            Attention { batch: &batch, layer, heads: 1, scale: 0.1, window: None, norms: None, rotation: None };
        device.attend(&qkv, attention, &mut cache, &mut out).unwrap();
        bits.extend(device.to_vec(&out).unwrap().into_iter().map(f32::to_bits));
    }
    assert!(bits.iter().all(|&bits| f32::from_bits(bits).is_finite()));
    bits
}

const SMALL_CACHE: CacheShape = CacheShape { layers: 1, pages: 4, kv_heads: 1, head_dim: 128, operand: Operand::Bf16 };

#[test]
#[ignore = "uses the simulator"]
fn unwritten_slots_of_the_cache_hold_nan_and_change_nothing() {
    on_the_simulator(|| {
        for numerics in Numerics::ALL {
            let expected = attend(&mut Device::reference(numerics).unwrap(), SMALL_CACHE, 2);
            assert_eq!(attend(&mut gpu(numerics), SMALL_CACHE, 2), expected);
        }
    });
}

#[test]
#[ignore = "uses the simulator"]
fn a_page_that_starts_past_2_to_the_31_elements_has_the_right_values() {
    on_the_simulator(|| {
        // A signed 32-bit offset would fall before the cache, which is a guard page or worse.
        let page = (1 << 31) / (2 * PAGE * SMALL_CACHE.head_dim);
        for numerics in Numerics::ALL {
            let expected = attend(&mut Device::reference(numerics).unwrap(), SMALL_CACHE, 0);
            let shape = CacheShape { layers: 2, pages: page + 1, ..SMALL_CACHE };
            assert_eq!(attend(&mut gpu(numerics), shape, page), expected);
        }
    });
}

#[test]
#[ignore = "uses the simulator"]
fn a_row_that_starts_past_2_to_the_32_elements_is_not_taken_for_an_early_one() {
    on_the_simulator(|| {
        const COLS: usize = 1 << 16;
        let mut device = gpu(Numerics::Portable);
        let mut x = device.zeros(Shape::new(COLS + 1, COLS), Format::Plain).unwrap();
        x.set_rows(1).unwrap();
        device.upload(&vec![1.0; COLS], &mut x).unwrap();
        x.set_rows(COLS + 1).unwrap();
        let (mut rows, mut out) = (Indices::default(), device.zeros(Shape::new(3, COLS), Format::Plain).unwrap());
        device.set_indices(&mut rows, &[0, 1 << 15, 1 << 16]).unwrap();
        device.copy_rows(&x, Some(&rows), &mut out).unwrap();
        assert!(device.to_vec(&out).unwrap() == [1.0, 0.0, 0.0].map(|value| vec![value; COLS]).concat());
    });
}

#[test]
#[ignore = "uses the simulator"]
fn a_device_survives_running_out_of_memory_and_moving_to_another_thread() {
    on_the_simulator(|| {
        let mut device = gpu(Numerics::Portable);
        let free = device.free_memory().unwrap().unwrap();
        let refused = device.zeros(Shape::new(free / 16 + 1, 4), Format::Plain).err();
        assert!(matches!(refused, Some(Error::OutOfMemory { bytes, .. }) if bytes > free), "{refused:?}");

        // More than one upload's worth of staging memory, in rows that need padding.
        let shape = Shape::new(3, 3_000_001);
        let values: Vec<f32> = (0..shape.elements()).map(|index| index as f32).collect();
        let x = device.tensor(&values, shape).unwrap();
        assert!(thread::spawn(move || device.to_vec(&x).unwrap()).join().unwrap() == values);
    });
}
