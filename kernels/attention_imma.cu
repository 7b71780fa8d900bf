// Flash-style attention in `int8`, on the integer tensor cores of any GPU from Ampere on.
//
// A warp holds the scores of 16 queries against a tile in its accumulators. A thread's four scores in each page become
// the four bytes of one register of weights, which is why the cache keeps a page's values in another order.

#include "integer_heads.cuh"
#include "scores.cuh"

constexpr u32 TILE_PAGES = TILE / PAGE;

// A warp copies its page as it lies: the keys with both sets of scales, or the values. A page that the block doesn't
// see arrives as zeros. In one that it does, a slot that is masked has a weight of 0, whatever its integers are.
template <u32 HEAD>
struct IntegerPages {
    using Stage = uint4[TILE_PAGES][HEAD + PageScales::CHUNKS];

    static INLINE const PageScales& scales(const Stage& keys, u32 page) {
        return *reinterpret_cast<const PageScales*>(keys[page] + HEAD);
    }

    static INLINE void copy_page(Stage& stage, const Work& work, u32 tile, bool values, u32) {
        const AttendArgs& args = work.args;
        const u32 first = tile + warp_id() * PAGE, width = args.cache.cols;
        const bool seen = first < work.end && first + PAGE > work.begin;
        const size_t page = seen ? __ldg(args.pages + work.piece.pages + first / PAGE) : 0;
        const uint4* from =
            reinterpret_cast<const uint4*>(args.cache.row(page * args.kv_heads + work.kv_head)) + lane_id();
        const u32 to = shared_address(stage[warp_id()] + lane_id());
        copy_async(to + 16 * HEAD, from + width, seen, !values && lane_id() < PageScales::CHUNKS);
        if (values) from += width + PageScales::CHUNKS;
#pragma unroll
        for (u32 chunk = 0; chunk < HEAD; chunk += WARP)
            copy_async(to + 16 * chunk, from + chunk, seen && chunk < width);
    }
};

template <u32 HEAD, u32 QUERIES, u32 STAGES>
struct IntegerAttention : WarpShares<HEAD, QUERIES> {
    using Shares = WarpShares<HEAD, QUERIES>;
    using Shares::first_octet, Shares::first_query, Shares::query;
    using Partial = typename Shares::Partial;
    using Tiles = Ring<IntegerPages<HEAD>, STAGES>;
    using Stage = typename Tiles::Stage;
    static constexpr u32 IN_FLIGHT = Tiles::IN_FLIGHT;
    // The longest heads park as much as the smallest card has room for.
    static constexpr u32 PARKED = Shares::IS_GENERAL ? 12 : Shares::OCTETS >= 16 ? Shares::OCTETS : 0;
    struct Shared {
        union {
            Stage stages[STAGES];
            float outputs[QUERIES][Shares::PITCH];
        };
        uint4 queries[HEAD / 16][QUERIES];
        Running softmaxes[QUERIES];
        float parked[PARKED > 0 ? 4 * PARKED : 1][ATTENTION_THREADS];
    };
    using Weights = uint32_t[TILE_PAGES / 2][4];

    // What a thread knows of each of its two queries.
    struct Own {
        u32 positions[2];
        float scales[2];
    };

    // A sum that starts from ROUNDER's bits is a float once ROUNDER is taken off, if it stays below 2^22. That is far
    // cheaper than converting it.
    static constexpr int32_t ROUNDER_BITS = 0x4b400000;
    static constexpr bool SMALL_DOTS = HEAD * 127 * 127 < 1 << 22;
    static_assert(TILE * 255 * 127 < 1 << 22, "a tile's outputs are small sums");
    static INLINE float small_sum(int32_t sum) { return __int_as_float(sum) - ROUNDER; }

    // These copies join the ring's first group.
    static INLINE void load_queries(const Work& work, Shared& shared) {
        for (u32 index = threadIdx.x; index < QUERIES * HEAD / 16; index += ATTENTION_THREADS) {
            const u32 row = index % QUERIES, chunk = index / QUERIES;
            copy_async(shared_address(&shared.queries[chunk][row]), work.query_chunks<float>(row) + chunk,
                       16 * chunk < work.args.cache.cols);
        }
    }

    static INLINE void score(TileScores& scores, const Stage& keys, const Own& own, const Shared& shared) {
        const u32 lane = lane_id();
        const u32 of_queries = shared_address(&shared.queries[lane / 16][first_query() + lane % 16]);
        const u32 of_keys = shared_address(keys[0] + lane / 8 % 2 * PAGE + lane / 16 * 8 + lane % 8);
        int32_t dots[KEY_OCTETS][4];
#pragma unroll
        for (u32 i = 0; i < 4 * KEY_OCTETS; ++i) dots[i / 4][i % 4] = SMALL_DOTS ? ROUNDER_BITS : 0;
#pragma unroll
        for (u32 step = 0; step < HEAD / STEP; ++step) {
            uint32_t q[4], k[4];
            load_matrices(q, of_queries + step * STEP * QUERIES);
#pragma unroll
            for (u32 page = 0; page < TILE_PAGES; ++page) {
                load_matrices(k, of_keys + page * sizeof keys[0] + step * STEP * PAGE);
                mma(dots[2 * page], q, k[0], k[1]);
                mma(dots[2 * page + 1], q, k[2], k[3]);
            }
        }
#pragma unroll
        for (u32 octet = 0; octet < KEY_OCTETS; ++octet) {
            const float2 of_key = own_pair(Tiles::scales(keys, octet / 2).keys, octet);
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                const float dot = SMALL_DOTS ? small_sum(dots[octet][i]) : static_cast<float>(dots[octet][i]);
                scores[octet][i] = dot * (i % 2 ? of_key.y : of_key.x) * own.scales[i / 2];
            }
        }
    }

    // The scales of this thread's two positions in an octet.
    static INLINE float2 own_pair(const float (&scales)[PAGE], u32 octet) {
        return *reinterpret_cast<const float2*>(scales + octet % 2 * 8 + lane_id() % 4 * 2);
    }

    // Turns one half's scores into 8-bit weights and merges their total. Returns the scales of the output so far and of
    // the tile's sums.
    static INLINE Running::Scales weigh_integers(Weights& weights, Running& softmax, const TileScores& scores,
                                                 const Stage& keys, u32 half) {
        const float max = new_maximum(softmax, scores, half);
        float exact[KEY_OCTETS][2], largest = 0.0f;
#pragma unroll
        for (u32 i = 0; i < 2 * KEY_OCTETS; ++i)
            exact[i / 2][i % 2] = bf16_weight<true>(scores[i / 2][2 * half + i % 2] - max);
        const float earlier = softmax.merge_tile(max, tile_total([&](u32 octet, u32 i) { return exact[octet][i]; }));
#pragma unroll
        for (u32 octet = 0; octet < KEY_OCTETS; ++octet) {
            const float2 of_value = own_pair(Tiles::scales(keys, octet / 2).values, octet);
            exact[octet][0] *= of_value.x, exact[octet][1] *= of_value.y;
            largest = fmaxf(largest, fmaxf(exact[octet][0], exact[octet][1]));
        }
        largest = fmaxf(largest, across(largest, 2));
        largest = fmaxf(largest, across(largest, 1));

        const bool is_zero = largest < 0x1p-100f;
        const float inverse = is_zero ? 0.0f : __fdiv_rn(255.0f, largest);
        const auto rounded = [&](float weight) { return __float_as_uint(__fmaf_rn(weight, inverse, ROUNDER)); };
        const auto two = [&](u32 octet) {
            return __byte_perm(rounded(exact[octet][0]), rounded(exact[octet][1]), 0x40);
        };
#pragma unroll
        for (u32 page = 0; page < TILE_PAGES; ++page) {
            weights[page / 2][page % 2 * 2 + half] = __byte_perm(two(2 * page), two(2 * page + 1), 0x5410);
        }
        return {earlier, is_zero ? 0.0f : largest * 0.003921569f};
    }

    static INLINE void mix(Partial& span, const Running::Scales (&scales)[2], const Weights& weights,
                           const Stage& values, u32 width) {
        const u32 of_values = shared_address(values[lane_id() / 8] + 8 * first_octet() + lane_id() % 8);
#pragma unroll
        for (u32 octet = 0; octet < Shares::OCTETS; ++octet) {
            // This also keeps ptxas from starting every product at once, and spilling their sums.
            if (octet % 4 == 0 && 8 * (first_octet() + octet) >= width) break;
            int32_t sums[4] = {ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS, ROUNDER_BITS};
            uint32_t v[TILE_PAGES];
            load_matrices(v, of_values + octet * 8 * PAGE);
            mma_unsigned(sums, weights[0], v[0], v[1]);
            mma_unsigned(sums, weights[1], v[2], v[3]);
#pragma unroll
            for (u32 i = 0; i < 4; ++i)
                span.outputs[octet][i] = scales[i / 2](span.outputs[octet][i], small_sum(sums[i]));
        }
    }

    static INLINE void add_tile(Partial& span, Tiles& ring, const Own& own, u32 tile, const Shared& shared) {
        const Work& work = ring.work;
        const Stage& keys = ring.next();
        TileScores scores;
        score(scores, keys, own, shared);
        if (Shares::IS_GENERAL) cap_scores(scores, work.args.cap);
        mask_scores(scores, work, own.positions, tile);
        Weights weights = {};
        Running::Scales scales[2] = {weigh_integers(weights, span.softmaxes[0], scores, keys, 0), {}};
        if (Shares::has_second_half(work)) scales[1] = weigh_integers(weights, span.softmaxes[1], scores, keys, 1);
        mix(span, scales, weights, ring.next(), work.args.cache.cols);
    }

    static INLINE void run(const AttendArgs& args, Shared& shared) {
        const Work work(args, QUERIES);
        if (work.queries == 0) return;
        if (work.end > 0) load_queries(work, shared);
        Tiles ring(work, shared.stages, 1);
        const auto scale = [&](u32 half) {
            return *reinterpret_cast<const float*>(work.query_chunks<float>(query(half)) + args.cache.cols / 16) *
                   args.scale;
        };
        const Own own = {{work.position(query(0)), work.position(query(1))}, {scale(0), scale(1)}};
        Shares::template attend<IntegerHeads<HEAD>, PARKED>(
            work, shared, [&](Partial& span, u32 tile) { add_tile(span, ring, own, tile, shared); });
    }
};

// Named for their largest head. The last does both jobs for the longest, and for scores with a soft cap.
KERNEL(decode_imma_64, IntegerAttention<64, 16, 10>)
KERNEL(decode_imma_128, IntegerAttention<128, 16, 6>)
KERNEL(decode_imma_256, IntegerAttention<256, 16, 4>)
KERNEL(prefill_imma_64, IntegerAttention<64, 64, 6>)
KERNEL(prefill_imma_128, IntegerAttention<128, 64, 4>)
KERNEL(prefill_imma_256, IntegerAttention<256, 32, 3>)
KERNEL(decode_imma_512, IntegerAttention<512, 16, 2>)
