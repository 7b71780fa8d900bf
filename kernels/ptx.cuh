// All inline PTX, and the little else that only nvcc understands. The simulator replaces this header and no other.
//
// Fragment layouts are those of CUTLASS's tables (`MMA_Traits<SM80_16x8x16_F32BF16BF16F32_TN>`, and `Copy_Traits` of
// `SM75_U32x4_LDSM_N` and `SM75_U16x8_LDSM_T`). Below, g is lane / 4 and t is lane % 4, and a register holds two
// bf16 values with the first in its low half. probe.cu checks each function alone on a GPU.

#ifndef SAMEBITS_PTX_CUH
#define SAMEBITS_PTX_CUH

#include <cstdint>

// The head of a kernel that takes one struct, `args`, and fits `blocks` blocks of `threads` on a multiprocessor. With
// `is_early` it may have started before the kernel ahead of it in the stream has finished.
#define ENTRY(name, Args, threads, blocks)                        \
    extern "C" __global__ void __launch_bounds__(threads, blocks) \
        name(const __grid_constant__ Args args, const uint32_t is_early)

// The block's dynamic shared memory. wgmma's swizzle goes by the bits of an address, and repeats every 1,024 bytes.
__device__ inline void* shared_memory() {
    extern __shared__ __align__(1024) uint4 memory[];
    return memory;
}

// The form of a pointer to shared memory that the instructions below take.
__device__ inline uint32_t shared_address(const void* pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Loads 16 bytes that this kernel doesn't write and won't read again.
__device__ inline uint4 load_once(const uint4* from) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(__cvta_generic_to_global(from)));
    return v;
}

// Starts bringing a line of global memory into L2.
__device__ inline void prefetch(const void* line) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(line)));
}

// The next three are for early launches, which came with compute capability 9.0.
#if __CUDA_ARCH__ >= 900
// Starts bringing 16-byte chunks of global memory into L2.
__device__ inline void prefetch_range(const uint4* start, uint32_t chunks) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(start)), "r"(16 * chunks));
}

// Waits until the kernel ahead has finished, and its writes can be seen.
__device__ inline void wait_for_kernel_ahead() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Once every block has called this or ended, an early launch of the next kernel may start.
__device__ inline void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }
#else
__device__ inline void prefetch_range(const uint4*, uint32_t) {}
__device__ inline void wait_for_kernel_ahead() { __trap(); }
__device__ inline void let_next_kernel_start() {}
#endif

// Starts copying 16 bytes from global to shared memory. Unless `valid`, it writes zeros and reads nothing. Unless
// `wanted`, it does nothing, which costs no branch.
__device__ inline void copy_async(uint32_t to, const uint4* from, bool valid, bool wanted = true) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }" ::"r"(to),
                 "l"(__cvta_generic_to_global(from)), "r"(valid ? 16 : 0), "r"(wanted ? 1 : 0)
                 : "memory");
}

// Makes a group of the copies that this thread has started since the last group.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but this thread's latest PENDING groups.
template <int PENDING>
__device__ inline void wait_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Loads 8 x 8 matrices. Lane 8i + r names row r of matrix i, and register i gets columns 2t and 2t + 1 of row g.
__device__ inline void load_matrices(uint32_t (&m)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
}

__device__ inline void load_matrices(uint32_t (&m)[2], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(m[0]), "=r"(m[1])
                 : "r"(row)
                 : "memory");
}

// The same, but register i gets rows 2t and 2t + 1 of column g.
__device__ inline void load_matrices_transposed(uint32_t (&m)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
}

// c[m][n] += the sum of a[m][k] b[n][k], for 16 m, 8 n and 16 k.
//
// a[i] holds m = g + 8 (i % 2) and k from 2t + 8 (i / 2); b0 and b1 hold n = g and k from 2t and from 2t + 8;
// c[i] is m = g + 8 (i / 2) and n = 2t + i % 2.
__device__ inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same for signed bytes and 32 k, with exact sums. A register holds four values, the first in its low byte.
//
// a[i] holds m = g + 8 (i % 2) and k from 4t + 16 (i / 2); b0 and b1 hold n = g and k from 4t and from 4t + 16. So
// `load_matrices` loads them as it does bf16. These are the PTX manual's fragments for `mma.m16n8k32`.
__device__ inline void mma(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same, but the bytes of `a` are unsigned.
__device__ inline void mma_unsigned(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    asm volatile(
        "mma.sync.aligned.m16n8k32.row.col.s32.u8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The value of an IEEE half.
__device__ inline float widen_f16(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

// Rounds two numbers to the nearest bf16, ties to even.
__device__ inline uint32_t pack_bf16(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
}

#endif
