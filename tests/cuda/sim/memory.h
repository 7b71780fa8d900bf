// The simulator's memory: fresh bytes are NaN, and each allocation ends at a guard page.

#pragma once

#include <cstddef>
#include <cstdlib>

#pragma GCC visibility push(hidden)
namespace sim {

// A run of these is NaN as f32 and as bf16, and a huge index as an integer.
constexpr unsigned char NAN_BYTE = 0xff;

// The result is aligned to 16 bytes, and no further unless `bytes` is.
char* allocate(size_t bytes);
void release(char* start, size_t bytes);

// Touching an allocation that is out of reach raises SIGSEGV.
void set_reachable(const char* start, size_t bytes, bool is_reachable);

// Like memset, but a long run of zeros or NaNs takes no memory until it is written.
void fill(char* start, unsigned char byte, size_t bytes);

inline const char* setting(const char* variable, const char* otherwise) {
    const char* value = std::getenv(variable);
    return value ? value : otherwise;
}

}  // namespace sim
#pragma GCC visibility pop
