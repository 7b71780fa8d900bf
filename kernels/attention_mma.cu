// Flash-style attention on tensor cores, whose generation decides whether the bits are `ampere`'s or `hopper`'s.
//
// A warp holds the scores of 16 queries against a tile in its accumulators, which are also the layout that the next
// mma wants for the weights. The longest heads pass through the ring in slabs of WIDTH.

#include "scores.cuh"

// A prefill with heads of 128 takes every register, and on Blackwell a few more.
#if __CUDA_ARCH__ >= 1000
constexpr u32 PARKED_IN_PREFILL = 4;
#else
constexpr u32 PARKED_IN_PREFILL = 0;
#endif

template <u32 HEAD, u32 QUERIES, u32 STAGES, u32 WIDTH = HEAD>
struct TensorAttention : WarpShares<HEAD, QUERIES, WIDTH> {
    using Shares = WarpShares<HEAD, QUERIES, WIDTH>;
    using Shares::first_octet, Shares::first_query, Shares::IS_GENERAL, Shares::query, Shares::SLAB_OCTETS,
        Shares::SLABS;
    using Partial = typename Shares::Partial;
    using Tiles = Ring<FloatPages<Bf16, WIDTH>, STAGES>;
    using Stage = typename Tiles::Stage;
    static constexpr u32 IN_FLIGHT = Tiles::IN_FLIGHT;
    static constexpr u32 PARKED = QUERIES == 64 && HEAD == 128 ? PARKED_IN_PREFILL : 0;
    struct Shared {
        union {
            Stage stages[STAGES];
            float outputs[QUERIES][Shares::PITCH];
        };
        uint4 queries[SLABS][QUERIES][Tiles::CHUNKS];
        Running softmaxes[QUERIES];
        float parked[PARKED > 0 ? 4 * PARKED : 1][ATTENTION_THREADS];
    };
    using Place = Swizzled<Tiles::CHUNKS>;

    // These copies join the ring's first group.
    static INLINE void load_queries(const Work& work, Shared& shared) {
        for (u32 index = threadIdx.x; index < QUERIES * HEAD / 8; index += ATTENTION_THREADS) {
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
        if (Shares::has_second_half(work)) scales[1] = weigh(weights, span.softmaxes[1], scores, 1);
#pragma unroll
        for (u32 slab = 0; slab < SLABS; ++slab) {
            if (slab < ring.slabs) mix(span, scales, weights, ring.next(), slab);
        }
    }

    static INLINE void run(const AttendArgs& args, Shared& shared) {
        const Work work(args, QUERIES);
        if (work.queries == 0) return;
        if (work.end > 0) load_queries(work, shared);
        Tiles ring(work, shared.stages, IS_GENERAL ? (args.head_dim + WIDTH - 1) / WIDTH : 1);
        const u32 positions[2] = {work.position(query(0)), work.position(query(1))};
        Shares::template attend<FloatWriter, PARKED>(
            work, shared, [&](Partial& span, u32 tile) { add_tile(span, ring, positions, tile, shared); });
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
