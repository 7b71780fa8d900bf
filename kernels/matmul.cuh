// What every matmul kernel shares: the packed weights, the choice of a block's tile, and the epilogue.
//
// Weights are packed as [panel of 16 outputs][16-byte chunk of inputs][output]. A panel is one contiguous stream,
// neighbouring threads read neighbouring chunks, and 512 bytes are one tensor-core fragment. A gated panel holds 8
// gates, then their 8 ups. Inputs are padded with zeros to a multiple of 64 on both sides of the product.

#pragma once

#include "view.cuh"

constexpr u32 PANEL = 16;
constexpr u32 DEPTH_UNIT = 64;

enum class Epilogue : u32 { Store, Add, Gelu, SwiGlu };

// Up to one tile of rows that chose the same expert, as a range of `MatmulArgs::pairs`.
struct Group {
    u32 expert, first, rows;
};

struct MatmulArgs {
    View x, out;
    const uint4* weights;
    const float* bias;    // In the order of the packed outputs, or null.
    const Group* groups;  // For experts, one for each tile of rows; otherwise null.
    const u32* pairs;     // For experts, the rows of `out`. Each reads row `pair / pairs_per_row` of `x`.
    u32 pairs_per_row;
    u32 row_tiles;
    u32 panels;       // Of one expert.
    u32 tile_panels;  // Of one block.
    u32 depth;        // Padded inputs.
    u32 segment;
    Epilogue epilogue;
};

struct Extent {
    u32 first_row, rows, first_panel, panels;
    size_t packed_panel;  // The first panel's place among those of all experts.
};

// The rows and panels of this block.
struct Tile : Extent {
    const MatmulArgs& args;

    INLINE Tile(const MatmulArgs& args, Extent extent) : Extent(extent), args(args) {}

    // Blocks that run together cover a band of row tiles and a few panels, so both sides stay in L2.
    INLINE Tile(const MatmulArgs& args, u32 tile_rows) : args(args) {
        constexpr u32 BAND = 16;
        const u32 per_band = BAND * ((args.panels + args.tile_panels - 1) / args.tile_panels);
        const u32 band = blockIdx.x / per_band, in_band = blockIdx.x % per_band;
        const u32 height = lesser(BAND, args.row_tiles - band * BAND), row_tile = band * BAND + in_band % height;
        Group group = {0, row_tile * tile_rows, lesser<u32>(tile_rows, args.x.rows - row_tile * tile_rows)};
        if (args.groups) group = args.groups[row_tile];
        first_row = group.first;
        rows = group.rows;
        first_panel = in_band / height * args.tile_panels;
        panels = lesser(args.tile_panels, args.panels - first_panel);
        packed_panel = static_cast<size_t>(group.expert) * args.panels + first_panel;
    }

    INLINE u32 out_row(u32 row) const { return args.groups ? args.pairs[first_row + row] : first_row + row; }

    // Past the tile's last row or panel these give the last again, which is safe to read.
    INLINE u32 x_row(u32 row) const {
        const u32 out = out_row(lesser(row, rows - 1));
        return args.groups ? out / args.pairs_per_row : out;
    }

    template <class T>
    INLINE const uint4* x_chunks(u32 row) const {
        return reinterpret_cast<const uint4*>(args.x.row<T>(x_row(row)));
    }

    template <class T>
    INLINE const uint4* panel_chunks(u32 panel) const {
        return args.weights + (packed_panel + lesser(panel, panels - 1)) * (args.depth / Widened<T>::COUNT) * PANEL;
    }

    // Applies the bias and the epilogue to the dots `sums[row * pitch + packed output]`, and writes them out.
    INLINE void finish(const float* sums, u32 pitch) const {
        const bool gated = args.epilogue == Epilogue::SwiGlu;
        const u32 width = gated ? PANEL / 2 : PANEL, quads = panels * width / 4;
        const auto biased = [&](u32 row, u32 packed) {
            const Quad dots = quad_at(sums + row * pitch + packed);
            if (!args.bias) return dots;
            const Quad bias = quad_at(args.bias + packed_panel * PANEL + packed);
            return make_quad([&](u32 i) { return dots.at[i] + bias.at[i]; });
        };
        for (u32 index = threadIdx.x; index < rows * quads; index += blockDim.x) {
            const u32 row = index / quads, output = index % quads * 4;
            const size_t col = static_cast<size_t>(first_panel) * width + output;
            if (col >= args.out.cols) continue;
            const u32 packed = gated ? output / 8 * PANEL + output % 8 : output;
            Quad y = biased(row, packed);
            if (gated) {
                const Quad up = biased(row, packed + PANEL / 2);
                y = make_quad([&](u32 i) { return silu(y.at[i]) * up.at[i]; });
            } else if (args.epilogue == Epilogue::Gelu) {
                y = make_quad([&](u32 i) { return gelu(y.at[i]); });
            } else if (args.epilogue == Epilogue::Add) {
                const Quad old = quad_at(args.out.row(out_row(row)) + col);
                y = make_quad([&](u32 i) { return old.at[i] + y.at[i]; });
            }
            args.out.store(out_row(row), col, y);
        }
    }
};
