// The simulator's threads: what a kernel calls, and how the driver runs one.

#pragma once

#include <cstdint>

#pragma GCC visibility push(hidden)
namespace sim {

constexpr uint32_t WARP = 32;
constexpr uint32_t MAX_THREADS = 1024;
constexpr uint32_t MAX_CLUSTER_BLOCKS = 2;

// Prints what went wrong, with the kernel and thread if one is running, and ends the process with status 70.
[[noreturn]] __attribute__((format(printf, 1, 2))) void fault(const char* format, ...);

// Grids and blocks have one dimension.
struct Index {
    uint32_t x;
};

// The running thread.
extern struct Place {
    Index thread, block, threads, blocks;
    void* shared;
    uint32_t rank;  // Of its block, in the cluster.
} place;

struct Launch {
    const char* name;
    void (*kernel)(const void* args);
    uint32_t blocks, threads, shared_bytes;
};

void run(const Launch& launch, const void* args);

// Makes a kernel's blocks run in clusters. Those of any other kernel are each a cluster of one.
bool declare_cluster(const char* kernel, uint32_t blocks);
uint32_t cluster_blocks();
bool has_ended(uint32_t rank);
// Checks that the cluster left no work of sm_90a's instructions unfinished, and forgets their state.
void end_cluster();

char* shared_of(uint32_t rank);
uint32_t shared_bytes();

void barrier();

// Waking runs the threads that sleep on `event` before the caller goes on, so that waking them too early shows.
void sleep_on(const void* event);
void wake(const void* event);

// An instruction that a whole warp executes together. It gets each lane's operands.
using Collective = void (*)(void* const* lanes);
void collective(uint32_t mask, Collective instruction, void* operands);

// A null source gives zeros.
void start_copy(uint32_t to, const void* from);
void commit_copies();
void wait_copies(uint32_t pending);

// The 16 bytes at `address` in the block's shared memory. It faults unless they are aligned and inside.
void* shared_chunk(uint32_t address);

struct Shuffle {
    uint64_t given, taken;
    uint32_t distance;
};
struct MatrixLoad {
    uint32_t row;
    uint32_t* registers;
    uint32_t count;
};
template <class Sum>
struct MmaOf {
    Sum* c;
    const uint32_t* a;
    uint32_t b[2];
};
using Mma = MmaOf<float>;
using IntegerMma = MmaOf<int32_t>;

void shuffle(void* const* lanes);
void ballot(void* const* lanes);
void load_matrices(void* const* lanes);
void load_matrices_transposed(void* const* lanes);
void mma(void* const* lanes);
void mma_signed(void* const* lanes);
void mma_unsigned(void* const* lanes);

}  // namespace sim
#pragma GCC visibility pop
