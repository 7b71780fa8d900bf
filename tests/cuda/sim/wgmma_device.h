// What kernels/wgmma_ptx.cuh gives a kernel, for g++.

#pragma once

#define SAMEBITS_WGMMA_PTX_CUH

#include "sm90.h"
#include "threads.h"

#define CLUSTER(name, Kernel) \
    static const bool name##_is_clustered = sim::declare_cluster(#name, Kernel::CLUSTER_BLOCKS);

struct alignas(64) TensorMap {
    uint64_t opaque[16];
};

using sim::arrive_after_copies, sim::init_barrier, sim::publish_barriers, sim::wait_barrier;

inline void arrive(uint32_t barrier) { sim::arrive(barrier, sim::place.rank, 0); }
inline void arrive_in_block(uint32_t barrier, uint32_t rank) { sim::arrive(barrier, rank, 0); }
inline void arrive_expecting(uint32_t barrier, uint32_t bytes) { sim::arrive(barrier, sim::place.rank, bytes); }

using sim::copy_bulk;

inline void copy_box(uint32_t to, const TensorMap& map, uint32_t barrier, int32_t x, int32_t y) {
    const int32_t corner[] = {x, y, 0};
    sim::copy_box(to, &map, barrier, 2, corner, 0);
}

template <uint32_t BLOCKS>
void copy_box(uint32_t to, const TensorMap& map, uint32_t barrier, int32_t x, int32_t y, int32_t z) {
    const int32_t corner[] = {x, y, z};
    sim::copy_box(to, &map, barrier, 3, corner, BLOCKS == 1 ? 0 : BLOCKS);
}

inline void fence_proxy() { sim::collective(~0u, sim::fence_proxy, nullptr); }
inline void sync_cluster() { sim::sync_threads(0, sim::cluster_blocks() * blockDim.x); }
inline void sync_warpgroup(uint32_t warpgroup) {
    sim::sync_threads(sim::place.rank * blockDim.x + 128 * warpgroup, 128);
}

template <uint32_t COUNT>
void shrink_registers() {
    sim::set_registers(COUNT, false);
}

template <uint32_t COUNT>
void grow_registers() {
    sim::set_registers(COUNT, true);
}

inline void fence_products() { sim::collective(~0u, sim::fence_products, nullptr); }
inline void commit_products() { sim::collective(~0u, sim::commit_products, nullptr); }

template <int PENDING>
void wait_products() {
    uint32_t pending = PENDING;
    sim::collective(~0u, sim::wait_products, &pending);
}

inline void pin(float&) {}
inline void pin(uint32_t&) {}
inline void pin(int32_t&) {}

template <uint32_t OCTETS>
void wgmma(float (&c)[OCTETS][4], uint64_t a, uint64_t b, bool adds) {
    sim::Wgmma lane = {c[0], OCTETS, nullptr, a, b, false, adds};
    sim::collective(~0u, sim::wgmma, &lane);
}

inline void wgmma_transposed(float (&c)[8][4], const uint32_t (&a)[4], uint64_t b, bool adds) {
    sim::Wgmma lane = {c[0], 8, a, 0, b, true, adds};
    sim::collective(~0u, sim::wgmma, &lane);
}

inline void wgmma(int32_t (&c)[16][4], uint64_t a, uint64_t b, bool adds) {
    sim::Wgmma lane = {reinterpret_cast<float*>(c), 16, nullptr, a, b, false, adds, true};
    sim::collective(~0u, sim::wgmma, &lane);
}

inline void wgmma(int32_t (&c)[8][4], const uint32_t (&a)[4], uint64_t b) {
    sim::Wgmma lane = {reinterpret_cast<float*>(c), 8, a, 0, b, false, true, true};
    sim::collective(~0u, sim::wgmma, &lane);
}
