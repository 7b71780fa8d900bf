// RMSNorm and LayerNorm, with the rounding or the quantising that a matmul's input needs.
//
// A block takes a row. Its first pass brings the row into the cache, so memory is read once and written once.

#include "quantise.cuh"
#include "reduce.cuh"

template <bool CENTRED>
struct Norm : Kernel {
    static constexpr u32 BLOCKS = 2, IN_FLIGHT = THREADS / WARP * CHUNK * 4;
    using Shared = Reducer;
    struct Args {
        View x, out;
        const float *gain, *bias;
        float epsilon;
    };

    // In decode the gains come from main memory, which takes as long as the rest of the kernel.
    static INLINE void warm_up(const Args& args) {
        constexpr u32 LINE = 32;
        if (threadIdx.x * LINE < args.x.cols) prefetch(args.gain + threadIdx.x * LINE);
    }

    static INLINE void run(const Args& args, Reducer& reducer) {
        constexpr u32 AT_ONCE = 4;
        const size_t cols = args.x.cols, sweep = 4 * blockDim.x;
        const float* x = args.x.row(blockIdx.x);
        const float count = static_cast<float>(cols);
        warm_up(args);

        float mean = 0.0f;
        if (CENTRED) mean = __fdiv_rn(reducer.sum(x, cols, [](float lane, float v) { return lane + v; }), count);
        const auto centre = [=](float v) { return CENTRED ? v - mean : v; };
        const float squares =
            reducer.sum(x, cols, [=](float lane, float v) { return __fmaf_rn(centre(v), centre(v), lane); });
        const float scale = inverse_rms(squares, count, args.epsilon);

        const auto normalised = [&](size_t col) {
            const Quad v = quad_at(x + col), gain = quad_at(args.gain + col);
            const Quad bias = CENTRED ? quad_at(args.bias + col) : Quad{};
            return make_quad([&](u32 i) {
                const float scaled = centre(v.at[i]) * scale;
                return CENTRED ? __fmaf_rn(scaled, gain.at[i], bias.at[i]) : scaled * gain.at[i];
            });
        };

        if (args.out.grouping != Grouping::None) {
            for (u32 segment = warp_id(); segment < segments_of(cols); segment += blockDim.x / WARP) {
                store_segment(args.out, blockIdx.x, segment, normalised);
            }
            return;
        }
        for (size_t first = 4 * threadIdx.x; first < cols; first += AT_ONCE * sweep) {
            Quad results[AT_ONCE];
#pragma unroll
            for (u32 j = 0; j < AT_ONCE; ++j)
                results[j] = normalised(first + j * sweep < cols ? first + j * sweep : first);
#pragma unroll
            for (u32 j = 0; j < AT_ONCE; ++j) {
                if (first + j * sweep < cols) args.out.store(blockIdx.x, first + j * sweep, results[j]);
            }
        }
    }
};

KERNEL(rms_norm, Norm<false>)
KERNEL(layer_norm, Norm<true>)
