// The sampler's noise, as src/numerics/noise.rs defines it.

#pragma once

#include "numerics.cuh"

// One block of ChaCha8 with a 64-bit counter and a 64-bit stream: the noise of 16 tokens.
struct NoiseBlock {
    static constexpr u32 WORDS = 16;
    u32 words[WORDS];

    INLINE NoiseBlock(const u32 (&key)[8], u64 stream, u32 block) {
        const u32 start[WORDS] = {0x61707865,
                                  0x3320646e,
                                  0x79622d32,
                                  0x6b206574,
                                  key[0],
                                  key[1],
                                  key[2],
                                  key[3],
                                  key[4],
                                  key[5],
                                  key[6],
                                  key[7],
                                  block,
                                  0,
                                  static_cast<u32>(stream),
                                  static_cast<u32>(stream >> 32)};
#pragma unroll
        for (u32 i = 0; i < WORDS; ++i) words[i] = start[i];
#pragma unroll 1
        for (u32 round = 0; round < 8; round += 2) {
#pragma unroll
            for (u32 i = 0; i < 4; ++i) quarter_round(i, 4 + i, 8 + i, 12 + i);
#pragma unroll
            for (u32 i = 0; i < 4; ++i) quarter_round(i, 4 + (i + 1) % 4, 8 + (i + 2) % 4, 12 + (i + 3) % 4);
        }
#pragma unroll
        for (u32 i = 0; i < WORDS; ++i) words[i] += start[i];
    }

    INLINE void quarter_round(u32 a, u32 b, u32 c, u32 d) {
        const auto stir = [&](u32 sum, u32 addend, u32 mixed, u32 bits) {
            words[sum] += words[addend];
            const u32 x = words[mixed] ^ words[sum];
            words[mixed] = x << bits | x >> (32 - bits);
        };
        stir(a, b, d, 16), stir(c, d, b, 12), stir(a, b, d, 8), stir(c, d, b, 7);
    }

    // Selects rather than indexes, which keeps the words in registers.
    INLINE u32 word(u32 index) const {
        u32 found = 0;
#pragma unroll
        for (u32 i = 0; i < WORDS; ++i) found = i == index ? words[i] : found;
        return found;
    }
};

INLINE float gumbel(u32 word) {
    const float v = fminf((static_cast<float>(word) + 0.5f) * 0x1p-32f, 1.0f - FLT_EPSILON / 2);
    return -logarithm(-(v < 0.25f ? log_near_one(-v) : logarithm(1.0f - v)));
}
