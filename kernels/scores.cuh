// From a tile's dots to its weights, for a warp that holds 16 queries in tensor-core accumulators.
//
// A thread holds two queries, which the code calls halves.

#pragma once

#include "attention.cuh"

constexpr u32 KEY_OCTETS = TILE / 8;
static_assert(KEY_OCTETS == 8, "the total folds eight octets");

using TileScores = float[KEY_OCTETS][4];
using TileWeights = uint32_t[TILE / 16][4];

INLINE void scale_scores(TileScores& scores, float scale) {
#pragma unroll
    for (u32 i = 0; i < 4 * KEY_OCTETS; ++i) scores[i / 4][i % 4] *= scale;
}

// Few models have a cap, so this is kept short: it caps the first octet and moves it to the end, once for each octet.
INLINE void cap_scores(TileScores& scores, float cap) {
    if (cap == 0.0f) return;
#pragma unroll 1
    for (u32 turn = 0; turn < KEY_OCTETS; ++turn) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            const float capped = soft_cap(scores[0][i], cap);
#pragma unroll
            for (u32 octet = 1; octet < KEY_OCTETS; ++octet) scores[octet - 1][i] = scores[octet][i];
            scores[KEY_OCTETS - 1][i] = capped;
        }
    }
}

INLINE void mask_scores(TileScores& scores, const Work& work, const u32 (&positions)[2], u32 tile) {
    if (!work.sees(positions[0], tile + TILE - 1) || !work.sees(positions[1], tile)) {
#pragma unroll
        for (u32 i = 0; i < 4 * KEY_OCTETS; ++i) {
            const u32 key = tile + i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
            if (!work.sees(positions[i / 2 % 2], key)) scores[i / 4][i % 4] = -INFINITY;
        }
    }
}

// One half's running maximum, once it has met this tile.
INLINE float new_maximum(Running softmax, const TileScores& scores, u32 half) {
    float highest = -INFINITY;
#pragma unroll
    for (u32 i = 0; i < 2 * KEY_OCTETS; ++i) highest = fmaxf(highest, scores[i / 2][2 * half + i % 2]);
    highest = fmaxf(highest, across(highest, 2));
    return fmaxf(softmax.max, ceilf(fmaxf(highest, across(highest, 1))));
}

// The total of a query's weights, where lane t's `weight(octet, i)` is that of key 8 octet + 2t + i. Halving folds the
// octets, then the four lanes, then i.
template <class Weight>
INLINE float tile_total(Weight weight) {
    const auto fold = [&](u32 i) {
        const auto two = [&](u32 octet) { return weight(octet, i) + weight(octet + 4, i); };
        float sum = (two(0) + two(2)) + (two(1) + two(3));
        sum += across(sum, 2);
        return sum + across(sum, 1);
    };
    const float even = fold(0);
    return even + fold(1);
}

// Turns one half's scores into bf16 weights, merges their total, and returns the scale of the output so far.
template <bool BRANCHLESS = false>
INLINE float weigh(TileWeights& weights, Running& softmax, const TileScores& scores, u32 half) {
    const float max = new_maximum(softmax, scores, half);
    u32 pairs[KEY_OCTETS];
#pragma unroll
    for (u32 octet = 0; octet < KEY_OCTETS; ++octet) {
        const float* pair = scores[octet] + 2 * half;
        pairs[octet] = pack_bf16(bf16_weight<BRANCHLESS>(pair[0] - max), bf16_weight<BRANCHLESS>(pair[1] - max));
        weights[octet / 2][octet % 2 * 2 + half] = pairs[octet];
    }
    const auto weight = [&](u32 octet, u32 i) { return i == 0 ? first_of(pairs[octet]) : second_of(pairs[octet]); };
    return softmax.merge_tile(max, tile_total(weight));
}

// How a block's warps share QUERIES queries, whose heads come in slabs of WIDTH elements. Where there are fewer than 64
// queries, the warps that share 16 of them each find the same weights and take a share of each slab of the output.
template <u32 HEAD, u32 QUERIES, u32 WIDTH = HEAD>
struct WarpShares : Kernel {
    static constexpr u32 THREADS = ATTENTION_THREADS, ROWS = QUERIES, COLUMNS = HEAD, PITCH = HEAD + 8;
    static constexpr u32 SHARERS = THREADS / WARP / (QUERIES / 16), SLABS = HEAD / WIDTH;
    static constexpr u32 SLAB_OCTETS = WIDTH / 8 / SHARERS, OCTETS = SLABS * SLAB_OCTETS;  // Of one warp.
    // Only the kernel for heads of any length takes a soft cap. The others have no registers to spare for one.
    static constexpr bool IS_GENERAL = HEAD == MAX_HEAD_DIM;
    using Args = AttendArgs;

    struct Partial {
        Running softmaxes[2];
        float outputs[OCTETS][4] = {};
    };

    static INLINE u32 first_query() { return warp_id() / SHARERS * 16; }
    static INLINE u32 query(u32 half) { return first_query() + 8 * half + lane_id() / 4; }
    static INLINE u32 first_octet() { return warp_id() % SHARERS * SLAB_OCTETS; }

    // A decode seldom has more than 8 queries.
    static INLINE bool has_second_half(const Work& work) { return QUERIES > 16 || work.queries > 8; }

    // Calls `add_tile(span, tile)` for each tile, merges the spans, and writes the results by way of `shared`.
    //
    // The output over all spans changes only once in a span. Its first PARKED octets wait in `shared.parked`, for a
    // kernel that needs their registers.
    template <class Writer, u32 PARKED = 0, class Shared, class AddTile>
    static INLINE void attend(const Work& work, Shared& shared, AddTile add_tile) {
        Partial all, span;
        const auto so_far = [&](u32 i) -> float& {
            if constexpr (PARKED > 0) {
                if (i < 4 * PARKED) return shared.parked[i][threadIdx.x];
            }
            return all.outputs[i / 4][i % 4];
        };
#pragma unroll
        for (u32 i = 0; i < 4 * OCTETS; ++i) so_far(i) = 0.0f;
        for (u32 tile = work.first_tile(); tile < work.end; tile += TILE) {
            add_tile(span, tile);
            if (!work.ends_span(tile)) continue;
            const Running::Scales merges[2] = {all.softmaxes[0].merge(span.softmaxes[0]),
                                               all.softmaxes[1].merge(span.softmaxes[1])};
#pragma unroll
            for (u32 i = 0; i < 4 * OCTETS; ++i) {
                so_far(i) = merges[i / 2 % 2](so_far(i), span.outputs[i / 4][i % 4]);
            }
            span = Partial();
        }

        __syncthreads();
#pragma unroll
        for (u32 i = 0; i < 4 * OCTETS; ++i) {
            const u32 slab = i / 4 / SLAB_OCTETS, octet = first_octet() + i / 4 % SLAB_OCTETS;
            const u32 element = slab * WIDTH + 8 * octet + lane_id() % 4 * 2 + i % 2;
            shared.outputs[query(i / 2 % 2)][element] = so_far(i);
        }
        if (first_octet() == 0 && lane_id() % 4 == 0) {
            shared.softmaxes[query(0)] = all.softmaxes[0];
            shared.softmaxes[query(1)] = all.softmaxes[1];
        }
        __syncthreads();
        work.template finish<Writer>(shared.softmaxes, shared.outputs[0], PITCH);
    }
};
