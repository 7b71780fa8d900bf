// Quantised weights as they lie on the GPU, each at its own width. src/cuda/codes.rs packs them.
//
// A weight is `scale * (sub_scale * q) + offset_scale * sub_offset`, where q is the integer that its code stands for.
// A panel is its segments in order, and a segment is two halves of 8 outputs. A half holds, one after another:
//
// - the codes' low 8, 4 or 2 bits, and then any higher ones. Each such plane is words for the 32 lanes in turn, and a
//   lane's bytes are those of its `mma` fragments. Codes that index a table are nibbles in order instead;
// - each output's sub-scales, and then its sub-offsets, a byte each. Beside codes of 2 bits the two share a byte;
// - each output's scales, and then its offset scales.

#pragma once

#include "matmul.cuh"
#include "quantise.cuh"

using u8 = uint8_t;

constexpr u32 HALF_OUTPUTS = PANEL / 2;
constexpr u32 EACH_BYTE = 0x01010101;

enum class ScaleType : u8 { F16, Bf16, Exponent, F32 };

struct Layout {
    u8 bits;
    u8 zero;  // Without a table, q is the code less this. A code of 8 bits is q itself.
    u8 has_table;
    u8 sub_scales;  // Of an output in a segment: 0, 8 or 16.
    u8 has_offsets;
    u8 scales;  // Of an output in a segment: 1 or 8.
    ScaleType scale_type;
    u8 term_steps;  // The steps of 32 inputs that make one exact sum. The inputs' grouping and the control decide it.

    INLINE constexpr u32 low_bits() const { return bits == 8 ? 8 : bits >= 4 ? 4 : 2; }
    INLINE constexpr bool shares_bytes() const { return bits == 2; }
    INLINE constexpr u32 scale_bytes() const {
        return scale_type == ScaleType::Exponent ? 1 : scale_type == ScaleType::F32 ? 4 : 2;
    }

    // Where each part of a half starts.
    INLINE constexpr u32 high_codes_at() const { return SEGMENT * low_bits(); }
    INLINE constexpr u32 sub_scales_at() const { return SEGMENT * bits; }
    INLINE constexpr u32 sub_offsets_at() const {
        return sub_scales_at() + (has_offsets && !shares_bytes() ? HALF_OUTPUTS * sub_scales : 0);
    }
    INLINE constexpr u32 scales_at() const { return sub_offsets_at() + HALF_OUTPUTS * sub_scales; }
    INLINE constexpr u32 offset_scales_at() const {
        return scales_at() + (has_offsets ? HALF_OUTPUTS * scales * scale_bytes() : 0);
    }
    INLINE constexpr u32 half_bytes() const { return offset_scales_at() + HALF_OUTPUTS * scales * scale_bytes(); }
    INLINE constexpr u32 segment_bytes() const { return 2 * half_bytes(); }

    INLINE constexpr u64 key() const {
        const u32 codes = bits | zero << 8 | has_table << 16 | sub_scales << 24;
        return static_cast<u64>(has_offsets | scales << 8 | static_cast<u32>(scale_type) << 16 | term_steps << 24)
                   << 32 |
               codes;
    }

    static INLINE constexpr Layout rotated() { return {8, 0, false, 0, false, 1, ScaleType::Bf16, 8}; }
    static INLINE constexpr Layout q8_0() { return {8, 0, false, 0, false, 8, ScaleType::F16, 1}; }
    static INLINE constexpr Layout q4_k() { return {4, 0, false, 8, true, 1, ScaleType::F16, 8}; }
    static INLINE constexpr Layout q6_k() { return {6, 32, false, 16, false, 1, ScaleType::F16, 8}; }
    static INLINE constexpr Layout mxfp4() { return {4, 0, true, 0, false, 8, ScaleType::Exponent, 1}; }
    // It holds the rows of any types together.
    static INLINE constexpr Layout widest() { return {8, 0, false, 16, true, 8, ScaleType::F32, 1}; }
};

// Panels that follow one another and have one layout. It changes only between blocks' tiles.
struct Run {
    size_t start;  // In bytes, within an expert.
    u32 first_panel;
    u32 table[4];
    Layout layout;
};

// What a kernel must know of a quantised matrix, besides its address. Every expert has the same runs.
struct Runs {
    static constexpr u32 MOST = 8;
    size_t expert_bytes;
    Run runs[MOST];  // Those that aren't used start past every panel.

    INLINE const Run& of_panel(u32 panel) const {
        u32 index = 0;
#pragma unroll
        for (u32 i = 1; i < MOST; ++i) index += runs[i].first_panel <= panel;
        return runs[index];
    }

    // Where a panel starts, in bytes.
    INLINE size_t start(u32 expert, u32 panel, u32 segments) const {
        const Run& run = of_panel(panel);
        const size_t earlier_segments = static_cast<size_t>(panel - run.first_panel) * segments;
        return expert * expert_bytes + run.start + earlier_segments * run.layout.segment_bytes();
    }
};

// 2^(exponent - 128).
INLINE float power_of_exponent(u32 exponent) {
    return __uint_as_float(exponent < 2 ? 1u << (21 + exponent) : (exponent - 1) << 23);
}

// One output's weights in one segment. They are counted in 16 pieces of 16 inputs, two to a step.
struct OutputCodes {
    Layout layout;
    const u32 (&table)[4];
    const u8* half;
    u32 output;  // Within the half.

    INLINE OutputCodes(Layout layout, const u32 (&table)[4], const u8* segment, u32 upper, u32 output)
        : layout(layout), table(table), half(segment + upper * layout.half_bytes()), output(output) {}

    INLINE u32 word(u32 at) const { return *reinterpret_cast<const u32*>(half + at); }

    INLINE u32 plane(u32 at, u32 bits, u32 piece, u32 quad) const {
        const u32 first_bit = piece * bits;
        return word(at + 4 * (first_bit / 8 * WARP + 4 * output + quad)) >> first_bit % 8 &
               ((1 << bits) - 1) * EACH_BYTE;
    }

    // The q of a piece's four inputs from 4 `quad` on, as signed bytes.
    INLINE u32 integers(u32 piece, u32 quad) const {
        if (layout.has_table) {
            const u32 nibbles = word(4 * (piece / 2 * WARP + 4 * output + quad)) >> piece % 2 * 16;
            const u32 low = __byte_perm(table[0], table[1], nibbles & 0x7777);
            const u32 high = __byte_perm(table[2], table[3], nibbles & 0x7777);
            return __byte_perm(low, high, 0x3210 | (nibbles >> 1 & 0x4444));
        }
        const u32 low_bits = layout.low_bits();
        u32 codes = plane(0, low_bits, piece, quad);
        if (layout.bits > low_bits)
            codes |= plane(layout.high_codes_at(), layout.bits - low_bits, piece, quad) << low_bits;
        // With 128 added, no byte borrows from its neighbour.
        return layout.zero ? (codes + (128 - layout.zero) * EACH_BYTE) ^ 128 * EACH_BYTE : codes;
    }

    // It comes from a whole word, which neighbouring pieces then share.
    INLINE u32 byte_of_piece(u32 at, u32 piece) const {
        const u32 index = piece * layout.sub_scales / 16;
        return word(at + output * layout.sub_scales + index / 4 * 4) >> index % 4 * 8 & 0xff;
    }

    INLINE int32_t sub_scale(u32 piece) const {
        if (!layout.sub_scales) return 1;
        const u32 byte = byte_of_piece(layout.sub_scales_at(), piece);
        return layout.shares_bytes() ? byte % 16 : static_cast<int8_t>(byte);
    }

    INLINE u32 sub_offset(u32 piece) const {
        return layout.sub_scales ? byte_of_piece(layout.sub_offsets_at(), piece) >> (layout.shares_bytes() ? 4 : 0) : 1;
    }

    INLINE float number(u32 at, u32 step) const {
        const u8* from =
            half + at + (output * layout.scales + step * layout.scales / SEGMENT_STEPS) * layout.scale_bytes();
        if (layout.scale_type == ScaleType::Exponent) return power_of_exponent(*from);
        if (layout.scale_type == ScaleType::F32) return *reinterpret_cast<const float*>(from);
        const uint16_t bits = *reinterpret_cast<const uint16_t*>(from);
        return layout.scale_type == ScaleType::F16 ? widen_f16(bits) : first_of(bits);
    }

    INLINE float scale(u32 step) const { return number(layout.scales_at(), step); }
    INLINE float offset_scale(u32 step) const { return number(layout.offset_scales_at(), step); }
};
