// Matmul in the `int8` profile by wgmma, in the persistent grid of matmul_wgmma.cu.
//
// The weights take the instruction's 64 rows, and arrive by bulk copies. The inputs come by `copy_async`, so the same
// kernel gathers an expert's rows. The two consumers take half of a tile's outputs each, and one scales its sums while
// the other multiplies.

#include "matmul_integer.cuh"
#include "wgmma.cuh"

// A consumer holds BANDS x 64 outputs of 8 OCTETS rows. wgmma reads rotated weights where they lie in shared memory.
// Blocks pass through registers, where their codes become bytes.
template <bool ROTATED, u32 BANDS, u32 OCTETS, u32 STAGES>
struct WgmmaIntegers : Kernel {
    static constexpr u32 CONSUMERS = 2, THREADS = (1 + CONSUMERS) * WARPGROUP, WARPS = WARPGROUP / WARP;
    static constexpr u32 ROWS = 8 * OCTETS, TILE_PANELS = CONSUMERS * BANDS * WARPS, COLUMNS = TILE_PANELS * PANEL;
    static constexpr u32 PANEL_BYTES = ROTATED ? ROTATED_SEGMENT_BYTES : WIDEST_SEGMENT_BYTES;
    // Results leave a warp in patches of one panel.
    static constexpr u32 PATCH_ROWS = 32, PATCHES = ROWS / PATCH_ROWS, PITCH = PANEL + 4;
    using Args = IntegerMatmulArgs;
    using X = StagedSegment<ROWS, ROTATED>;
    static constexpr u32 IN_FLIGHT = (STAGES - 1) * (sizeof(X) + TILE_PANELS * PANEL_BYTES);
    static_assert(sizeof(X) % 1024 == 0, "each stage starts where the swizzle does");
    struct Shared {
        X x[STAGES];
        u8 weights[STAGES][TILE_PANELS][PANEL_BYTES];
        float patches[CONSUMERS * WARPS][PATCH_ROWS][PITCH];
        StageBarriers<STAGES> barriers;
    };
    using Dots = float[OCTETS][4];

    template <class Visit>
    static INLINE void for_each_tile(const MatmulArgs& args, Visit visit) {
        const u32 count = args.row_tiles * ((args.panels + TILE_PANELS - 1) / TILE_PANELS);
#pragma unroll 1
        for (u32 index = blockIdx.x; index < count; index += gridDim.x) {
            const Tile tile(args, ROWS, index);
            if (tile.rows > 0) visit(tile);
        }
    }

    static INLINE void produce(const Args& args, Shared& shared) {
        Cursor<STAGES> cursor = {shared.barriers};
        for_each_tile(args.matmul, [&](const Tile& tile) {
            const TileCodes codes(args, tile);
#pragma unroll 1
            for (u32 segment = 0; segment < codes.segments; ++segment, cursor.next()) {
                cursor.wait_until_empty();
                if (threadIdx.x < TILE_PANELS) {
                    const u32 to = shared_address(shared.weights[cursor.stage][threadIdx.x]),
                              bytes = codes.run.layout.segment_bytes();
                    arrive_expecting(cursor.full(), bytes);
                    copy_bulk(to, codes.segment(threadIdx.x, segment), bytes, cursor.full());
                }
                // The producer has too few registers to keep its rows' addresses, and time to find them again.
#pragma unroll 1
                for (u32 row = threadIdx.x / SLAB_CHUNKS; row < ROWS; row += WARPGROUP / SLAB_CHUNKS) {
                    shared.x[cursor.stage].copy_row(tile, row, tile.x_chunks<float>(row), segment);
                }
                arrive_after_copies(cursor.full());
            }
        });
        // A thread must outlast its copies.
#pragma unroll 1
        for (u32 i = 0; i < STAGES; ++i, cursor.next()) cursor.wait_until_empty();
    }

    static INLINE u64 inputs_at(const X& x, u32 step) {
        return reinterpret_cast<const SlabRows<2 * ROWS>&>(x.integers)
            .along(step / SLAB_STEPS * ROWS, step % SLAB_STEPS);
    }

    // The sums are scaled after every step, so each wgmma is waited for.
    struct Inputs {
        const X& x;
        u64 descriptor;

        INLINE void load(u32 step) { descriptor = inputs_at(x, step); }

        INLINE void multiply(int32_t (&c)[OCTETS][4], const uint32_t (&a)[4]) const {
            uint32_t held[4] = {a[0], a[1], a[2], a[3]};
            pin(held), pin(c);
            fence_products();
            wgmma(c, held, descriptor);
            commit_products();
            wait_products<0>();
            pin(c);
        }
    };

    // `band` is the first of the warpgroup's four panels.
    static INLINE void multiply_rotated(Dots& dots, const X& x, const u8* band, const u32 (&table)[4]) {
        int32_t sums[OCTETS][4];
        fence_products();
#pragma unroll
        for (u32 step = 0; step < SEGMENT_STEPS; ++step) {
            wgmma(sums, halves_at(band, PANEL_BYTES / 2, step), inputs_at(x, step), step > 0);
        }
        commit_products();
        wait_products<0>();
        pin(sums);
#pragma unroll
        for (u32 i = 0; i < 4; ++i) {
            const u8* own = band + warp_id() % WARPS * PANEL_BYTES;
            const float scale = OutputCodes(Layout::rotated(), table, own, i / 2, lane_id() / 4).scale(0);
#pragma unroll
            for (u32 octet = 0; octet < OCTETS; ++octet) {
                const float term = static_cast<float>(sums[octet][i]) * scale;
                dots[octet][i] = __fmaf_rn(term, x.scales[row_of_sum(octet, i)][0], dots[octet][i]);
            }
        }
    }

    static INLINE void multiply_blocks(Dots& dots, const X& x, const u8* band, const Run& run) {
        specialise(run.layout, [&](Layout layout, auto) {
            multiply_segment<1, OCTETS, 1>(layout, run.table, band + warp_id() % WARPS * PANEL_BYTES, 0, Inputs{x, 0},
                                           [&](u32 step, u32, u32 octet, u32 i, float term) {
                                               dots[octet][i] = __fmaf_rn(term, x.scales[row_of_sum(octet, i)][step],
                                                                          dots[octet][i]);
                                           });
        });
    }

    // A warp needs no other for this. The loop is not unrolled, so that there is one copy of the epilogue's code.
    static INLINE void write(const Tile& tile, u32 first_panel, const Dots (&dots)[BANDS],
                             float (&patch)[PATCH_ROWS][PITCH]) {
#pragma unroll 1
        for (u32 index = 0; index < BANDS * PATCHES; ++index) {
            const u32 panel = first_panel + index / PATCHES * WARPS + warp_id() % WARPS;
            // If nvcc knows that there is one panel, it splits each of the epilogue's 16-byte stores in four.
            const Tile own = tile.part(index % PATCHES * PATCH_ROWS, PATCH_ROWS, panel, uniform(1));
            if (own.rows == 0 || own.panels == 0) continue;
#pragma unroll
            for (u32 known = 0; known < BANDS * PATCHES; ++known) {
                if (known != index) continue;
#pragma unroll
                for (u32 j = 0; j < PATCH_ROWS / 2; ++j) {
                    const float dot = dots[known / PATCHES][known % PATCHES * (PATCH_ROWS / 8) + j / 4][j % 4];
                    patch[row_of_sum(j / 4, j % 4)][output_of_sum(j % 4)] = dot + 0.0f;
                }
            }
            __syncwarp();
            own.finish(patch[0], PITCH, lane_id(), WARP);
            __syncwarp();
        }
    }

    static INLINE void consume(const Args& args, Shared& shared, u32 first_panel) {
        Cursor<STAGES> cursor = {shared.barriers};
        for_each_tile(args.matmul, [&](const Tile& tile) {
            const Run& run = args.runs.of_panel(tile.first_panel);
            Dots dots[BANDS] = {};
#pragma unroll 1
            for (u32 k = 0; k < args.matmul.depth; k += SEGMENT, cursor.next()) {
                const u32 stage = uniform(cursor.stage);
                cursor.wait_until_full();
                fence_proxy();
#pragma unroll
                for (u32 band = 0; band < BANDS; ++band) {
                    const u8* weights = shared.weights[stage][first_panel + band * WARPS];
                    if constexpr (ROTATED) {
                        multiply_rotated(dots[band], shared.x[stage], weights, run.table);
                    } else {
                        multiply_blocks(dots[band], shared.x[stage], weights, run);
                    }
                }
                // Every lane reads scales from the stage.
                __syncwarp();
                if (lane_id() == 0) arrive(cursor.empty());
            }
            write(tile, first_panel, dots, shared.patches[warp_id() - WARPS]);
        });
    }

    static INLINE void run(const Args& args, Shared& shared) {
        if (threadIdx.x == 0) shared.barriers.init(WARPGROUP + TILE_PANELS, CONSUMERS * WARPS);
        __syncthreads();
        const u32 warpgroup = uniform(threadIdx.x / WARPGROUP);
        if (warpgroup == 0) {
            shrink_registers<56>();
            produce(args, shared);
        } else {
            grow_registers<224>();
            consume(args, shared, (warpgroup - 1) * BANDS * WARPS);
        }
    }
};

// Named for their rows and outputs.
KERNEL(integer_wgmma_rotated_128x256, WgmmaIntegers<true, 2, 16, 2>)
KERNEL(integer_wgmma_blocks_64x128, WgmmaIntegers<false, 1, 8, 3>)
