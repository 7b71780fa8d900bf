// Matmul on tensor cores: each dot is one chain of mma instructions over ascending k, whatever the tile. The GPU's
// generation decides whether the bits are `ampere`'s or `hopper`'s.
//
// The weights take the instruction's wide side, so a tile can be as few as 8 rows. Both sides arrive through a ring
// of asynchronous copies. Rows are swizzled; the weights are packed so that they need no swizzle. A chain can't be
// split, so with few rows the tiles are narrow and deep: many blocks, each with tens of kilobytes in flight.

#include "chunks.cuh"

// A warp holds PANELS x OCTETS accumulators of 16 outputs by 8 rows, and the block is ACROSS x DOWN warps. With CUTS
// it ends a chain at each segment, as the audit's control does. With EXPANDS the weights are MXFP4, and those who copy
// them expand them.
template <u32 PANELS, u32 OCTETS, u32 ACROSS, u32 DOWN, u32 DEPTH, u32 STAGES, bool CUTS = false, bool EXPANDS = false>
struct TensorMatmul : Kernel {
    // A lone warp's chain is the whole critical path, so four more warps do its copying.
    static constexpr u32 WARPS = ACROSS * DOWN, LONE = WARPS == 1;
    static constexpr u32 COPIERS = WARP * (LONE ? 4 : WARPS), THREADS = COPIERS + WARP * LONE;
    static constexpr u32 ROWS = 8 * OCTETS * DOWN, COLUMNS = PANEL * PANELS * ACROSS, PITCH = COLUMNS + 4;
    static constexpr u32 CHUNKS = DEPTH / 8, STEPS = DEPTH / 16, PANEL_CHUNKS = CHUNKS * PANEL;
    static constexpr u32 X_COPIES = ROWS * CHUNKS / COPIERS, WEIGHT_COPIES = COLUMNS * CHUNKS / COPIERS;
    static constexpr u32 IN_FLIGHT = (STAGES - 1) * (ROWS + COLUMNS) * CHUNKS * 16;
    // Wide tiles spread a stage's copies over this many steps, which keeps the tensor cores fed meanwhile.
    static constexpr u32 COPY_STEPS = PANELS == 1 ? 1 : STEPS - 1;
    static_assert(DEPTH % DEPTH_UNIT == 0 && COPIERS % CHUNKS == 0 && ROWS * CHUNKS % COPIERS == 0, "copies divide");
    static_assert(OCTETS == 1 || OCTETS % 2 == 0, "rows load in pairs of octets");
    static_assert(!CUTS || PANELS * OCTETS == 1, "there is one set of totals");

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

    static INLINE bool computes() { return !LONE || warp_id() == 0; }
    static INLINE bool copies() { return !LONE || warp_id() > 0; }
    static INLINE u32 first_panel() { return warp_id() % ACROSS * PANELS; }
    static INLINE u32 first_row() { return warp_id() / ACROSS * OCTETS * 8; }

    // This thread's share of the copies. A stage is filled in rounds, in each of which every copier moves one chunk of
    // 8 inputs. So a chunk's place is the round's start, known when compiling, plus the copier's own fixed offset.
    struct Copier {
        const Tile& tile;
        u32 copier, row_chunks;
        const uint4 *weights, *x;  // This copier's chunk in the first round of the first stage; `x` as if in row 0.
        u32 x_rows[X_COPIES];      // The row of `x` that it reads in each round.

        INLINE u32 own_panel() const { return copier / PANEL_CHUNKS; }
        INLINE u32 own_place_in_panel() const { return copier % PANEL_CHUNKS; }
        INLINE u32 own_row() const { return copier / CHUNKS; }
        INLINE u32 own_chunk_in_row() const { return copier % CHUNKS; }

        INLINE explicit Copier(const Tile& tile)
            : tile(tile), copier(threadIdx.x % COPIERS), row_chunks(tile.args.depth / 8) {
            weights = tile.panel_chunks<Bf16>(own_panel()) + own_place_in_panel();
#pragma unroll 1
            for (u32 panel = 0; EXPANDS && panel < tile.panels; ++panel) {
                Mxfp4Chunk::prefetch(Mxfp4Chunk::start(tile, panel, 0), 0, row_chunks, COPIERS);
            }
            x = static_cast<const uint4*>(tile.args.x.data) + own_chunk_in_row();
#pragma unroll
            for (u32 round = 0; round < X_COPIES; ++round) {
                x_rows[round] = tile.x_row(own_row() + round * COPIERS / CHUNKS);
            }
        }

        // Starts one step's share of filling `stage` with the inputs from `k` on. The last step ends the group, which
        // is empty past the last input. A chunk outside the tile, or past the end of its row, is filled with zeros.
        INLINE void fill(Stage& stage, u32 k, u32 step) const {
            const u32 first_chunk = k / 8;
            const bool wanted = first_chunk < row_chunks;
            const auto in_row = [&](u32 chunk) { return DEPTH == DEPTH_UNIT || first_chunk + chunk < row_chunks; };
#pragma unroll
            for (u32 round = step; round < WEIGHT_COPIES; round += COPY_STEPS) {
                const u32 round_panel = round * COPIERS / PANEL_CHUNKS, round_place = round * COPIERS % PANEL_CHUNKS;
                [[maybe_unused]] const u32 to = shared_address(stage.weights + copier) + 16 * round * COPIERS;
                const size_t panel_start = static_cast<size_t>(round_panel * PANEL) * row_chunks;
                [[maybe_unused]] const uint4* from = weights + panel_start + first_chunk * PANEL + round_place;
                const bool valid =
                    round_panel + own_panel() < tile.panels && in_row((round_place + own_place_in_panel()) / PANEL);
                if constexpr (EXPANDS) {
                    const u32 place = round_place + own_place_in_panel();
                    const uint4* start = Mxfp4Chunk::start(tile, round_panel + own_panel(), place % PANEL);
                    Mxfp4Chunk chunk = {};
                    if (valid && wanted) chunk = Mxfp4Chunk::load<true>(start, first_chunk + place / PANEL);
                    stage.weights[round * COPIERS + copier] = chunk.operands();
                } else {
                    copy_async(to, from, valid, wanted);
                }
            }
            const Swizzled<CHUNKS> own_slot(stage.x, own_row(), own_chunk_in_row());
#pragma unroll
            for (u32 round = COPY_STEPS - 1 - step; round < X_COPIES; round += COPY_STEPS) {
                const u32 round_row = round * COPIERS / CHUNKS, to = own_slot.plus(round_row, 0);
                const uint4* from = x + first_chunk + static_cast<size_t>(x_rows[round]) * row_chunks;
                copy_async(to, from, round_row + own_row() < tile.rows && in_row(own_chunk_in_row()), wanted);
            }
            if (step == COPY_STEPS - 1) commit_copies();
        }
    };

    // A warp's operands for 16 inputs.
    struct Fragments {
        uint32_t weights[PANELS][4];
        uint32_t x[(OCTETS + 1) / 2][OCTETS == 1 ? 2 : 4];

        INLINE void load(const Stage& stage, u32 step) {
            const u32 lane = lane_id(), from = shared_address(stage.weights + first_panel() * PANEL_CHUNKS + lane);
#pragma unroll
            for (u32 p = 0; p < PANELS; ++p) load_matrices(weights[p], from + 16 * (p * PANEL_CHUNKS + step * WARP));
            const Swizzled<CHUNKS> rows(stage.x, first_row() + (OCTETS == 1 ? 0 : lane / 16 * 8) + lane % 8,
                                        lane / 8 % 2);
#pragma unroll
            for (u32 pair = 0; pair < (OCTETS + 1) / 2; ++pair) load_matrices(x[pair], rows.plus(16 * pair, 2 * step));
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

    // Fragments load one step ahead, so the barrier comes before a stage's last step, and frees the stage.
    static INLINE void chains(Accumulators& dots, const Tile& tile, Stage (&stages)[STAGES]) {
        const Copier copier(tile);
#pragma unroll 1
        for (u32 stage = 0; stage + 1 < STAGES && copies(); ++stage) {
#pragma unroll
            for (u32 step = 0; step < COPY_STEPS; ++step) copier.fill(stages[stage], stage * DEPTH, step);
        }
        wait_copies<STAGES - 2>();
        __syncthreads();

        Fragments fragments[2];
        float totals[4] = {};
        if (computes()) fragments[0].load(stages[0], 0);
        for (u32 k = 0, free = STAGES - 1, stage = 0; k < tile.args.depth; k += DEPTH) {
            const auto fill = [&](u32 step) { copier.fill(stages[free], k + (STAGES - 1) * DEPTH, step); };
            const auto multiply = [&](u32 step) {
                fragments[(step + 1) % 2].load(stages[stage], (step + 1) % STEPS);
                fragments[step % 2].multiply(dots);
                const bool cut = CUTS && step % 4 == 3 && ((k + 16 * step + 16) & (tile.args.segment - 1)) == 0;
                if (cut) end_segment(totals, dots[0][0]);
            };
            if (!computes()) {
                fill(0);
            } else {
#pragma unroll
                for (u32 step = 0; step + 1 < STEPS; ++step) {
                    multiply(step);
                    if (!LONE && step < COPY_STEPS) fill(step);
                }
            }
            wait_copies<STAGES - 2>();
            __syncthreads();
            free = stage;
            stage = stage + 1 == STAGES ? 0 : stage + 1;
            if (computes()) multiply(STEPS - 1);
        }
#pragma unroll
        for (u32 i = 0; CUTS && i < 4; ++i) dots[0][0][i] += totals[i];
    }

    static INLINE void warm_up(const Args& args) {
        if (!EXPANDS) prefetch_weights(args);
    }

    static INLINE void run(const Args& args, Shared& shared) {
        const Tile tile(args, ROWS);
        if (tile.rows == 0) return;
        Accumulators dots = {};
        chains(dots, tile, shared.stages);
        __syncthreads();
        if (computes()) {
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
KERNEL(matmul_mma_8x16, TensorMatmul<1, 1, 1, 1, 256, 3>)
KERNEL(matmul_mma_8x16_cut, TensorMatmul<1, 1, 1, 1, 256, 3, true>)
KERNEL(matmul_mma_16x32, TensorMatmul<1, 1, 2, 2, 256, 4>)
KERNEL(matmul_mma_32x32, TensorMatmul<1, 2, 2, 2, 128, 6>)
KERNEL(matmul_mma_32x64, TensorMatmul<1, 4, 4, 1, 128, 4>)
KERNEL(matmul_mma_64x64, TensorMatmul<2, 4, 2, 2, 64, 6>)
KERNEL(matmul_mma_128x128, TensorMatmul<4, 8, 2, 2, 64, 3>)
KERNEL(matmul_mma_128x256, TensorMatmul<4, 8, 4, 2, 64, 4>)
KERNEL(matmul_mma_mxfp4_8x16, TensorMatmul<1, 1, 1, 1, 256, 3, true, true>)
KERNEL(matmul_mma_mxfp4_64x64, TensorMatmul<2, 4, 2, 2, 64, 3, false, true>)
