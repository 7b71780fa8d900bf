// The GPUs that the simulator offers, each with its own context and memory.

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#pragma GCC visibility push(hidden)
namespace sim {

// A tensor core adds `block` products at a time, each cut to `fraction_bits` below the largest exponent.
struct TensorCore {
    uint32_t block;
    int32_t fraction_bits, lowest_exponent;
    bool saturates = false;  // Whether a sum that overflows gives the largest finite number. No real one is known to.
};

struct Model {
    const char *setting, *name;
    int major, minor, multiprocessors;
    uint32_t shared_bytes;  // The most that a block can ask for.
    TensorCore tensor_core;
};

// The order of blocks, warps and lanes.
enum class Schedule { Forward, Reverse, Shuffled };

// Each allocation's size, by its start.
using Allocations = std::map<const char*, size_t>;

// Its address is the handle of its context.
struct Gpu {
    const Model& model;
    int ordinal;
    Schedule schedule;
    size_t total_memory, used_memory = 0;
    Allocations memory = {};
};

// Those that CUDA_SIM_GPU lists.
std::vector<Gpu>& gpus();

// The GPU whose work runs now. The memory of every other is out of reach.
const Gpu& running_gpu();
void run_on(const Gpu& gpu);

}  // namespace sim
#pragma GCC visibility pop
