// What all profiles' attention kernels share: a block's work, the ring of keys and values, and the online softmax.
//
// A cache of floats is [layer][page][key head][keys, values][position][padded head]. A query is one head of one row. A
// block takes neighbouring queries that share a key head, so a group's heads read each key once.

#pragma once

#include "view.cuh"

constexpr u32 PAGE = 16;
constexpr u32 MAX_HEAD_DIM = 512;
// Longer heads are rare, and have kernels of their own, which need more registers.
constexpr u32 USUAL_HEAD_DIM = 256;
constexpr u32 ATTENTION_THREADS = TILE / PAGE * WARP;

// Consecutive rows of one sequence.
struct Piece {
    static constexpr u32 WHOLE = 0xffffffff;

    u32 row, rows;
    u32 position;  // Of the first row.
    u32 pages;     // Where its page numbers start.
    u32 span;      // The one span to attend over, leaving a partial result, or WHOLE.
    u32 partial;   // Where its partial results start, in rows. Those of a piece's spans follow each other.
};

struct AttendArgs {
    View queries;   // A row for each head of each row.
    View cache;     // One layer, with a row for each key and each value.
    View partials;  // A row for each head of each row of each span: the padded output, then the maximum and the total.
    View out;
    View gates;          // Rows in which each query head is followed by its gates. No data without gates.
    const float* sinks;  // Or null.
    const Piece* pieces;
    const u32* pages;
    u32 heads, kv_heads, head_dim;
    u32 blocks;  // For each key head of each piece.
    u32 window, span;
    float scale;
    float cap;  // 0 without a soft cap.
};

// The row of the cache that holds the first key, or the first value, of one head in one page.
INLINE size_t cache_row(size_t page, u32 kv_heads, u32 kv_head, bool values) {
    return ((page * kv_heads + kv_head) * 2 + values) * PAGE;
}

// The maximum and the total of a softmax over some of the keys.
struct Running {
    float max = -FLT_MAX, total = 0.0f;

    // What a merge does to each element of the output.
    struct Scales {
        float own, later;

        INLINE float operator()(float own_output, float later_output) const {
            return __fmaf_rn(own_output, own, later_output * later);
        }
    };

    INLINE Scales merge(Running later) {
        const float merged = fmaxf(max, later.max);
        const Scales scales = {power_of_two(max - merged), power_of_two(later.max - merged)};
        max = merged;
        total = scales(total, later.total);
        return scales;
    }

    // Merges a tile and returns the scale of the output so far. The tile's own scale is 1, as its maximum is the new
    // one, unless that is infinite, and then the total is NaN anyway.
    INLINE float merge_tile(float tile_max, float tile_total) { return merge({tile_max, tile_total}).own; }
};

// The last steps of one query head: dividing by its total, with its sink, and then its gates.
struct Ending {
    float total;
    const float* gates = nullptr;

    INLINE Ending(const AttendArgs& args, Running softmax, size_t row, u32 head) : total(softmax.total) {
        if (args.sinks) total += exponential((args.sinks[head] * LOG2_E - softmax.max) * LN_2);
        if (args.gates.data) gates = args.gates.row(row) + (2 * static_cast<size_t>(head) + 1) * args.head_dim;
    }

    INLINE float divide(float output) const { return __fdiv_rn(output, total); }

    INLINE float gate(float y, u32 element) const {
        return gates ? __fdiv_rn(y + 0.0f, 1.0f + exponential(-gates[element])) : y + 0.0f;
    }

    INLINE float operator()(float output, u32 element) const { return gate(divide(output), element); }
};

// A warp writes one query head's result, where `output(i)` is an element before its ending.
struct FloatWriter {
    template <class Output>
    static INLINE void write(const AttendArgs& args, Ending ending, size_t row, size_t head, Output output) {
        for (u32 i = lane_id(); i < args.head_dim; i += WARP) {
            args.out.store(row, head * args.head_dim + i, ending(output(i), i));
        }
    }
};

// This block's queries, and the keys from `begin` to `end` that any of them sees.
struct Work {
    const AttendArgs& args;
    Piece piece;
    u32 group, kv_head, first_query, queries, begin, end;

    INLINE Work(const AttendArgs& args, u32 block_queries, u32 block = blockIdx.x)
        : args(args), piece(args.pieces[block / (args.blocks * args.kv_heads)]) {
        group = args.heads / args.kv_heads;
        kv_head = block / args.blocks % args.kv_heads;
        first_query = block % args.blocks * block_queries;
        queries = lesser(block_queries, greater(piece.rows * group, first_query) - first_query);
        begin = greater(position(0) + 1, args.window) - args.window;
        end = position(block_queries) + 1;
        if (piece.span != Piece::WHOLE) {
            begin = greater(begin, piece.span * args.span);
            end = lesser(end, (piece.span + 1) * args.span);
        }
        if (begin >= end) begin = end = 0;
    }

    // Past the last query these give the last again.
    INLINE u32 row(u32 query) const { return (first_query + lesser(query, queries - 1)) / group; }
    INLINE u32 head(u32 query) const { return kv_head * group + (first_query + lesser(query, queries - 1)) % group; }
    INLINE u32 position(u32 query) const { return piece.position + row(query); }

    template <class T>
    INLINE const uint4* query_chunks(u32 query) const {
        const size_t index = static_cast<size_t>(piece.row + row(query)) * args.heads + head(query);
        return reinterpret_cast<const uint4*>(args.queries.row<T>(index));
    }

    INLINE u32 first_tile() const { return begin / TILE * TILE; }
    INLINE bool ends_span(u32 tile) const { return ((tile + TILE) & (args.span - 1)) == 0 || tile + TILE >= end; }

    // A later key wraps around to a distance beyond any window.
    INLINE bool sees(u32 position, u32 key) const { return position - key < args.window; }

    // Writes the results, once the block has put them in shared memory as `outputs[query * pitch + element]`.
    template <class Writer = FloatWriter>
    INLINE void finish(const Running* softmaxes, const float* outputs, u32 pitch) const {
        for (u32 query = warp_id(); query < queries; query += ATTENTION_THREADS / WARP) {
            const Running softmax = softmaxes[query];
            const float* output = outputs + query * pitch;
            const size_t local_row = row(query), in_row = head(query);
            if (piece.span == Piece::WHOLE) {
                const Ending ending(args, softmax, piece.row + local_row, in_row);
                Writer::write(args, ending, piece.row + local_row, in_row, [=](u32 i) { return output[i]; });
            } else {
                float* partial = args.partials.row((piece.partial + local_row) * args.heads + in_row);
                for (u32 i = lane_id(); i < args.cache.cols; i += WARP) partial[i] = output[i];
                if (lane_id() == 0) *reinterpret_cast<Running*>(partial + args.cache.cols) = softmax;
            }
        }
    }
};

// The partial results that one query of a piece has, one for each span. `args.blocks` is the most rows in a piece.
struct Spans {
    const AttendArgs& args;
    size_t row, head, first, stride;
    u32 count;  // 0 if there is nothing to merge.

    INLINE Spans(const AttendArgs& args, u32 query) : args(args), head(query % args.heads) {
        const Piece piece = args.pieces[query / (args.blocks * args.heads)];
        const size_t in_piece = query / args.heads % args.blocks;
        row = piece.row + in_piece;
        first = (piece.partial + in_piece) * args.heads + head;
        stride = static_cast<size_t>(piece.rows) * args.heads;
        count = (piece.position + piece.rows - 1) / args.span + 1;
        if (count == 1 || in_piece >= piece.rows) count = 0;
    }

    INLINE const float* output(u32 span) const { return args.partials.row(first + span * stride); }
    INLINE Running softmax(u32 span) const { return *reinterpret_cast<const Running*>(output(span) + args.cache.cols); }
};

// How a warp copies its page of a tile of floats: WIDTH elements of the keys or of the values. Positions outside the
// block's range arrive as zeros, so an unwritten slot is never read.
template <class T, u32 WIDTH>
struct FloatPages {
    static constexpr u32 CHUNKS = WIDTH / Widened<T>::COUNT;
    static_assert(CHUNKS >= 8 && CHUNKS <= WARP, "a row is swizzled, and a warp copies whole rows");
    using Stage = uint4[TILE][CHUNKS];

    static INLINE void copy_page(Stage& stage, const Work& work, u32 tile, bool values, u32 slab) {
        const AttendArgs& args = work.args;
        const u32 first = tile + warp_id() * PAGE, row_chunks = args.cache.cols / Widened<T>::COUNT;
        const u32 chunk = lane_id() % CHUNKS, in_head = slab * CHUNKS + chunk;
        const u32 page = first < work.end ? __ldg(args.pages + work.piece.pages + first / PAGE) : 0;
        const T* rows = args.cache.row<T>(cache_row(page, args.kv_heads, work.kv_head, values));
        const u32 visible = in_head < row_chunks ? work.end - work.begin : 0, slot = lane_id() / CHUNKS;
        const uint4* from = reinterpret_cast<const uint4*>(rows) + (slot * row_chunks + in_head);
        const Swizzled<CHUNKS> to(stage, warp_id() * PAGE + slot, chunk);
#pragma unroll
        for (u32 i = 0; i < PAGE; i += WARP / CHUNKS, from += WARP / CHUNKS * row_chunks) {
            copy_async(to.plus(i, 0), from, first + slot - work.begin + i < visible);
        }
    }
};

// Streams a block's tiles through shared memory, a slab of the head at a time: a tile's keys, then its values.
template <class Pages, u32 STAGES>
struct Ring : Pages {
    using Stage = typename Pages::Stage;
    static constexpr u32 IN_FLIGHT = (STAGES - 1) * sizeof(Stage);

    const Work& work;
    Stage* stages;
    u32 slabs;  // Stages for a tile's keys.
    u32 tile, part = 0, free = 0;

    INLINE Ring(const Work& work, Stage* stages, u32 slabs)
        : work(work), stages(stages), slabs(slabs), tile(work.first_tile()) {
#pragma unroll 1
        for (u32 i = 0; i + 1 < STAGES; ++i) fill();
    }

    // Waits for the next stage, and starts refilling the one before it. The whole block must call it.
    INLINE const Stage& next() {
        wait_copies<STAGES - 2>();
        __syncthreads();
        fill();
        return stages[free];
    }

    INLINE void fill() {
        if (tile < work.end)
            Pages::copy_page(stages[free], work, tile, part >= slabs, part >= slabs ? part - slabs : part);
        commit_copies();
        free = free + 1 == STAGES ? 0 : free + 1;
        if (++part == 2 * slabs) part = 0, tile += TILE;
    }
};
