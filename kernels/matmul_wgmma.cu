// Matmul in the `hopper` order by wgmma: each dot is still one chain over ascending k.
//
// The grid is persistent, with a block on each multiprocessor. Its producer runs through all the block's tiles, and
// keeps a ring of slabs full. Its two consumers either share each tile, or take tiles in turn, so that one writes its
// results while the other multiplies.

#include "matmul.cuh"
#include "wgmma.cuh"

struct WgmmaMatmulArgs {
    TensorMap x;        // Unless its rows are gathered.
    TensorMap weights;  // As [chunk][panel][one chunk of each of the panel's outputs].
    MatmulArgs matmul;
};

enum class Feed {
    Bulk,
    Paired,    // Two blocks with the same outputs form a cluster, and each copies half of the weights to both.
    Gathered,  // An expert's rows are scattered, which a bulk copy can't follow, so the whole producer copies them.
};

// A consumer holds BANDS x 64 rows of OUTPUTS outputs, and SHARERS consumers share a tile.
template <u32 BANDS, u32 OUTPUTS, u32 SHARERS, u32 STAGES, Feed FEED = Feed::Bulk>
struct WgmmaMatmul : Kernel {
    static constexpr u32 CONSUMERS = 2, THREADS = (1 + CONSUMERS) * WARPGROUP, WARPS = WARPGROUP / WARP;
    static constexpr bool GATHERS = FEED == Feed::Gathered, TAKE_TURNS = SHARERS == 1;
    static constexpr u32 CLUSTER_BLOCKS = FEED == Feed::Paired ? 2 : 1, BLOCK_ROWS = SHARERS * BANDS * BAND_ROWS;
    static constexpr u32 ROWS = CLUSTER_BLOCKS * BLOCK_ROWS, COLUMNS = OUTPUTS, OCTETS = OUTPUTS / 8;
    // Results leave a warp in patches of 16 rows.
    static constexpr u32 PATCH = 64, PITCH = PATCH + 4, PATCHES = OUTPUTS / PATCH;
    // With 128 accumulators, a consumer needs some of the producer's registers.
    static constexpr bool TRADES_REGISTERS = BANDS * OCTETS > 16;
    static_assert(SLAB == DEPTH_UNIT, "the inputs are whole slabs");

    using Args = WgmmaMatmulArgs;
    struct Stage {
        SlabRows<BLOCK_ROWS> x;
        SlabPanels<OUTPUTS> weights;
    };
    struct Shared {
        Stage stages[STAGES];
        float patches[CONSUMERS * WARPS][16][PITCH];
        StageBarriers<STAGES> barriers;
        u64 turns[CONSUMERS];
    };
    static constexpr u32 IN_FLIGHT = (STAGES - 1) * sizeof(Stage);
    using Accumulators = float[BANDS][OCTETS][4];

    static INLINE u32 rank() { return blockIdx.x % CLUSTER_BLOCKS; }

    // Visits this block's share of each of its cluster's tiles.
    template <class Visit>
    static INLINE void for_each_tile(const MatmulArgs& args, Visit visit) {
        const u32 count = args.row_tiles * ((args.panels + OUTPUTS / PANEL - 1) / (OUTPUTS / PANEL));
#pragma unroll 1
        for (u32 index = blockIdx.x / CLUSTER_BLOCKS; index < count; index += gridDim.x / CLUSTER_BLOCKS) {
            const Tile tile(args, ROWS, index);
            if (!GATHERS || tile.rows > 0) visit(tile.part(rank() * BLOCK_ROWS, BLOCK_ROWS, 0, tile.panels));
        }
    }

    // A producer thread's chunk of every sixteenth row.
    struct Gatherer {
        static constexpr u32 APART = WARPGROUP / SLAB_CHUNKS, ROUNDS = BLOCK_ROWS / APART;
        const Tile& tile;
        u32 x_rows[ROUNDS];

        static INLINE u32 own_row() { return threadIdx.x / SLAB_CHUNKS; }

        INLINE explicit Gatherer(const Tile& tile) : tile(tile) {
#pragma unroll
            for (u32 round = 0; GATHERS && round < ROUNDS; ++round)
                x_rows[round] = tile.x_row(own_row() + round * APART);
        }

        INLINE void copy(Stage& stage, u32 k) const {
            const u32 chunk = threadIdx.x % SLAB_CHUNKS, row_chunks = tile.args.depth / 8;
            const Swizzled<SLAB_CHUNKS> to(&stage.x, own_row(), chunk);
            const uint4* x = static_cast<const uint4*>(tile.args.x.data) + (k / 8 + chunk);
#pragma unroll
            for (u32 round = 0; round < ROUNDS; ++round) {
                const uint4* from = x + static_cast<size_t>(x_rows[round]) * row_chunks;
                copy_async(to.plus(round * APART, 0), from, own_row() + round * APART < tile.rows);
            }
        }
    };

    static INLINE void start_bulk_copies(const Args& args, const Tile& tile, u32 k, Stage& stage, u32 full) {
        const u32 chunk = rank() * SLAB_CHUNKS / CLUSTER_BLOCKS;
        arrive_expecting(full, GATHERS ? sizeof stage.weights : sizeof stage);
        if (!GATHERS) copy_box(shared_address(&stage.x), args.x, full, k, tile.first_row);
        copy_box<CLUSTER_BLOCKS>(shared_address(stage.weights.chunks[chunk]), args.weights, full, 0, tile.packed_panel,
                                 k / 8 + chunk);
    }

    static INLINE void produce(const Args& args, Shared& shared) {
        if (!GATHERS && threadIdx.x > 0) return;
        Cursor<STAGES> cursor = {shared.barriers};
        for_each_tile(args.matmul, [&](const Tile& tile) {
            const Gatherer gatherer(tile);
#pragma unroll 1
            for (u32 k = 0; k < args.matmul.depth; k += SLAB, cursor.next()) {
                Stage& stage = shared.stages[cursor.stage];
                cursor.wait_until_empty();
                if (threadIdx.x == 0) start_bulk_copies(args, tile, k, stage, cursor.full());
                if constexpr (GATHERS) {
                    gatherer.copy(stage, k);
                    arrive_after_copies(cursor.full());
                }
            }
        });
        // A thread must outlast its copies, and a block the other's arrivals at its barriers.
#pragma unroll 1
        for (u32 i = 0; FEED != Feed::Bulk && i < STAGES; ++i, cursor.next()) cursor.wait_until_empty();
    }

    // A warp is done with a stage. In a cluster both producers write to it, so both are told.
    static INLINE void release(u32 empty) {
        if constexpr (CLUSTER_BLOCKS == 1) {
            if (lane_id() == 0) arrive(empty);
        } else {
            if (lane_id() < CLUSTER_BLOCKS) arrive_in_block(empty, lane_id());
        }
    }

    // Starts one slab's products, and returns the barrier at which to release its stage once they have ended.
    static INLINE u32 start_slab(Accumulators& dots, u32 row, bool adds, Cursor<STAGES>& cursor, const Shared& shared) {
        const Stage& stage = shared.stages[uniform(cursor.stage)];
        const u32 empty = cursor.empty();
        cursor.wait_until_full();
        cursor.next();
        if (GATHERS) fence_proxy();
        fence_products();
#pragma unroll
        for (u32 i = 0; i < SLAB_STEPS * BANDS; ++i) {
            const u32 step = i / BANDS, band = i % BANDS;
            wgmma(dots[band], stage.x.along(row + band * BAND_ROWS, step), stage.weights.along(step), adds || step > 0);
        }
        commit_products();
        return empty;
    }

    // The rows that the epilogue will add to come to L2 while the tile is multiplied.
    static INLINE void prefetch_output(const Tile& tile) {
        constexpr u32 LINE = 32, LINES = OUTPUTS / LINE;
        const u32 col = tile.first_panel * PANEL + threadIdx.x % LINES * LINE;
        if (tile.args.epilogue != Epilogue::Add || col >= tile.args.out.cols) return;
#pragma unroll 1
        for (u32 row = threadIdx.x % WARPGROUP / LINES; row < tile.rows; row += WARPGROUP / LINES) {
            prefetch(tile.args.out.row(tile.out_row(row)) + col);
        }
    }

    // A warp needs no other for this. The loop is not unrolled, so that there is one copy of the epilogue's code.
    static INLINE void write(const Tile& tile, const Accumulators& dots, float (&patch)[16][PITCH]) {
#pragma unroll 1
        for (u32 index = 0; index < BANDS * PATCHES; ++index) {
            const u32 row = index / PATCHES * BAND_ROWS + warp_id() % WARPS * 16;
            const Tile own = tile.part(row, 16, index % PATCHES * (PATCH / PANEL), PATCH / PANEL);
            if (own.rows == 0 || own.panels == 0) continue;
#pragma unroll
            for (u32 known = 0; known < BANDS * PATCHES; ++known) {
                if (known != index) continue;
#pragma unroll
                for (u32 i = 0; i < PATCH / 4; ++i) {
                    const float* pair = dots[known / PATCHES][known % PATCHES * (PATCH / 8) + i / 2] + i % 2 * 2;
                    float* to = &patch[lane_id() / 4 + i % 2 * 8][i / 2 * 8 + lane_id() % 4 * 2];
                    *reinterpret_cast<float2*>(to) = float2{pair[0], pair[1]};
                }
            }
            __syncwarp();
            own.finish(patch[0], PITCH, lane_id(), WARP);
            __syncwarp();
        }
    }

    // A parity tells a lap only from the next, so a consumer may not look at the ring until it is its turn.
    static INLINE void consume(const MatmulArgs& args, Shared& shared, u32 consumer) {
        const u32 row = TAKE_TURNS ? 0 : consumer * BANDS * BAND_ROWS, slabs = args.depth / SLAB;
        Cursor<STAGES> cursor = {shared.barriers};
        u32 tiles = 0;
        for_each_tile(args, [&](const Tile& whole) {
            const u32 turn = tiles++;
            if (TAKE_TURNS && turn % CONSUMERS != consumer) return cursor.skip(slabs);
            const Tile tile = whole.part(row, BANDS * BAND_ROWS, 0, whole.panels);
            prefetch_output(tile);
            if (TAKE_TURNS && turn > 0) wait_barrier(shared_address(shared.turns + consumer), (turn - 1) / 2 % 2);

            Accumulators dots = {};
            pin(dots);
            u32 held = 0;
#pragma unroll 1
            for (u32 slab = 0; slab < slabs; ++slab) {
                const u32 started = start_slab(dots, row, slab > 0, cursor, shared);
                wait_products<1>();
                if (slab > 0) release(held);
                held = started;
            }
            if (TAKE_TURNS && lane_id() == 0) arrive(shared_address(shared.turns + (1 - consumer)));
            wait_products<0>();
            pin(dots);
            release(held);
            write(tile, dots, shared.patches[warp_id() - WARPS]);
        });
    }

    static INLINE void run(const Args& args, Shared& shared) {
        if (threadIdx.x == 0) {
            for (u64& turn : shared.turns) init_barrier(shared_address(&turn), WARPS);
            shared.barriers.init(GATHERS ? 1 + WARPGROUP : 1, CLUSTER_BLOCKS * SHARERS * WARPS);
        }
        CLUSTER_BLOCKS > 1 ? sync_cluster() : __syncthreads();
        const u32 warpgroup = uniform(threadIdx.x / WARPGROUP);
        if (warpgroup == 0) {
            if constexpr (TRADES_REGISTERS) shrink_registers<56>();
            produce(args, shared);
        } else {
            if constexpr (TRADES_REGISTERS) grow_registers<224>();
            consume(args.matmul, shared, warpgroup - 1);
        }
    }
};

// Named for their rows and outputs. Those of 256 rows are clusters.
KERNEL(matmul_wgmma_64x64, WgmmaMatmul<1, 64, 1, 12>)
KERNEL(matmul_wgmma_64x128, WgmmaMatmul<1, 128, 1, 8>)
KERNEL(matmul_wgmma_128x128, WgmmaMatmul<2, 128, 1, 6>)
KERNEL(matmul_wgmma_128x256, WgmmaMatmul<1, 256, 2, 4>)
using NarrowPair = WgmmaMatmul<2, 128, 1, 6, Feed::Paired>;
using WidePair = WgmmaMatmul<1, 256, 2, 4, Feed::Paired>;
CLUSTER(matmul_wgmma_256x128, NarrowPair)
KERNEL(matmul_wgmma_256x128, NarrowPair)
CLUSTER(matmul_wgmma_256x256, WidePair)
KERNEL(matmul_wgmma_256x256, WidePair)
KERNEL(experts_wgmma_64x128, WgmmaMatmul<1, 128, 1, 8, Feed::Gathered>)
KERNEL(experts_wgmma_128x128, WgmmaMatmul<2, 128, 1, 6, Feed::Gathered>)
