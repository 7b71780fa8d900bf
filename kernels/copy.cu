// Copying rows between tensors of any format, and out of packed weights.

#include "matmul.cuh"
#include "quantise.cuh"

struct CopyRows : Kernel {
    struct Args {
        View x, out;
        const u32* rows;  // Null for all.
    };

    static INLINE void run(const Args& args, Shared&) {
        for_each_quad(args.out, [&](size_t row, size_t col) {
            args.out.store(row, col, args.x.load(args.rows ? args.rows[row] : row, col));
        });
    }
};

struct Embed : Kernel {
    struct Args {
        View chunks;  // The packed table, with a row for each 16 bytes.
        View out;
        const u32* ids;
        u32 depth;
        Epilogue epilogue;
    };

    static INLINE void run(const Args& args, Shared&) {
        const u32 per_chunk = args.chunks.cols;
        for_each_quad(args.out, [&](size_t row, u32 col) {
            const size_t id = args.ids[row];
            const size_t chunk = (id / PANEL * (args.depth / per_chunk) + col / per_chunk) * PANEL + id % PANEL;
            const Quad values = args.chunks.load(chunk, col % per_chunk);
            if (args.epilogue == Epilogue::Add) {
                args.out.add(row, col, values);
            } else {
                args.out.store(row, col, values);
            }
        });
    }
};

KERNEL(copy_rows, CopyRows)
KERNEL(embed, Embed)
