// A mixture of experts around two grouped matmuls. A pair is one token with one of its experts.
//
// Integer atomics decide where a pair lands in its expert's list. That varies from run to run and changes no bit,
// since a matmul's row doesn't depend on its place.

#include "matmul.cuh"
#include "reduce.cuh"

struct ExpertsArgs {
    View router;
    View results;  // Each pair's output.
    View out;
    u32* chosen;          // Each pair's expert, ascending within a token.
    float* shares;        // Each pair's share.
    const float* scales;  // A factor on each expert's share, or null.
    u32* cursors;         // One for each expert.
    u32* pairs;           // The pairs, grouped by expert.
    Group* groups;
    u32 top_k, normalise, add;
    u32 tile_rows, row_tiles;
};

// One warp for each token.
struct Route : Kernel {
    static constexpr u32 THREADS = WARP;
    using Args = ExpertsArgs;
    using Shared = Reducer;

    static INLINE void run(const Args& args, Reducer& reducer) {
        const float* logits = args.router.row(blockIdx.x);
        const u32 experts = args.router.cols;
        u32* chosen = args.chosen + blockIdx.x * args.top_k;
        float* shares = args.shares + blockIdx.x * args.top_k;

        float max = 0.0f;
        u64 cutoff = 0;
        for_each_ranked(logits, experts, args.top_k, reducer, [&](u32 place, u64 key) {
            if (place == 0) max = value_of(key);
            cutoff = key;
        });
        const float total = reducer.sum_of_exponentials(logits, experts, max);

        for (u32 first = 0, taken = 0; first < experts; first += WARP) {
            const u32 expert = first + lane_id();
            const bool takes = expert < experts && rank_key(logits[expert], expert) <= cutoff;
            const u32 takers = __ballot_sync(ALL_LANES, takes);
            if (takes) {
                const u32 place = taken + __popc(takers & ((1u << lane_id()) - 1));
                chosen[place] = expert;
                shares[place] = __fdiv_rn(exponential(logits[expert] - max), total);
            }
            taken += __popc(takers);
        }
        if (!args.normalise) return;
        __syncthreads();
        float sum = 0.0f;
        for (u32 place = 0; place < args.top_k; ++place) sum += shares[place];
        __syncthreads();
        for (u32 place = lane_id(); place < args.top_k; place += WARP) shares[place] = __fdiv_rn(shares[place], sum);
    }
};

// One block sorts the pairs by expert and cuts each expert's list into tiles. Tiles that are left over get no rows.
struct GroupPairs : Kernel {
    static constexpr u32 THREADS = 1024;
    using Args = ExpertsArgs;
    struct Shared {
        u32 pairs, tiles;
    };

    static INLINE void run(const Args& args, Shared& used) {
        const u32 experts = args.router.cols, pairs = args.results.rows;
        if (threadIdx.x == 0) used = {0, 0};
        for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) args.cursors[expert] = 0;
        __syncthreads();
        for (u32 pair = threadIdx.x; pair < pairs; pair += blockDim.x) atomicAdd(&args.cursors[args.chosen[pair]], 1u);
        __syncthreads();
        for (u32 expert = threadIdx.x; expert < experts; expert += blockDim.x) {
            const u32 rows = args.cursors[expert], first = atomicAdd(&used.pairs, rows);
            u32 tile = atomicAdd(&used.tiles, (rows + args.tile_rows - 1) / args.tile_rows);
            for (u32 row = 0; row < rows; row += args.tile_rows) {
                args.groups[tile++] = {expert, first + row, lesser(args.tile_rows, rows - row)};
            }
            args.cursors[expert] = first;
        }
        __syncthreads();
        for (u32 tile = used.tiles + threadIdx.x; tile < args.row_tiles; tile += blockDim.x) args.groups[tile] = {};
        for (u32 pair = threadIdx.x; pair < pairs; pair += blockDim.x) {
            args.pairs[atomicAdd(&args.cursors[args.chosen[pair]], 1u)] = pair;
        }
    }
};

struct MixExperts : Kernel {
    using Args = ExpertsArgs;

    static INLINE void run(const Args& args, Shared&) {
        for_each_quad(args.out, [&](size_t row, size_t col) {
            Quad mixture = {};
#pragma unroll 4
            for (size_t pair = row * args.top_k; pair < (row + 1) * args.top_k; ++pair) {
                const Quad result = quad_at(args.results.row(pair) + col);
                const float share = args.shares[pair] * (args.scales ? args.scales[args.chosen[pair]] : 1.0f);
                mixture = make_quad([&](u32 i) { return __fmaf_rn(share, result.at[i], mixture.at[i]); });
            }
            if (args.add) {
                args.out.add(row, col, mixture);
            } else {
                args.out.store(row, col, mixture);
            }
        });
    }
};

KERNEL(route, Route)
KERNEL(group_pairs, GroupPairs)
KERNEL(mix_experts, MixExperts)
