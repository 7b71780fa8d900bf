// Matmul in the `portable` order, on CUDA cores. One thread runs each chain of a segment, and the segments' sums are
// added left to right in shared memory.

#include "chunks.cuh"

// For a few rows, where the weights' bytes are the whole cost.
//
// A block is 16 slots of 8 threads, and a slot takes one segment of one panel. The host makes `tile_panels` small
// when there are many segments, so that they spread over the chip. Weights go straight to registers, one batch ahead.
template <class Chunk, u32 TILE_ROWS>
struct FewRows : Kernel {
    using T = typename Chunk::Operand;
    static constexpr u32 SLOTS = 16, HALF = PANEL / 2, BATCH = 4, PER_CHUNK = Widened<T>::COUNT;
    static constexpr u32 THREADS = SLOTS * HALF, BLOCKS = TILE_ROWS == 1 ? 4 : 3;
    static constexpr u32 ROWS = TILE_ROWS, COLUMNS = SLOTS * PANEL, IN_FLIGHT = THREADS * 2 * BATCH * 16;
    static_assert(DEPTH_UNIT % (BATCH * PER_CHUNK) == 0, "a segment is whole batches");
    using Args = MatmulArgs;
    struct Shared {
        alignas(16) float sums[ROWS][COLUMNS];
        float of_slots[ROWS][COLUMNS];
        Extent extent;  // Kept here during the loop, which needs every register.
    };

    struct Batch {
        Chunk chunks[BATCH][2];

        INLINE void load(const uint4* weights, u32 chunk) {
#pragma unroll
            for (u32 i = 0; i < 2 * BATCH; ++i) chunks[i / 2][i % 2] = Chunk::template load<true>(weights, chunk, i);
        }
    };

    // Runs the chains of this thread's two outputs from `weights` over the chunks from `begin` to `end`. `next`
    // is their first batch, and `x(row, chunk, i)` gives the inputs of chunk + i.
    template <class Inputs>
    static INLINE void chains(float (&dots)[ROWS][2], Inputs x, Batch& next, const uint4* weights, u32 begin, u32 end) {
        for (u32 chunk = begin; chunk < end; chunk += BATCH) {
            const Batch batch = next;
            if (chunk + BATCH < end) next.load(weights, chunk + BATCH);
#pragma unroll
            for (u32 i = 0; i < BATCH; ++i) {
                const Widened<T> low(batch.chunks[i][0].operands()), high(batch.chunks[i][1].operands());
#pragma unroll
                for (u32 row = 0; row < ROWS; ++row) {
                    const Widened<T> inputs(x(row, chunk, i));
#pragma unroll
                    for (u32 k = 0; k < PER_CHUNK; ++k) {
                        dots[row][0] = __fmaf_rn(inputs.at[k], low.at[k], dots[row][0]);
                        dots[row][1] = __fmaf_rn(inputs.at[k], high.at[k], dots[row][1]);
                    }
                }
            }
        }
    }

    // Runs the block in rounds, in each of which every slot takes one segment. `round(dots, weights, first, begin,
    // end)` runs this thread's chunks from `begin` to `end`, in the round that starts at chunk `first`.
    template <class Memory, class Round>
    static INLINE void in_rounds(const Tile& tile, Memory& shared, Round round) {
        const Args& args = tile.args;
        const u32 slot = threadIdx.x / HALF, output = threadIdx.x % HALF, panel = slot % args.tile_panels;
        const u32 abreast = SLOTS / args.tile_panels, width = args.tile_panels * PANEL;
        const u32 chunks = args.depth / PER_CHUNK, segment = args.segment / PER_CHUNK;
        const uint4* weights = panel < tile.panels ? Chunk::start(tile, panel, output) : nullptr;

        for (u32 first = 0; first == 0 || first < chunks; first += abreast * segment) {
            const u32 begin = first + slot / args.tile_panels * segment;
            float dots[ROWS][2] = {};
            round(dots, begin < chunks ? weights : nullptr, first, begin, lesser(begin + segment, chunks));
#pragma unroll
            for (u32 i = 0; i < 2 * ROWS; ++i) {
                shared.of_slots[i / 2][slot * PANEL + i % 2 * HALF + output] = dots[i / 2][i % 2];
            }
            __syncthreads();
            for (u32 index = threadIdx.x; index < shared.extent.rows * width; index += THREADS) {
                const u32 row = index / width, col = index % width;
                float sum = first == 0 ? 0.0f : shared.sums[row][col];
                for (u32 i = 0; i < abreast; ++i) sum += shared.of_slots[row][i * width + col];
                shared.sums[row][col] = sum;
            }
            __syncthreads();
        }
        Tile(args, shared.extent).finish(shared.sums[0], COLUMNS);
    }

    static INLINE void warm_up(const Args& args) {
        if (Chunk::IS_DENSE) prefetch_weights(args);
    }

    static INLINE void run(const Args& args, Shared& shared) {
        const Tile tile(args, ROWS);
        if (tile.rows == 0) return;
        if (threadIdx.x == 0) shared.extent = tile;
        const uint4* x[ROWS];
#pragma unroll
        for (u32 row = 0; row < ROWS; ++row) x[row] = tile.x_chunks<T>(row);
        in_rounds(tile, shared, [&](float (&dots)[ROWS][2], const uint4* weights, u32, u32 begin, u32 end) {
            if (!weights) return;
            Chunk::prefetch(weights, begin, end, HALF);
            Batch next;
            next.load(weights, begin);
            chains(
                dots, [&](u32 row, u32 chunk, u32 i) { return __ldg(x[row] + chunk + i); }, next, weights, begin, end);
        });
    }
};

// The same for 8 rows of bf16, with a round's inputs copied to shared memory while its first weights arrive. A block
// has too few warps to hide a load of inputs that misses L1, and the first load of each line does.
struct StagedInputs : FewRows<DenseChunk<Bf16>, 8> {
    static constexpr u32 LONGEST_SEGMENT = 256, ROUND_CHUNKS = SLOTS * LONGEST_SEGMENT / PER_CHUNK;
    struct Shared {
        union {
            uint4 x[ROWS][ROUND_CHUNKS];  // Swizzled by segment, since a warp reads the same chunk of four.
            float of_slots[ROWS][COLUMNS];
        };
        alignas(16) float sums[ROWS][COLUMNS];
        Extent extent;
    };

    static INLINE void stage(const Args& args, Shared& shared, u32 first) {
        const Tile tile(args, shared.extent);
        const u32 segment = args.segment / PER_CHUNK;
        const u32 count = lesser(SLOTS / args.tile_panels * segment, args.depth / PER_CHUNK - first);
#pragma unroll 1
        for (u32 row = warp_id(); row < ROWS; row += THREADS / WARP) {
            const uint4* from = tile.x_chunks<Bf16>(row) + first;
#pragma unroll 2
            for (u32 chunk = lane_id(); chunk < count; chunk += WARP) {
                copy_async(shared_address(&shared.x[row][swizzle(chunk / segment, chunk)]), from + chunk, true);
            }
        }
        commit_copies();
    }

    static INLINE void run(const Args& args, Shared& shared) {
        const Tile tile(args, ROWS);
        if (tile.rows == 0) return;
        if (threadIdx.x == 0) shared.extent = tile;
        __syncthreads();
        in_rounds(tile, shared, [&](float (&dots)[ROWS][2], const uint4* weights, u32 first, u32 begin, u32 end) {
            Batch next = {};
            if (weights) next.load(weights, begin);
            stage(args, shared, first);
            wait_copies<0>();
            __syncthreads();
            const u32 own_segment = threadIdx.x / HALF / args.tile_panels;
            const auto x = [&](u32 row, u32 chunk, u32 i) {
                return shared.x[row][swizzle(own_segment, chunk - first + i)];
            };
            if (weights) chains(dots, x, next, weights, begin, end);
            __syncthreads();
        });
    }
};

// For many rows: a square tile of 64 QUADS, of which a thread holds QUADS x QUADS blocks of 4 x 4.
//
// Both sides pass through registers, where they are widened and transposed, into two stages of shared memory. The
// totals live in shared memory too, which leaves the registers to one segment's chains.
template <class Chunk, u32 QUADS>
struct ManyRows : Kernel {
    using T = typename Chunk::Operand;
    static constexpr u32 BLOCKS = 2, ROWS = 64 * QUADS, COLUMNS = ROWS, HELD = 4 * QUADS;
    static constexpr u32 DEPTH = 32 / QUADS, PER_CHUNK = Widened<T>::COUNT, CHUNKS = DEPTH / PER_CHUNK;
    static constexpr u32 LOADERS = THREADS / ROWS, LOADS = CHUNKS / LOADERS, IN_FLIGHT = THREADS * 2 * LOADS * 16;
    static_assert(LOADS * LOADERS == CHUNKS && DEPTH_UNIT % DEPTH == 0, "stages divide evenly");
    using Args = MatmulArgs;
    using Side = float[DEPTH][ROWS];
    struct Shared {
        alignas(16) Side x[2], weights[2];
        alignas(16) float sums[ROWS][COLUMNS];
        Extent extent;  // Kept here during the loop, which needs every register.
    };

    // A thread's share of one side of a stage, on its way. `from` is the start of its row or its output.
    template <class Loaded, bool IS_PANEL>
    struct Loader {
        const uint4* from;
        Loaded chunks[LOADS];

        static INLINE u32 line() { return threadIdx.x / (PANEL * LOADERS) * PANEL + threadIdx.x % PANEL; }
        static INLINE u32 first_chunk() { return threadIdx.x / PANEL % LOADERS; }

        INLINE void fetch(u32 k) {
#pragma unroll
            for (u32 i = 0; i < LOADS; ++i) {
                const u32 chunk = k / PER_CHUNK + first_chunk() + i * LOADERS;
                if constexpr (IS_PANEL) {
                    chunks[i] = Loaded::template load<false>(from, chunk);
                } else {
                    chunks[i] = {__ldg(from + chunk)};
                }
            }
        }

        INLINE void put(Side& side) const {
#pragma unroll
            for (u32 i = 0; i < LOADS; ++i) {
                const Widened<T> values(chunks[i].operands());
                const u32 first = (first_chunk() + i * LOADERS) * PER_CHUNK;
#pragma unroll
                for (u32 k = 0; k < PER_CHUNK; ++k) side[first + k][line()] = values.at[k];
            }
        }
    };

    // A warp is 4 x 8 threads, so that each of its reads of shared memory is at most 128 bytes.
    static INLINE u32 first_row() { return 4 * (warp_id() / 2 * 4 + lane_id() / 8); }
    static INLINE u32 first_col() { return 4 * (warp_id() % 2 * 8 + lane_id() % 8); }

    static INLINE void multiply(float (&dots)[HELD][HELD], const Side& x, const Side& weights) {
#pragma unroll 8
        for (u32 k = 0; k < DEPTH; ++k) {
            Quad left[QUADS], right[QUADS];
#pragma unroll
            for (u32 q = 0; q < QUADS; ++q) {
                left[q] = quad_at(&x[k][64 * q + first_row()]);
                right[q] = quad_at(&weights[k][64 * q + first_col()]);
            }
#pragma unroll
            for (u32 i = 0; i < HELD; ++i) {
#pragma unroll
                for (u32 j = 0; j < HELD; ++j) {
                    dots[i][j] = __fmaf_rn(left[i / 4].at[i % 4], right[j / 4].at[j % 4], dots[i][j]);
                }
            }
        }
    }

    // Calls `visit(total, i, j)` with each quad of totals that goes with this thread's dots from [i][j].
    template <class Visit>
    static INLINE void for_each_total(Shared& shared, Visit visit) {
#pragma unroll
        for (u32 index = 0; index < HELD * QUADS; ++index) {
            const u32 i = index / QUADS, q = index % QUADS;
            float* total = &shared.sums[i / 4 * 64 + first_row() + i % 4][64 * q + first_col()];
            visit(*reinterpret_cast<Quad*>(total), i, 4 * q);
        }
    }

    static INLINE void run(const Args& args, Shared& shared) {
        const Tile tile(args, ROWS);
        if (tile.rows == 0) return;
        if (threadIdx.x == 0) shared.extent = tile;
        const u32 line = Loader<Chunk, true>::line();
        Loader<DenseChunk<T>, false> x = {tile.x_chunks<T>(line), {}};
        Loader<Chunk, true> weights = {Chunk::start(tile, line / PANEL, line % PANEL), {}};
        for_each_total(shared, [](Quad& total, u32, u32) { total = Quad{}; });
        if (args.depth > 0) x.fetch(0), weights.fetch(0);

        for (u32 begin = 0; begin < args.depth; begin += args.segment) {
            float dots[HELD][HELD] = {};
            for (u32 k = begin; k < lesser(begin + args.segment, args.depth); k += DEPTH) {
                const u32 stage = k / DEPTH % 2;
                x.put(shared.x[stage]), weights.put(shared.weights[stage]);
                __syncthreads();
                if (k + DEPTH < args.depth) x.fetch(k + DEPTH), weights.fetch(k + DEPTH);
                multiply(dots, shared.x[stage], shared.weights[stage]);
            }
            for_each_total(shared, [&](Quad& total, u32 i, u32 j) {
                const Quad old = total;
                total = make_quad([&](u32 e) { return old.at[e] + dots[i][j + e]; });
            });
        }
        __syncthreads();
        Tile(args, shared.extent).finish(shared.sums[0], COLUMNS);
    }
};

KERNEL(matmul_bf16_1, FewRows<DenseChunk<Bf16>, 1>)
KERNEL(matmul_bf16_4, FewRows<DenseChunk<Bf16>, 4>)
KERNEL(matmul_bf16_8, FewRows<DenseChunk<Bf16>, 8>)
KERNEL(matmul_bf16_8_staged, StagedInputs)
KERNEL(matmul_bf16_64, ManyRows<DenseChunk<Bf16>, 1>)
KERNEL(matmul_bf16_128, ManyRows<DenseChunk<Bf16>, 2>)
KERNEL(matmul_f32_1, FewRows<DenseChunk<float>, 1>)
KERNEL(matmul_f32_4, FewRows<DenseChunk<float>, 4>)
KERNEL(matmul_f32_8, FewRows<DenseChunk<float>, 8>)
KERNEL(matmul_f32_64, ManyRows<DenseChunk<float>, 1>)
KERNEL(matmul_f32_128, ManyRows<DenseChunk<float>, 2>)
KERNEL(matmul_mxfp4_1, FewRows<Mxfp4Chunk, 1>)
KERNEL(matmul_mxfp4_4, FewRows<Mxfp4Chunk, 4>)
KERNEL(matmul_mxfp4_64, ManyRows<Mxfp4Chunk, 1>)
