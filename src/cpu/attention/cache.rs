//! The KV cache, in the form that the dot kernels read.
//!
//! For one head, a page is a strip of keys, with a position in each lane, followed by the strips of its values, with 16
//! elements of the head in each and a position at each step.
//!
//! The `integer` module describes a page in `int8`.
//!
//! Every value in the cache is finite, written or not: a position whose key or value isn't is stored as a NaN key and
//! a zero value. So a masked position, whose score is replaced and whose weight is 0, can't reach a result.

use crate::Result;
use crate::cpu::dot::depth;
use crate::cpu::memory::Region;
use crate::cpu::simd::*;
use crate::numerics::{CANONICAL_NAN, Operand};
use crate::ops::{PAGE, PoolShape};

const _: () = assert!(PAGE == WIDTH, "a page of keys is one strip");

pub(in crate::cpu) struct Cache {
    words: Region,
    shape: PoolShape,
    /// Words in one head's keys for a page, and as many in its values.
    pub strip_words: usize,
    page_words: usize,
}

impl Cache {
    pub fn new(shape: PoolShape) -> Result<Self> {
        let strip_words = shape.head_page_bytes() / (2 * size_of::<u32>());
        // With an odd number of heads' room to a page, one head's pages spread over all the sets of a cache.
        let page_words = ((shape.layers * shape.kv_heads) | 1) * 2 * strip_words;
        Ok(Self { words: Region::new(shape.pages * page_words, "the KV cache")?, shape, strip_words, page_words })
    }

    /// The keys of one head in one page. Its values follow them.
    #[inline(always)]
    pub fn keys(&self, page: u32, layer: usize, head: usize) -> *mut u32 {
        let head = (layer * self.shape.kv_heads + head) * 2 * self.strip_words;
        self.words.as_ptr().wrapping_add(page as usize * self.page_words + head)
    }

    /// Rounds and stores one position. `key` and `value` are padded with zeros to whole vectors.
    ///
    /// # Safety
    /// `keys` must come from [`keys`](Self::keys) for a page of this cache, which no other thread may be using.
    #[inline(always)]
    pub unsafe fn write<S: Simd>(&self, simd: S, keys: *mut u32, slot: usize, key: &mut [f32], value: &mut [f32]) {
        let operand = self.shape.operand;
        round_pair(simd, key, value, operand);
        // SAFETY: the caller's promise.
        let page = unsafe { std::slice::from_raw_parts_mut(keys, 2 * self.strip_words) };
        let (keys, values) = page.as_chunks_mut::<WIDTH>().0.split_at_mut(self.strip_words / WIDTH);
        match operand {
            Operand::F32 | Operand::Int8 => keys.iter_mut().zip(&*key).for_each(|(step, x)| step[slot] = x.to_bits()),
            Operand::Bf16 => {
                for (step, [first, second]) in keys.iter_mut().zip(key.as_chunks().0) {
                    step[slot] = first.to_bits() | second.to_bits() >> 16;
                }
            }
        }
        for (strip, lanes) in values.chunks_exact_mut(PAGE / depth(operand)).zip(value.as_chunks().0) {
            let step = &mut strip[slot / depth(operand)];
            let (old, new) = (u32x16::load_array_ref(simd, step), f32x16::load_array_ref(simd, lanes).to_bits());
            let words = match operand {
                Operand::F32 | Operand::Int8 => new,
                Operand::Bf16 if slot.is_multiple_of(2) => (old & !HIGH_HALF) | new,
                Operand::Bf16 => (old & HIGH_HALF) | (new >> 16),
            };
            words.store_array(step);
        }
    }

    /// [`write`](Self::write) of all the positions of a page, which lie one after another in `keys` and `values`.
    ///
    /// # Safety
    /// As for `write`, with `page` in place of its `keys`.
    #[inline(always)]
    pub unsafe fn write_page<S: Simd>(&self, simd: S, page: *mut u32, keys: &mut [f32], values: &mut [f32]) {
        let (operand, width) = (self.shape.operand, keys.len() / PAGE);
        for (key, value) in keys.chunks_exact_mut(width).zip(values.chunks_exact_mut(width)) {
            round_pair(simd, key, value, operand);
        }
        // SAFETY: the caller's promise.
        let page = unsafe { std::slice::from_raw_parts_mut(page, 2 * self.strip_words) };
        let (key_steps, value_steps) = page.as_chunks_mut::<WIDTH>().0.split_at_mut(self.strip_words / WIDTH);
        for (square, steps) in key_steps.chunks_mut(WIDTH).enumerate() {
            let (mut slots, start) = ([u32x16::splat(simd, 0); PAGE], square * WIDTH * depth(operand));
            for (words, key) in slots.iter_mut().zip(keys.chunks_exact(width)) {
                let first = load(simd, key, start, 0.0);
                *words = match operand {
                    Operand::F32 | Operand::Int8 => first.to_bits(),
                    Operand::Bf16 => pair(first, load(simd, key, start + WIDTH, 0.0)),
                };
            }
            transpose(&mut slots);
            slots.iter().zip(steps).for_each(|(words, step)| words.store_array(step));
        }
        for (strip, steps) in value_steps.chunks_exact_mut(PAGE / depth(operand)).enumerate() {
            for (step, slots) in steps.iter_mut().zip(values.chunks_exact(width * depth(operand))) {
                let mut words = load(simd, slots, strip * WIDTH, 0.0).to_bits();
                if operand == Operand::Bf16 {
                    words |= load(simd, slots, width + strip * WIDTH, 0.0).to_bits() >> 16;
                }
                words.store_array(step);
            }
        }
    }
}

/// Makes operands of a position's key and value, or the marks of a bad position.
#[inline(always)]
fn round_pair<S: Simd>(simd: S, key: &mut [f32], value: &mut [f32], operand: Operand) {
    let mut finite = mask32x16::splat(simd, true);
    for lanes in key.as_chunks_mut().0.iter_mut().chain(value.as_chunks_mut().0) {
        let rounded = round(f32x16::load_array_ref(simd, lanes), operand);
        finite &= rounded.is_finite();
        rounded.store_array(lanes);
    }
    if !finite.all_true() {
        key.fill(CANONICAL_NAN);
        value.fill(0.0);
    }
}
