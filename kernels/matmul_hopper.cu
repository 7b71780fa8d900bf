// Matmul in the `hopper` order: each dot is one chain of mma instructions over ascending k, whatever the tile.
//
// The weights take the instruction's wide side, so a tile can be as few as 8 rows. Both sides arrive through a ring
// of asynchronous copies. Rows are swizzled; the weights are packed so that they need no swizzle. A chain can't be
// split, so with few rows the tiles are narrow and deep: many blocks, each with tens of kilobytes in flight.

#include "matmul.cuh"

// A warp holds PANELS x OCTETS accumulators of 16 outputs by 8 rows, and the block is ACROSS x DOWN warps.
template <u32 PANELS, u32 OCTETS, u32 ACROSS, u32 DOWN, u32 DEPTH, u32 STAGES>
struct TensorMatmul : Kernel {
    // Warps beyond the tile only copy.
    static constexpr u32 WARPS = ACROSS * DOWN, THREADS = WARP * (WARPS < 4 ? 4 : WARPS);
    static constexpr u32 ROWS = 8 * OCTETS * DOWN, COLUMNS = PANEL * PANELS * ACROSS, PITCH = COLUMNS + 4;
    static constexpr u32 CHUNKS = DEPTH / 8, STEPS = DEPTH / 16;
    static constexpr u32 X_COPIES = ROWS * CHUNKS / THREADS, WEIGHT_COPIES = COLUMNS * CHUNKS / THREADS;
    // Only the smallest tile can cut its chains into segments, as the audit's control does.
    static constexpr bool CUTS = ROWS == 8;
    static_assert(DEPTH % DEPTH_UNIT == 0 && THREADS % CHUNKS == 0 && ROWS * CHUNKS % THREADS == 0, "copies divide");
    static_assert(OCTETS == 1 || OCTETS % 2 == 0, "rows load in pairs of octets");

    using Args = MatmulArgs;
    struct Stage {
        uint4 weights[COLUMNS * CHUNKS];
        uint4 x[ROWS][CHUNKS];
    };
    union Shared {
        Stage stages[STAGES];
        float sums[ROWS][PITCH];
    };
    using Accumulators = float[PANELS][OCTETS][4];

    static INLINE u32 first_panel() { return warp_id() % ACROSS * PANELS; }
    static INLINE u32 first_row() { return warp_id() / ACROSS * OCTETS * 8; }

    // This thread's share of the copies.
    struct Copier {
        const Tile& tile;
        u32 x_rows[X_COPIES];

        static INLINE u32 row(u32 copy) { return threadIdx.x / CHUNKS + copy * (THREADS / CHUNKS); }

        INLINE explicit Copier(const Tile& tile) : tile(tile) {
#pragma unroll
            for (u32 i = 0; i < X_COPIES; ++i) x_rows[i] = tile.x_row(row(i));
        }

        // Starts filling `stage` with the inputs from `k` on, as one group, which is empty past the end.
        INLINE void fill(Stage& stage, u32 k) const {
            const u32 chunks = tile.args.depth / 8, first = k / 8;
            const auto inside = [&](u32 chunk) { return DEPTH == DEPTH_UNIT || first + chunk < chunks; };
            if (first < chunks) {
                const uint4* weights = tile.panel_chunks<Bf16>(0) + first * PANEL;
#pragma unroll
                for (u32 i = 0; i < WEIGHT_COPIES; ++i) {
                    const u32 index = threadIdx.x % THREADS + i * THREADS;
                    const u32 panel = index / (CHUNKS * PANEL), within = index % (CHUNKS * PANEL);
                    copy_async(&stage.weights[index], weights + static_cast<size_t>(panel) * (chunks * PANEL) + within,
                               panel < tile.panels && inside(within / PANEL));
                }
                const u32 chunk = threadIdx.x % CHUNKS;
                const uint4* x = static_cast<const uint4*>(tile.args.x.data) + first + chunk;
#pragma unroll
                for (u32 i = 0; i < X_COPIES; ++i) {
                    copy_async(&stage.x[row(i)][swizzle(row(i), chunk)], x + static_cast<size_t>(x_rows[i]) * chunks,
                               row(i) < tile.rows && inside(chunk));
                }
            }
            commit_copies();
        }
    };

    // A warp's operands for 16 inputs.
    struct Fragments {
        uint32_t weights[PANELS][4];
        uint32_t x[(OCTETS + 1) / 2][OCTETS == 1 ? 2 : 4];

        INLINE void load(const Stage& stage, u32 step) {
            const u32 lane = lane_id();
#pragma unroll
            for (u32 p = 0; p < PANELS; ++p) {
                load_matrices(weights[p], &stage.weights[((first_panel() + p) * CHUNKS + 2 * step) * PANEL + lane]);
            }
#pragma unroll
            for (u32 pair = 0; pair < (OCTETS + 1) / 2; ++pair) {
                const u32 row = first_row() + 16 * pair + (OCTETS == 1 ? 0 : lane / 16 * 8) + lane % 8;
                load_matrices(x[pair], &stage.x[row][swizzle(lane, 2 * step + lane / 8 % 2)]);
            }
        }

        INLINE void multiply(Accumulators& dots) const {
#pragma unroll
            for (u32 i = 0; i < PANELS * OCTETS; ++i) {
                const u32 p = i / OCTETS, octet = i % OCTETS;
                mma(dots[p][octet], weights[p], x[octet / 2][octet % 2 * 2], x[octet / 2][octet % 2 * 2 + 1]);
            }
        }
    };

    static INLINE void end_segment(float (&totals)[4], float (&chains)[4]) {
#pragma unroll
        for (u32 i = 0; i < 4; ++i) totals[i] += chains[i], chains[i] = 0.0f;
    }

    static INLINE void chains(Accumulators& dots, const Tile& tile, Shared& shared) {
        const bool computes = WARPS >= 4 || warp_id() < WARPS;
        const u32 depth = tile.args.depth;
        const Copier copier(tile);
#pragma unroll 1
        for (u32 stage = 0; stage < STAGES; ++stage) copier.fill(shared.stages[stage], stage * DEPTH);
        wait_copies<STAGES - 1>();
        __syncthreads();

        // Fragments load one step ahead, so a stage is free before its last step multiplies.
        Fragments fragments[2];
        float totals[4] = {};
        if (computes) fragments[0].load(shared.stages[0], 0);
        for (u32 k = 0, stage = 0; k < depth; k += DEPTH) {
            Stage& current = shared.stages[stage];
            stage = stage + 1 == STAGES ? 0 : stage + 1;
#pragma unroll
            for (u32 step = 0; step < STEPS; ++step) {
                const bool last = step == STEPS - 1;
                if (last) {
                    wait_copies<STAGES - 2>();
                    __syncthreads();
                }
                if (!computes || k + step / 4 * DEPTH_UNIT >= depth) continue;
                fragments[(step + 1) % 2].load(last ? shared.stages[stage] : current, (step + 1) % STEPS);
                fragments[step % 2].multiply(dots);
                if (CUTS && step % 4 == 3 && ((k + 16 * step + 16) & (tile.args.segment - 1)) == 0) {
                    end_segment(totals, dots[0][0]);
                }
            }
            copier.fill(current, k + STAGES * DEPTH);
        }
#pragma unroll
        for (u32 i = 0; CUTS && i < 4; ++i) dots[0][0][i] += totals[i];
    }

    static INLINE void run(const Args& args, Shared& shared) {
        const Tile tile(args, ROWS);
        if (tile.rows == 0) return;
        Accumulators dots = {};
        chains(dots, tile, shared);
        __syncthreads();
        if (warp_id() < WARPS) {
#pragma unroll
            for (u32 index = 0; index < PANELS * OCTETS * 4; ++index) {
                const u32 p = index / (OCTETS * 4), octet = index / 4 % OCTETS, i = index % 4;
                const u32 row = first_row() + 8 * octet + lane_id() % 4 * 2 + i % 2;
                shared.sums[row][(first_panel() + p) * PANEL + i / 2 * 8 + lane_id() / 4] = dots[p][octet][i];
            }
        }
        __syncthreads();
        tile.finish(shared.sums[0], PITCH);
    }
};

// Named for their rows and outputs.
KERNEL(matmul_hopper_8x16, TensorMatmul<1, 1, 1, 1, 256, 6>)
KERNEL(matmul_hopper_16x32, TensorMatmul<1, 1, 2, 2, 256, 4>)
KERNEL(matmul_hopper_32x32, TensorMatmul<1, 2, 2, 2, 128, 6>)
KERNEL(matmul_hopper_32x64, TensorMatmul<1, 4, 4, 1, 128, 4>)
KERNEL(matmul_hopper_64x64, TensorMatmul<2, 4, 2, 2, 64, 6>)
KERNEL(matmul_hopper_128x128, TensorMatmul<4, 8, 2, 2, 64, 3>)
KERNEL(matmul_hopper_128x256, TensorMatmul<4, 8, 4, 2, 64, 4>)
