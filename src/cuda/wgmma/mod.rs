//! Launching the kernels that use wgmma and bulk copies. Each is a candidate, for compute capability 9.0 alone.

mod attention;
mod matmul;
mod probe;
mod tensor_map;

/// The elements in one swizzled row of shared memory.
const SLAB: usize = 64;
/// The elements in 16 bytes.
const CHUNK: usize = 8;

/// Whether a kernel or a candidate is one of these.
pub fn is_wgmma(kernel: &str) -> bool {
    kernel.contains("wgmma")
}
