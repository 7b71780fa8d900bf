// Runs a kernel: clusters of blocks one at a time, each thread a fiber that runs until it has to wait for others.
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
#include <map>
#include <numeric>
#include <random>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include "cluster.h"
#include "gpus.h"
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

    void land() const {
        static const char zeros[16] = {};
        std::memcpy(to, from ? from : zeros, 16);
    }
};

struct Thread {
    void* stack;
    Place place;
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
// Threads are numbered through the cluster.
Thread threads[MAX_THREADS];
Warp warps[MAX_THREADS / WARP];
uint32_t running, blocks_in_cluster;
uint32_t live[MAX_CLUSTER_BLOCKS], at_barrier[MAX_CLUSTER_BLOCKS];
std::map<const void*, std::vector<uint32_t>> sleepers;

// Threads that can run; the last goes next. `order` holds the cluster's threads warp by warp, in the same sense.
uint32_t ready[MAX_THREADS], ready_count;
uint32_t order[MAX_THREADS], first_in_order[MAX_THREADS / WARP];

std::map<std::string_view, uint32_t>& clustered_kernels() {
    static std::map<std::string_view, uint32_t> kernels;
    return kernels;
}

uint32_t cluster_threads() { return blocks_in_cluster * launch->threads; }

// Puts 0 to count - 1 in the order in which they are to run, the first last.
void arrange(uint32_t* numbers, uint32_t count) {
    static std::minstd_rand random;
    std::iota(numbers, numbers + count, 0);
    if (running_gpu().schedule == Schedule::Forward) std::reverse(numbers, numbers + count);
    if (running_gpu().schedule == Schedule::Shuffled) std::shuffle(numbers, numbers + count, random);
}

void arrange_threads() {
    uint32_t warp_order[MAX_THREADS / WARP];
    arrange(warp_order, cluster_threads() / WARP);
    for (uint32_t i = 0; i < cluster_threads() / WARP; ++i) {
        first_in_order[warp_order[i]] = i * WARP;
        arrange(order + i * WARP, WARP);
        for (uint32_t lane = 0; lane < WARP; ++lane) order[i * WARP + lane] += warp_order[i] * WARP;
    }
}

void check_for_deadlock() {
    const auto sum = [](const auto& counts) { return std::accumulate(std::begin(counts), std::end(counts), 0u); };
    uint32_t waiting = sum(at_barrier);
    for (const auto& [event, asleep] : sleepers) waiting += asleep.size();
    if (sum(live) > 0) fault("deadlock: %u threads wait at a barrier, %u for their warp", waiting, sum(live) - waiting);
}

void run_next(void** own_stack) {
    if (ready_count == 0) {
        check_for_deadlock();
        return switch_stacks(own_stack, host_stack);
    }
    const Thread& next = threads[running = ready[--ready_count]];
    place = next.place;
    if (&next.stack != own_stack) switch_stacks(own_stack, next.stack);
}

[[noreturn]] void thread_main() {
    launch->kernel(arguments);
    Thread& thread = threads[running];
    if (!thread.copies.empty()) fault("the thread ends without waiting for an asynchronous copy");
    --live[place.rank];
    run_next(&thread.stack);
    __builtin_unreachable();
}

void run_cluster(uint32_t cluster) {
    static char* const stacks = allocate(MAX_THREADS * STACK_BYTES);
    for (uint32_t rank = 0, i = 0; rank < blocks_in_cluster; ++rank) {
        Place own = {{0}, {cluster * blocks_in_cluster + rank}, {launch->threads}, {launch->blocks}, shared_of(rank),
                     rank};
        std::memset(own.shared, NAN_BYTE, launch->shared_bytes);
        for (; own.thread.x < launch->threads; ++own.thread.x, ++i) {
            // Six registers for `switch_stacks` to pop, its return address, and the alignment that a call leaves.
            void** frame = reinterpret_cast<void**>(stacks + (i + 1) * STACK_BYTES) - 8;
            frame[6] = reinterpret_cast<void*>(thread_main);
            threads[i].stack = frame;
            threads[i].place = own;
            threads[i].groups = 0;
        }
        live[rank] = launch->threads;
    }
    ready_count = cluster_threads();
    std::copy_n(order, ready_count, ready);
    run_next(&host_stack);
    end_cluster();
}

struct sigaction host_handlers[NSIG];

void on_signal(int signal, siginfo_t* info, void*) {
    if (!launch) {
        sigaction(signal, &host_handlers[signal], nullptr);
    } else if (signal == SIGILL) {
        fault("misaligned access");
    } else {
        fault("access outside any allocation of this GPU, at %p", info->si_addr);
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
    const auto clustered = clustered_kernels().find(next.name);
    blocks_in_cluster = clustered == clustered_kernels().end() ? 1 : clustered->second;
    if (blocks_in_cluster > MAX_CLUSTER_BLOCKS || blocks_in_cluster * next.threads > MAX_THREADS ||
        next.blocks % blocks_in_cluster != 0) {
        fault("%s can't run %u blocks in clusters of %u", next.name, next.blocks, blocks_in_cluster);
    }
    launch = &next;
    arguments = args;
    std::vector<uint32_t> clusters(next.blocks / blocks_in_cluster);
    arrange(clusters.data(), clusters.size());
    arrange_threads();
    for (; !clusters.empty(); clusters.pop_back()) run_cluster(clusters.back());
    launch = nullptr;
}

bool declare_cluster(const char* kernel, uint32_t blocks) { return clustered_kernels().emplace(kernel, blocks).second; }
uint32_t cluster_blocks() { return blocks_in_cluster; }
bool has_ended(uint32_t rank) { return live[rank] == 0; }
uint32_t shared_bytes() { return launch->shared_bytes; }

char* shared_of(uint32_t rank) {
    static char* const starts[MAX_CLUSTER_BLOCKS] = {allocate(MAX_SHARED_BYTES), allocate(MAX_SHARED_BYTES)};
    return starts[rank] + MAX_SHARED_BYTES - (launch->shared_bytes + 15) / 16 * 16;
}

// Hardware lets threads that have ended skip a barrier. No kernel here means to rely on that, so it is a deadlock.
void barrier() {
    if (++at_barrier[place.rank] == launch->threads) {
        at_barrier[place.rank] = 0;
        const auto in_block = [](uint32_t thread) { return threads[thread].place.rank == place.rank; };
        ready_count = std::copy_if(order, order + cluster_threads(), ready + ready_count, in_block) - ready;
    }
    run_next(&threads[running].stack);
}

void sleep_on(const void* event) {
    sleepers[event].push_back(running);
    run_next(&threads[running].stack);
}

void wake(const void* event) {
    const auto asleep = sleepers.extract(event);
    if (!asleep) return;
    ready[ready_count++] = running;
    ready_count = std::reverse_copy(asleep.mapped().begin(), asleep.mapped().end(), ready + ready_count) - ready;
    run_next(&threads[running].stack);
}

void collective(uint32_t mask, Collective instruction, void* operands) {
    const uint32_t self = running;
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
    Thread& thread = threads[running];
    thread.copies.push_back({to, from, thread.groups});
}

void commit_copies() { ++threads[running].groups; }

void wait_copies(uint32_t pending) {
    Thread& thread = threads[running];
    auto copy = thread.copies.begin();
    for (; copy != thread.copies.end() && copy->group + pending < thread.groups; ++copy) copy->land();
    thread.copies.erase(thread.copies.begin(), copy);
}

Landing hand_over_copies() {
    return [copies = std::exchange(threads[running].copies, {})] {
        for (const Copy& copy : copies) copy.land();
    };
}

}  // namespace sim
