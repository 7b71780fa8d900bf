// Matmul in the `int8` profile by `mma.sync`, for rotated weights and for every type of block.
//
// The weights take the instruction's wide side. They stay at their width as far as a warp's registers, where their
// codes become bytes.

#include "matmul_integer.cuh"

// For up to 8 rows, where the weights' bytes are the whole cost. A block takes one panel, and in each round every warp
// takes one segment of it, straight from global memory. The terms meet in shared memory, where a thread follows each
// chain. It alone can cut the chains, as the audit's control does.
struct StreamedIntegers : Kernel {
    static constexpr u32 BLOCKS = 2, WARPS = THREADS / WARP, ROWS = 8, COLUMNS = PANEL, LINE = 128;
    static constexpr u32 ROUND_STEPS = WARPS * SEGMENT_STEPS, IN_FLIGHT = 2 * WARPS * ROTATED_SEGMENT_BYTES;
    using Args = IntegerMatmulArgs;
    struct Shared {
        float terms[ROUND_STEPS][ROWS][COLUMNS];  // Each at its first step.
        float scales[ROUND_STEPS][ROWS];
        alignas(16) float sums[ROWS][COLUMNS];
    };

    struct Inputs {
        const u32* words;  // This lane's first.
        uint32_t b[2];

        INLINE void load(u32 step) { b[0] = words[8 * step], b[1] = words[8 * step + 4]; }
        INLINE void multiply(int32_t (&c)[1][4], const uint32_t (&a)[4]) const { mma(c[0], a, b[0], b[1]); }
    };

    // The block starts bringing a round's weights into L2. That keeps memory busy whatever the warps are doing.
    static INLINE void prefetch_round(const TileCodes& codes, u32 first) {
        if (first >= codes.segments) return;
        const u32 bytes = lesser(blockDim.x / WARP, codes.segments - first) * codes.run.layout.segment_bytes();
#pragma unroll 1
        for (u32 at = threadIdx.x * LINE; at < bytes; at += blockDim.x * LINE) prefetch(codes.segment(0, first) + at);
    }

    static INLINE void warm_up(const Args& args) {
        if (!args.matmul.groups) prefetch_round(TileCodes(args, Tile(args.matmul, ROWS)), 0);
    }

    static INLINE void compute_terms(const Tile& tile, const TileCodes& codes, Segment x, u32 segment, Shared& shared) {
        const u32 own_steps = warp_id() * SEGMENT_STEPS, quad = lane_id() % 4;
        const float2 scales = reinterpret_cast<const float2*>(x.scales)[quad];
        const auto multiply = [&](Layout layout, auto is_constant) {
            const Inputs inputs = {reinterpret_cast<const u32*>(x.integers) + quad, {}};
            multiply_segment<1, 1, decltype(is_constant)::value ? SEGMENT_STEPS : 1>(
                layout, codes.run.table, codes.segment(0, segment), 0, inputs,
                [&](u32 step, u32, u32, u32 i, float term) {
                    if (row_of_sum(0, i) < tile.rows)
                        shared.terms[own_steps + step][row_of_sum(0, i)][output_of_sum(i)] = term;
                });
        };
        if (codes.run.layout.key() == Layout::rotated().key()) {
            multiply(Layout::rotated(), std::true_type{});
        } else {
            specialise(codes.run.layout, multiply);
        }
        shared.scales[own_steps + 2 * quad][lane_id() / 4] = scales.x;
        shared.scales[own_steps + 2 * quad + 1][lane_id() / 4] = scales.y;
    }

    // The block must have a thread for each of the tile's dots.
    static INLINE void run(const Args& args, Shared& shared) {
        const Tile tile(args.matmul, ROWS);
        if (tile.rows == 0) return;
        const TileCodes codes(args, tile);
        prefetch_round(codes, 0);
        const u32 warps = blockDim.x / WARP, term_steps = codes.run.layout.term_steps,
                  x_row = tile.x_row(lane_id() / 4);
        const u32 row = threadIdx.x / COLUMNS, output = threadIdx.x % COLUMNS;
        float total = 0.0f, chain = 0.0f;
#pragma unroll 1
        for (u32 first = 0; first < codes.segments; first += warps) {
            const u32 segment = first + warp_id();
            prefetch_round(codes, first + warps);
            if (segment < codes.segments)
                compute_terms(tile, codes, Segment(args.matmul.x, x_row, segment), segment, shared);
            __syncthreads();
            const u32 steps = row < tile.rows ? lesser(warps, codes.segments - first) * SEGMENT_STEPS : 0;
#pragma unroll 4
            for (u32 step = 0; step < steps; step += term_steps) {
                chain = __fmaf_rn(shared.terms[step][row][output], shared.scales[step][row], chain);
                if (((step + term_steps) * STEP & (args.matmul.segment - 1)) == 0) total += chain, chain = 0.0f;
            }
            __syncthreads();
        }
        if (row < ROWS) shared.sums[row][output] = total + chain;
        __syncthreads();
        tile.finish(shared.sums[0], COLUMNS);
    }
};

// For more rows. A warp holds PANELS x OCTETS sums of 16 outputs by 8 rows, and the block is ACROSS x DOWN warps. Both
// sides arrive through a ring of asynchronous copies, a segment to a stage.
template <bool ROTATED, u32 PANELS, u32 OCTETS, u32 ACROSS, u32 DOWN, u32 STAGES>
struct StagedIntegers : Kernel {
    static constexpr u32 THREADS = ACROSS * DOWN * WARP, ROWS = 8 * OCTETS * DOWN, TILE_PANELS = PANELS * ACROSS;
    static constexpr u32 COLUMNS = PANEL * TILE_PANELS, PITCH = COLUMNS + 4;
    static constexpr u32 PANEL_BYTES = ROTATED ? ROTATED_SEGMENT_BYTES : WIDEST_SEGMENT_BYTES;
    using Args = IntegerMatmulArgs;
    using X = StagedSegment<ROWS, ROTATED>;
    static constexpr u32 IN_FLIGHT = (STAGES - 1) * (sizeof(X) + TILE_PANELS * PANEL_BYTES);
    static_assert(OCTETS % 2 == 0 && sizeof(X) % 128 == 0, "rows load in pairs of octets, and are swizzled");
    struct Ring {
        X x[STAGES];
        u8 weights[STAGES][TILE_PANELS][PANEL_BYTES];
    };
    union Shared {
        Ring ring;
        float sums[ROWS][PITCH];
    };

    // A stage's rows are copied in rounds.
    static constexpr u32 ROUNDS = ROWS * X::SLAB_CHUNKS / THREADS;
    static INLINE u32 copied_row(u32 round) { return (round * THREADS + threadIdx.x) / X::SLAB_CHUNKS; }
    static INLINE u32 first_panel() { return warp_id() % ACROSS * PANELS; }
    static INLINE u32 first_row() { return warp_id() / ACROSS * OCTETS * 8; }

    struct Inputs {
        Swizzled<X::SLAB_CHUNKS> rows;
        uint32_t b[OCTETS / 2][4] = {};

        INLINE explicit Inputs(const X& x)
            : rows(x.integers, first_row() + lane_id() / 16 * 8 + lane_id() % 8, lane_id() / 8 % 2) {}

        INLINE void load(u32 step) {
#pragma unroll
            for (u32 pair = 0; pair < OCTETS / 2; ++pair)
                load_matrices(b[pair], rows.plus(step / 4 * ROWS + 16 * pair, step % 4 * 2));
        }

        INLINE void multiply(int32_t (&c)[OCTETS][4], const uint32_t (&a)[4]) const {
#pragma unroll
            for (u32 octet = 0; octet < OCTETS; ++octet)
                mma(c[octet], a, b[octet / 2][octet % 2 * 2], b[octet / 2][octet % 2 * 2 + 1]);
        }
    };

    static INLINE void copy_weights(const TileCodes& codes, u32 segment, u8 (&stage)[TILE_PANELS][PANEL_BYTES]) {
        constexpr u32 COPIERS = THREADS / TILE_PANELS;
        const u32 panel = threadIdx.x / COPIERS, to = shared_address(stage[panel]);
        const u32 chunks = (ROTATED ? PANEL_BYTES : codes.run.layout.segment_bytes()) / 16;
        const uint4* from = reinterpret_cast<const uint4*>(codes.segment(panel, segment));
#pragma unroll
        for (u32 first = 0; first < PANEL_BYTES / 16; first += COPIERS) {
            const u32 chunk = first + threadIdx.x % COPIERS;
            copy_async(to + 16 * chunk, from + chunk, true, chunk < chunks);
        }
    }

    static INLINE void run(const Args& args, Shared& shared) {
        static_assert(PANEL_BYTES == (ROTATED ? Layout::rotated() : Layout::widest()).segment_bytes());
        const Tile tile(args.matmul, ROWS);
        if (tile.rows == 0) return;
        const TileCodes codes(args, tile);
        const uint4* x_rows[ROUNDS];
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) x_rows[round] = tile.x_chunks<float>(copied_row(round));
        float dots[PANELS][OCTETS][4] = {};

        // The first laps only fill the ring. The barrier shows a stage to all the warps, and frees the one before it.
#pragma unroll 1
        for (u32 next = 0; next < codes.segments + STAGES - 1; ++next) {
            const u32 free = next % STAGES, stage = (next + 1) % STAGES;
            const bool is_primed = next + 1 >= STAGES;
            if (is_primed) wait_copies<STAGES - 2>(), __syncthreads();
            if (next < codes.segments) {
                copy_weights(codes, next, shared.ring.weights[free]);
#pragma unroll
                for (u32 round = 0; round < ROUNDS; ++round)
                    shared.ring.x[free].copy_row(tile, copied_row(round), x_rows[round], next);
            }
            commit_copies();
            if (!is_primed) continue;

            const X& x = shared.ring.x[stage];
            const auto multiply = [&](Layout layout, auto) {
                multiply_segment<PANELS, OCTETS, ROTATED ? SEGMENT_STEPS : 1>(
                    layout, codes.run.table, shared.ring.weights[stage][first_panel()], PANEL_BYTES, Inputs(x),
                    [&](u32 step, u32 p, u32 octet, u32 i, float term) {
                        const float scale = x.scales[first_row() + row_of_sum(octet, i)][step];
                        dots[p][octet][i] = __fmaf_rn(term, scale, dots[p][octet][i]);
                    });
            };
            if constexpr (ROTATED) {
                multiply(Layout::rotated(), true);
            } else {
                specialise(codes.run.layout, multiply);
            }
        }
        __syncthreads();
#pragma unroll
        for (u32 index = 0; index < PANELS * OCTETS * 4; ++index) {
            const u32 p = index / (OCTETS * 4), octet = index / 4 % OCTETS, i = index % 4;
            shared.sums[first_row() + row_of_sum(octet, i)][(first_panel() + p) * PANEL + output_of_sum(i)] =
                dots[p][octet][i] + 0.0f;
        }
        __syncthreads();
        tile.finish(shared.sums[0], PITCH);
    }
};

// Named for their rows and outputs.
KERNEL(matmul_imma_8x16, StreamedIntegers)
KERNEL(matmul_imma_blocks_32x32, StagedIntegers<false, 1, 2, 2, 2, 4>)
KERNEL(matmul_imma_blocks_64x64, StagedIntegers<false, 1, 4, 4, 2, 2>)
KERNEL(matmul_imma_rotated_32x32, StagedIntegers<true, 1, 2, 2, 2, 4>)
KERNEL(matmul_imma_rotated_64x64, StagedIntegers<true, 1, 4, 4, 2, 4>)
KERNEL(matmul_imma_rotated_64x128, StagedIntegers<true, 2, 4, 4, 2, 2>)
KERNEL(matmul_imma_rotated_128x128, StagedIntegers<true, 4, 4, 2, 4, 2>)
