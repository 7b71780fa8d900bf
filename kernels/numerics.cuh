// The constants and elementary functions of src/numerics, operation for operation.

#pragma once

#include <cfloat>
#include <cmath>

#include "kernel.cuh"

constexpr u32 LANES = 256;
constexpr u32 CHUNK = 2048;
constexpr u32 TILE = 64;

constexpr float ROUNDER = 12582912.0f;
constexpr float LN_2 = 0.693147180559945f;
constexpr float LOG2_E = 1.442695040888963f;

// A stored bf16 operand.
using Bf16 = uint16_t;

INLINE float canonical_nan() { return __uint_as_float(0x7fc00000); }
INLINE float canonical(float x) { return x != x ? canonical_nan() : x; }
INLINE bool is_finite(float x) { return fabsf(x) <= FLT_MAX; }

INLINE float first_of(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float second_of(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// Two bf16 operands. The threshold is the least number that rounds up to the operand floor, 2^-56.
INLINE u32 round_pair(float first, float second) {
    const float least = __uint_as_float(((127 - 56) << 23) - 0x8000);
    return pack_bf16(fabsf(first) < least ? 0.0f : first, fabsf(second) < least ? 0.0f : second);
}

// The operands in 16 bytes, as floats.
template <class T>
struct Widened {
    static constexpr u32 COUNT = 16 / sizeof(T);
    float at[COUNT];

    INLINE explicit Widened(uint4 chunk) {
        const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
#pragma unroll
        for (u32 i = 0; i < COUNT; ++i) {
            if constexpr (COUNT == 4) {
                at[i] = __uint_as_float(words[i]);
            } else {
                at[i] = i % 2 ? second_of(words[i / 2]) : first_of(words[i / 2]);
            }
        }
    }
};

template <class... Rest>
INLINE float horner(float x, float sum, Rest... coefficients) {
    ((sum = __fmaf_rn(sum, x, coefficients)), ...);
    return sum;
}

INLINE float exponential(float x) {
    const float shifted = __fmaf_rn(x, LOG2_E, ROUNDER), n = shifted - ROUNDER;
    const float r = __fmaf_rn(n, 1.9046542e-9f, __fmaf_rn(n, -LN_2, x));
    const float near_one = horner(r, 0.0013814559f, 0.008368735f, 0.04166839f, 0.16666521f, 0.49999994f, 1.0f, 1.0f);
    const float y = __uint_as_float(__float_as_uint(near_one) + (__float_as_uint(shifted) << 23));
    // Above the range this sum is infinite, and it keeps a NaN.
    return x < -87.0f ? 0.0f : x <= 88.72283f ? y : x + INFINITY;
}

INLINE float log_near_one(float f) {
    const float series = horner(f, 0.087367214f, -0.14309621f, 0.14918263f, -0.16570264f, 0.19962025f, -0.25001764f,
                                0.3333395f, -0.4999999f);
    return __fmaf_rn(f * f, series, f);
}

INLINE float logarithm(float x) {
    const int e = static_cast<int>(__float_as_uint(x) - __float_as_uint(0.707106781186548f)) >> 23;
    const float m = __uint_as_float(__float_as_uint(x) - (static_cast<u32>(e) << 23));
    return x != x ? x : __fmaf_rn(static_cast<float>(e), LN_2, log_near_one(m - 1.0f));
}

// 2^n, where `shifted` is n + ROUNDER.
INLINE float power_from(float shifted) { return __uint_as_float((__float_as_uint(shifted) << 23) + 0x3f800000); }

INLINE float power_of_two(float n) { return n >= -126.0f ? power_from(n + ROUNDER) : 0.0f; }

// 2^t, short of its rounding to bf16. It is 0 or at least the operand floor.
//
// nvcc branches round the series where t is below the floor, so a thread's weights wait for each other. BRANCHLESS
// gives the same 0 by putting -127 for such a t, whose power is 0.
template <bool BRANCHLESS = false>
INLINE float bf16_weight(float t) {
    const bool below = t < -56.0f;
    if (BRANCHLESS && below) t = -127.0f;
    const float shifted = t + ROUNDER;
    const float weight = horner(t - (shifted - ROUNDER), 0.05500893f, 0.24221095f, 0.6932829f, 1.0f);
    return !BRANCHLESS && below ? 0.0f : weight * power_from(shifted);
}

template <class T>
INLINE float attention_weight(float t) {
    return sizeof(T) == 4 ? exponential(t * LN_2) : first_of(pack_bf16(bf16_weight(t), 0.0f));
}

INLINE float soft_cap(float x, float cap) {
    return cap - __fdiv_rn(cap + cap, 1.0f + exponential(__fdiv_rn(x + x, cap)));
}

INLINE float silu(float x) { return __fdiv_rn(x, 1.0f + exponential(-x)); }
INLINE float gelu_slope(float x) { return horner(x * x, -0.071354814f, -1.5957692f); }
INLINE float gelu(float x) { return __fdiv_rn(x, 1.0f + exponential(x * gelu_slope(x))); }

INLINE float inverse_rms(float sum_of_squares, float count, float epsilon) {
    return __fdiv_rn(1.0f, __fsqrt_rn(__fdiv_rn(sum_of_squares, count) + epsilon));
}

// Element i of a head after RoPE. `element(i)` is the head before it; `rotation` holds the cosines, then the sines.
template <class Element>
INLINE float rotated(Element element, const float* rotation, size_t half, size_t i) {
    return i < half ? __fmaf_rn(element(i), rotation[i], -(element(i + half) * rotation[i + half]))
                    : __fmaf_rn(element(i), rotation[i - half], element(i - half) * rotation[i]);
}

// Sorts NaN first, then the highest value, then the lowest index. -0 equals +0.
INLINE u64 rank_key(float value, u32 index) {
    const u32 bits = __float_as_uint(value);
    const u32 descending = value < 0.0f ? bits : 0x7fffffff - (bits & 0x7fffffff);
    return static_cast<u64>(value != value ? 0 : descending) << 32 | index;
}

// After every other key. Its value is -inf.
constexpr u64 LAST_KEY = 0xff800000ffffffff;

INLINE u32 index_of(u64 key) { return static_cast<u32>(key); }

INLINE float value_of(u64 key) {
    const u32 descending = key >> 32;
    return __uint_as_float(descending >> 31 ? descending : 0x7fffffff - descending);
}
