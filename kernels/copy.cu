// Copying rows between tensors of any format, and out of packed weights.

#include "codes.cuh"

struct CopyRows : Kernel {
    struct Args {
        View x, out;
        const u32* rows;  // Null for all.
    };

    static INLINE void run(const Args& args, Shared&) {
        const auto source = [&](size_t row) { return args.rows ? args.rows[row] : row; };
        if (args.x.grouping == Grouping::None) {
            return store_rows(args.out, [&](size_t row, size_t col) { return args.x.load(source(row), col); });
        }
        for_each_segment(args.out, [&](size_t row, u32 segment) {
            const Segment from(args.x, source(row), segment), to(args.out, row, segment);
            if (lane_id() < SEGMENT / 16) to.integers[lane_id()] = from.integers[lane_id()];
            if (lane_id() < SEGMENT_STEPS) to.scales[lane_id()] = from.scales[lane_id()];
        });
    }
};

INLINE void put(const View& out, Epilogue epilogue, size_t row, size_t col, Quad values) {
    if (epilogue == Epilogue::Add) {
        out.add(row, col, values);
    } else {
        out.store(row, col, values);
    }
}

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
            put(args.out, args.epilogue, row, col, args.chunks.load(chunk, col % per_chunk));
        });
    }
};

// A warp looks up one segment of a quantised table.
struct EmbedCodes : Kernel {
    struct Args {
        const u8* table;
        Runs runs;
        View out;
        const u32* ids;
        Grouping grouping;  // That of the table's inputs. With none, the profile's weights are bf16.
        Epilogue epilogue;
    };

    static INLINE void run(const Args& args, Shared&) {
        for_each_segment(args.out, [&](size_t row, u32 segment) {
            const u32 id = args.ids[row], piece = lane_id() / 2;
            const Run& run = args.runs.of_panel(id / PANEL);
            const u8* panel = args.table + args.runs.start(0, id / PANEL, segments_of(args.out.cols));
            const OutputCodes codes(run.layout, run.table,
                                    panel + static_cast<size_t>(segment) * run.layout.segment_bytes(),
                                    id / HALF_OUTPUTS % 2, id % HALF_OUTPUTS);
            const float scale = codes.scale(piece / 2) * static_cast<float>(codes.sub_scale(piece));
            float v[OWN_VALUES];
#pragma unroll
            for (u32 j = 0; j < OWN_VALUES; ++j) {
                v[j] = scale * static_cast<int8_t>(codes.integers(piece, lane_id() % 2 * 2 + j / 4) >> j % 4 * 8);
                if (run.layout.has_offsets)
                    v[j] += codes.offset_scale(piece / 2) * static_cast<float>(codes.sub_offset(piece));
                if (args.grouping == Grouping::None) v[j] = first_of(round_pair(v[j], 0.0f));
            }
            if (args.grouping == Grouping::Rotated) {
                const Rotation rotation(args.out.cols, segment);
                rotation.butterflies(v), rotation.scale(v);
            }
#pragma unroll
            for (u32 j = 0; j < OWN_VALUES; j += 4) {
                const size_t col = static_cast<size_t>(segment) * SEGMENT + OWN_VALUES * lane_id() + j;
                if (col < args.out.cols) put(args.out, args.epilogue, row, col, {{v[j], v[j + 1], v[j + 2], v[j + 3]}});
            }
        });
    }
};

KERNEL(copy_rows, CopyRows)
KERNEL(embed, Embed)
KERNEL(embed_codes, EmbedCodes)
