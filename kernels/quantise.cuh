// Writing the inputs of an integer matmul, as src/numerics/integer.rs defines them.
//
// A quantised row is its integers, padded with zeros to whole segments, and then a scale for every 32 of them. A wider
// group repeats its scale, so all groupings have one layout. A warp writes a segment, and each lane 8 values of it.

#pragma once

#include "view.cuh"

constexpr u32 SEGMENT = 256;
constexpr u32 STEP = 32;  // The narrowest group, and the inputs of one integer `mma`.
constexpr u32 SEGMENT_STEPS = SEGMENT / STEP, OWN_VALUES = SEGMENT / WARP;

INLINE u32 segments_of(size_t cols) { return (cols + SEGMENT - 1) / SEGMENT; }

// One segment of a quantised row.
struct Segment {
    uint4* integers;
    float* scales;

    INLINE Segment(const View& view, size_t row, u32 index)
        : integers(reinterpret_cast<uint4*>(view.row(row)) + index * (SEGMENT / 16)),
          scales(view.row(row) + segments_of(view.cols) * (SEGMENT / 4) + index * SEGMENT_STEPS) {}
};

// The Walsh-Hadamard transform of a segment, in blocks that are the powers of two in its length.
struct Rotation {
    u32 length;

    INLINE Rotation(size_t cols, u32 segment)
        : length(lesser<size_t>((cols + STEP - 1) / STEP * STEP - segment * SEGMENT, SEGMENT)) {}

    // A value's block is named by the highest bit in which its place differs from the length.
    INLINE float factor(u32 place) const {
        const u32 differs = place ^ length;
        const float norm = differs >= 256   ? 0.0625f
                           : differs >= 128 ? 0.088388346f
                           : differs >= 64  ? 0.125f
                                            : 0.17677669f;
        return __popc(place & place >> 1 & 0x55) % 2 ? -norm : norm;
    }

    INLINE void scale(float (&v)[OWN_VALUES]) const {
#pragma unroll
        for (u32 j = 0; j < OWN_VALUES; ++j) v[j] *= factor(OWN_VALUES * lane_id() + j);
    }

    INLINE void butterflies(float (&v)[OWN_VALUES]) const {
#pragma unroll
        for (u32 apart = 1; apart < OWN_VALUES; apart *= 2) {
#pragma unroll
            for (u32 j = 0; j < OWN_VALUES; ++j) {
                if (j & apart) continue;
                const float low = v[j], high = v[j + apart];
                v[j] = low + high, v[j + apart] = low - high;
            }
        }
#pragma unroll
        for (u32 lanes = 1; lanes < WARP; lanes *= 2) {
            const bool in_one_block = OWN_VALUES * (lane_id() | (2 * lanes - 1)) < length;
#pragma unroll
            for (u32 j = 0; j < OWN_VALUES; ++j) {
                const float other = across(v[j], lanes);
                if (in_one_block) v[j] = other + (lane_id() & lanes ? -v[j] : v[j]);
            }
        }
    }
};

// Four numbers of at most 127, each rounded to the nearest integer, ties to even, as the bytes of a register.
INLINE u32 round_to_bytes(float a, float b, float c, float d) {
    const auto low_bytes = [](float x, float y) {
        return __byte_perm(__float_as_uint(x + ROUNDER), __float_as_uint(y + ROUNDER), 0x40);
    };
    return __byte_perm(low_bytes(a, b), low_bytes(c, d), 0x5410);
}

// The scale of a group whose largest magnitude has these bits: 0 for a group of zeros, and NaN unless all are finite.
INLINE float scale_of(u32 largest) {
    const float magnitude = __uint_as_float(largest);
    return !is_finite(magnitude) ? canonical_nan() : magnitude < 0x1p-100f ? 0.0f : magnitude * 0.007874016f;
}

// A whole warp writes one segment of `out`. `values(col)` gives a quad, and is asked only for those inside the row.
template <class Values>
INLINE void store_segment(const View& out, size_t row, u32 segment, Values values) {
    const size_t first = static_cast<size_t>(segment) * SEGMENT + OWN_VALUES * lane_id();
    float v[OWN_VALUES];
#pragma unroll
    for (u32 j = 0; j < OWN_VALUES; j += 4) {
        const Quad quad = first + j < out.cols ? values(first + j) : Quad{};
#pragma unroll
        for (u32 i = 0; i < 4; ++i) v[j + i] = first + j + i < out.cols ? quad.at[i] : 0.0f;
    }
    if (out.grouping == Grouping::Rotated) {
        const Rotation rotation(out.cols, segment);
        rotation.scale(v), rotation.butterflies(v);
    }

    // As integers, magnitudes keep their order, and infinity and NaN come last.
    u32 largest = 0;
#pragma unroll
    for (u32 j = 0; j < OWN_VALUES; ++j) largest = greater(largest, __float_as_uint(v[j]) & 0x7fffffff);
    const u32 group_lanes = (out.grouping == Grouping::By32 ? STEP : SEGMENT) / OWN_VALUES;
    for (u32 lanes = 1; lanes < group_lanes; lanes *= 2) largest = greater(largest, across(largest, lanes));

    const float scale = scale_of(largest);
    uint2 integers = {0, 0};
    if (scale > 0.0f) {
        const float inverse = __fdiv_rn(1.0f, scale);
#pragma unroll
        for (u32 j = 0; j < OWN_VALUES; ++j) v[j] *= inverse;
        integers = {round_to_bytes(v[0], v[1], v[2], v[3]), round_to_bytes(v[4], v[5], v[6], v[7])};
    }
    const Segment to(out, row, segment);
    reinterpret_cast<uint2*>(to.integers)[lane_id()] = integers;
    if (lane_id() % 4 == 0) to.scales[lane_id() / 4] = scale;
}

// Shares the segments of `view` among all the warps of the grid, calling `visit(row, segment)` for each.
template <class Visit>
INLINE void for_each_segment(const View& view, Visit visit) {
    const size_t segments = segments_of(view.cols), warps = static_cast<size_t>(gridDim.x) * (blockDim.x / WARP);
    for (size_t i = static_cast<size_t>(blockIdx.x) * (blockDim.x / WARP) + warp_id(); i < view.rows * segments;
         i += warps) {
        visit(i / segments, static_cast<u32>(i % segments));
    }
}

// The whole grid fills `out`, which may have any format, with the quads `values(row, col)`.
template <class Values>
INLINE void store_rows(const View& out, Values values) {
    if (out.grouping == Grouping::None) {
        return for_each_quad(out, [&](size_t row, size_t col) { out.store(row, col, values(row, col)); });
    }
    for_each_segment(out, [&](size_t row, u32 segment) {
        store_segment(out, row, segment, [&](size_t col) { return values(row, col); });
    });
}
