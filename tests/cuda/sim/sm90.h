// The simulator's side of the instructions that only sm_90a has.

#pragma once

#include <cstdint>

#pragma GCC visibility push(hidden)
namespace sim {

// barriers.cpp. A barrier is named by its address, in the running block unless a rank in its cluster is given.
void init_barrier(uint32_t barrier, uint32_t arrivals);
void publish_barriers();
void arrive(uint32_t barrier, uint32_t rank, uint32_t bytes);
void arrive_after_copies(uint32_t barrier);
void wait_barrier(uint32_t barrier, uint32_t parity);
void sync_threads(uint32_t first, uint32_t count);
void set_registers(uint32_t count, bool grows);

// bulk.cpp. The copy goes to each of the cluster's first `blocks` blocks, or with 0 to the running block.
void copy_box(uint32_t to, const void* map, uint32_t barrier, uint32_t dimensions, const int32_t* corner,
              uint32_t blocks);
void copy_bulk(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier);
void fence_proxy(void* const* lanes);

// wgmma.cpp. Each is a collective of one warp, which computes its 16 rows alone.
struct Wgmma {
    float* c;
    uint32_t octets;
    const uint32_t* a_registers;  // Null if `a` describes it.
    uint64_t a, b;
    bool transposed, adds;
    bool is_integer = false;  // Then `c` holds the bits of integers.
};
void wgmma(void* const* lanes);
void fence_products(void* const* lanes);
void commit_products(void* const* lanes);
void wait_products(void* const* lanes);

}  // namespace sim
#pragma GCC visibility pop
