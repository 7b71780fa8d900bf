// The instructions that a warp executes together.
//
// Fragment layouts are written as CUTLASS's tables give them, a stride for each digit of (thread, value), and not as
// the kernels spell them, so that one slip can't be in both.

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "gpus.h"
#include "threads.h"

namespace sim {
namespace {

template <class T>
T& operands(void* const* lanes, uint32_t lane) {
    return *static_cast<T*>(lanes[lane]);
}

// The thread's digits have the bases (4, 8), and the value's (`packed`, 2, 2).
struct Layout {
    uint32_t thread[2], value[3], packed = 2;

    constexpr uint32_t operator()(uint32_t t, uint32_t v) const {
        return t % 4 * thread[0] + t / 4 * thread[1] + v % packed * value[0] + v / packed % 2 * value[1] +
               v / packed / 2 * value[2];
    }
};

// MMA_Traits<SM80_16x8x16_F32BF16BF16F32_TN>. They give m + 16 k, n + 8 k and m + 16 n.
constexpr Layout A = {{32, 1}, {16, 8, 128}}, B = {{16, 1}, {8, 64, 0}}, C = {{32, 1}, {16, 8, 0}};
// MMA_Traits<SM80_16x8x32_S32S8S8S32_TN>, whose C is the same.
constexpr Layout A_BYTES = {{64, 1}, {16, 8, 256}, 4}, B_BYTES = {{32, 1}, {8, 128, 0}, 4};
// The DstLayouts of SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T, in elements of 16 bits. They give column + 8 row, where
// lane r names row r.
constexpr Layout PLAIN = {{2, 8}, {1, 64, 128}}, TRANSPOSED = {{16, 1}, {8, 64, 128}};

template <const Layout& LAYOUT>
void load(void* const* lanes) {
    const uint32_t count = operands<MatrixLoad>(lanes, 0).count;
    uint16_t rows[WARP * 8];
    for (uint32_t lane = 0; lane < 8 * count; ++lane) {
        std::memcpy(rows + 8 * lane, shared_chunk(operands<MatrixLoad>(lanes, lane).row), 16);
    }
    for (uint32_t lane = 0; lane < WARP; ++lane) {
        uint32_t* registers = operands<MatrixLoad>(lanes, lane).registers;
        for (uint32_t i = 0; i < count; ++i)
            registers[i] = rows[LAYOUT(lane, 2 * i)] | rows[LAYOUT(lane, 2 * i + 1)] << 16;
    }
}

// Numbers with the exponents that the tensor core aligns them by. A zero has no say in the alignment.
template <uint32_t COUNT>
struct Terms {
    alignas(64) float raw[COUNT];
    alignas(64) double value[COUNT];
    alignas(64) int32_t exponent[COUNT];

    void set_bf16(uint32_t index, const uint32_t* pairs, uint32_t v) {
        raw[index] = __builtin_bit_cast(float, pairs[v / 2] >> 16 * (v % 2) << 16);
    }

    void analyse() {
        for (uint32_t i = 0; i < COUNT; ++i) {
            const int32_t field = __builtin_bit_cast(uint32_t, raw[i]) >> 23 & 0xff;
            value[i] = raw[i];
            exponent[i] = raw[i] == 0.0f ? -1000 : std::max(field, 1) - 127;
        }
    }
};

double power_of_two(int32_t n) { return __builtin_bit_cast(double, static_cast<uint64_t>(n + 1023) << 52); }

// Rounds toward zero, but 2^128 and above is infinite and zero is +0.
float truncate(double exact) {
    const float nearest = static_cast<float>(exact);
    const bool rounded_up = (std::fabs(nearest) > std::fabs(exact)) & (std::fabs(exact) < 0x1p128);
    return __builtin_bit_cast(float, __builtin_bit_cast(uint32_t, nearest) - rounded_up) + 0.0f;
}

// Adds to one column the block of products that starts at `first`: each term is truncated below the largest exponent,
// and their sum is exact. The loops run along m so that g++ vectorises them.
void multiply_column(TensorCore core, const Terms<256>& a, const Terms<128>& b, Terms<128>& c, uint32_t n,
                     uint32_t first) {
    int32_t largest[16];
    double scale[16], units[16], plain[16];
    for (uint32_t m = 0; m < 16; ++m) largest[m] = std::max(c.exponent[m + 16 * n], core.lowest_exponent);
    for (uint32_t k = first; k < first + core.block; ++k) {
#pragma omp simd
        for (uint32_t m = 0; m < 16; ++m) {
            const int32_t exponent = a.exponent[m + 16 * k] + b.exponent[n + 8 * k];
            largest[m] = exponent > largest[m] ? exponent : largest[m];
        }
    }
    for (uint32_t m = 0; m < 16; ++m) {
        scale[m] = power_of_two(core.fraction_bits - largest[m]);
        plain[m] = c.value[m + 16 * n];
        units[m] = std::trunc(plain[m] * scale[m]);
    }
    for (uint32_t k = first; k < first + core.block; ++k) {
#pragma omp simd
        for (uint32_t m = 0; m < 16; ++m) {
            const double product = a.value[m + 16 * k] * b.value[n + 8 * k];
            plain[m] += product;
            units[m] += std::trunc(product * scale[m]);
        }
    }
    // Finite terms can't overflow a double, so the plain sum is NaN or infinite exactly when the result is.
    for (uint32_t m = 0; m < 16; ++m) {
        double sum = units[m] * power_of_two(largest[m] - core.fraction_bits);
        if (core.saturates) sum = std::clamp<double>(sum, -FLT_MAX, FLT_MAX);
        c.raw[m + 16 * n] = truncate(std::fabs(plain[m]) < INFINITY ? sum : plain[m]);
    }
}

// The four bytes of a register have neighbouring k, so they move together. Sums wrap, as without `.satfinite`.
template <class Byte>
void multiply_bytes(void* const* lanes) {
    static_assert(A_BYTES(0, 1) == 16 && B_BYTES(0, 1) == 8);
    alignas(32) Byte a[16][32];
    alignas(32) int8_t b[8][32];
#pragma GCC unroll 32
    for (uint32_t lane = 0; lane < WARP; ++lane) {
        const IntegerMma& own = operands<IntegerMma>(lanes, lane);
        for (uint32_t i = 0; i < 4; ++i) {
            std::memcpy(&a[A_BYTES(lane, 4 * i) % 16][A_BYTES(lane, 4 * i) / 16], own.a + i, 4);
            if (i < 2) std::memcpy(&b[B_BYTES(lane, 4 * i) % 8][B_BYTES(lane, 4 * i) / 8], own.b + i, 4);
        }
    }
    alignas(32) float columns[32][16];  // No sum here reaches 2^24, so floats hold them exactly.
    alignas(32) float sums[8][16] = {};
    for (uint32_t i = 0; i < 16 * 32; ++i) columns[i % 32][i / 32] = a[i / 32][i % 32];
    for (uint32_t n = 0; n < 8; ++n) {
        for (uint32_t k = 0; k < 32; ++k) {
#pragma omp simd
            for (uint32_t m = 0; m < 16; ++m) sums[n][m] += columns[k][m] * b[n][k];
        }
    }
#pragma GCC unroll 32
    for (uint32_t lane = 0; lane < WARP; ++lane) {
        int32_t* c = operands<IntegerMma>(lanes, lane).c;
        for (uint32_t v = 0; v < 4; ++v)
            c[v] += static_cast<uint32_t>(static_cast<int32_t>(sums[C(lane, v) / 16][C(lane, v) % 16]));
    }
}

}  // namespace

void mma_signed(void* const* lanes) { multiply_bytes<int8_t>(lanes); }
void mma_unsigned(void* const* lanes) { multiply_bytes<uint8_t>(lanes); }

void shuffle(void* const* lanes) {
    for (uint32_t lane = 0; lane < WARP; ++lane) {
        Shuffle& own = operands<Shuffle>(lanes, lane);
        own.taken = operands<Shuffle>(lanes, (lane ^ own.distance) % WARP).given;
    }
}

void ballot(void* const* lanes) {
    uint32_t votes = 0;
    for (uint32_t lane = 0; lane < WARP; ++lane) votes |= operands<uint32_t>(lanes, lane) << lane;
    for (uint32_t lane = 0; lane < WARP; ++lane) operands<uint32_t>(lanes, lane) = votes;
}

void load_matrices(void* const* lanes) { load<PLAIN>(lanes); }
void load_matrices_transposed(void* const* lanes) { load<TRANSPOSED>(lanes); }

void mma(void* const* lanes) {
    const TensorCore core = running_gpu().model.tensor_core;
    Terms<256> a;
    Terms<128> b, c;
    for (uint32_t lane = 0; lane < WARP; ++lane) {
        const Mma& own = operands<Mma>(lanes, lane);
        for (uint32_t v = 0; v < 8; ++v) a.set_bf16(A(lane, v), own.a, v);
        for (uint32_t v = 0; v < 4; ++v) b.set_bf16(B(lane, v), own.b, v), c.raw[C(lane, v)] = own.c[v];
    }
    a.analyse(), b.analyse();
    // Much of a small model's work is padding. Zeros times finite numbers leave an accumulator as it is.
    int32_t largest = 0;
    for (const int32_t exponent : a.exponent) largest = std::max(largest, exponent);
    for (uint32_t first = 0; first < 16; first += core.block) {
        c.analyse();
        for (uint32_t n = 0; n < 8; ++n) {
            bool matters = largest > 127;
            for (uint32_t k = first; k < first + core.block; ++k) matters |= b.raw[n + 8 * k] != 0.0f;
            if (matters) multiply_column(core, a, b, c, n, first);
        }
    }
    for (uint32_t lane = 0; lane < WARP; ++lane) {
        for (uint32_t v = 0; v < 4; ++v) operands<Mma>(lanes, lane).c[v] = c.raw[C(lane, v)] + 0.0f;
    }
}

}  // namespace sim
