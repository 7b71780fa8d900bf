//! Memory for weights, the cache and each thread's scratch work.

use std::cell::RefCell;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

use crate::{Error, Result};

const HUGE_PAGE: usize = 2 << 20;
/// Small matrices share mappings of this size, so that rounding to huge pages wastes little.
const ARENA: usize = 32 << 20;

/// Zeroed 32-bit words that start on a cache line, on huge pages where the system has them. Pages that are never
/// written take no memory.
#[derive(Clone)]
pub(super) struct Region {
    mapping: Arc<MmapRaw>,
    offset: usize,
}

impl Region {
    pub fn new(words: usize, what: &'static str) -> Result<Self> {
        let bytes = words * 4;
        let mapping = MmapMut::map_anon(bytes + HUGE_PAGE).map_err(|_| Error::OutOfMemory { what, bytes })?;
        let offset = mapping.as_ptr().align_offset(HUGE_PAGE);
        // Only hints: without huge pages the kernels are a little slower. One that the words didn't fill would be wasted.
        #[cfg(target_os = "linux")]
        let _ = mapping
            .advise(memmap2::Advice::NoHugePage)
            .and_then(|()| mapping.advise_range(memmap2::Advice::HugePage, offset, bytes / HUGE_PAGE * HUGE_PAGE));
        Ok(Self { offset, mapping: Arc::new(mapping.into()) })
    }

    pub fn as_ptr(&self) -> *mut u32 {
        self.mapping.as_mut_ptr().wrapping_add(self.offset).cast()
    }
}

/// Cuts regions from shared mappings. A mapping is freed with the last of its regions.
#[derive(Default)]
pub(super) struct Arena {
    /// The unused end of the newest mapping.
    rest: Option<Region>,
}

impl Arena {
    pub fn take(&mut self, words: usize, what: &'static str) -> Result<Region> {
        let bytes = (words * 4).next_multiple_of(64);
        if bytes > ARENA / 4 {
            return Region::new(words, what);
        }
        let rest = match self.rest.take().filter(|rest| rest.offset + bytes <= rest.mapping.len()) {
            Some(rest) => rest,
            None => Region::new(ARENA / 4, what)?,
        };
        self.rest = Some(Region { mapping: Arc::clone(&rest.mapping), offset: rest.offset + bytes });
        Ok(rest)
    }
}

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
struct Line([f32; 16]);

/// Lends this thread's scratch memory as slices of the given lengths. Each starts on a cache line and holds whatever
/// was left there.
pub(super) fn with_scratch<const N: usize, T>(lengths: [usize; N], work: impl FnOnce([&mut [f32]; N]) -> T) -> T {
    thread_local!(static SCRATCH: RefCell<Vec<Line>> = const { RefCell::new(Vec::new()) });
    SCRATCH.with_borrow_mut(|scratch| {
        let lines = lengths.iter().map(|len| len.div_ceil(16)).sum();
        if scratch.len() < lines {
            *scratch = bytemuck::zeroed_vec(lines);
        }
        let mut rest: &mut [f32] = bytemuck::cast_slice_mut(scratch);
        work(
            lengths
                .map(|len| &mut rest.split_off_mut(..len.next_multiple_of(16)).expect("it was sized for all")[..len]),
        )
    })
}

/// Why a cache line is fetched early.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// To be read very soon, from the first-level cache.
    Soon,
    /// To be read later, without crowding the first-level cache meanwhile.
    Later,
    /// To be written, so another core must give it up.
    Write,
}

/// Starts to fetch a cache line. Any address will do.
#[inline(always)]
pub(super) fn prefetch<T>(address: *const T, purpose: Purpose) {
    macro_rules! hint {
        ($instruction:literal) => {
            std::arch::asm!(concat!($instruction, " [{}]"), in(reg) address, options(nostack, readonly, preserves_flags))
        };
    }
    // SAFETY: a prefetch never faults and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        match purpose {
            Purpose::Soon => std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(address.cast()),
            Purpose::Later => std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(address.cast()),
            Purpose::Write => hint!("prefetchw"),
        }
        #[cfg(target_arch = "aarch64")]
        match purpose {
            Purpose::Soon => hint!("prfm pldl1keep,"),
            Purpose::Later => hint!("prfm pldl2keep,"),
            Purpose::Write => hint!("prfm pstl1keep,"),
        }
    }
}

/// Writes a cache line straight to memory where the CPU can, which spares reading it first.
///
/// # Safety
/// The line must be aligned and this thread's to write, and nothing may touch it before this thread's [`drain`].
#[inline(always)]
pub(super) unsafe fn stream(line: *mut [f32; 16], values: [f32; 16]) {
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        for (quarter, values) in values.as_chunks::<4>().0.iter().enumerate() {
            std::arch::x86_64::_mm_stream_ps(line.cast::<f32>().add(4 * quarter), bytemuck::cast(*values));
        }
        #[cfg(not(target_arch = "x86_64"))]
        line.write(values);
    }
}

/// Orders this thread's [`stream`]ed writes before whatever it does next.
pub(super) fn drain() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction.
    unsafe {
        std::arch::x86_64::_mm_sfence();
    }
}
