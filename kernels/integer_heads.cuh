// A head in `int8`, shared among the lanes of a warp: quantising it on its way in, and unrotating it on its way out.
//
// A row of the cache is one key head of one page, and the cache's `cols` is the padded head. The row holds:
// - the keys, as [16 elements of the head][slot], in chunks of 16 bytes;
// - the scales of the keys, and those of the values;
// - the values, as a chunk for each element, with the slots in the order of `byte_of_slot`.
// Eight chunks in turn are then one matrix for `ldmatrix`, with no swizzle. A row of the queries is the integers of
// one head, and then a chunk that starts with their scale.

#pragma once

#include "prepare.cuh"
#include "quantise.cuh"

struct alignas(16) PageScales {
    static constexpr u32 CHUNKS = 2 * PAGE * sizeof(float) / 16;
    float keys[PAGE], values[PAGE];
};

// Thread t of an mma has the weights of slots 2t, 2t + 1, 2t + 8 and 2t + 9. It multiplies them by bytes 4t to 4t + 3.
INLINE u32 byte_of_slot(u32 slot) { return slot % 8 / 2 * 4 + slot / 8 * 2 + slot % 2; }

template <u32 COLUMNS>
struct IntegerHeads : Heads<COLUMNS> {
    static constexpr u32 HELD = Heads<COLUMNS>::HELD, SEGMENT_HELD = SEGMENT / WARP;
    using Head = typename Heads<COLUMNS>::Head;

    static INLINE void multiply_by_factors(Head& head, u32 width) {
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) {
            if (j * WARP < width)
                head[j] *= Rotation(width, j / SEGMENT_HELD).factor(j % SEGMENT_HELD * WARP + lane_id());
        }
    }

    // As `Rotation::butterflies`, but here neighbouring elements are in neighbouring lanes.
    static INLINE void butterflies(Head& head, u32 width) {
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) {
            if (j * WARP >= width) break;
#pragma unroll
            for (u32 lanes = 1; lanes < WARP; lanes *= 2) {
                head[j] = across(head[j], lanes) + (lane_id() & lanes ? -head[j] : head[j]);
            }
        }
#pragma unroll
        for (u32 apart = 1; apart < (HELD < SEGMENT_HELD ? HELD : SEGMENT_HELD); apart *= 2) {
#pragma unroll
            for (u32 j = 0; j < HELD; ++j) {
                if (j & apart || (j | (2 * apart - 1)) * WARP >= width) continue;
                const float low = head[j], high = head[j | apart];
                head[j] = low + high, head[j | apart] = low - high;
            }
        }
    }

    // Rotates a head, leaves its integers in the low bytes, and returns their scale. Those of a NaN scale don't matter.
    static INLINE float quantise(Head& head, u32 width) {
        multiply_by_factors(head, width);
        butterflies(head, width);
        u32 largest = 0;
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) largest = greater(largest, __float_as_uint(head[j]) & 0x7fffffff);
        const float scale = scale_of(fold_warp(largest, [](u32 a, u32 b) { return greater(a, b); }));
        const float inverse = scale > 0.0f ? __fdiv_rn(1.0f, scale) : 0.0f;
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) head[j] = head[j] * inverse + ROUNDER;
        return scale;
    }

    // Puts this lane's integer j at `first[j * stride]`.
    static INLINE void store_bytes(uint8_t* first, u32 stride, const Head& head, u32 width) {
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) {
            if (j * WARP < width) first[j * stride] = static_cast<uint8_t>(__float_as_uint(head[j]));
        }
    }

    static INLINE void store_query(const PrepareArgs& args, size_t index, Head& query) {
        const u32 width = args.cache.cols;
        const float scale = quantise(query, width);
        float* row = args.queries.row(index);
        store_bytes(reinterpret_cast<uint8_t*>(row) + lane_id(), WARP, query, width);
        if (lane_id() == 0) row[width / 4] = scale;
    }

    // A masked position is weight 0 times its value's scale, which must be finite. So a bad key or value is stored
    // with NaN for the key's scale and 0 for the value's.
    static INLINE void store_position(const PrepareArgs& args, uint2 place, u32 kv_head, Head& key, Head& value) {
        const u32 width = args.cache.cols, slot = place.y, lane = lane_id();
        const float key_scale = quantise(key, width), value_scale = quantise(value, width);
        uint8_t* keys =
            reinterpret_cast<uint8_t*>(args.cache.row(static_cast<size_t>(place.x) * args.kv_heads + kv_head));
        PageScales* scales = reinterpret_cast<PageScales*>(keys + PAGE * width);
        store_bytes(keys + (lane / 16 * PAGE + slot) * 16 + lane % 16, WARP * PAGE, key, width);
        store_bytes(reinterpret_cast<uint8_t*>(scales + 1) + lane * PAGE + byte_of_slot(slot), WARP * PAGE, value,
                    width);
        if (lane != 0) return;
        const bool bad = !is_finite(key_scale) || !is_finite(value_scale);
        scales->keys[slot] = bad ? canonical_nan() : key_scale;
        scales->values[slot] = bad ? 0.0f : value_scale;
    }

    static INLINE void write_head(const AttendArgs& args, Ending ending, size_t row, size_t number, Head& head) {
        const u32 width = args.cache.cols;
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) {
            if (j * WARP < width) head[j] = ending.divide(head[j]);
        }
        butterflies(head, width);
        multiply_by_factors(head, width);
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) {
            const u32 i = lane_id() + j * WARP;
            if (i < args.head_dim) args.out.store(row, number * args.head_dim + i, ending.gate(head[j], i));
        }
    }

    // As `FloatWriter::write`.
    template <class Output>
    static INLINE void write(const AttendArgs& args, Ending ending, size_t row, size_t number, Output output) {
        Head head;
        Heads<COLUMNS>::gather(head, args.cache.cols, output);
        write_head(args, ending, row, number, head);
    }
};
