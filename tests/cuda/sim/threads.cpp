// Runs a kernel: blocks one at a time, each thread a fiber that runs until it has to wait for others.
//
// A warp runs as far as it can before the next one starts, so a missing barrier reads stale or NaN memory under at
// least one of the schedules.

#include "threads.h"

#include <signal.h>
#include <unistd.h>

#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <string_view>
#include <tuple>
#include <vector>

#include "memory.h"

// Saves the registers that a call must preserve, and resumes the fiber whose stack is `to`.
extern "C" __attribute__((visibility("hidden"))) void switch_stacks(void** from, void* to);
asm(R"(
    .text
    .type switch_stacks, @function
switch_stacks:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

namespace sim {

Place place;

namespace {

// The odd size keeps the tops of the stacks in different cache sets.
constexpr size_t STACK_BYTES = 64 * 1024 + 576;
constexpr size_t MAX_SHARED_BYTES = 228 * 1024;

struct Copy {
    void* to;
    const void* from;
    uint32_t group;
};

struct Thread {
    void* stack;
    std::vector<Copy> copies;
    uint32_t groups;
};

struct Warp {
    uint32_t arrived;
    Collective instruction;
    void* operands[WARP];
};

const Launch* launch;
const void* arguments;
void* host_stack;
Thread threads[MAX_THREADS];
Warp warps[MAX_THREADS / WARP];
uint32_t live, at_barrier;

// Threads that can run; the last goes next. `order` holds the block's threads warp by warp, in the same sense.
uint32_t ready[MAX_THREADS], ready_count;
uint32_t order[MAX_THREADS], first_in_order[MAX_THREADS / WARP];

// Puts 0 to count - 1 in the order in which they are to run, the first last.
void arrange(uint32_t* numbers, uint32_t count) {
    static const std::string_view schedule = setting("CUDA_SIM_SCHEDULE", "forward");
    static std::minstd_rand random;
    std::iota(numbers, numbers + count, 0);
    if (schedule == "forward") {
        std::reverse(numbers, numbers + count);
    } else if (schedule == "shuffled") {
        std::shuffle(numbers, numbers + count, random);
    } else if (schedule != "reverse") {
        fault("CUDA_SIM_SCHEDULE must be forward, reverse or shuffled");
    }
}

void arrange_threads() {
    uint32_t warp_order[MAX_THREADS / WARP];
    arrange(warp_order, launch->threads / WARP);
    for (uint32_t i = 0; i < launch->threads / WARP; ++i) {
        first_in_order[warp_order[i]] = i * WARP;
        arrange(order + i * WARP, WARP);
        for (uint32_t lane = 0; lane < WARP; ++lane) order[i * WARP + lane] += warp_order[i] * WARP;
    }
}

void run_next(void** own_stack) {
    if (ready_count == 0) {
        if (live > 0) fault("deadlock: %u threads wait at a barrier, %u for their warp", at_barrier, live - at_barrier);
        return switch_stacks(own_stack, host_stack);
    }
    place.thread.x = ready[--ready_count];
    void* const* next = &threads[place.thread.x].stack;
    if (next != own_stack) switch_stacks(own_stack, *next);
}

[[noreturn]] void thread_main() {
    launch->kernel(arguments);
    Thread& thread = threads[place.thread.x];
    if (!thread.copies.empty()) fault("the thread ends without waiting for an asynchronous copy");
    --live;
    run_next(&thread.stack);
    __builtin_unreachable();
}

void run_block() {
    static char* const stacks = allocate(MAX_THREADS * STACK_BYTES);
    std::memset(place.shared, NAN_BYTE, launch->shared_bytes);
    for (uint32_t i = 0; i < launch->threads; ++i) {
        // Six registers for `switch_stacks` to pop, its return address, and the alignment that a call leaves.
        void** frame = reinterpret_cast<void**>(stacks + (i + 1) * STACK_BYTES) - 8;
        frame[6] = reinterpret_cast<void*>(thread_main);
        threads[i].stack = frame;
        threads[i].groups = 0;
    }
    live = ready_count = launch->threads;
    std::copy_n(order, live, ready);
    run_next(&host_stack);
}

struct sigaction host_handlers[NSIG];

void on_signal(int signal, siginfo_t* info, void*) {
    if (!launch) {
        sigaction(signal, &host_handlers[signal], nullptr);
    } else if (signal == SIGILL) {
        fault("misaligned access");
    } else {
        fault("access outside any allocation, at %p", info->si_addr);
    }
}

// A guard page raises SIGSEGV, and g++'s alignment check SIGILL.
bool catch_signals() {
    struct sigaction action = {};
    action.sa_sigaction = on_signal;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (int signal : {SIGSEGV, SIGILL}) sigaction(signal, &action, &host_handlers[signal]);
    return true;
}

}  // namespace

// This may run on a small signal stack, which printing to stderr would overflow.
void fault(const char* format, ...) {
    static char where[200], what[400], line[sizeof where + sizeof what + 16];
    if (launch)
        std::snprintf(where, sizeof where, "%s, block %u, thread %u: ", launch->name, place.block.x, place.thread.x);
    va_list values;
    va_start(values, format);
    std::vsnprintf(what, sizeof what, format, values);
    va_end(values);
    std::ignore = write(STDERR_FILENO, line, std::snprintf(line, sizeof line, "cuda-sim: %s%s\n", where, what));
    _exit(70);
}

void run(const Launch& next, const void* args) {
    [[maybe_unused]] static const bool catching = catch_signals();
    static char* const shared_end = allocate(MAX_SHARED_BYTES) + MAX_SHARED_BYTES;
    launch = &next;
    arguments = args;
    place = {{0}, {0}, {next.threads}, {next.blocks}, shared_end - (next.shared_bytes + 15) / 16 * 16};
    std::vector<uint32_t> blocks(next.blocks);
    arrange(blocks.data(), next.blocks);
    arrange_threads();
    for (; !blocks.empty(); blocks.pop_back()) {
        place.block.x = blocks.back();
        run_block();
    }
    launch = nullptr;
}

// Hardware lets threads that have ended skip a barrier. No kernel here means to rely on that, so it is a deadlock.
void barrier() {
    if (++at_barrier == launch->threads) {
        at_barrier = 0;
        ready_count = launch->threads;
        std::copy_n(order, ready_count, ready);
    }
    run_next(&threads[place.thread.x].stack);
}

void collective(uint32_t mask, Collective instruction, void* operands) {
    const uint32_t self = place.thread.x;
    Warp& warp = warps[self / WARP];
    if (mask != ~0u) fault("only whole warps are simulated, not the mask %#x", mask);
    if (warp.arrived > 0 && warp.instruction != instruction) fault("the lanes of a warp diverge");
    warp.instruction = instruction;
    warp.operands[self % WARP] = operands;
    if (++warp.arrived == WARP) {
        warp.arrived = 0;
        instruction(warp.operands);
        std::copy_n(order + first_in_order[self / WARP], WARP, ready + ready_count);
        ready_count += WARP;
    }
    run_next(&threads[self].stack);
}

void* shared_chunk(uint32_t address) {
    if (address >= launch->shared_bytes) fault("access outside shared memory");
    if (address % 16 != 0) fault("misaligned access");
    return static_cast<char*>(place.shared) + address;
}

// The destination holds NaN from the start of a copy until its wait, so that reading it too early and refilling it
// too early both show.
void start_copy(uint32_t address, const void* from) {
    void* to = shared_chunk(address);
    if (reinterpret_cast<uintptr_t>(from) % 16 != 0) fault("misaligned access");
    std::memset(to, NAN_BYTE, 16);
    Thread& thread = threads[place.thread.x];
    thread.copies.push_back({to, from, thread.groups});
}

void commit_copies() { ++threads[place.thread.x].groups; }

void wait_copies(uint32_t pending) {
    static const char zeros[16] = {};
    Thread& thread = threads[place.thread.x];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->group + pending < thread.groups; ++copy) {
        std::memcpy(copy->to, copy->from ? copy->from : zeros, 16);
    }
    thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace sim
