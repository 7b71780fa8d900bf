// The steps before and after attention itself, which are the same in all the float profiles.

#include "prepare.cuh"
#include "reduce.cuh"

// Finds `row_scales`. A block takes a row's queries, or its keys.
struct ScaleRows : Kernel {
    using Args = PrepareArgs;
    using Shared = Reducer;

    static INLINE void run(const Args& args, Reducer& reducer) {
        const bool is_key = blockIdx.x % 2;
        const float* x = args.qkv.row(blockIdx.x / 2) + (is_key ? args.first_key : 0);
        const size_t count = static_cast<size_t>(is_key ? args.kv_heads : args.heads) * args.head_dim;
        const float squares = reducer.tree((count + CHUNK - 1) / CHUNK, [&](size_t chunk) {
            return sum_of_squares(x + chunk * CHUNK, lesser<size_t>(count - chunk * CHUNK, CHUNK));
        });
        if (threadIdx.x == 0)
            args.row_scales[blockIdx.x] = inverse_rms(squares, static_cast<float>(count), args.epsilon);
    }
};

// Heads as operands of bf16 or f32.
template <u32 COLUMNS>
struct FloatHeads : Heads<COLUMNS> {
    using Head = typename Heads<COLUMNS>::Head;

    static INLINE void store_query(const PrepareArgs& args, size_t index, const Head& query) {
        Heads<COLUMNS>::store(args.queries, index, query);
    }

    static INLINE void store_position(const PrepareArgs& args, uint2 place, u32 kv_head, Head& key, Head& value) {
        Heads<COLUMNS>::store_pair(args.cache, cache_row(place.x, args.kv_heads, kv_head, false) + place.y, key, value);
    }
};

using PrepareUsualHeads = PrepareHeads<FloatHeads<USUAL_HEAD_DIM>>;

// Preparing the heads, followed by blocks that bring the first pages of each decode into L2. Main memory is otherwise
// idle from here until attention's blocks have started, found their pieces and looked up their pages.
struct PrepareAndPrefetch : PrepareUsualHeads {
    struct Args {
        PrepareArgs prepare;
        AttendArgs attend;  // With one block for each key head of each piece.
        u32 preparing;      // Blocks.
        u32 prefetched;     // The first so many of attention's blocks, a warp for each.
        u32 pages;          // Of each of those.
        u32 unused;
    };

    static INLINE void run(const Args& args, Shared& shared) {
        constexpr u32 LINE = 128;
        if (blockIdx.x < args.preparing) return PrepareUsualHeads::run(args.prepare, shared);
        const u32 block = (blockIdx.x - args.preparing) * (THREADS / WARP) + warp_id();
        if (block >= args.prefetched) return;
        const Work work(args.attend, 1, block);
        if (work.queries == 0) return;

        const View& cache = args.attend.cache;
        const u32 row_bytes = cache.stride * (cache.is_bf16 ? 2 : 4), first = work.begin / PAGE;
        for (u32 index = first; index < first + args.pages && index * PAGE < work.end; ++index) {
            const u32 page = args.attend.pages[work.piece.pages + index];
            const size_t start = cache_row(page, args.attend.kv_heads, work.kv_head, false) * row_bytes;
            // A head's values follow its keys.
            for (u32 byte = LINE * lane_id(); byte < 2 * PAGE * row_bytes; byte += LINE * WARP) {
                prefetch(static_cast<const char*>(cache.data) + start + byte);
            }
        }
    }
};

// Merges the partial results of a piece's spans, left to right. A block takes one query, and a thread one element.
struct MergeSpans : Kernel {
    static constexpr u32 THREADS = MAX_HEAD_DIM;
    using Args = AttendArgs;

    static INLINE void run(const Args& args, Shared&) {
        const Spans spans(args, blockIdx.x);
        if (spans.count == 0 || threadIdx.x >= args.head_dim) return;
        Running softmax;
        float output = 0.0f;
#pragma unroll 4
        for (u32 span = 0; span < spans.count; ++span) {
            output = softmax.merge(spans.softmax(span))(output, spans.output(span)[threadIdx.x]);
        }
        const Ending ending(args, softmax, spans.row, spans.head);
        args.out.store(spans.row, spans.head * args.head_dim + threadIdx.x, ending(output, threadIdx.x));
    }
};

KERNEL(scale_rows, ScaleRows)
KERNEL(prepare_heads, PrepareUsualHeads)
KERNEL(prepare_long_heads, PrepareHeads<FloatHeads<MAX_HEAD_DIM>>)
KERNEL(prepare_and_prefetch, PrepareAndPrefetch)
KERNEL(merge_spans, MergeSpans)
