// A head that is shared among the lanes of a warp, on its way to the cache.

#pragma once

#include "attention.cuh"

template <u32 COLUMNS>
struct Heads {
    static constexpr u32 HELD = COLUMNS / WARP;
    using Head = float[HELD];

    // Sets this lane's share of `head` to `element(i)`, padded with zeros.
    template <class Element>
    static INLINE void gather(Head& head, u32 head_dim, Element element) {
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) head[j] = lane_id() + j * WARP < head_dim ? element(lane_id() + j * WARP) : 0.0f;
    }

    static INLINE void store(const View& to, size_t row, const Head& head) {
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) {
            if (lane_id() + j * WARP < to.cols) to.store(row, lane_id() + j * WARP, head[j]);
        }
    }

    // Stores a key in this row of the cache, and its value a page further on.
    //
    // A masked position is weight 0 times its value, which must be finite. So a bad key or value is stored as a NaN key
    // and a zero value: NaN for the rows that see it, and nothing for the others.
    static INLINE void store_pair(const View& cache, size_t row, Head& key, Head& value) {
        const auto finite = [&](float v) { return is_finite(cache.is_bf16 ? first_of(pack_bf16(v, 0.0f)) : v); };
        bool bad = false;
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) bad |= !finite(key[j]) || !finite(value[j]);
        if (__ballot_sync(ALL_LANES, bad)) {
#pragma unroll
            for (u32 j = 0; j < HELD; ++j) key[j] = canonical_nan(), value[j] = 0.0f;
        }
        store(cache, row, key);
        store(cache, row + PAGE, value);
    }
};
