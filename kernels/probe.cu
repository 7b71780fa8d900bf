// Each function of ptx.cuh alone, so that a wrong belief about an instruction shows up by name on real hardware.

#include "kernel.cuh"

enum class Primitive : u32 {
    LoadOnce,
    CopyAsync,
    TwoMatrices,
    FourMatrices,
    Transposed,
    Mma,
    PackBf16,
    Signed,
    Unsigned,
    WidenF16
};

// One warp. Each lane takes 16 bytes from each of three inputs, and gives 16.
struct Probe : Kernel {
    static constexpr u32 THREADS = WARP;
    struct Args {
        const uint4* inputs;
        uint4* out;
        Primitive primitive;
    };
    struct Shared {
        uint4 rows[WARP];
    };

    // Of every four lanes one asks for zeros and one for nothing. Each returns what its neighbour's row then holds.
    static INLINE uint4 copy(const Args& args, Shared& shared) {
        const u32 lane = lane_id();
        copy_async(shared_address(&shared.rows[lane]), args.inputs + WARP + lane, lane % 4 != 1, lane % 4 != 2);
        commit_copies();
        commit_copies();
        wait_copies<1>();
        __syncthreads();
        return shared.rows[lane_id() ^ 1];
    }

    static INLINE uint4 apply(const Args& args, Shared& shared) {
        const u32 lane = lane_id();
        const uint4 a = args.inputs[lane], b = args.inputs[WARP + lane], c = args.inputs[2 * WARP + lane];
        float sums[4] = {__uint_as_float(c.x), __uint_as_float(c.y), __uint_as_float(c.z), __uint_as_float(c.w)};
        int32_t exact[4] = {int32_t(c.x), int32_t(c.y), int32_t(c.z), int32_t(c.w)};
        uint32_t two[2], four[4] = {a.x, a.y, a.z, a.w};
        shared.rows[lane] = a;
        __syncthreads();
        switch (args.primitive) {
            case Primitive::LoadOnce:
                prefetch(args.inputs + WARP + lane);
                return load_once(args.inputs + WARP + lane);
            case Primitive::CopyAsync:
                return copy(args, shared);
            case Primitive::TwoMatrices:
                load_matrices(two, shared_address(&shared.rows[lane]));
                return {two[0], two[1], 0, 0};
            case Primitive::FourMatrices:
                load_matrices(four, shared_address(&shared.rows[lane]));
                break;
            case Primitive::Transposed:
                load_matrices_transposed(four, shared_address(&shared.rows[lane]));
                break;
            case Primitive::Mma:
                mma(sums, four, b.x, b.y);
                return {__float_as_uint(sums[0]), __float_as_uint(sums[1]), __float_as_uint(sums[2]),
                        __float_as_uint(sums[3])};
            case Primitive::PackBf16:
                return {pack_bf16(sums[0], sums[1]), pack_bf16(sums[2], sums[3]), 0, 0};
            case Primitive::WidenF16:
                for (uint32_t& word : four) word = __float_as_uint(widen_f16(word));
                break;
            case Primitive::Signed:
            case Primitive::Unsigned:
                if (args.primitive == Primitive::Signed) mma(exact, four, b.x, b.y);
                if (args.primitive == Primitive::Unsigned) mma_unsigned(exact, four, b.x, b.y);
                return {u32(exact[0]), u32(exact[1]), u32(exact[2]), u32(exact[3])};
        }
        return {four[0], four[1], four[2], four[3]};
    }

    static INLINE void run(const Args& args, Shared& shared) { args.out[lane_id()] = apply(args, shared); }
};

KERNEL(probe, Probe)
