// Prefill attention in the `hopper` order by wgmma.
//
// A tile's weights take longer than its two products. So three consumers of 64 queries each go at their own pace, and
// while one multiplies the others weigh. The producer brings each tile's keys, then its values, once for all three.
// A consumer keeps the span's outputs in registers. Those of all spans change once in a span, and are in shared memory.

#include "scores.cuh"
#include "wgmma.cuh"

struct WgmmaAttendArgs {
    TensorMap cache;  // Its box is one slab of a page's keys or values.
    AttendArgs attend;
};

template <u32 HEAD, u32 STAGES>
struct WgmmaAttention : Kernel {
    static constexpr u32 CONSUMERS = 3, THREADS = (1 + CONSUMERS) * WARPGROUP, WARPS = WARPGROUP / WARP;
    static constexpr u32 ROWS = CONSUMERS * BAND_ROWS, COLUMNS = HEAD, SLABS = HEAD / SLAB, OCTETS = HEAD / 8;
    static_assert(TILE == WARPS * PAGE, "each of the producer's warps copies one page");

    using Args = WgmmaAttendArgs;
    using Stage = SlabRows<TILE>[SLABS];
    using Queries = SlabRows<BAND_ROWS>[SLABS];
    struct Shared {
        Stage stages[STAGES];
        Queries queries[CONSUMERS];
        Quad outputs[OCTETS][CONSUMERS * WARPGROUP];  // Each thread's own accumulators.
        StageBarriers<STAGES> barriers;
    };
    static constexpr u32 IN_FLIGHT = (STAGES - 1) * sizeof(Stage);

    static INLINE void land_copies() {
        commit_copies();
        wait_copies<0>();
        fence_proxy();
    }

    // A slot outside the block's range may be unwritten, and a weight of 0 doesn't hide a NaN. So the values of a page
    // at either end of the range are copied slot by slot, with zeros for those.
    static INLINE void copy_some_values(Stage& stage, const Work& work, u32 first, u32 row) {
        const u32 chunk = lane_id() % OCTETS, visible = 8 * chunk < work.args.cache.cols ? work.end - work.begin : 0;
#pragma unroll 1
        for (u32 slot = lane_id() / OCTETS; slot < PAGE; slot += WARP / OCTETS) {
            const Swizzled<SLAB_CHUNKS> to(stage + chunk / SLAB_CHUNKS, first % TILE + slot, chunk % SLAB_CHUNKS);
            const uint4* from = reinterpret_cast<const uint4*>(work.args.cache.row<Bf16>(row + slot)) + chunk;
            copy_async(to.address, from, first + slot - work.begin < visible);
        }
        land_copies();
        __syncwarp();
    }

    static INLINE void produce(const Args& args, const Work& work, Shared& shared) {
        Cursor<STAGES> cursor = {shared.barriers};
        const u32 slot = uniform(warp_id()) * PAGE;
#pragma unroll 1
        for (u32 first = work.first_tile() + slot; first - slot < work.end; first += TILE) {
            const bool seen = first < work.end && first + PAGE > work.begin;
            const bool whole = first >= work.begin && first + PAGE <= work.end;
            const u32 page = seen ? __ldg(args.attend.pages + work.piece.pages + first / PAGE) : 0;
#pragma unroll 1
            for (u32 values = 0; values < 2; ++values, cursor.next()) {
                Stage& stage = shared.stages[cursor.stage];
                // Rows past the cache's end arrive as zeros.
                const u32 row =
                    seen ? cache_row(page, args.attend.kv_heads, work.kv_head, values) : args.attend.cache.rows;
                cursor.wait_until_empty();
                __syncwarp();
                if (values && seen && !whole) {
                    copy_some_values(stage, work, first, row);
                    if (lane_id() == 0) arrive(cursor.full());
                } else if (lane_id() == 0) {
                    arrive_expecting(cursor.full(), sizeof stage / WARPS);
#pragma unroll
                    for (u32 slab = 0; slab < SLABS; ++slab) {
                        const u32 to = shared_address(stage[slab].chunks[slot]);
                        copy_box(to, args.cache, cursor.full(), slab * SLAB, row);
                    }
                }
            }
        }
    }

    static INLINE u32 consumer_thread() { return threadIdx.x - WARPGROUP; }
    static INLINE u32 query(u32 half) { return consumer_thread() / WARP * 16 + 8 * half + lane_id() / 4; }

    // Two lanes copy each query.
    static INLINE void load_queries(const Work& work, Shared& shared) {
        const u32 row = consumer_thread() / 2;
        const uint4* from = work.query_chunks<Bf16>(row);
#pragma unroll
        for (u32 i = 0; i < OCTETS; i += 2) {
            const u32 chunk = i + lane_id() % 2;
            const Swizzled<SLAB_CHUNKS> to(&shared.queries[row / BAND_ROWS][i / SLAB_CHUNKS], row % BAND_ROWS,
                                           chunk % SLAB_CHUNKS);
            copy_async(to.address, from + chunk, 8 * chunk < work.args.cache.cols);
        }
        land_copies();
    }

    static INLINE void release(Cursor<STAGES>& cursor) {
        if (lane_id() == 0) arrive(cursor.empty());
        cursor.next();
    }

    static INLINE void score(TileScores& dots, const Queries& queries, const Stage& keys) {
        fence_products();
#pragma unroll
        for (u32 i = 0; i < SLABS * SLAB_STEPS; ++i) {
            const u32 slab = i / SLAB_STEPS, step = i % SLAB_STEPS;
            wgmma(dots, queries[slab].along(0, step), keys[slab].along(0, step), i > 0);
        }
        commit_products();
        wait_products<0>();
        pin(dots);
    }

    // A tile's chains start from zero, so one slab of them at a time is all that needs registers.
    static INLINE void mix(float (&outputs)[OCTETS][4], const float (&scales)[2], TileWeights& weights,
                           const Stage& values) {
        pin(weights);
#pragma unroll
        for (u32 slab = 0; slab < SLABS; ++slab) {
            float dots[SLAB / 8][4];
            fence_products();
#pragma unroll
            for (u32 step = 0; step < TILE / 16; ++step) {
                wgmma_transposed(dots, weights[step], values[slab].down(step), step > 0);
            }
            commit_products();
            wait_products<0>();
            pin(dots);
#pragma unroll
            for (u32 i = 0; i < SLAB / 2; ++i) {
                float& output = outputs[slab * SLAB / 8 + i / 4][i % 4];
                output = __fmaf_rn(output, scales[i / 2 % 2], dots[i / 4][i % 4]);
            }
        }
    }

    static INLINE void write(const Work& work, Running softmax, u32 half, const Shared& shared) {
        const AttendArgs& args = work.args;
        if (query(half) >= work.queries) return;
        const size_t row = work.piece.row + work.row(query(half)), start = work.head(query(half)) * args.head_dim;
        const Ending ending(args, softmax, row, work.head(query(half)));
        const bool in_pairs = args.out.is_bf16 && args.head_dim % 2 == 0;
#pragma unroll 2
        for (u32 i = lane_id() % 4 * 2; i < args.head_dim; i += 8) {
            const float* pair = shared.outputs[i / 8][consumer_thread()].at + 2 * half;
            const float first = ending(pair[0], i), second = ending(pair[1], lesser(i + 1, args.head_dim - 1));
            if (in_pairs) {
                *reinterpret_cast<u32*>(args.out.row<Bf16>(row) + start + i) = round_pair(first, second);
            } else {
                args.out.store(row, start + i, first);
                if (i + 1 < args.head_dim) args.out.store(row, start + i + 1, second);
            }
        }
    }

    static INLINE void consume(const Work& work, Shared& shared, u32 consumer) {
        const u32 positions[2] = {work.position(query(0)), work.position(query(1))};
        Cursor<STAGES> cursor = {shared.barriers};
        Running all[2], span[2];
        float outputs[OCTETS][4] = {};
#pragma unroll
        for (u32 octet = 0; octet < OCTETS; ++octet) shared.outputs[octet][consumer_thread()] = Quad{};
#pragma unroll 1
        for (u32 tile = work.first_tile(); tile < work.end; tile += TILE) {
            TileScores scores;
            cursor.wait_until_full();
            score(scores, shared.queries[consumer], shared.stages[cursor.stage]);
            release(cursor);

            TileWeights weights;
            scale_scores(scores, work.args.scale);
            mask_scores(scores, work, positions, tile);
            const float scales[2] = {weigh<true>(weights, span[0], scores, 0),
                                     weigh<true>(weights, span[1], scores, 1)};
            cursor.wait_until_full();
            mix(outputs, scales, weights, shared.stages[cursor.stage]);
            release(cursor);

            if (!work.ends_span(tile)) continue;
            const Running::Scales merges[2] = {all[0].merge(span[0]), all[1].merge(span[1])};
            span[0] = span[1] = Running();
#pragma unroll
            for (u32 octet = 0; octet < OCTETS; ++octet) {
                Quad& so_far = shared.outputs[octet][consumer_thread()];
                const Quad earlier = so_far;
                so_far = make_quad([&](u32 i) { return merges[i / 2](earlier.at[i], outputs[octet][i]); });
                for (float& output : outputs[octet]) output = 0.0f;
            }
        }
        write(work, all[0], 0, shared);
        write(work, all[1], 1, shared);
    }

    // Prefills are whole pieces, so there are no partial results. The host sends scores with a soft cap elsewhere.
    static INLINE void run(const Args& args, Shared& shared) {
        const Work work(args.attend, ROWS);
        if (work.queries == 0) return;
        const u32 warpgroup = uniform(threadIdx.x / WARPGROUP), consumers = (work.queries + BAND_ROWS - 1) / BAND_ROWS;
        if (threadIdx.x == 0) shared.barriers.init(WARPS, consumers * WARPS);
        __syncthreads();
        if (warpgroup == 0) {
            shrink_registers<32>();
            produce(args, work, shared);
        } else {
            grow_registers<160>();
            if (warpgroup > consumers) return;
            load_queries(work, shared);
            sync_warpgroup(warpgroup);
            consume(work, shared, warpgroup - 1);
        }
    }
};

// Named for their largest head.
KERNEL(prefill_wgmma_64, WgmmaAttention<64, 8>)
KERNEL(prefill_wgmma_128, WgmmaAttention<128, 5>)
