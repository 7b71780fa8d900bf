// Attention in the `portable` order, on CUDA cores.
//
// A warp owns HELD queries. For the scores a lane runs the chains of keys `lane` and `lane + 32`; for the output it
// runs those of two elements in each slab of 64. The weights pass between the two through shared memory.

#include "attention.cuh"

template <class T, u32 HELD, u32 HEAD = USUAL_HEAD_DIM>
struct PortableAttention : Kernel {
    static constexpr u32 THREADS = ATTENTION_THREADS, BLOCKS = HELD == 1 ? 4 : 2;
    static constexpr u32 ROWS = THREADS / WARP * HELD, COLUMNS = HEAD;
    static constexpr u32 SLAB = 2 * WARP, SLABS = COLUMNS / SLAB, PER_CHUNK = Widened<T>::COUNT;
    static constexpr u32 STAGES = 48 * 1024 / (TILE * SLAB * sizeof(T));
    static constexpr u32 HEAD_SEGMENT = 256;  // Products in one chain.
    static_assert(HEAD <= 2 * HEAD_SEGMENT, "a score is at most two chains");
    static_assert(TILE == 2 * WARP, "a lane holds two keys");
    using Args = AttendArgs;
    using Tiles = Ring<FloatPages<T, SLAB>, STAGES>;
    using Stage = typename Tiles::Stage;
    static constexpr u32 IN_FLIGHT = Tiles::IN_FLIGHT;
    struct Shared {
        Stage stages[STAGES];
        alignas(16) float heads[ROWS][COLUMNS];  // The queries, and in the end the outputs.
        alignas(16) float weights[ROWS][TILE];
        Running softmaxes[ROWS];
    };
    using Pairs = float[HELD][2];

    struct Partial {
        Running softmaxes[HELD];
        Pairs outputs[SLABS] = {};
    };

    static INLINE u32 query(u32 held) { return warp_id() * HELD + held; }

    static INLINE void load_queries(const Work& work, Shared& shared) {
        for (u32 held = 0; held < HELD; ++held) {
            const uint4* chunks = work.query_chunks<T>(query(held));
            for (u32 chunk = lane_id(); chunk < work.args.cache.cols / PER_CHUNK; chunk += WARP) {
                const Widened<T> values(chunks[chunk]);
#pragma unroll
                for (u32 i = 0; i < PER_CHUNK; ++i) shared.heads[query(held)][chunk * PER_CHUNK + i] = values.at[i];
            }
        }
    }

    // Continues the scores' chains over `count` elements of the head from `first`.
    static INLINE void score(Pairs& dots, const Stage& keys, const Shared& shared, u32 first, u32 count) {
#pragma unroll 2
        for (u32 chunk = 0; chunk < count / PER_CHUNK; ++chunk) {
            const u32 lane = lane_id(), place = swizzle(lane, chunk);
            const Widened<T> low(keys[lane][place]), high(keys[lane + WARP][place]);
#pragma unroll
            for (u32 index = 0; index < HELD * PER_CHUNK / 4; ++index) {
                const u32 held = index % HELD, k = index / HELD * 4;
                const Quad q = quad_at(&shared.heads[query(held)][first + chunk * PER_CHUNK + k]);
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    dots[held][0] = __fmaf_rn(q.at[i], low.at[k + i], dots[held][0]);
                    dots[held][1] = __fmaf_rn(q.at[i], high.at[k + i], dots[held][1]);
                }
            }
        }
    }

    // Turns one query's dots into its weights, merges their total, and returns the scale of the output so far.
    static INLINE float weigh(float* weights, Running& softmax, const float (&dots)[2], const Work& work, u32 position,
                              u32 tile) {
        const u32 key = tile + lane_id();
        float low = dots[0] * work.args.scale, high = dots[1] * work.args.scale;
        if (work.args.cap != 0.0f) low = soft_cap(low, work.args.cap), high = soft_cap(high, work.args.cap);
        if (!work.sees(position, key)) low = -INFINITY;
        if (!work.sees(position, key + WARP)) high = -INFINITY;
        const float highest = fold_warp(fmaxf(low, high), [](float a, float b) { return fmaxf(a, b); });
        const float max = fmaxf(softmax.max, ceilf(highest));
        const float low_weight = attention_weight<T>(low - max), high_weight = attention_weight<T>(high - max);
        weights[lane_id()] = low_weight;
        weights[lane_id() + WARP] = high_weight;
        return softmax.merge_tile(max, warp_sum(low_weight + high_weight));
    }

    static INLINE float2 value_pair(const Stage& values, u32 key) {
        const u32 element = 2 * lane_id();
        const T* pair =
            reinterpret_cast<const T*>(&values[key][swizzle(key, element / PER_CHUNK)]) + element % PER_CHUNK;
        if constexpr (sizeof(T) == 4) {
            return *reinterpret_cast<const float2*>(pair);
        } else {
            const u32 bits = *reinterpret_cast<const u32*>(pair);
            return {first_of(bits), second_of(bits)};
        }
    }

    // Merges one slab of a tile's output, whose keys after the first `count` are masked for every query.
    static INLINE void mix(Pairs& outputs, const float (&scales)[HELD], const Stage& values, const Shared& shared,
                           u32 count) {
        Pairs dots = {};
#pragma unroll 1
        for (u32 octet = 0; octet < (count + 7) / 8; ++octet) {
            float2 pairs[8];
#pragma unroll
            for (u32 i = 0; i < 8; ++i) pairs[i] = value_pair(values, 8 * octet + i);
#pragma unroll
            for (u32 index = 0; index < 2 * HELD; ++index) {
                const u32 held = index % HELD, k = index / HELD * 4;
                const Quad weights = quad_at(&shared.weights[query(held)][8 * octet + k]);
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    dots[held][0] = __fmaf_rn(weights.at[i], pairs[k + i].x, dots[held][0]);
                    dots[held][1] = __fmaf_rn(weights.at[i], pairs[k + i].y, dots[held][1]);
                }
            }
        }
#pragma unroll
        for (u32 i = 0; i < 2 * HELD; ++i) {
            outputs[i / 2][i % 2] = __fmaf_rn(outputs[i / 2][i % 2], scales[i / 2], dots[i / 2][i % 2]);
        }
    }

    static INLINE void add_tile(Partial& span, Tiles& ring, const u32 (&positions)[HELD], u32 tile, Shared& shared) {
        const Work& work = ring.work;
        const bool active = query(0) < work.queries;
        Pairs dots = {}, first_segment = {};
        for (u32 first = 0; first < ring.slabs * SLAB; first += SLAB) {
            if (HEAD > HEAD_SEGMENT && first == HEAD_SEGMENT) {
#pragma unroll
                for (u32 i = 0; i < 2 * HELD; ++i)
                    first_segment[i / 2][i % 2] = dots[i / 2][i % 2], dots[i / 2][i % 2] = 0.0f;
            }
            const Stage& keys = ring.next();
            if (active) score(dots, keys, shared, first, lesser<u32>(SLAB, work.args.cache.cols - first));
        }
        if (HEAD > HEAD_SEGMENT) {
#pragma unroll
            for (u32 i = 0; i < 2 * HELD; ++i) dots[i / 2][i % 2] += first_segment[i / 2][i % 2];
        }
        float scales[HELD] = {};
#pragma unroll
        for (u32 i = 0; i < HELD; ++i) {
            if (active)
                scales[i] = weigh(shared.weights[query(i)], span.softmaxes[i], dots[i], work, positions[i], tile);
        }
#pragma unroll
        for (u32 slab = 0; slab < SLABS; ++slab) {
            if (slab == ring.slabs) break;
            const Stage& values = ring.next();
            if (active) mix(span.outputs[slab], scales, values, shared, lesser(TILE, work.end - tile));
        }
    }

    static INLINE void run(const Args& args, Shared& shared) {
        const Work work(args, ROWS);
        if (work.queries == 0) return;
        Tiles ring(work, shared.stages, (args.head_dim + SLAB - 1) / SLAB);
        load_queries(work, shared);
        u32 positions[HELD];
#pragma unroll
        for (u32 held = 0; held < HELD; ++held) positions[held] = work.position(query(held));

        Partial all, span;
        for (u32 tile = work.first_tile(); tile < work.end; tile += TILE) {
            add_tile(span, ring, positions, tile, shared);
            if (!work.ends_span(tile)) continue;
#pragma unroll
            for (u32 held = 0; held < HELD; ++held) {
                const Running::Scales merge = all.softmaxes[held].merge(span.softmaxes[held]);
#pragma unroll
                for (u32 i = 0; i < 2 * SLABS; ++i) {
                    float& output = all.outputs[i / 2][held][i % 2];
                    output = merge(output, span.outputs[i / 2][held][i % 2]);
                }
            }
            span = Partial();
        }

        __syncthreads();
#pragma unroll
        for (u32 held = 0; held < HELD; ++held) {
            if (lane_id() == 0) shared.softmaxes[query(held)] = all.softmaxes[held];
#pragma unroll
            for (u32 i = 0; i < 2 * SLABS; ++i) {
                shared.heads[query(held)][i / 2 * SLAB + 2 * lane_id() + i % 2] = all.outputs[i / 2][held][i % 2];
            }
        }
        __syncthreads();
        work.finish(shared.softmaxes, shared.heads[0], COLUMNS);
    }
};

KERNEL(decode_bf16, PortableAttention<Bf16, 1>)
KERNEL(prefill_bf16, PortableAttention<Bf16, 6>)
KERNEL(decode_f32, PortableAttention<float, 1>)
KERNEL(prefill_f32, PortableAttention<float, 6>)
// The longest heads take one kernel for both jobs.
KERNEL(attend_long_bf16, PortableAttention<Bf16, 2, MAX_HEAD_DIM>)
KERNEL(attend_long_f32, PortableAttention<float, 2, MAX_HEAD_DIM>)
