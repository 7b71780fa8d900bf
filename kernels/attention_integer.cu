// The steps before and after attention itself in `int8`.

#include "integer_heads.cuh"

// Merges the partial results of a piece's spans, left to right. A block is one warp, which takes one query.
struct MergeIntegerSpans : Kernel, IntegerHeads<MAX_HEAD_DIM> {
    static constexpr u32 THREADS = WARP;
    using Args = AttendArgs;

    static INLINE void run(const Args& args, Shared&) {
        const Spans spans(args, blockIdx.x);
        if (spans.count == 0) return;
        Running softmax;
        Head output = {};
#pragma unroll 4
        for (u32 span = 0; span < spans.count; ++span) {
            Head later;
            gather(later, args.cache.cols, [&](u32 i) { return spans.output(span)[i]; });
            const Running::Scales merge = softmax.merge(spans.softmax(span));
#pragma unroll
            for (u32 j = 0; j < HELD; ++j) output[j] = merge(output[j], later[j]);
        }
        write_head(args, Ending(args, softmax, spans.row, spans.head), spans.row, spans.head, output);
    }
};

KERNEL(prepare_integer_heads, PrepareHeads<IntegerHeads<128>>)
KERNEL(prepare_long_integer_heads, PrepareHeads<IntegerHeads<MAX_HEAD_DIM>>)
KERNEL(merge_integer_spans, MergeIntegerSpans)
