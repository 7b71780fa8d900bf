//! PyTorch's OpenMP threads. They spin between its ops, so threads of our own would have to fight them for the cores.

use std::ffi::{c_int, c_uint, c_void};
use std::sync::OnceLock;

/// `GOMP_parallel`, which the runtimes of GNU, LLVM and Intel all have.
type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
/// `omp_get_max_threads`.
type MaxThreads = unsafe extern "C" fn() -> c_int;

static RUNTIME: OnceLock<(Parallel, MaxThreads)> = OnceLock::new();

/// # Safety
/// These must be the addresses of those two functions, in a library that stays loaded.
pub unsafe fn adopt(addresses: [usize; 2]) {
    // SAFETY: the caller's promise.
    RUNTIME.get_or_init(|| unsafe {
        (std::mem::transmute::<usize, Parallel>(addresses[0]), std::mem::transmute::<usize, MaxThreads>(addresses[1]))
    });
}

fn runtime() -> &'static (Parallel, MaxThreads) {
    RUNTIME.get().expect("the runtime was adopted")
}

/// The threads that the caller has asked for, as by `torch.set_num_threads`.
pub fn threads() -> usize {
    // SAFETY: the function has no preconditions.
    unsafe { runtime().1() as usize }
}

pub fn parallel(threads: usize, work: &(dyn Fn() + Sync)) {
    extern "C" fn run(work: *mut c_void) {
        // SAFETY: this is the pointer from below, whose caller waits for every thread.
        unsafe { (*work.cast::<&(dyn Fn() + Sync)>())() }
    }
    // SAFETY: the runtime calls `run` with the pointer, and returns once every call has.
    unsafe { runtime().0(run, (&raw const work).cast_mut().cast(), threads as c_uint, 0) }
}
