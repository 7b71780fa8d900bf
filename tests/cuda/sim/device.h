// What nvcc and kernels/ptx.cuh give a kernel, for g++. It is included ahead of each unmodified kernel source.

#pragma once

#define SAMEBITS_PTX_CUH

#include <cmath>
#include <cstdint>
#include <cstring>

#include "early.h"
#include "threads.h"

#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define ENTRY(name, Args, threads, blocks) extern "C" void name(const Args& args)

using sim::is_early;

#define threadIdx (sim::place.thread)
#define blockIdx (sim::place.block)
#define blockDim (sim::place.threads)
#define gridDim (sim::place.blocks)

struct alignas(8) uint2 {
    uint32_t x, y;
};
struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};
struct alignas(8) float2 {
    float x, y;
};

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float __fmaf_rn(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline double __ddiv_rn(double a, double b) { return a / b; }
inline float __fsqrt_rn(float x) { return __builtin_sqrtf(x); }
inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline int __ffs(uint32_t x) { return __builtin_ffs(x); }
inline uint4 __ldg(const uint4* from) { return *from; }
inline uint32_t __ldg(const uint32_t* from) { return *from; }

inline int32_t __float_as_int(float x) { return __builtin_bit_cast(int32_t, x); }
inline float __int_as_float(int32_t bits) { return __builtin_bit_cast(float, bits); }

// Each of the selector's four low nibbles names one of the eight bytes, by its three low bits.
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    const uint64_t bytes = static_cast<uint64_t>(high) << 32 | low;
    uint32_t result = 0;
    for (uint32_t i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return result;
}

inline int32_t __dp4a(int32_t a, int32_t b, int32_t sum) {
    for (uint32_t i = 0; i < 32; i += 8) sum += static_cast<int8_t>(a >> i) * static_cast<int8_t>(b >> i);
    return sum;
}

inline uint32_t atomicAdd(uint32_t* sum, uint32_t addend) {
    const uint32_t old = *sum;
    *sum += addend;
    return old;
}

inline void __syncthreads() { sim::barrier(); }

template <class T>
T __shfl_xor_sync(uint32_t mask, T value, uint32_t distance) {
    sim::Shuffle lane = {0, 0, distance};
    std::memcpy(&lane.given, &value, sizeof value);
    sim::collective(mask, sim::shuffle, &lane);
    std::memcpy(&value, &lane.taken, sizeof value);
    return value;
}

inline uint32_t __shfl_sync(uint32_t mask, uint32_t value, uint32_t lane) {
    return __shfl_xor_sync(mask, value, (threadIdx.x ^ lane) % sim::WARP);
}

inline void __syncwarp() { __shfl_xor_sync(~0u, 0, 0); }

inline uint32_t __ballot_sync(uint32_t mask, bool predicate) {
    uint32_t lane = predicate;
    sim::collective(mask, sim::ballot, &lane);
    return lane;
}

inline void* shared_memory() { return sim::place.shared; }
inline uint4 load_once(const uint4* from) { return *from; }

// A prefetch sees no data, so it may come before the wait. It must still stay inside an allocation.
inline void prefetch(const void* line) {
    if (!sim::is_rehearsal) *static_cast<const volatile char*>(line);
}

inline void prefetch_range(const uint4* start, uint32_t chunks) {
    if (chunks == 0 || reinterpret_cast<uintptr_t>(start) % 16 != 0) sim::fault("an empty or misaligned prefetch");
    prefetch(start), prefetch(start + chunks - 1);
}

inline void wait_for_kernel_ahead() {
    if (sim::is_rehearsal) sim::end_rehearsal();
}

inline void let_next_kernel_start() {}

inline uint32_t shared_address(const void* pointer) {
    return static_cast<const char*>(pointer) - static_cast<const char*>(sim::place.shared);
}

inline void copy_async(uint32_t to, const uint4* from, bool valid, bool wanted = true) {
    if (wanted) sim::start_copy(to, valid ? from : nullptr);
}

inline void commit_copies() { sim::commit_copies(); }

template <int PENDING>
void wait_copies() {
    sim::wait_copies(PENDING);
}

template <uint32_t COUNT>
void load_matrices(uint32_t (&m)[COUNT], uint32_t row) {
    sim::MatrixLoad lane = {row, m, COUNT};
    sim::collective(~0u, sim::load_matrices, &lane);
}

inline void load_matrices_transposed(uint32_t (&m)[4], uint32_t row) {
    sim::MatrixLoad lane = {row, m, 4};
    sim::collective(~0u, sim::load_matrices_transposed, &lane);
}

inline void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    sim::Mma lane = {c, a, {b0, b1}};
    sim::collective(~0u, sim::mma, &lane);
}

inline void mma(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    sim::IntegerMma lane = {c, a, {b0, b1}};
    sim::collective(~0u, sim::mma_signed, &lane);
}

inline void mma_unsigned(int32_t (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    sim::IntegerMma lane = {c, a, {b0, b1}};
    sim::collective(~0u, sim::mma_unsigned, &lane);
}

inline float widen_f16(uint16_t bits) {
    const uint32_t sign = (bits & 0x8000u) << 16, rest = (bits & 0x7fffu) << 13;
    const bool is_finite = (bits & 0x7c00) != 0x7c00;
    return is_finite ? __uint_as_float(sign | rest) * 0x1p112f : __uint_as_float(sign | rest | 0x7f800000);
}

inline uint32_t pack_bf16(float first, float second) {
    const auto round = [](float x) {
        const uint32_t bits = __float_as_uint(x);
        return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    };
    return round(first) | round(second) << 16;
}

#include "wgmma_device.h"
