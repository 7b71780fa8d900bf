// Programmatic dependent launch: a kernel that starts before the one ahead of it has finished.

#pragma once

#include "threads.h"

#pragma GCC visibility push(hidden)
namespace sim {

// The running kernel's second parameter.
extern uint32_t is_early;
// Whether threads run only as far as their wait, where they call `end_rehearsal`.
extern bool is_rehearsal;
[[noreturn]] void end_rehearsal();

// Runs every thread as far as its wait, with the allocations out of reach, since any of them may be in use by the
// kernel ahead. A thread that touches one is a fault, and so is one that ends without waiting.
void rehearse(const Launch& launch, const void* args);

}  // namespace sim
#pragma GCC visibility pop
