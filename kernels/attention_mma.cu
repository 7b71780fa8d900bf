// Flash-style attention on tensor cores, whose generation decides whether the bits are `ampere`'s or `hopper`'s.
//
// A warp holds the scores of 16 queries against a tile in its accumulators, which are also the layout that the next
// mma wants for the weights. Where the block has fewer than 64 queries, the warps that share 16 of them each find the
// same weights and take a share of the output's elements. The longest heads pass through the ring in slabs of WIDTH.

#include "scores.cuh"

template <u32 HEAD, u32 QUERIES, u32 STAGES, u32 WIDTH = HEAD>
struct TensorAttention : Kernel {
    static constexpr u32 THREADS = ATTENTION_THREADS, ROWS = QUERIES, COLUMNS = HEAD, PITCH = HEAD + 8;
    static constexpr u32 SHARERS = THREADS / WARP / (QUERIES / 16), SLABS = HEAD / WIDTH;
    static constexpr u32 SLAB_OCTETS = WIDTH / 8 / SHARERS, OCTETS = SLABS * SLAB_OCTETS;  // Of one warp.
    // Only the kernel for heads of any length takes a soft cap. The others have no registers to spare for one.
    static constexpr bool IS_GENERAL = HEAD == MAX_HEAD_DIM;
    using Args = AttendArgs;
    using Tiles = Ring<Bf16, WIDTH, STAGES>;
    using Stage = typename Tiles::Stage;
    static constexpr u32 IN_FLIGHT = Tiles::IN_FLIGHT;
    struct Shared {
        union {
            Stage stages[STAGES];
            float outputs[QUERIES][PITCH];
        };
        uint4 queries[SLABS][QUERIES][Tiles::CHUNKS];
        Running softmaxes[QUERIES];
    };
    using Place = Swizzled<Tiles::CHUNKS>;

    struct Partial {
        Running softmaxes[2];
        float outputs[OCTETS][4] = {};
    };

    static INLINE u32 first_query() { return warp_id() / SHARERS * 16; }
    static INLINE u32 query(u32 half) { return first_query() + 8 * half + lane_id() / 4; }
    static INLINE u32 first_octet() { return warp_id() % SHARERS * SLAB_OCTETS; }

    // These copies join the ring's first group.
    static INLINE void load_queries(const Work& work, Shared& shared) {
        for (u32 index = threadIdx.x; index < QUERIES * HEAD / 8; index += THREADS) {
            const u32 row = index / (HEAD / 8), chunk = index % (HEAD / 8);
            const Place to(shared.queries[chunk / Tiles::CHUNKS], row, chunk % Tiles::CHUNKS);
            copy_async(to.address, work.query_chunks<Bf16>(row) + chunk, 8 * chunk < work.args.cache.cols);
        }
    }

    static INLINE void score(TileScores& dots, const Stage& keys, const Shared& shared, u32 slab) {
        const u32 lane = lane_id();
        const Place of_queries(shared.queries[slab], first_query() + lane % 16, lane / 16);
        const Place of_keys(keys, lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
        for (u32 step = 0; step < WIDTH / 16; ++step) {
            uint32_t q[4], k[4];
            load_matrices(q, of_queries.plus(0, 2 * step));
#pragma unroll
            for (u32 octet = 0; octet < KEY_OCTETS; octet += 2) {
                load_matrices(k, of_keys.plus(8 * octet, 2 * step));
                mma(dots[octet], q, k[0], k[1]);
                mma(dots[octet + 1], q, k[2], k[3]);
            }
        }
    }

    // A tile's chains start from zero, so two octets of them at a time are all that need registers.
    static INLINE void mix(Partial& span, const float (&scales)[2], const TileWeights& weights, const Stage& values,
                           u32 slab) {
        const Place of_values(values, lane_id() % 16, first_octet() + lane_id() / 16);
#pragma unroll
        for (u32 octet = 0; octet < SLAB_OCTETS; octet += 2) {
            float dots[2][4] = {};
#pragma unroll
            for (u32 step = 0; step < TILE / 16; ++step) {
                uint32_t v[4];
                load_matrices_transposed(v, of_values.plus(16 * step, octet));
                mma(dots[0], weights[step], v[0], v[1]);
                mma(dots[1], weights[step], v[2], v[3]);
            }
#pragma unroll
            for (u32 i = 0; i < 8; ++i) {
                float& output = span.outputs[slab * SLAB_OCTETS + octet + i / 4][i % 4];
                output = __fmaf_rn(output, scales[i / 2 % 2], dots[i / 4][i % 4]);
            }
        }
    }

    static INLINE void add_tile(Partial& span, Tiles& ring, const u32 (&positions)[2], u32 tile, const Shared& shared) {
        const Work& work = ring.work;
        TileScores scores = {};
#pragma unroll 1
        for (u32 slab = 0; slab < ring.slabs; ++slab) score(scores, ring.next(), shared, slab);
        scale_scores(scores, work.args.scale);
        if (IS_GENERAL) cap_scores(scores, work.args.cap);
        mask_scores(scores, work, positions, tile);
        TileWeights weights = {};
        float scales[2] = {weigh(weights, span.softmaxes[0], scores, 0), 0.0f};
        // A decode seldom has more than 8 queries.
        if (QUERIES > 16 || work.queries > 8) scales[1] = weigh(weights, span.softmaxes[1], scores, 1);
#pragma unroll
        for (u32 slab = 0; slab < SLABS; ++slab) {
            if (slab < ring.slabs) mix(span, scales, weights, ring.next(), slab);
        }
    }

    static INLINE void run(const Args& args, Shared& shared) {
        const Work work(args, QUERIES);
        if (work.queries == 0) return;
        if (work.end > 0) load_queries(work, shared);
        Tiles ring(work, shared.stages, IS_GENERAL ? (args.head_dim + WIDTH - 1) / WIDTH : 1);
        const u32 positions[2] = {work.position(query(0)), work.position(query(1))};

        Partial all, span;
        for (u32 tile = work.first_tile(); tile < work.end; tile += TILE) {
            add_tile(span, ring, positions, tile, shared);
            if (!work.ends_span(tile)) continue;
            const Running::Scales merges[2] = {all.softmaxes[0].merge(span.softmaxes[0]),
                                               all.softmaxes[1].merge(span.softmaxes[1])};
#pragma unroll
            for (u32 i = 0; i < 4 * OCTETS; ++i) {
                all.outputs[i / 4][i % 4] = merges[i / 2 % 2](all.outputs[i / 4][i % 4], span.outputs[i / 4][i % 4]);
            }
            span = Partial();
        }

        __syncthreads();
#pragma unroll
        for (u32 i = 0; i < 4 * OCTETS; ++i) {
            const u32 slab = i / 4 / SLAB_OCTETS, octet = first_octet() + i / 4 % SLAB_OCTETS;
            const u32 element = slab * WIDTH + 8 * octet + lane_id() % 4 * 2 + i % 2;
            shared.outputs[query(i / 2 % 2)][element] = all.outputs[i / 4][i % 4];
        }
        if (first_octet() == 0 && lane_id() % 4 == 0) {
            shared.softmaxes[query(0)] = all.softmaxes[0];
            shared.softmaxes[query(1)] = all.softmaxes[1];
        }
        __syncthreads();
        work.finish(shared.softmaxes, shared.outputs[0], PITCH);
    }
};

// Named for their largest head.
KERNEL(decode_mma_64, TensorAttention<64, 16, 6>)
KERNEL(decode_mma_128, TensorAttention<128, 16, 4>)
KERNEL(prefill_mma_64, TensorAttention<64, 64, 6>)
KERNEL(prefill_mma_128, TensorAttention<128, 64, 4>)
// One kernel does both jobs for the longest, and for scores with a soft cap.
KERNEL(decode_mma_512, TensorAttention<512, 16, 4, 128>)

// Heads of 256 fit an H100 in these two. Other cards lack the shared memory, or would spill registers, and take
// one lean kernel for both jobs. The simulator, which names no architecture, has all three.
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ == 900
KERNEL(decode_mma_256, TensorAttention<256, 16, 3>)
KERNEL(prefill_mma_256, TensorAttention<256, 32, 3>)
#endif
#if __CUDA_ARCH__ != 900
KERNEL(decode_mma_256_lean, TensorAttention<256, 16, 2>)
#endif
