// What every matmul kernel shares: the packed weights, the choice of a block's tile, and the epilogue.
//
// Weights are packed as [panel of 16 outputs][16-byte chunk of inputs][output]. A panel is one contiguous stream,
// neighbouring threads read neighbouring chunks, and 512 bytes are one tensor-core fragment. A gated panel holds 8
// gates, then their 8 ups. Inputs are padded with zeros to a multiple of 64 on both sides of the product.

#pragma once

#include "view.cuh"

constexpr u32 PANEL = 16;
constexpr u32 DEPTH_UNIT = 64;

enum class Epilogue : u32 { Store, Add, Gelu, SwiGlu, GeGlu, ClampedSwiGlu };

INLINE bool is_gated(Epilogue epilogue) { return epilogue >= Epilogue::SwiGlu; }

// Each gated activation is gate / (1 + e^(gate * slope)) * up, so a kernel holds one copy of the exponential.
INLINE float glu(Epilogue epilogue, float gate, float up) {
    constexpr float LIMIT = 7.0f;
    float slope = epilogue == Epilogue::GeGlu ? gelu_slope(gate) : -1.0f;
    if (epilogue == Epilogue::ClampedSwiGlu) {
        slope = -1.702f;
        gate = gate > LIMIT ? LIMIT : gate;
        up = (up > LIMIT ? LIMIT : up < -LIMIT ? -LIMIT : up) + 1.0f;
    }
    return __fdiv_rn(gate, 1.0f + exponential(gate * slope)) * up;
}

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

// Starts bringing the beginning of each of this block's panels into L2, if the matmul has so few rows that its weights
// are the whole cost. Which expert a block takes isn't known before the kernel ahead has finished.
INLINE void prefetch_weights(const MatmulArgs& args) {
    constexpr u32 BLOCK_CHUNKS = 32 * 1024 / 16;
    const u32 panel = blockIdx.x * args.tile_panels + threadIdx.x;
    const u32 chunks = args.depth / (args.x.is_bf16 ? 8 : 4) * PANEL;
    if (args.groups || args.row_tiles > 1 || chunks == 0) return;
    if (threadIdx.x < args.tile_panels && panel < args.panels) {
        prefetch_range(args.weights + static_cast<size_t>(panel) * chunks,
                       lesser(chunks, BLOCK_CHUNKS / args.tile_panels));
    }
}

struct Extent {
    u32 first_row, rows, first_panel, panels;
    size_t packed_panel;  // The first panel's place among those of all experts.
};

// The rows and panels of this block.
struct Tile : Extent {
    const MatmulArgs& args;

    INLINE Tile(const MatmulArgs& args, Extent extent) : Extent(extent), args(args) {}

    // Blocks that run together cover a band of row tiles and a few panels, so both sides stay in L2.
    INLINE Tile(const MatmulArgs& args, u32 tile_rows, u32 index = blockIdx.x) : args(args) {
        constexpr u32 BAND = 16;
        const u32 per_band = BAND * ((args.panels + args.tile_panels - 1) / args.tile_panels);
        const u32 band = index / per_band, in_band = index % per_band;
        const u32 height = lesser(BAND, args.row_tiles - band * BAND), row_tile = band * BAND + in_band % height;
        Group group = {0, row_tile * tile_rows, lesser<u32>(tile_rows, args.x.rows - row_tile * tile_rows)};
        if (args.groups) group = args.groups[row_tile];
        first_row = group.first;
        rows = group.rows;
        first_panel = in_band / height * args.tile_panels;
        panels = lesser(args.tile_panels, args.panels - first_panel);
        packed_panel = static_cast<size_t>(group.expert) * args.panels + first_panel;
    }

    // Up to `most_rows` rows and `most_panels` panels of it, from `row` and `panel` on. It may be empty.
    INLINE Tile part(u32 row, u32 most_rows, u32 panel, u32 most_panels) const {
        const auto left = [](u32 all, u32 first, u32 most) { return lesser(most, greater(all, first) - first); };
        return {args, Extent{first_row + row, left(rows, row, most_rows), first_panel + panel,
                             left(panels, panel, most_panels), packed_panel + panel}};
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

    // Applies the bias and the epilogue to the dots `sums[row * pitch + packed output]`, and writes them out. A thread
    // takes one quad of outputs in every few rows.
    INLINE void finish(const float* sums, u32 pitch, u32 thread = threadIdx.x, u32 threads = blockDim.x) const {
        const bool gated = is_gated(args.epilogue);
        const u32 width = gated ? PANEL / 2 : PANEL, quads = panels * width / 4;
        const u32 output = thread % quads * 4, first = thread / quads, apart = threads / quads;
        const u32 packed = gated ? output / 8 * PANEL + output % 8 : output;
        const size_t col = static_cast<size_t>(first_panel) * width + output;
        if (first >= apart || col >= args.out.cols) return;

        // No dot is -0, so a missing bias can be +0.
        const auto bias_at = [&](u32 at) {
            return args.bias ? quad_at(args.bias + packed_panel * PANEL + at) : Quad{};
        };
        const Quad bias = bias_at(packed), up_bias = gated ? bias_at(packed + PANEL / 2) : Quad{};
        const auto result = [&](u32 row) { return quad_at(sums + row * pitch + packed) + bias; };
        if (args.epilogue == Epilogue::Add) return add_to_output(first, apart, col, result);
        for (u32 row = first; row < rows; row += apart) {
            Quad y = result(row);
            if (gated) {
                const Quad up = quad_at(sums + row * pitch + packed + PANEL / 2) + up_bias;
                y = make_quad([&](u32 i) { return glu(args.epilogue, y.at[i], up.at[i]); });
            } else if (args.epilogue == Epilogue::Gelu) {
                y = make_quad([&](u32 i) { return gelu(y.at[i]); });
            }
            args.out.store(out_row(row), col, y);
        }
    }

    // Several rows are loaded before any is stored, or a large tile would wait for memory dozens of times over.
    template <class Result>
    INLINE void add_to_output(u32 first, u32 apart, size_t col, Result result) const {
        constexpr u32 AT_ONCE = 8;
        for (u32 row = first; row < rows; row += AT_ONCE * apart) {
            Quad old[AT_ONCE];
#pragma unroll
            for (u32 i = 0; i < AT_ONCE; ++i) {
                old[i] = row + i * apart < rows ? quad_at(args.out.row(out_row(row + i * apart)) + col) : Quad{};
            }
#pragma unroll
            for (u32 i = 0; i < AT_ONCE; ++i) {
                if (row + i * apart < rows)
                    args.out.store(out_row(row + i * apart), col, old[i] + result(row + i * apart));
            }
        }
    }
};
