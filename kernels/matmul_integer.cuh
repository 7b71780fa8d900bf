// What the integer matmuls share: the terms of one segment, and a segment's way into shared memory.
//
// A dot is one chain over its groups, `total = fma(term, the inputs' scale, total)`. A term is an exact integer sum
// times the weights' scale, so any warp may compute it, in any order. Only the chain must be followed.

#pragma once

#include <type_traits>

#include "codes.cuh"

struct IntegerMatmulArgs {
    MatmulArgs matmul;
    Runs runs;
};

// The weights of a block's tile.
struct TileCodes {
    const Run& run;
    const u8* start;
    u32 segments, panels;

    INLINE TileCodes(const IntegerMatmulArgs& args, const Tile& tile)
        : run(args.runs.of_panel(tile.first_panel)), segments(args.matmul.depth / SEGMENT), panels(tile.panels) {
        const u32 expert = args.matmul.groups ? static_cast<u32>(tile.packed_panel) / args.matmul.panels : 0;
        start = reinterpret_cast<const u8*>(args.matmul.weights) + args.runs.start(expert, tile.first_panel, segments);
    }

    // Past the tile's last panel it gives the last again, which is safe to read.
    INLINE const u8* segment(u32 panel, u32 index) const {
        return start + (static_cast<size_t>(lesser(panel, panels - 1)) * segments + index) * run.layout.segment_bytes();
    }
};

// Calls `use(layout, is_constant)`. A common layout is passed as a constant, so that its code is compiled apart, with
// no branch left in it. All other types share one copy.
template <class Use>
INLINE void specialise(Layout layout, Use use) {
    const u64 key = layout.key();
    if (key == Layout::q4_k().key()) return use(Layout::q4_k(), std::true_type{});
    if (key == Layout::q6_k().key()) return use(Layout::q6_k(), std::true_type{});
    if (key == Layout::q8_0().key()) return use(Layout::q8_0(), std::true_type{});
    if (key == Layout::mxfp4().key()) return use(Layout::mxfp4(), std::true_type{});
    use(layout, std::false_type{});
}

// A warp's exact sums for 16 outputs and 8 OCTETS rows, laid out as `mma`'s c.
template <u32 OCTETS>
struct PanelSums {
    // A sum below 2^22 that starts from ROUNDER's bits is a float already. Converting one is slow on some GPUs.
    static constexpr int32_t ROUNDER_BITS = 0x4b400000;
    using Sums = int32_t[OCTETS][4];
    Sums products, offsets;

    static INLINE void fill(Sums& sums, int32_t value) {
#pragma unroll
        for (u32 i = 0; i < 4 * OCTETS; ++i) sums[i / 4][i % 4] = value;
    }

    INLINE void clear(Layout layout) {
        fill(products, layout.sub_scales ? 0 : ROUNDER_BITS), fill(offsets, ROUNDER_BITS);
    }

    template <class Inputs>
    INLINE void add_scaled(const uint32_t (&a)[4], const OutputCodes (&codes)[2], u32 piece, const Inputs& x) {
        Sums unscaled = {};
        x.multiply(unscaled, a);
        const int32_t sub_scales[2] = {codes[0].sub_scale(piece), codes[1].sub_scale(piece)};
#pragma unroll
        for (u32 i = 0; i < 4 * OCTETS; ++i) products[i / 4][i % 4] += unscaled[i / 4][i % 4] * sub_scales[i % 4 / 2];
    }

    // Adds one step. The sub-offsets are multiplied as if they were weights, so the inputs need no sums of their own.
    template <class Inputs>
    INLINE void add(const OutputCodes (&codes)[2], u32 step, const Inputs& x) {
        const Layout layout = codes[0].layout;
        uint32_t a[4];
#pragma unroll
        for (u32 i = 0; i < 4; ++i) a[i] = codes[i % 2].integers(2 * step + i / 2, lane_id() % 4);
        if (layout.sub_scales == 0) {
            x.multiply(products, a);
        } else {
            const bool splits = layout.sub_scales > SEGMENT_STEPS;
            add_scaled({a[0], a[1], splits ? 0 : a[2], splits ? 0 : a[3]}, codes, 2 * step, x);
            if (splits) add_scaled({0, 0, a[2], a[3]}, codes, 2 * step + 1, x);
        }
        if (!layout.has_offsets) return;
#pragma unroll
        for (u32 i = 0; i < 4; ++i) a[i] = codes[i % 2].sub_offset(2 * step + i / 2) * EACH_BYTE;
        x.multiply(offsets, a);
    }

    // Calls `take(octet, i, term)` for each of this thread's sums.
    template <class Take>
    INLINE void give_terms(const OutputCodes (&codes)[2], u32 step, Take take) const {
        const Layout layout = codes[0].layout;
#pragma unroll
        for (u32 upper = 0; upper < 2; ++upper) {
            const float scale = codes[upper].scale(step), offset_scale = codes[upper].offset_scale(step);
#pragma unroll
            for (u32 index = 0; index < 2 * OCTETS; ++index) {
                const u32 octet = index / 2, i = 2 * upper + index % 2;
                const int32_t sum = products[octet][i];
                const float term =
                    (layout.sub_scales ? static_cast<float>(sum) : __int_as_float(sum) - ROUNDER) * scale;
                const float offset = __int_as_float(offsets[octet][i]) - ROUNDER;
                take(octet, i, layout.has_offsets ? __fmaf_rn(offset, offset_scale, term) : term);
            }
        }
    }
};

// A warp multiplies one segment of PANELS panels, which lie `pitch` bytes apart, and calls `take(first step, panel,
// octet, i, term)` for each of its terms in order. After `x.load(step)`, `x.multiply(c, a)` adds that step's products.
template <u32 PANELS, u32 OCTETS, u32 UNROLLED, class Inputs, class Take>
INLINE void multiply_segment(Layout layout, const u32 (&table)[4], const u8* weights, u32 pitch, Inputs x, Take take) {
    PanelSums<OCTETS> sums[PANELS];
#pragma unroll
    for (u32 p = 0; p < PANELS; ++p) sums[p].clear(layout);
#pragma unroll UNROLLED
    for (u32 step = 0; step < SEGMENT_STEPS; ++step) {
        x.load(step);
#pragma unroll
        for (u32 p = 0; p < PANELS; ++p) {
            const OutputCodes codes[2] = {{layout, table, weights + p * pitch, 0, lane_id() / 4},
                                          {layout, table, weights + p * pitch, 1, lane_id() / 4}};
            sums[p].add(codes, step, x);
            if ((step + 1) & (layout.term_steps - 1)) continue;
            const u32 first_step = step + 1 - layout.term_steps;
            sums[p].give_terms(codes, step, [&](u32 octet, u32 i, float term) { take(first_step, p, octet, i, term); });
            sums[p].clear(layout);
        }
    }
}

// The row of a warp's tile that `mma`'s c[i] has, in this octet.
INLINE u32 row_of_sum(u32 octet, u32 i) { return 8 * octet + lane_id() % 4 * 2 + i % 2; }
INLINE u32 output_of_sum(u32 i) { return i / 2 * HALF_OUTPUTS + lane_id() / 4; }

// One segment of a tile's inputs in shared memory: two swizzled slabs of 128, and the scales. Rotated inputs have one
// scale, so the first chunk of them is enough.
template <u32 ROWS, bool ROTATED>
struct StagedSegment {
    static constexpr u32 SLAB_CHUNKS = 8, SCALE_CHUNKS = ROTATED ? 1 : 2;
    uint4 integers[2][ROWS][SLAB_CHUNKS];
    float scales[ROWS][4 * SCALE_CHUNKS];

    // Eight neighbouring threads start copying one row of a tile from `x`. Past the tile's last row they write zeros.
    INLINE void copy_row(const Tile& tile, u32 row, const uint4* x, u32 segment) {
        const u32 chunk = threadIdx.x % SLAB_CHUNKS, integer_chunks = tile.args.depth / 16;
        const Swizzled<SLAB_CHUNKS> to(integers, row, chunk);
        const uint4* from = x + segment * (SEGMENT / 16) + chunk;
        copy_async(to.plus(0, 0), from, row < tile.rows);
        copy_async(to.plus(ROWS, 0), from + SLAB_CHUNKS, row < tile.rows);
        from = x + (integer_chunks + segment * (SEGMENT_STEPS / 4) + chunk);
        copy_async(shared_address(scales[row]) + 16 * chunk, from, row < tile.rows, chunk < SCALE_CHUNKS);
    }
};

// The most bytes that one segment of a panel takes.
constexpr u32 ROTATED_SEGMENT_BYTES = 4128, WIDEST_SEGMENT_BYTES = 5632;
