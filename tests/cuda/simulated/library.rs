//! The kernel API on the simulator.

use std::{env, thread};

use samebits::device::cases::Random;
use samebits::ops::{Attention, Batch, CacheShape, Format, Indices, KvShape, PAGE, Sequence, Shape};
use samebits::{Device, DeviceOptions, Error, Numerics, Operand, Target};

use super::{HAS_KERNELS, SIMULATOR};
use crate::{command, exits, text};

/// Runs `test` on the simulator, by starting this test again in a process that finds it. Its memory is 64 GiB, of
/// which only what is written is real.
pub fn on_the_simulator(test: impl FnOnce()) {
    on_simulated_gpus(&["h100"], |_| test());
}

/// The same, once on each of these models of GPU.
fn on_simulated_gpus(gpus: &[&str], test: impl FnOnce(&str)) {
    const GPU: &str = "CUDA_SIM_GPU";
    const MEMORY: &str = "CUDA_SIM_MEMORY_MIB";
    if env::var_os(MEMORY).is_some() {
        return test(&env::var(GPU).unwrap());
    }
    let mut again = command(SIMULATOR, "");
    again.arg(env::current_exe().unwrap()).args(["--ignored", "--exact", thread::current().name().unwrap()]);
    for gpu in gpus {
        assert!(text(&exits(again.env(MEMORY, "65536").env(GPU, gpu), 0).stdout).contains("1 passed"));
    }
}

pub fn gpu(numerics: Numerics) -> Device {
    Device::open(DeviceOptions { target: Target::Cuda(0), numerics, ..DeviceOptions::default() }).unwrap()
}

#[test]
#[ignore = "uses the simulator"]
fn auto_says_why_it_passed_over_a_gpu_and_nothing_if_there_is_none() {
    on_simulated_gpus(&["t4", "ada", "h100", "saturating", "none"], |gpu| {
        let expected = match gpu {
            "t4" => Some("need 8.0 or later"),
            "ada" => Some("compute capability 8.9, but the hopper profile"),
            "h100" => (!HAS_KERNELS).then_some("this build has no CUDA kernels"),
            "saturating" => Some(if HAS_KERNELS { "don't compute the hopper profile" } else { "no CUDA kernels" }),
            _ => None,
        };
        let options = DeviceOptions { numerics: Numerics::Hopper, ..DeviceOptions::default() };
        let device = Device::open(options).unwrap();
        assert_eq!(device.is_cpu(), gpu != "h100" || !HAS_KERNELS);
        match (device.fallback_reason(), expected) {
            (Some(reason), Some(cause)) => assert!(reason.contains(cause) && !reason.contains('\n'), "{reason}"),
            (reason, expected) => assert_eq!(reason, expected),
        }
        assert_eq!(Device::open(DeviceOptions { target: Target::Cpu, ..options }).unwrap().fallback_reason(), None);
    });
}

const HEAD_DIM: usize = 128;

/// The bits of a prefill and a decode that end partway into the last of `pages`, in an otherwise unused cache.
fn attend(device: &mut Device, pages: &[usize]) -> Vec<u32> {
    let count = pages.iter().max().unwrap() + 2;
    let shape =
        CacheShape { pages: count, layers: vec![KvShape { kv_heads: 1, head_dim: HEAD_DIM, operand: Operand::Bf16 }] };
    let (mut cache, mut batch, mut bits) = (device.kv_cache(shape).unwrap(), Batch::default(), Vec::new());
    let prompt = (pages.len() - 1) * PAGE + 1;
    for (start, rows) in [(0, prompt), (prompt, 1)] {
        let pages = pages.iter().map(|&page| page as u32).collect();
        device.set_batch(&mut batch, vec![Sequence { start, rows, pages }]).unwrap();
        let input = Shape::new(rows, 3 * HEAD_DIM);
        let qkv = device.tensor(&Random::named("qkv").normal(input.elements()), input).unwrap();
        let mut out = device.zeros(Shape::new(rows, HEAD_DIM), Format::Plain).unwrap();
        let attention = Attention::new(&batch, 0, 1, 0.1);
        device.attend(&qkv, attention, &mut cache, &mut out).unwrap();
        bits.extend(device.to_vec(&out).unwrap().into_iter().map(f32::to_bits));
    }
    assert!(bits.iter().all(|&bits| f32::from_bits(bits).is_finite()));
    bits
}

fn attention_equals_the_reference(pages: &[usize]) {
    for numerics in [Numerics::Portable, Numerics::Hopper] {
        assert!(attend(&mut gpu(numerics), pages) == attend(&mut Device::reference(numerics).unwrap(), pages));
    }
}

/// A GPU's new cache is filled with NaN.
#[test]
#[ignore = "uses the simulator"]
fn one_token_is_unchanged_by_a_cache_full_of_nan() {
    on_the_simulator(|| attention_equals_the_reference(&[2]));
}

/// With 32-bit offsets the last page would overwrite the first.
#[test]
#[ignore = "uses the simulator"]
fn pages_that_start_past_2_to_the_31_elements_have_the_right_values() {
    let page = (1 << 31) / (2 * PAGE * HEAD_DIM);
    on_the_simulator(|| attention_equals_the_reference(&[0, page, 2 * page]));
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
fn each_of_several_gpus_has_its_own_memory() {
    on_simulated_gpus(&["h100,ada"], |_| {
        let open = |ordinal| Device::open(DeviceOptions { target: Target::Cuda(ordinal), ..DeviceOptions::default() });
        let (mut first, mut second) = (open(0).unwrap(), open(1).unwrap());
        assert!(first.name().contains("H100") && second.name().contains("RTX 4090") && open(2).is_err());
        let free = |device: &Device| device.free_memory().unwrap().unwrap();
        let before = [free(&first), free(&second)];
        let x = second.tensor(&[1.0; 1024], Shape::new(1, 1024)).unwrap();
        assert_eq!([free(&first), free(&second) + 4096], before);
        let y = first.tensor(&[2.0], Shape::new(1, 1)).unwrap();
        assert_eq!((second.to_vec(&x).unwrap()[1023], first.to_vec(&y).unwrap()[0]), (1.0, 2.0));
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
