// Sums in the reference's order, and searches by rank, by a warp or by a block.
//
// No partial sum is ever -0, so adding +0 for a missing element, chunk or subtree changes nothing.

#pragma once

#include "view.cuh"

// One warp's sum of a chunk of `count` elements. Thread t holds the lanes from 4t and from 128 + 4t, so each load is
// 16 bytes and all sixteen are in flight at once.
template <class Accumulate>
INLINE float chunk_sum(const float* x, u32 count, Accumulate accumulate) {
    constexpr u32 SWEEP = 4 * WARP, SWEEPS = CHUNK / SWEEP;
    static_assert(LANES == 2 * SWEEP, "a thread holds two quads of lanes");
    const u32 first = 4 * lane_id();
    Quad quads[SWEEPS], lanes[2] = {};
#pragma unroll
    for (u32 j = 0; j < SWEEPS; ++j) quads[j] = first + j * SWEEP < count ? quad_at(x + first + j * SWEEP) : Quad{};
#pragma unroll
    for (u32 j = 0; j < SWEEPS; ++j) {
        if (j * SWEEP >= count) break;
        const Quad old = lanes[j % 2];
        lanes[j % 2] = make_quad([&](u32 i) {
            const float sum = accumulate(old.at[i], quads[j].at[i]);
            return first + j * SWEEP + i < count ? sum : old.at[i];
        });
    }
    const Quad folded = make_quad([&](u32 i) { return warp_sum(lanes[0].at[i] + lanes[1].at[i]); });
    return (folded.at[0] + folded.at[2]) + (folded.at[1] + folded.at[3]);
}

template <u32 COUNT>
INLINE float pairwise(const float* values) {
    if constexpr (COUNT == 1) {
        return values[0];
    } else {
        return pairwise<COUNT / 2>(values) + pairwise<COUNT / 2>(values + COUNT / 2);
    }
}

// The shared memory of a block's reductions. Every thread of the block calls each, and gets the result.
struct alignas(16) Reducer {
    static constexpr u32 ROUND = 32;
    float leaves[ROUND];
    float subtrees[32];  // As in a binary counter, entry i holds the sum of 2^i rounds.
    u64 of_warp[WARP];

    // The adjacent-pair tree over `count` leaves. A whole warp calls `leaf(i)`.
    template <class Leaf>
    INLINE float tree(size_t count, Leaf leaf) {
        u32 rounds = 0;
        for (size_t first = 0; first < count; first += ROUND, ++rounds) {
            const u32 present = lesser<size_t>(count - first, ROUND);
            if (threadIdx.x >= present && threadIdx.x < ROUND) leaves[threadIdx.x] = 0.0f;
            for (u32 i = warp_id(); i < present; i += blockDim.x / WARP) {
                const float sum = leaf(first + i);
                if (lane_id() == 0) leaves[i] = sum;
            }
            __syncthreads();
            if (threadIdx.x == 0) {
                float sum = pairwise<ROUND>(leaves);
                u32 level = 0;
                for (; rounds >> level & 1; ++level) sum = subtrees[level] + sum;
                subtrees[level] = sum;
            }
            __syncthreads();
        }
        float total = 0.0f;
        for (u32 level = 0; rounds >> level; ++level) {
            if (rounds >> level & 1) total = subtrees[level] + total;
        }
        return total;
    }

    // The sum of `count` elements, where `accumulate(lane, element)` adds one to a lane.
    template <class Accumulate>
    INLINE float sum(const float* x, size_t count, Accumulate accumulate) {
        return tree((count + CHUNK - 1) / CHUNK, [&](size_t chunk) {
            return chunk_sum(x + chunk * CHUNK, lesser<size_t>(count - chunk * CHUNK, CHUNK), accumulate);
        });
    }

    INLINE float sum_of_exponentials(const float* x, size_t count, float max) {
        return sum(x, count, [=](float lane, float value) { return lane + exponential(value - max); });
    }

    // Combines one integer from each thread, in no particular order.
    template <class Combine>
    INLINE u64 fold(u64 value, Combine combine) {
        value = fold_warp(value, combine);
        if (blockDim.x == WARP) return value;
        if (lane_id() == 0) of_warp[warp_id()] = value;
        __syncthreads();
        value = of_warp[0];
        for (u32 warp = 1; warp < blockDim.x / WARP; ++warp) value = combine(value, of_warp[warp]);
        __syncthreads();
        return value;
    }

    INLINE u64 least(u64 key) {
        return fold(key, [](u64 a, u64 b) { return lesser(a, b); });
    }
};

// The quads that a thread loads at once when their order is of no account.
constexpr u32 SCAN_QUADS = 4;

// Shares `count` elements among the block's threads, the same way every time, calling `visit(value, index)` for each.
template <class Visit>
INLINE void for_each_element(const float* x, u32 count, Visit visit) {
    const u32 sweep = 4 * blockDim.x;
    for (u32 first = 4 * threadIdx.x; first < count; first += SCAN_QUADS * sweep) {
        Quad quads[SCAN_QUADS];
#pragma unroll
        for (u32 j = 0; j < SCAN_QUADS; ++j) {
            quads[j] = first + j * sweep < count ? quad_at(x + first + j * sweep) : Quad{};
        }
#pragma unroll
        for (u32 i = 0; i < 4 * SCAN_QUADS; ++i) {
            const u32 index = first + i / 4 * sweep + i % 4;
            if (index < count) visit(quads[i / 4].at[i % 4], index);
        }
    }
}

// The first key, from `from` on, in this thread's share of `count` elements.
INLINE u64 first_key(const float* x, u32 count, u64 from = 0) {
    u64 first = LAST_KEY;
    for_each_element(x, count, [&](float value, u32 index) {
        const u64 key = rank_key(value, index);
        if (key >= from) first = lesser(first, key);
    });
    return first;
}

// Calls `visit(place, key)` in every thread for the first `places` elements in rank. After each, only the thread
// that held it looks through its share again.
template <class Visit>
INLINE void for_each_ranked(const float* x, u32 count, u32 places, Reducer& reducer, Visit visit) {
    u64 own = 0, last = 0;
    for (u32 place = 0; place < places; ++place) {
        if (own == last) own = first_key(x, count, place == 0 ? 0 : last + 1);
        last = reducer.least(own);
        visit(place, last);
    }
}
