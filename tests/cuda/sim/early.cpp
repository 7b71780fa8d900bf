#include "early.h"

#include <setjmp.h>
#include <signal.h>

#include "gpus.h"
#include "memory.h"

namespace sim {

uint32_t is_early;
bool is_rehearsal;

namespace {

const char* rehearsed;
jmp_buf at_wait;

void set_all_reachable(bool is_reachable) {
    for (const auto& [start, bytes] : running_gpu().memory) set_reachable(start, bytes, is_reachable);
}

void run_to_wait(const Launch& launch, const void* args) {
    if (_setjmp(at_wait) != 0) return;
    launch.kernel(args);
    fault("%s was launched early, but ends without waiting for the kernel ahead of it", launch.name);
}

}  // namespace

void end_rehearsal() { _longjmp(at_wait, 1); }

void rehearse(const Launch& launch, const void* args) {
    struct sigaction on_touch = {}, before;
    on_touch.sa_handler = [](int) { fault("%s touches memory before it waits for the kernel ahead of it", rehearsed); };
    sigaction(SIGSEGV, &on_touch, &before);
    set_all_reachable(false);
    rehearsed = launch.name;
    is_rehearsal = true;
    place.threads.x = launch.threads;
    place.blocks.x = launch.blocks;
    for (place.block.x = 0; place.block.x < launch.blocks; ++place.block.x) {
        for (place.thread.x = 0; place.thread.x < launch.threads; ++place.thread.x) run_to_wait(launch, args);
    }
    is_rehearsal = false;
    set_all_reachable(true);
    sigaction(SIGSEGV, &before, nullptr);
}

}  // namespace sim
