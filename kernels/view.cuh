// Tensors as kernels see them.

#pragma once

#include "numerics.cuh"

// Four neighbours in a row, which move as one access.
struct alignas(16) Quad {
    float at[4];
};

template <class Element>
INLINE Quad make_quad(Element element) {
    return {{element(0), element(1), element(2), element(3)}};
}

INLINE Quad operator+(Quad a, Quad b) {
    return make_quad([&](u32 i) { return a.at[i] + b.at[i]; });
}

INLINE Quad quad_at(const float* first) { return *reinterpret_cast<const Quad*>(first); }

// The values of a quantised tensor that share a scale.
enum class Grouping : u32 { None, Rotated, By256, By32 };

// A row-major matrix of f32 or bf16. Every row starts on 16 bytes, and the padding after its end holds zeros.
//
// With a grouping it is quantised. Its stride then counts words, and only quantise.cuh reads and writes it.
struct View {
    void* data;
    size_t rows, cols, stride;
    u32 is_bf16;
    Grouping grouping;

    template <class T = float>
    INLINE T* row(size_t index) const {
        return static_cast<T*>(data) + index * stride;
    }

    INLINE Quad load(size_t index, size_t col) const {
        if (!is_bf16) return quad_at(row(index) + col);
        const uint2 pairs = *reinterpret_cast<const uint2*>(row<Bf16>(index) + col);
        return {{first_of(pairs.x), second_of(pairs.x), first_of(pairs.y), second_of(pairs.y)}};
    }

    INLINE void store(size_t index, size_t col, Quad values) const {
        const Quad v = make_quad([&](u32 i) { return col + i < cols ? canonical(values.at[i]) : 0.0f; });
        if (is_bf16) {
            *reinterpret_cast<uint2*>(row<Bf16>(index) + col) =
                uint2{round_pair(v.at[0], v.at[1]), round_pair(v.at[2], v.at[3])};
        } else {
            *reinterpret_cast<Quad*>(row(index) + col) = v;
        }
    }

    INLINE void store(size_t index, size_t col, float value) const {
        if (is_bf16) {
            row<Bf16>(index)[col] = static_cast<Bf16>(round_pair(value, 0.0f));
        } else {
            row(index)[col] = canonical(value);
        }
    }

    // Adds `values` to what a plain tensor holds.
    INLINE void add(size_t index, size_t col, Quad values) const {
        store(index, col, quad_at(row(index) + col) + values);
    }
};

// Shares the quads of `view` among all the threads of the grid, calling `visit(row, col)` for each.
template <class Visit>
INLINE void for_each_quad(const View& view, Visit visit) {
    const size_t quads = (view.cols + 3) / 4, threads = static_cast<size_t>(gridDim.x) * blockDim.x;
    for (size_t i = static_cast<size_t>(blockIdx.x) * blockDim.x + threadIdx.x; i < view.rows * quads; i += threads) {
        visit(i / quads, i % quads * 4);
    }
}
