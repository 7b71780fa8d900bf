// Sum, mean, max and argmax.
//
// A block takes one part of one row, a warp for each chunk. A part is a whole subtree of the reference's tree, so a
// long row spreads over the chip, and a second kernel joins its parts.

#include "reduce.cuh"

struct PartKernel : Kernel {
    static constexpr u32 COLUMNS = THREADS / WARP * CHUNK, BLOCKS = 2, IN_FLIGHT = COLUMNS * 4;
    static_assert((COLUMNS & (COLUMNS - 1)) == 0, "a part must be a subtree");
    using Shared = Reducer;

    struct Part {
        size_t row, index, first;
        u32 count;

        INLINE Part(const View& x, size_t parts)
            : row(blockIdx.x / parts),
              index(blockIdx.x % parts),
              first(index * COLUMNS),
              count(lesser<size_t>(x.cols - first, COLUMNS)) {}
    };
};

struct SumArgs {
    View x;
    View sums;        // A column for each part.
    const u64* best;  // For exponentials, each row's first key.
    float divisor;
};

template <bool EXPONENTIALS>
struct SumParts : PartKernel {
    using Args = SumArgs;

    static INLINE void run(const Args& args, Reducer& reducer) {
        const Part part(args.x, args.sums.cols);
        const float* x = args.x.row(part.row) + part.first;
        const float sum = EXPONENTIALS ? reducer.sum_of_exponentials(x, part.count, value_of(args.best[part.row]))
                                       : reducer.sum(x, part.count, [](float lane, float v) { return lane + v; });
        if (threadIdx.x == 0) args.sums.row(part.row)[part.index] = canonical(__fdiv_rn(sum, args.divisor));
    }
};

// A block for each row of `x`, which holds the sums of parts.
struct JoinSums : Kernel {
    using Args = SumArgs;
    using Shared = Reducer;

    static INLINE void run(const Args& args, Reducer& reducer) {
        constexpr u32 LEAF = 4 * WARP;
        const float sum = reducer.tree((args.x.cols + LEAF - 1) / LEAF, [&](size_t leaf) {
            const size_t first = leaf * LEAF + 4 * lane_id();
            const Quad quad = first < args.x.cols ? quad_at(args.x.row(blockIdx.x) + first) : Quad{};
            float total = pairwise<4>(make_quad([&](u32 i) { return first + i < args.x.cols ? quad.at[i] : 0.0f; }).at);
            for (u32 distance = 1; distance < WARP; distance *= 2) total += across(total, distance);
            return total;
        });
        if (threadIdx.x == 0) *args.sums.row(blockIdx.x) = canonical(__fdiv_rn(sum, args.divisor));
    }
};

struct BestArgs {
    View x;
    View maxima;    // If it has data, it gets each row's largest value.
    u64* best;      // Each row's first key.
    u64* of_parts;  // Each part's, if a row has several.
    size_t parts;

    INLINE void finish(size_t row, u64 key) const {
        best[row] = key;
        if (maxima.data) *maxima.row(row) = canonical(value_of(key));
    }
};

struct BestOfParts : PartKernel {
    static constexpr u32 IN_FLIGHT = THREADS * SCAN_QUADS * 16;
    using Args = BestArgs;

    static INLINE void run(const Args& args, Reducer& reducer) {
        const Part part(args.x, args.parts);
        const u64 in_part = reducer.least(first_key(args.x.row(part.row) + part.first, part.count));
        if (threadIdx.x != 0) return;
        const u64 key = in_part | static_cast<u32>(part.first);
        if (args.parts == 1) {
            args.finish(part.row, key);
        } else {
            args.of_parts[blockIdx.x] = key;
        }
    }
};

struct JoinBest : Kernel {
    using Args = BestArgs;
    using Shared = Reducer;

    static INLINE void run(const Args& args, Reducer& reducer) {
        u64 key = LAST_KEY;
        for (size_t part = threadIdx.x; part < args.parts; part += blockDim.x) {
            key = lesser(key, args.of_parts[blockIdx.x * args.parts + part]);
        }
        key = reducer.least(key);
        if (threadIdx.x == 0) args.finish(blockIdx.x, key);
    }
};

KERNEL(sum_parts, SumParts<false>)
KERNEL(sum_exponentials, SumParts<true>)
KERNEL(join_sums, JoinSums)
KERNEL(best_of_parts, BestOfParts)
KERNEL(join_best, JoinBest)
