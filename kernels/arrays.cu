// Reading and writing another library's strided arrays. Only the rounding of a result is arithmetic.

#include "heads.cuh"
#include "matmul.cuh"
#include "strided.cuh"

// Copies an array into a tensor of any format, and zeros its padding.
struct ImportArray : Kernel {
    struct Args {
        Strided array;
        View tensor;
    };

    static INLINE void run(const Args& args, Shared&) {
        View padded = args.tensor;
        padded.cols = padded.stride;
        for_each_quad(padded, [&](size_t row, size_t col) { padded.store(row, col, args.array.quad(row, col)); });
    }
};

struct ExportArray : Kernel {
    using Args = ImportArray::Args;

    static INLINE void run(const Args& args, Shared&) {
        for_each_quad(args.tensor, [&](size_t row, size_t col) {
            const Quad values = args.tensor.load(row, col);
            const int64_t start = args.array.row(row);
#pragma unroll
            for (u32 i = 0; i < 4; ++i) {
                if (col + i < args.tensor.cols) args.array.store(start, col + i, values.at[i]);
            }
        });
    }
};

// Packs weights as matmul.cuh describes.
struct PackArray : Kernel {
    struct Args {
        Strided weights;
        View chunks;  // The packed weights, with a row for each 16 bytes.
        size_t chunks_per_output;
        size_t panels;   // Of one group.
        size_t parts;    // The matrices that share each panel: a gate and an up, or else one.
        size_t outputs;  // Of one part.
    };

    static INLINE void run(const Args& args, Shared&) {
        for_each_quad(args.chunks, [&](size_t chunk, size_t col) {
            const size_t panel = chunk / PANEL / args.chunks_per_output, slot = chunk % PANEL;
            const size_t width = PANEL / args.parts, output = panel % args.panels * width + slot % width;
            const size_t row = (panel / args.panels * args.parts + slot / width) * args.outputs + output;
            const size_t input = chunk / PANEL % args.chunks_per_output * args.chunks.cols + col;
            args.chunks.store(chunk, col, output < args.outputs ? args.weights.quad(row, input) : Quad{});
        });
    }
};

// Fills the pages of a cache from dense keys and values. A warp takes one slot of one key head.
struct StorePages : Kernel, Heads<MAX_HEAD_DIM> {
    static constexpr u32 THREADS = 128;
    struct Source {
        size_t item, first, positions;
    };
    struct Args {
        Strided keys, values;
        size_t length;
        View cache;
        const Source* pages;
        u32 kv_heads, head_dim;
    };

    static INLINE void run(const Args& args, Shared&) {
        const size_t index = static_cast<size_t>(blockIdx.x) * (THREADS / WARP) + warp_id();
        const size_t slot = index % PAGE, kv_head = index / PAGE % args.kv_heads, page = index / PAGE / args.kv_heads;
        const Source source = args.pages[page];
        const size_t row = (source.item * args.kv_heads + kv_head) * args.length + source.first + slot;
        const u32 known = slot < source.positions ? args.head_dim : 0;
        const int64_t key_start = known ? args.keys.row(row) : 0, value_start = known ? args.values.row(row) : 0;
        Head key, value;
        gather(key, known, [&](u32 i) { return args.keys.load(key_start, i); });
        gather(value, known, [&](u32 i) { return args.values.load(value_start, i); });
        store_pair(args.cache, cache_row(page, args.kv_heads, kv_head, false) + slot, key, value);
    }
};

KERNEL(import_array, ImportArray)
KERNEL(export_array, ExportArray)
KERNEL(pack_array, PackArray)
KERNEL(store_pages, StorePages)
