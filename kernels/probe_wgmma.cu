// Each function of wgmma_ptx.cuh alone, and each layout of wgmma.cuh, as probe.cu does for ptx.cuh.

#include "wgmma.cuh"

enum class WgmmaPrimitive : u32 {
    Phases,
    CopiesArrive,
    RowsBox,
    PanelsBox,
    Panels64,
    Panels128,
    Panels256,
    RowsByRows,
    Transposed,
    Multicast,
    Registers,
    Bulk,
    IntegerHalves,
    IntegerRegisters,
};

struct WgmmaProbeArgs {
    TensorMap map;
    const uint4* inputs;  // A first and a second operand, as they are to lie in shared memory.
    uint4* out;
    WgmmaPrimitive primitive;
};

struct WgmmaProbeBase : Kernel {
    static constexpr u32 THREADS = WARPGROUP, CHUNKS = BAND_ROWS * SLAB_CHUNKS;
    using Args = WgmmaProbeArgs;
    struct Shared {
        union {
            SlabRows<BAND_ROWS> rows[2];
            uint4 chunks[5 * CHUNKS];
        };
        StageBarriers<1> barriers;
    };

    static INLINE void give_first_operand(const Args& args, const Shared& shared) {
#pragma unroll 1
        for (u32 i = threadIdx.x; i < CHUNKS; i += THREADS) args.out[blockIdx.x * CHUNKS + i] = shared.chunks[i];
    }
};

// One warpgroup. It gives what a copy left in shared memory, or each thread's accumulators.
struct WgmmaProbe : WgmmaProbeBase {
    // On each lap of a ring of one stage, every thread passes its chunk to the warp before.
    static INLINE void pass_round(Shared& shared) {
        Cursor<1> cursor = {shared.barriers};
        uint4 held = shared.chunks[threadIdx.x];
#pragma unroll 1
        for (; cursor.lap < 3; cursor.next()) {
            cursor.wait_until_empty();
            shared.chunks[threadIdx.x] = held;
            arrive(cursor.full());
            cursor.wait_until_full();
            held = shared.chunks[(threadIdx.x + WARP) % THREADS];
            arrive(cursor.empty());
        }
        cursor.wait_until_empty();
        shared.chunks[threadIdx.x] = held;
    }

    static INLINE void copy(const Args& args, Shared& shared) {
        const u32 to = shared_address(shared.chunks), full = shared_address(shared.barriers.full);
        if (args.primitive == WgmmaPrimitive::CopiesArrive) {
            copy_async(to + 16 * (threadIdx.x ^ WARP), args.inputs + threadIdx.x, true);
            arrive_after_copies(full);
        } else if (threadIdx.x > 0) {
            arrive(full);
        } else {
            arrive_expecting(full, 16 * CHUNKS);
            if (args.primitive == WgmmaPrimitive::RowsBox) copy_box(to, args.map, full, SLAB, 3);
            if (args.primitive == WgmmaPrimitive::PanelsBox) copy_box<1>(to, args.map, full, 0, 1, SLAB_CHUNKS);
            if (args.primitive == WgmmaPrimitive::Bulk) copy_bulk(to, args.inputs + 3, 16 * CHUNKS, full);
        }
        wait_barrier(full, 0);
    }

    static INLINE u32 bits(float sum) { return __float_as_uint(sum); }
    static INLINE u32 bits(int32_t sum) { return sum; }

    // The accumulators start as ones, which the first step must drop if it can.
    template <u32 OCTETS, class Sum = float, class Step>
    static INLINE void multiply(const Args& args, Step start_step) {
        Sum c[OCTETS][4];
#pragma unroll
        for (u32 i = 0; i < 4 * OCTETS; ++i) c[i / 4][i % 4] = 1;
        pin(c);
        fence_products();
#pragma unroll
        for (u32 step = 0; step < SLAB_STEPS; ++step) start_step(c, step);
        commit_products();
        wait_products<0>();
        pin(c);
#pragma unroll
        for (u32 j = 0; j < OCTETS; ++j) {
            args.out[j * THREADS + threadIdx.x] = {bits(c[j][0]), bits(c[j][1]), bits(c[j][2]), bits(c[j][3])};
        }
    }

    template <u32 OUTPUTS>
    static INLINE void multiply_panels(const Args& args, const Shared& shared) {
        const auto& panels = *reinterpret_cast<const SlabPanels<OUTPUTS>*>(shared.chunks + CHUNKS);
        multiply<OUTPUTS / 8>(
            args, [&](auto& c, u32 step) { wgmma(c, shared.rows[0].along(0, step), panels.along(step), step > 0); });
    }

    static INLINE void load_first_operand(uint32_t (&a)[SLAB_STEPS][4], const Shared& shared) {
#pragma unroll
        for (u32 step = 0; step < SLAB_STEPS; ++step) {
            const Swizzled<SLAB_CHUNKS> rows(shared.rows, warp_id() * 16 + lane_id() % 16, lane_id() / 16);
            load_matrices(a[step], rows.plus(0, 2 * step));
        }
        pin(a);
    }

    // The halves are as far apart as those of rotated weights, which is no multiple of 128 bytes.
    static INLINE void multiply_halves(const Args& args, const Shared& shared) {
        multiply<16, int32_t>(args, [&](auto& c, u32 step) {
            wgmma(c, halves_at(shared.chunks + 2 * CHUNKS, 16 * 129, step), shared.rows[0].along(0, step), step > 0);
        });
    }

    static INLINE void multiply_registers(const Args& args, const Shared& shared) {
        uint32_t a[SLAB_STEPS][4];
        load_first_operand(a, shared);
        multiply<8, int32_t>(args, [&](auto& c, u32 step) { wgmma(c, a[step], shared.rows[1].along(0, step)); });
    }

    static INLINE void multiply_transposed(const Args& args, const Shared& shared) {
        uint32_t a[SLAB_STEPS][4];
        load_first_operand(a, shared);
        multiply<8>(args,
                    [&](auto& c, u32 step) { wgmma_transposed(c, a[step], shared.rows[1].down(step), step > 0); });
    }

    static INLINE void run(const Args& args, Shared& shared) {
        if (threadIdx.x == 0) shared.barriers.init(THREADS, THREADS);
#pragma unroll 1
        for (u32 i = threadIdx.x; i < 5 * CHUNKS; i += THREADS) shared.chunks[i] = args.inputs[i];
        fence_proxy();
        __syncthreads();
        switch (args.primitive) {
            case WgmmaPrimitive::Panels64:
                return multiply_panels<64>(args, shared);
            case WgmmaPrimitive::Panels128:
                return multiply_panels<128>(args, shared);
            case WgmmaPrimitive::Panels256:
                return multiply_panels<256>(args, shared);
            case WgmmaPrimitive::RowsByRows:
                return multiply<8>(args, [&](auto& c, u32 step) {
                    wgmma(c, shared.rows[0].along(0, step), shared.rows[1].along(0, step), step > 0);
                });
            case WgmmaPrimitive::Transposed:
                return multiply_transposed(args, shared);
            case WgmmaPrimitive::IntegerHalves:
                return multiply_halves(args, shared);
            case WgmmaPrimitive::IntegerRegisters:
                return multiply_registers(args, shared);
            case WgmmaPrimitive::Phases:
                pass_round(shared);
                break;
            default:
                copy(args, shared);
        }
        give_first_operand(args, shared);
    }
};

// Two blocks each copy half of a box to both, and wait for the other to have read it.
struct ClusterProbe : WgmmaProbeBase {
    static constexpr u32 CLUSTER_BLOCKS = 2;

    static INLINE void run(const Args& args, Shared& shared) {
        const Cursor<1> cursor = {shared.barriers};
        if (threadIdx.x == 0) shared.barriers.init(1, THREADS);
        sync_cluster();
        if (threadIdx.x == 0) {
            arrive_expecting(cursor.full(), 16 * CHUNKS);
            copy_box<CLUSTER_BLOCKS>(shared_address(shared.chunks + blockIdx.x * CHUNKS / 2), args.map, cursor.full(),
                                     0, 1, SLAB_CHUNKS + blockIdx.x * SLAB_CHUNKS / 2);
        }
        cursor.wait_until_full();
        give_first_operand(args, shared);
        arrive_in_block(cursor.empty(), 1 - blockIdx.x);
        wait_barrier(cursor.empty(), 0);
    }
};

// Two warpgroups take registers from a third, and each then swaps chunks between its warps.
struct RegistersProbe : WgmmaProbeBase {
    static constexpr u32 THREADS = 3 * WARPGROUP;

    static INLINE void run(const Args& args, Shared& shared) {
        const u32 warpgroup = uniform(threadIdx.x / WARPGROUP), own = threadIdx.x - WARPGROUP;
        if (warpgroup == 0) return shrink_registers<56>();
        grow_registers<224>();
        shared.chunks[own] = args.inputs[own];
        sync_warpgroup(warpgroup);
        args.out[own] = shared.chunks[own ^ WARP];
    }
};

KERNEL(probe_wgmma, WgmmaProbe)
CLUSTER(probe_wgmma_cluster, ClusterProbe)
KERNEL(probe_wgmma_cluster, ClusterProbe)
KERNEL(probe_wgmma_registers, RegistersProbe)
