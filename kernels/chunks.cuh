// How a float matmul reads its weights: in chunks of 16 bytes of operands, each of one output.
//
// A chunk is loaded in one step and becomes operands in another, so that a kernel can load ahead. A thread's
// `output` must be its index modulo 8 or 16. `load` goes on from its chunk by `halves`: the same chunk of the output 8
// further on, then the next chunk, and so on.

#pragma once

#include "codes.cuh"

// Weights that are stored as operands.
template <class T>
struct DenseChunk {
    using Operand = T;
    static constexpr bool IS_DENSE = true;
    uint4 bits;

    static INLINE const uint4* start(const Tile& tile, u32 panel, u32 output) {
        return tile.panel_chunks<T>(panel) + output;
    }

    template <bool ONCE>
    static INLINE DenseChunk load(const uint4* start, u32 chunk, u32 halves = 0) {
        const uint4* from = start + chunk * PANEL + halves * HALF_OUTPUTS;
        return {ONCE ? load_once(from) : __ldg(from)};
    }

    static INLINE void prefetch(const uint4*, u32, u32, u32) {}

    INLINE uint4 operands() const { return bits; }
};

// Weights in MXFP4, in the layout of codes.cuh. They expand to bf16.
struct Mxfp4Chunk {
    using Operand = Bf16;
    static constexpr u32 SEGMENT_CHUNKS = SEGMENT / 8, STEP_CHUNKS = STEP / 8;
    static constexpr u32 HALF_SIZE = 68;  // Of half a segment, in 16 bytes.
    static constexpr bool IS_DENSE = false;
    u32 nibbles, exponent;

    static INLINE const uint4* start(const Tile& tile, u32 panel, u32 output) {
        static_assert(16 * HALF_SIZE == Layout::mxfp4().half_bytes());
        const size_t earlier_segments =
            (tile.packed_panel + lesser(panel, tile.panels - 1)) * segments_of(tile.args.depth);
        return tile.args.weights + (2 * earlier_segments + output / HALF_OUTPUTS) * HALF_SIZE;
    }

    // An output's step is four words. Their low halves hold its first 16 codes.
    template <bool>
    static INLINE Mxfp4Chunk load(const uint4* start, u32 first_chunk, u32 halves = 0) {
        const u32 chunk = first_chunk + halves / 2, step = chunk % SEGMENT_CHUNKS / STEP_CHUNKS,
                  output = threadIdx.x % HALF_OUTPUTS;
        const uint4* half = start + (chunk / SEGMENT_CHUNKS * 2 + halves % 2) * HALF_SIZE;
        const uint2 words = reinterpret_cast<const uint2*>(half + step * HALF_OUTPUTS + output)[chunk % 2];
        const u8* exponents = reinterpret_cast<const u8*>(half) + Layout::mxfp4().scales_at() + output * SEGMENT_STEPS;
        return {__byte_perm(words.x, words.y, chunk & 2 ? 0x7632 : 0x5410), exponents[step]};
    }

    // A few chunks ahead are too few bytes to keep memory busy, so `threads` threads together start bringing into L2
    // the segments that hold a panel's chunks from `begin` to `end`.
    static INLINE void prefetch(const uint4* panel, u32 begin, u32 end, u32 threads) {
        constexpr u32 LINE = 8, SEGMENT_SIZE = 2 * HALF_SIZE;
        const u32 last = (end + SEGMENT_CHUNKS - 1) / SEGMENT_CHUNKS * SEGMENT_SIZE;
#pragma unroll 1
        for (u32 at = begin / SEGMENT_CHUNKS * SEGMENT_SIZE + threadIdx.x % threads * LINE; at < last;
             at += threads * LINE)
            ::prefetch(panel + at);
    }

    // A code's bits, as the sign and the lowest exponents of a float, are its q times 2^-127.
    INLINE uint4 operands() const {
        const float scale = power_of_exponent(exponent);
        const auto value = [&](u32 i) {
            const u32 code = nibbles >> 4 * i;
            return __uint_as_float((code & 8) << 28 | (code & 7) << 22) * 0x1p127f * scale;
        };
        const auto pair = [&](u32 i) { return round_pair(value(2 * i), value(2 * i + 1)); };
        return {pair(0), pair(1), pair(2), pair(3)};
    }
};
