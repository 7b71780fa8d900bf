// The inline PTX that only sm_90a has: barriers in shared memory, bulk copies, clusters and wgmma. The simulator
// replaces this header as it does ptx.cuh, and probe_wgmma.cu checks each function on a GPU.
//
// Spellings and operand orders follow CUTLASS's barrier.h, copy_sm90_tma.hpp and mma_sm90_gmma.hpp. Addresses are those
// of `shared_address`.

#ifndef SAMEBITS_WGMMA_PTX_CUH
#define SAMEBITS_WGMMA_PTX_CUH

#include <cstdint>

// Goes before a `KERNEL` whose blocks run in clusters.
#define CLUSTER(name, Kernel) \
    ENTRY(name, Kernel::Args, Kernel::THREADS, Kernel::BLOCKS) __cluster_dims__(Kernel::CLUSTER_BLOCKS, 1, 1);

// The driver's description of a tensor in global memory, and of the box that one bulk copy takes from it.
struct alignas(64) TensorMap {
    uint64_t opaque[16];
};

// A barrier's phase ends when it has had `arrivals` arrivals, and all the bytes that they announced.
__device__ inline void init_barrier(uint32_t barrier, uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Lets bulk copies and other blocks use the barriers that this thread has initialised, once they have synchronised.
__device__ inline void publish_barriers() {
    asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
}

__device__ inline void arrive(uint32_t barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Arrives at the same barrier of the cluster's block `rank`.
__device__ inline void arrive_in_block(uint32_t barrier, uint32_t rank) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; "
        "mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(barrier),
        "r"(rank)
        : "memory");
}

// Arrives, and announces bytes that bulk copies will bring.
__device__ inline void arrive_expecting(uint32_t barrier, uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Arrives once this thread's `copy_async`s so far have landed.
__device__ inline void arrive_after_copies(uint32_t barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// Waits while the barrier's phase, counted from 0, has this parity.
__device__ inline void wait_barrier(uint32_t barrier, uint32_t parity) {
    asm volatile(
        "{ .reg .pred ended; again: mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1; @!ended bra again; }" ::
            "r"(barrier),
        "r"(parity)
        : "memory");
}

// Starts copying whole chunks of 16 bytes, and counts them on `barrier`.
__device__ inline void copy_bulk(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
                 "l"(__cvta_generic_to_global(from)), "r"(bytes), "r"(barrier)
                 : "memory");
}

// Starts copying the box whose first element is at (x, y), and counts its bytes on `barrier`. What lies outside the
// tensor arrives as zeros, and counts too.
__device__ inline void copy_box(uint32_t to, const TensorMap& map, uint32_t barrier, int32_t x, int32_t y) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4}], [%2];" ::"r"(
            to),
        "l"(&map), "r"(barrier), "r"(x), "r"(y)
        : "memory");
}

// The same in three dimensions, to the same place and barrier in each of a cluster's BLOCKS blocks.
template <uint32_t BLOCKS>
__device__ inline void copy_box(uint32_t to, const TensorMap& map, uint32_t barrier, int32_t x, int32_t y, int32_t z) {
    if constexpr (BLOCKS == 1) {
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
            "[%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to),
            "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z)
            : "memory");
    } else {
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
            "[%0], [%1, {%3, %4, %5}], [%2], %6;" ::"r"(to),
            "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z), "h"(static_cast<uint16_t>((1 << BLOCKS) - 1))
            : "memory");
    }
}

// Must come between a store or a `copy_async` to shared memory and a wgmma that reads it. The whole warp calls it.
__device__ inline void fence_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// `__syncthreads` for a whole cluster.
__device__ inline void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

// `__syncthreads` for one warpgroup, which must not be the first: that number's barrier is the whole block's.
__device__ inline void sync_warpgroup(uint32_t warpgroup) {
    asm volatile("bar.sync %0, 128;" ::"r"(warpgroup) : "memory");
}

// A warpgroup gives registers back to its block, down to COUNT for each thread, or waits to take them.
template <uint32_t COUNT>
__device__ inline void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <uint32_t COUNT>
__device__ inline void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Must come between any other use of a wgmma's registers and the wgmma.
__device__ inline void fence_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Makes a group of the wgmmas that this warp has started since the last group.
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all but this warp's latest PENDING groups.
template <int PENDING>
__device__ inline void wait_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// The compiler doesn't know that fences and waits concern registers. This keeps it from moving their uses across one.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void pin(int32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

// The accumulators as an instruction names them, and as the operands of its `asm`.
#define NAMES_5(tens, a, b, c, d, e) ", %" #tens #a ", %" #tens #b ", %" #tens #c ", %" #tens #d ", %" #tens #e
#define NAMES_10(tens) NAMES_5(tens, 0, 1, 2, 3, 4) NAMES_5(tens, 5, 6, 7, 8, 9)
#define NAMES_30 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9" NAMES_10(1) NAMES_10(2)
#define NAMES_60 NAMES_30 NAMES_10(3) NAMES_10(4) NAMES_10(5)
#define NAMES_120 NAMES_60 NAMES_10(6) NAMES_10(7) NAMES_10(8) NAMES_10(9) NAMES_10(10) NAMES_10(11)
#define OCTET(as, j) as(c[j][0]), as(c[j][1]), as(c[j][2]), as(c[j][3])
#define OCTETS_4(as, j) OCTET(as, j), OCTET(as, j + 1), OCTET(as, j + 2), OCTET(as, j + 3)
#define OCTETS_8(as, j) OCTETS_4(as, j), OCTETS_4(as, j + 4)

// Starts c[m][n] = the sum of a[m][k] b[n][k], plus c[m][n] if `adds`, for 64 m, 8 OCTETS n and 16 k. The four warps of
// a warpgroup call it together. Each has 16 m, and c[j] is laid out as `mma`'s c for the n from 8j.
//
// `a` and `b` describe shared memory, in which 8 k lie together.
template <uint32_t OCTETS>
__device__ inline void wgmma(float (&c)[OCTETS][4], uint64_t a, uint64_t b, bool adds) {
    if constexpr (OCTETS == 8) {
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NAMES_30
            ", %30, %31}, %32, %33, p, 1, 1, 0, 0; }"
            : OCTETS_8("+f", 0)
            : "l"(a), "l"(b), "r"(adds ? 1 : 0));
    } else if constexpr (OCTETS == 16) {
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" NAMES_60
            ", %60, %61, %62, %63}, %64, %65, p, 1, 1, 0, 0; }"
            : OCTETS_8("+f", 0), OCTETS_8("+f", 8)
            : "l"(a), "l"(b), "r"(adds ? 1 : 0));
    } else {
        static_assert(OCTETS == 32, "there are three widths");
        asm volatile(
            "{ .reg .pred p; setp.ne.u32 p, %130, 0; wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" NAMES_120
            ", %120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, p, 1, 1, 0, 0; }"
            : OCTETS_8("+f", 0), OCTETS_8("+f", 8), OCTETS_8("+f", 16), OCTETS_8("+f", 24)
            : "l"(a), "l"(b), "r"(adds ? 1 : 0));
    }
}

// The same, but `a` is in registers, laid out as `mma`'s, and in `b` 8 n lie together.
__device__ inline void wgmma_transposed(float (&c)[8][4], const uint32_t (&a)[4], uint64_t b, bool adds) {
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" NAMES_30
        ", %30, %31}, {%32, %33, %34, %35}, %36, p, 1, 1, 1; }"
        : OCTETS_8("+f", 0)
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds ? 1 : 0));
}

// `wgmma` for signed bytes, 128 n and 32 k, of which 16 lie together. Its sums are exact.
__device__ inline void wgmma(int32_t (&c)[16][4], uint64_t a, uint64_t b, bool adds) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %66, 0; wgmma.mma_async.sync.aligned.m64n128k32.s32.s8.s8 {" NAMES_60
                 ", %60, %61, %62, %63}, %64, %65, p; }"
                 : OCTETS_8("+r", 0), OCTETS_8("+r", 8)
                 : "l"(a), "l"(b), "r"(adds ? 1 : 0));
}

// The same for 64 n, with `a` in registers, laid out as `mma`'s. It always adds.
__device__ inline void wgmma(int32_t (&c)[8][4], const uint32_t (&a)[4], uint64_t b) {
    asm volatile("{ .reg .pred p; setp.eq.u32 p, 0, 0; wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8 {" NAMES_30
                 ", %30, %31}, {%32, %33, %34, %35}, %36, p; }"
                 : OCTETS_8("+r", 0)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

#undef NAMES_5
#undef NAMES_10
#undef NAMES_30
#undef NAMES_60
#undef NAMES_120
#undef OCTET
#undef OCTETS_4
#undef OCTETS_8

#endif
