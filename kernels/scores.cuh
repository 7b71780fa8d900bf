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

// Turns one half's scores into weights, merges their total, and returns the scale of the output so far.
template <bool BRANCHLESS = false>
INLINE float weigh(TileWeights& weights, Running& softmax, const TileScores& scores, u32 half) {
    float highest = -INFINITY;
#pragma unroll
    for (u32 i = 0; i < 2 * KEY_OCTETS; ++i) highest = fmaxf(highest, scores[i / 2][2 * half + i % 2]);
    highest = fmaxf(highest, across(highest, 2));
    const float max = fmaxf(softmax.max, ceilf(fmaxf(highest, across(highest, 1))));

    u32 pairs[KEY_OCTETS];
#pragma unroll
    for (u32 octet = 0; octet < KEY_OCTETS; ++octet) {
        const float* pair = scores[octet] + 2 * half;
        pairs[octet] = pack_bf16(bf16_weight<BRANCHLESS>(pair[0] - max), bf16_weight<BRANCHLESS>(pair[1] - max));
        weights[octet / 2][octet % 2 * 2 + half] = pairs[octet];
    }
    // Key 8 octet + 2t + i is lane t's, so halving folds the octets, then the four lanes, then i.
    const auto fold = [&](auto weight) {
        const auto two = [&](u32 octet) { return weight(pairs[octet]) + weight(pairs[octet + 4]); };
        float sum = (two(0) + two(2)) + (two(1) + two(3));
        sum += across(sum, 2);
        return sum + across(sum, 1);
    };
    const float even = fold([](u32 pair) { return first_of(pair); });
    const float odd = fold([](u32 pair) { return second_of(pair); });
    return softmax.merge_tile(max, even + odd);
}
