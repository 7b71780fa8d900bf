// From a row of the op's input to its heads, through their norms and RoPE.

#pragma once

#include "heads.cuh"

struct PrepareArgs {
    View qkv, queries, cache;
    View rotation;  // No data without RoPE.
    const float *query_gain, *key_gain;
    float* row_scales;    // The inverse RMS of each row's queries and of its keys, if those are normalised whole.
    const uint2* places;  // Each row's page, and its slot there.
    size_t query_stride, first_key, first_value;  // In columns of `qkv`.
    u32 heads, head_dim;
    u32 kv_heads;  // 0 if the keys and values are in the cache already.
    u32 normalises_values;
    float epsilon;
    u32 unused;
};

// A warp's sum of the squares of up to a chunk of elements, which need not be aligned.
INLINE float sum_of_squares(const float* x, u32 count) {
    static_assert(LANES == 8 * WARP, "a thread holds eight lanes of the sum");
    float lanes[8] = {};
#pragma unroll 1
    for (u32 first = lane_id(); first < count; first += LANES) {
#pragma unroll
        for (u32 j = 0; j < 8; ++j) {
            const float element = first + j * WARP < count ? x[first + j * WARP] : 0.0f;
            lanes[j] = __fmaf_rn(element, element, lanes[j]);
        }
    }
    return warp_sum(((lanes[0] + lanes[4]) + (lanes[2] + lanes[6])) + ((lanes[1] + lanes[5]) + (lanes[3] + lanes[7])));
}

// A warp takes one query head, or one key head with its value, and `Form` stores it for the profile.
template <class Form>
struct PrepareHeads : Kernel {
    static constexpr u32 THREADS = 128;
    using Args = PrepareArgs;
    using Head = typename Form::Head;

    static INLINE float inverse_rms_of(const Args& args, const float* head) {
        return inverse_rms(sum_of_squares(head, args.head_dim), static_cast<float>(args.head_dim), args.epsilon);
    }

    static INLINE void load_query_or_key(Head& head, const Args& args, size_t row, bool is_key, size_t number) {
        const float* x =
            args.qkv.row(row) + (is_key ? args.first_key + number * args.head_dim : number * args.query_stride);
        const float* gain = is_key ? args.key_gain : args.query_gain;
        float scale = 1.0f;
        if (args.row_scales) {
            scale = args.row_scales[2 * row + is_key];
            gain += number * args.head_dim;
        } else if (gain) {
            scale = inverse_rms_of(args, x);
        }
        const auto normed = [=](u32 i) { return gain ? x[i] * scale * gain[i] : x[i]; };
        const u32 turned = args.rotation.cols;
        const float* rotation = args.rotation.row(row);
        Form::gather(head, args.head_dim,
                     [&](u32 i) { return i < turned ? rotated(normed, rotation, turned / 2, i) : normed(i); });
    }

    static INLINE void run(const Args& args, Shared&) {
        const size_t index = static_cast<size_t>(blockIdx.x) * (THREADS / WARP) + warp_id();
        const size_t row = index / (args.heads + args.kv_heads), in_row = index % (args.heads + args.kv_heads);
        if (row >= args.qkv.rows) return;
        const bool is_key = in_row >= args.heads;
        const size_t number = is_key ? in_row - args.heads : in_row;
        Head head, value;
        load_query_or_key(head, args, row, is_key, number);
        if (!is_key) return Form::store_query(args, row * args.heads + number, head);

        const float* x = args.qkv.row(row) + args.first_value + number * args.head_dim;
        const float scale = args.normalises_values ? inverse_rms_of(args, x) : 1.0f;
        Form::gather(value, args.head_dim, [&](u32 i) { return x[i] * scale; });
        Form::store_position(args, args.places[row], number, head, value);
    }
};
