// A stand-in for libcuda.so: the driver functions that src/cuda calls, with the real limits. docs/gpu.md lists its
// settings.
//
// A stream runs its work only when it is synchronised, so host memory that is reused too early gives wrong results.
// Misuse that a real driver answers with an error code, or doesn't notice, is a fault here.

#include <dlfcn.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "early.h"
#include "gpus.h"
#include "memory.h"
#include "threads.h"

using namespace sim;

namespace {

enum Result { SUCCESS = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_FOUND = 500, SPOILED = 901 };

// What kernels/kernel.cuh exports for each kernel.
struct Geometry {
    uint32_t threads, shared_bytes, args_bytes, rows, columns, in_flight;
};

struct Function {
    std::string name;
    void (*kernel)(const void*);
    const Geometry* geometry;
    const Gpu* gpu;
    uint32_t shared_limit = 48 * 1024;
};

using Graph = std::deque<std::function<void()>>;
using Clock = std::chrono::steady_clock;

struct Stream {
    const Gpu* gpu;
    Graph queue = {};
    std::optional<Graph> captured = {};

    void add(std::function<void()> work) { (captured ? *captured : queue).push_back(std::move(work)); }

    void step() {
        const auto work = std::move(queue.front());
        queue.pop_front();
        run_on(*gpu);
        work();
    }

    void drain() {
        while (!queue.empty()) step();
    }
};

// cuda.h's CUlaunchConfig.
struct LaunchConfig {
    struct Attribute {
        int id;
        alignas(8) int value[16];
    };

    uint32_t grid[3], block[3], shared_bytes;
    Stream* stream;
    const Attribute* attributes;
    uint32_t attribute_count;
};

// The latest record of an event. It has a time once its stream has come that far.
struct Record {
    Stream* stream;
    std::optional<Clock::time_point> time;
};
using Event = std::shared_ptr<Record>;

Allocations pinned_memory;
Allocations geometries;  // They count as memory of every GPU, but lie in this library.
std::set<Stream*> streams;
std::mutex mutex;
thread_local Gpu* gpu;  // The calling thread's context.

// Held by every call that needs a context.
struct Call {
    std::lock_guard<std::mutex> lock{mutex};

    Call() {
        if (!gpu) fault("the calling thread has no context");
    }
};

void check_owner(const Gpu* owner, const char* what) {
    if (owner != gpu) fault("%s of cuda:%d is used in the context of cuda:%d", what, owner->ordinal, gpu->ordinal);
}

// The handles 0 and 1 both name the context's default stream.
Stream& named(Stream* handle) {
    static std::map<const Gpu*, Stream> defaults;
    if (reinterpret_cast<uintptr_t>(handle) <= 1) {
        return **streams.insert(&defaults.try_emplace(gpu, Stream{gpu}).first->second).first;
    }
    if (!streams.count(handle)) fault("%p is not a stream", static_cast<void*>(handle));
    check_owner(handle->gpu, "a stream");
    return *handle;
}

void trace(const char* event, const char* detail = "") {
    static FILE* const file = std::fopen(setting("CUDA_SIM_TRACE", ""), "a");
    if (file) std::fprintf(file, "%s %s\n", event, detail), std::fflush(file);
}

bool holds(const Allocations& allocations, const void* start, size_t bytes) {
    auto found = allocations.upper_bound(static_cast<const char*>(start));
    if (found == allocations.begin()) return false;
    --found;
    return static_cast<const char*>(start) + bytes <= found->first + found->second;
}

void check_range(const void* start, size_t bytes) {
    for (const Gpu& owner : gpus()) {
        if (holds(owner.memory, start, bytes)) return check_owner(&owner, "memory");
    }
    if (!holds(geometries, start, bytes)) fault("%zu bytes at %p are not in one allocation", bytes, start);
}

void synchronize(Stream& stream) {
    if (stream.captured) fault("a stream is synchronised while it is being captured");
    trace("synchronize");
    run_on(*stream.gpu);
    stream.drain();
}

char* add_allocation(Allocations& allocations, size_t bytes) {
    if (bytes == 0) fault("an allocation of no bytes");
    trace("allocate");
    char* start = allocate(bytes);
    allocations[start] = bytes;
    return start;
}

// Freeing waits for the device, as the real driver does.
size_t remove_allocation(Allocations& allocations, char* start) {
    trace("free");
    for (Stream* stream : streams) stream->drain();
    const auto node = allocations.extract(start);
    if (!node) fault("%p is freed, but it is not an allocation", static_cast<void*>(start));
    release(start, node.mapped());
    return node.mapped();
}

// A copy to or from pageable memory may wait for the stream, so it counts as a synchronisation.
Result copy(void* to, const void* from, size_t bytes, const void* host, Stream* handle) {
    const Call call;
    Stream& stream = named(handle);
    check_range(host == to ? from : to, bytes);
    trace(host == to ? "download" : "upload", std::to_string(bytes).c_str());
    stream.add([=] { std::memcpy(to, from, bytes); });
    if (!holds(pinned_memory, host, bytes)) synchronize(stream);
    return SUCCESS;
}

// A kernel's arguments may hold a tensor map, which starts on 64 bytes.
auto aligned_copy(const char* args, size_t bytes) {
    struct alignas(64) Line {
        char bytes[64];
    };
    std::vector<Line> lines(bytes / sizeof(Line) + 1);
    std::memcpy(lines.data(), args, bytes);
    return lines;
}

void* symbol(const std::string& name) {
    Dl_info self;
    dladdr(reinterpret_cast<void*>(symbol), &self);
    return dlsym(dlopen(self.dli_fname, RTLD_NOW), name.c_str());
}

template <class T>
Result give(T* out, T value) {
    *out = value;
    return SUCCESS;
}

template <class T>
Result destroy(T* object) {
    const Call call;
    delete object;
    return SUCCESS;
}

}  // namespace

extern "C" {

Result cuInit(unsigned) { return gpus().empty() ? NO_DEVICE : SUCCESS; }

Result cuGetErrorString(Result result, const char** text) {
    return give(text, result == NO_DEVICE ? "no CUDA-capable device is detected" : "the simulator refuses");
}

Result cuDeviceGetCount(int* count) { return give<int>(count, gpus().size()); }
Result cuDeviceGet(int* device, int ordinal) {
    return static_cast<size_t>(ordinal) < gpus().size() ? give(device, ordinal) : INVALID_DEVICE;
}

Result cuDeviceGetName(char* name, int length, int device) {
    std::snprintf(name, length, "%s", gpus().at(device).model.name);
    return SUCCESS;
}

Result cuDeviceGetAttribute(int* value, int attribute, int device) {
    const Model& model = gpus().at(device).model;
    const std::map<int, int> known = {
        {16, model.multiprocessors}, {38, 1 << 14}, {75, model.major}, {76, model.minor}, {97, model.shared_bytes}};
    if (!known.count(attribute)) fault("device attribute %d is not simulated", attribute);
    return give(value, known.at(attribute));
}

Result cuDevicePrimaryCtxRetain(Gpu** context, int device) { return give(context, &gpus().at(device)); }
Result cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
Result cuCtxGetCurrent(Gpu** context) { return give(context, gpu); }
Result cuCtxSetCurrent(Gpu* context) { return give(&gpu, context); }

Result cuMemGetInfo_v2(size_t* free, size_t* total) {
    const Call call;
    *total = gpu->total_memory;
    return give(free, gpu->total_memory - gpu->used_memory);
}

Result cuMemAlloc_v2(char** start, size_t bytes) {
    const Call call;
    if (bytes > gpu->total_memory - gpu->used_memory) return OUT_OF_MEMORY;
    gpu->used_memory += bytes;
    run_on(*gpu);
    return give(start, add_allocation(gpu->memory, bytes));
}

Result cuMemFree_v2(char* start) {
    const Call call;
    check_range(start, 1);
    gpu->used_memory -= remove_allocation(gpu->memory, start);
    return SUCCESS;
}

Result cuMemHostAlloc(char** start, size_t bytes, unsigned) {
    const Call call;
    return give(start, add_allocation(pinned_memory, bytes));
}

Result cuMemFreeHost(char* start) {
    const Call call;
    remove_allocation(pinned_memory, start);
    return SUCCESS;
}

Result cuMemsetD8Async(char* start, unsigned char byte, size_t bytes, Stream* stream) {
    const Call call;
    check_range(start, bytes);
    named(stream).add([=] { fill(start, byte, bytes); });
    return SUCCESS;
}

Result cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return copy(to, from, bytes, from, stream);
}

Result cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes, Stream* stream) {
    return copy(to, from, bytes, to, stream);
}

// The kernels are linked in, so the image is not looked at.
Result cuModuleLoadData(Gpu** module, const void*) {
    const Call call;
    return give(module, gpu);
}
Result cuModuleUnload(void*) { return SUCCESS; }

Result cuModuleGetGlobal_v2(char** start, size_t* bytes, const Gpu* module, const char* name) {
    const Call call;
    check_owner(module, "a module");
    if (!(*start = static_cast<char*>(symbol(name)))) return NOT_FOUND;
    return give(bytes, geometries[*start] = sizeof(Geometry));
}

Result cuModuleGetFunction(Function** function, const Gpu* module, const char* name) {
    const Call call;
    check_owner(module, "a module");
    static std::map<std::pair<const Gpu*, std::string>, Function> functions;
    const auto kernel = reinterpret_cast<void (*)(const void*)>(symbol(name));
    const auto geometry = static_cast<const Geometry*>(symbol(std::string(name) + "_geometry"));
    if (!kernel || !geometry) return NOT_FOUND;
    return give(function, &functions.try_emplace({gpu, name}, Function{name, kernel, geometry, gpu}).first->second);
}

Result cuFuncSetAttribute(Function* function, int attribute, uint32_t bytes) {
    constexpr int MAX_DYNAMIC_SHARED_SIZE_BYTES = 8;
    const Call call;
    if (attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES) fault("function attribute %d is not simulated", attribute);
    if (bytes > gpu->model.shared_bytes)
        fault("%s asks for too much shared memory: %u bytes", function->name.c_str(), bytes);
    return give(&function->shared_limit, bytes);
}

Result cuLaunchKernelEx(const LaunchConfig* config, Function* function, char** parameters, void**) {
    constexpr int PROGRAMMATIC_STREAM_SERIALIZATION = 6;
    const Call call;
    check_owner(function->gpu, "a kernel");
    const uint32_t blocks = config->grid[0], threads = config->block[0], shared_bytes = config->shared_bytes;
    const Launch launch = {function->name.c_str(), function->kernel, blocks, threads, shared_bytes};
    const bool flat = config->grid[1] == 1 && config->grid[2] == 1 && config->block[1] == 1 && config->block[2] == 1;
    if (!flat || threads % WARP != 0) fault("%s: only whole warps in one dimension are simulated", launch.name);
    if (blocks == 0 || blocks > INT32_MAX || threads == 0 ||
        threads > std::min(function->geometry->threads, MAX_THREADS)) {
        fault("%s can't run as %u blocks of %u threads", launch.name, blocks, threads);
    }
    if (shared_bytes > function->shared_limit) fault("%s is not allowed %u shared bytes", launch.name, shared_bytes);
    bool may_start_early = false;
    for (uint32_t i = 0; i < config->attribute_count; ++i) {
        const auto& [id, value] = config->attributes[i];
        if (id != PROGRAMMATIC_STREAM_SERIALIZATION || gpu->model.major < 9)
            fault("launch attribute %d is refused", id);
        may_start_early = value[0] != 0;
    }
    trace("launch", launch.name);
    if (may_start_early) trace("early", named(config->stream).captured ? "recorded" : "issued");
    const auto args = aligned_copy(parameters[0], function->geometry->args_bytes);
    named(config->stream).add([=, is_told_so = *reinterpret_cast<uint32_t*>(parameters[1])] {
        is_early = is_told_so;
        if (may_start_early) rehearse(launch, args.data());
        run(launch, args.data());
    });
    return SUCCESS;
}

Result cuLaunchKernel(Function* function, uint32_t blocks, uint32_t grid_y, uint32_t grid_z, uint32_t threads,
                      uint32_t block_y, uint32_t block_z, uint32_t shared_bytes, Stream* stream, char** parameters,
                      void** extra) {
    const LaunchConfig config = {{blocks, grid_y, grid_z}, {threads, block_y, block_z}, shared_bytes, stream, {}, 0};
    return cuLaunchKernelEx(&config, function, parameters, extra);
}

Result cuStreamCreate(Stream** stream, unsigned) {
    const Call call;
    return give(stream, *streams.insert(new Stream{gpu}).first);
}

Result cuStreamDestroy_v2(Stream* stream) {
    const Call call;
    stream->drain();
    streams.erase(stream);
    delete stream;
    return SUCCESS;
}

Result cuStreamSynchronize(Stream* stream) {
    const Call call;
    synchronize(named(stream));
    return SUCCESS;
}

Result cuStreamBeginCapture_v2(Stream* stream, int) {
    const Call call;
    if (named(stream).captured) fault("a capture begins inside another");
    trace("capture");
    stream->captured.emplace();
    return SUCCESS;
}

Result cuStreamEndCapture(Stream* stream, Graph** graph) {
    const Call call;
    if (!stream->captured) fault("a capture ends that never began");
    Graph captured = std::move(*stream->captured);
    stream->captured.reset();
    if (*setting("CUDA_SIM_SPOIL_CAPTURES", "")) return SPOILED;
    return give(graph, new Graph(std::move(captured)));
}

Result cuGraphInstantiateWithFlags(Graph** executable, Graph* graph, uint64_t) {
    return give(executable, new Graph(*graph));
}
Result cuGraphDestroy(Graph* graph) { return destroy(graph); }
Result cuGraphExecDestroy(Graph* graph) { return destroy(graph); }

Result cuGraphLaunch(Graph* graph, Stream* stream) {
    const Call call;
    trace("replay");
    for (const auto& work : *graph) named(stream).add(work);
    return SUCCESS;
}

Result cuEventCreate(Event** event, unsigned) { return give(event, new Event); }
Result cuEventDestroy_v2(Event* event) { return destroy(event); }

Result cuEventRecord(Event* event, Stream* stream) {
    const Call call;
    *event = std::make_shared<Record>(Record{&named(stream), {}});
    named(stream).add([record = *event] { record->time = Clock::now(); });
    return SUCCESS;
}

Result cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
    const Call call;
    named(stream).add([record = *event] {
        while (record && !record->time) record->stream->step();
    });
    return SUCCESS;
}

// The trace shows whether the GPU still has work once the host goes on.
Result cuEventSynchronize(Event* event) {
    const Call call;
    if (!*event) fault("an event is waited for before it is recorded");
    Record& record = **event;
    while (!record.time) record.stream->step();
    trace("wait", record.stream->queue.empty() ? "idle" : "busy");
    return SUCCESS;
}

Result cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
    if (!*start || !*end || !(*start)->time || !(*end)->time) fault("an event is timed before it has happened");
    return give(milliseconds, std::chrono::duration<float, std::milli>(*(*end)->time - *(*start)->time).count());
}

}  // extern "C"
