//! The ops on arrays against the reference's row functions. The table of cases can't see a fault in how arrays are
//! viewed as matrices, since every back end shares that.
#![allow(unsafe_code)]

use std::f32::consts::LOG2_E;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use samebits::device::arrays::{Array, Axis, DenseAttention, Dtype, Kernels};
use samebits::device::cases::Random;
use samebits::ops::Reduction;
use samebits::{Numerics, Operand, reference};

use crate::{bits, devices};

const PORTABLE: Numerics = Numerics::Portable;

/// # Safety
/// As for `Array::from_raw`. Each axis is a size and a stride.
unsafe fn array<T>(first: *const T, dtype: Dtype, axes: &[(usize, isize)]) -> Array<'static> {
    let axes = axes.iter().map(|&(size, stride)| Axis { size, stride }).collect();
    // SAFETY: the caller's promise.
    unsafe { Array::from_raw(first as usize, dtype, axes) }
}

fn all_kernels() -> impl Iterator<Item = Kernels> {
    devices(PORTABLE).into_iter().map(|device| Kernels::new(device).unwrap())
}

/// The weights are the left half of a matrix, whose right half another thread keeps writing.
#[test]
fn a_matmul_reads_only_the_elements_of_a_view_whose_gaps_are_another_thread_s() {
    const SIZE: usize = 48;
    let mut random = Random::named("gaps");
    let (x, mut whole) = (random.normal(SIZE), random.normal(2 * SIZE * SIZE));
    let dot = |start: usize, step: usize| {
        let w: Vec<f32> = whole[start..].iter().step_by(step).take(SIZE).copied().collect();
        reference::dot(&x, &w, PORTABLE, PORTABLE.order())
    };
    let by_columns: Vec<f32> = (0..SIZE).map(|output| dot(output, 2 * SIZE)).collect();
    let by_rows: Vec<f32> = (0..SIZE).map(|output| dot(2 * SIZE * output, 1)).collect();

    let (first, done) = (whole.as_mut_ptr() as usize, AtomicBool::new(false));
    // SAFETY: the axes stay inside the two vectors, and leave out what the other thread writes.
    let (x, w) = unsafe {
        let w = array(first as *const f32, Dtype::F32, &[(SIZE, 2 * SIZE as isize), (SIZE, 1)]);
        (array(x.as_ptr(), Dtype::F32, &[(SIZE, 1)]), w)
    };
    // SAFETY: these are the right halves of the rows, which no one else uses.
    let spoil = |row| unsafe {
        std::slice::from_raw_parts_mut((first as *mut f32).add((2 * row + 1) * SIZE), SIZE).fill(f32::NAN)
    };
    (0..SIZE).for_each(spoil);
    let results: Vec<_> = std::thread::scope(|scope| {
        scope.spawn(|| (0..SIZE).cycle().take(1 << 20).take_while(|_| !done.load(Relaxed)).for_each(spoil));
        let products = |mut kernels: Kernels| {
            [w.clone(), w.clone().transposed()].map(|w| {
                let mut out = vec![0.0; SIZE];
                // SAFETY: the result is `out`.
                kernels.matmul(&x, &w, None, &unsafe { array(out.as_mut_ptr(), Dtype::F32, &[(SIZE, 1)]) }).unwrap();
                bits(&out)
            })
        };
        let results = all_kernels().map(products).collect();
        done.store(true, Relaxed);
        results
    });
    assert!(results.iter().all(|result| *result == [bits(&by_columns), bits(&by_rows)]));
}

#[test]
fn masked_attention_is_the_reference_s_from_the_first_key_that_is_shown() {
    const LENGTH: usize = 75;
    const HEAD: usize = 8;
    const PADDING: usize = 5;
    let mut random = Random::named("attention");
    let [q, k, v] = [2, 1, 1].map(|heads| random.normal(heads * LENGTH * HEAD));
    let shown: Vec<u8> = (0..LENGTH).map(|key| u8::from(key >= PADDING)).collect();
    let attend = |(row, query): (usize, &[f32])| {
        let Some(position) = (row % LENGTH).checked_sub(PADDING) else { return vec![0.0; HEAD] };
        let cached = |at: usize| (&k[(PADDING + at) * HEAD..][..HEAD], &v[(PADDING + at) * HEAD..][..HEAD]);
        reference::attend(
            query,
            cached,
            0..position + 1,
            reference::Scoring::new(0.3 * LOG2_E),
            (PORTABLE, Operand::F32, PORTABLE.order()),
        )
    };
    let expected: Vec<f32> = q.chunks(HEAD).enumerate().flat_map(attend).collect();

    let axes = |heads| [(1, 0), (heads, (LENGTH * HEAD) as isize), (LENGTH, HEAD as isize), (HEAD, 1)];
    for mut kernels in all_kernels() {
        let mut result = vec![f32::NAN; q.len()];
        // SAFETY: each array is one whole vector.
        let (floats, mask) = unsafe {
            let floats = [(q.as_ptr(), 2), (k.as_ptr(), 1), (v.as_ptr(), 1), (result.as_mut_ptr().cast_const(), 2)];
            (
                floats.map(|(first, heads)| array(first, Dtype::F32, &axes(heads))),
                array(shown.as_ptr(), Dtype::Bool, &[(LENGTH, 1)]),
            )
        };
        let [query, key, value, out] = &floats;
        let call = DenseAttention { query, key, value, mask: Some(&mask), causal: true, scale: Some(0.3) };
        kernels.attention(call, out).unwrap();
        assert!(bits(&result) == bits(&expected), "{}", kernels.device().name());

        // In base 2 this scale is infinite, which `Device::attend` refuses.
        let refused = kernels.attention(DenseAttention { scale: Some(f32::MAX), ..call }, out).unwrap_err();
        assert!(refused.to_string().contains("out of range"), "{refused}");
    }
}

/// Threads take whole items of such a stack, and 23 items don't divide evenly among them.
#[test]
fn a_stack_of_small_matmuls_has_the_reference_s_bits_on_any_threads() {
    const SHAPE: [usize; 4] = [23, 41, 70, 33];
    let ([items, rows, inputs, outputs], mut random) = (SHAPE, Random::named("a stack"));
    let [x, w, bias] = [items * rows * inputs, items * inputs * outputs, outputs].map(|len| random.normal(len));
    let multiply = |kernels: &mut Kernels| {
        let mut out = vec![f32::NAN; items * rows * outputs];
        let stack =
            |height: usize, width: usize| [(items, (height * width) as isize), (height, width as isize), (width, 1)];
        // SAFETY: each array has exactly the elements of its vector.
        let [x, w, bias, result] = unsafe {
            [
                array(x.as_ptr(), Dtype::F32, &stack(rows, inputs)),
                array(w.as_ptr(), Dtype::F32, &stack(inputs, outputs)),
                array(bias.as_ptr(), Dtype::F32, &[(outputs, 1)]),
                array(out.as_mut_ptr(), Dtype::F32, &stack(rows, outputs)),
            ]
        };
        kernels.matmul(&x, &w, Some(&bias), &result).unwrap();
        assert!(out.iter().all(|y| y.is_finite()));
        bits(&out)
    };
    let expected = multiply(&mut Kernels::new(samebits::Device::reference(PORTABLE).unwrap()).unwrap());
    let mut kernels = Kernels::new(samebits::Device::cpu().unwrap()).unwrap();
    for threads in [1, 2, 5] {
        kernels.device().set_threads(threads).unwrap();
        assert_eq!(multiply(&mut kernels), expected, "{threads} threads");
    }
}

#[test]
fn arrays_that_do_not_fit_their_result_or_memory_are_refused() {
    let (one, mut result) = (1.0f32, [0.0f32]);
    // SAFETY: every element of an input is `one`, and those of the results are in `result`.
    let [x, w, out, empty] = unsafe {
        [
            array(&raw const one, Dtype::F32, &[(1 << 10, 0), (2, 0)]),
            array(&raw const one, Dtype::F32, &[(1 << 50, 0)]),
            array(result.as_mut_ptr(), Dtype::F32, &[]),
            array(result.as_mut_ptr(), Dtype::F32, &[(0, 1)]),
        ]
    };
    for mut kernels in all_kernels() {
        let refused = kernels.reduce(&x, &[1], Reduction::Sum, &empty).unwrap_err();
        assert_eq!(refused.to_string(), "reduce: the result must have 1024 elements, not 0");
        assert!(kernels.matmul(&w, &w, None, &out).unwrap_err().to_string().starts_with("out of memory"));
    }
}
