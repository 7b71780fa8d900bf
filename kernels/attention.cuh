// What both profiles' attention kernels share: a block's work, the ring of keys and values, and the online softmax.
//
// The cache is [layer][page][key head][keys, values][position][padded head]. A query is one head of one row. A block
// takes neighbouring queries that share a key head, so a group's heads read each key once.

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

    INLINE float operator()(float output, u32 element) const {
        const float y = __fdiv_rn(output, total) + 0.0f;
        return gates ? __fdiv_rn(y, 1.0f + exponential(-gates[element])) : y;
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
    INLINE void finish(const Running* softmaxes, const float* outputs, u32 pitch) const {
        for (u32 query = warp_id(); query < queries; query += ATTENTION_THREADS / WARP) {
            const Running softmax = softmaxes[query];
            const float* output = outputs + query * pitch;
            const size_t local_row = row(query), in_row = head(query);
            if (piece.span == Piece::WHOLE) {
                const Ending ending(args, softmax, piece.row + local_row, in_row);
                for (u32 i = lane_id(); i < args.head_dim; i += WARP) {
                    args.out.store(piece.row + local_row, in_row * args.head_dim + i, ending(output[i], i));
                }
            } else {
                float* partial = args.partials.row((piece.partial + local_row) * args.heads + in_row);
                for (u32 i = lane_id(); i < args.head_dim; i += WARP) partial[i] = output[i];
                if (lane_id() == 0) *reinterpret_cast<Running*>(partial + args.cache.cols) = softmax;
            }
        }
    }
};

// Streams a block's tiles through shared memory, WIDTH elements of the head at a time: a tile's keys, then its values.
//
// Each warp copies one page. Positions outside the block's range arrive as zeros, so an unwritten slot is never read.
template <class T, u32 WIDTH, u32 STAGES>
struct Ring {
    static constexpr u32 CHUNKS = WIDTH / Widened<T>::COUNT;
    static constexpr u32 IN_FLIGHT = (STAGES - 1) * TILE * CHUNKS * 16;
    static_assert(CHUNKS >= 8 && CHUNKS <= WARP, "a row is swizzled, and a warp copies whole rows");
    using Stage = uint4[TILE][CHUNKS];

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
        if (tile < work.end) copy_page();
        commit_copies();
        free = free + 1 == STAGES ? 0 : free + 1;
        if (++part == 2 * slabs) part = 0, tile += TILE;
    }

    INLINE void copy_page() const {
        const AttendArgs& args = work.args;
        const bool values = part >= slabs;
        const u32 first = tile + warp_id() * PAGE, row_chunks = args.cache.cols / Widened<T>::COUNT;
        const u32 chunk = lane_id() % CHUNKS, in_head = (values ? part - slabs : part) * CHUNKS + chunk;
        const u32 page = first < work.end ? __ldg(args.pages + work.piece.pages + first / PAGE) : 0;
        const T* rows = args.cache.row<T>(cache_row(page, args.kv_heads, work.kv_head, values));
        const u32 visible = in_head < row_chunks ? work.end - work.begin : 0, slot = lane_id() / CHUNKS;
        const uint4* from = reinterpret_cast<const uint4*>(rows) + (slot * row_chunks + in_head);
        const Swizzled<CHUNKS> to(stages[free], warp_id() * PAGE + slot, chunk);
#pragma unroll
        for (u32 i = 0; i < PAGE; i += WARP / CHUNKS, from += WARP / CHUNKS * row_chunks) {
            copy_async(to.plus(i, 0), from, first + slot - work.begin + i < visible);
        }
    }
};
