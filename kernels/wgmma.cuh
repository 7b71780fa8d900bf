// What the wgmma kernels share: the layouts of their operands in shared memory, and the ring that brings them there.
//
// A block's first warpgroup is its producer, which only copies. The others are consumers, which multiply.

#pragma once

#include "kernel.cuh"
#include "wgmma_ptx.cuh"

constexpr u32 WARPGROUP = 4 * WARP;
constexpr u32 BAND_ROWS = 64;              // The rows of one wgmma.
constexpr u32 SLAB = 64, SLAB_CHUNKS = 8;  // The elements in one swizzled row of 128 bytes.
constexpr u32 SLAB_STEPS = SLAB / 16;

// Tells the compiler that the whole warp has this value, so that it can use the warp's uniform registers.
INLINE u32 uniform(u32 value) { return __shfl_sync(ALL_LANES, value, 0); }

template <class T, u32 COUNT>
INLINE void pin(T (&values)[COUNT]) {
#pragma unroll
    for (T& value : values) pin(value);
}

// Tells wgmma where an operand is. The fields are those of CUTLASS's `GmmaDescriptor`, and count chunks of 16 bytes.
struct Descriptor {
    u32 low, high;

    INLINE Descriptor(const uint4* start, u32 leading, u32 stride, bool swizzled)
        : low(shared_address(start) / 16 % (1 << 14) | leading << 16), high(stride | (swizzled ? 1u << 30 : 0)) {}

    INLINE u64 plus(u32 chunks) const { return static_cast<u64>(high) << 32 | (low + chunks); }
};

// Rows of one slab, swizzled as by `swizzle` and by a bulk copy. They must start on 1,024 bytes.
template <u32 ROWS>
struct SlabRows {
    uint4 chunks[ROWS][SLAB_CHUNKS];

    INLINE Descriptor descriptor() const { return {chunks[0], 1, 8 * SLAB_CHUNKS, true}; }

    // For `wgmma`: the rows from `row` on, at the 16 elements of this step.
    INLINE u64 along(u32 row, u32 step) const { return descriptor().plus(row * SLAB_CHUNKS + 2 * step); }

    // For `wgmma_transposed`: all the elements of the 16 rows of this step.
    INLINE u64 down(u32 step) const { return descriptor().plus(16 * step * SLAB_CHUNKS); }
};

// One slab of packed weights. A chunk of 8 outputs is 128 bytes together, so they need no swizzle.
template <u32 OUTPUTS>
struct SlabPanels {
    uint4 chunks[SLAB_CHUNKS][OUTPUTS];

    INLINE u64 along(u32 step) const { return Descriptor(chunks[0], OUTPUTS, 8, false).plus(2 * step * OUTPUTS); }
};

// For an integer `wgmma`: 32 bytes, at this step, of eight halves of panels that lie `pitch` bytes apart. A half is a
// chunk of each of its 8 outputs, then the next.
INLINE u64 halves_at(const void* first, u32 pitch, u32 step) {
    return Descriptor(static_cast<const uint4*>(first), 8, pitch / 16, false).plus(16 * step);
}

// The barriers of a ring of stages. The producer waits until a stage is empty, and the consumers until it is full.
template <u32 STAGES>
struct StageBarriers {
    u64 full[STAGES], empty[STAGES];

    INLINE void init(u32 fillers, u32 emptiers) {
#pragma unroll 1
        for (u32 stage = 0; stage < STAGES; ++stage) {
            init_barrier(shared_address(full + stage), fillers);
            init_barrier(shared_address(empty + stage), emptiers);
        }
        publish_barriers();
    }
};

// A thread's place in that ring.
template <u32 STAGES>
struct Cursor {
    const StageBarriers<STAGES>& barriers;
    u32 stage = 0, lap = 0;

    INLINE u32 full() const { return shared_address(barriers.full + stage); }
    INLINE u32 empty() const { return shared_address(barriers.empty + stage); }

    INLINE void wait_until_full() const { wait_barrier(full(), lap % 2); }
    // On the first lap it doesn't wait.
    INLINE void wait_until_empty() const { wait_barrier(empty(), (lap + 1) % 2); }

    INLINE void next() {
        if (++stage == STAGES) stage = 0, ++lap;
    }

    INLINE void skip(u32 stages) {
        lap += (stage + stages) / STAGES;
        stage = (stage + stages) % STAGES;
    }
};
