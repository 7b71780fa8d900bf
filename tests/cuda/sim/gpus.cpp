#include "gpus.h"

#include <algorithm>
#include <sstream>
#include <string>

#include "memory.h"
#include "threads.h"

namespace sim {
namespace {

constexpr TensorCore AMPERE = {8, 24, -132}, HOPPER = {16, 25, -133}, SATURATING = {16, 25, -133, true};

constexpr Model MODELS[] = {
    {"t4", "samebits simulator of a T4", 7, 5, 40, 64 * 1024, {}},
    {"a100", "samebits simulator of an A100", 8, 0, 108, 163 * 1024, AMPERE},
    {"ada", "samebits simulator of an RTX 4090", 8, 9, 128, 99 * 1024, AMPERE},
    {"h100", "samebits simulator of an H100", 9, 0, 132, 227 * 1024, HOPPER},
    {"b200", "samebits simulator of a B200", 10, 0, 148, 227 * 1024, HOPPER},
    {"rtx5090", "samebits simulator of an RTX 5090", 12, 0, 170, 99 * 1024, HOPPER},
    {"saturating", "samebits simulator of a Blackwell that saturates", 12, 0, 170, 99 * 1024, SATURATING},
};

const Gpu* running;

std::vector<std::string> list(const char* variable, const char* otherwise) {
    std::istringstream text(setting(variable, otherwise));
    std::vector<std::string> items;
    for (std::string item; std::getline(text, item, ',');) items.push_back(item);
    if (items.empty()) fault("%s is empty", variable);
    return items;
}

const Model& model_named(const std::string& wanted) {
    std::string known;
    for (const Model& model : MODELS) {
        if (wanted == model.setting) return model;
        known += std::string(model.setting) + ", ";
    }
    fault("CUDA_SIM_GPU must list some of %sor be none", known.c_str());
}

Schedule schedule_named(const std::string& name) {
    if (name == "forward") return Schedule::Forward;
    if (name == "reverse") return Schedule::Reverse;
    if (name != "shuffled") fault("CUDA_SIM_SCHEDULE must list forward, reverse or shuffled");
    return Schedule::Shuffled;
}

std::vector<Gpu> listed_gpus() {
    const std::vector<std::string> names = list("CUDA_SIM_GPU", "h100");
    std::vector<Gpu> listed;
    for (size_t i = 0; i < names.size() && names != std::vector<std::string>{"none"}; ++i) {
        const auto own = [&](const std::vector<std::string>& items) { return items[std::min(i, items.size() - 1)]; };
        const size_t bytes = std::strtod(own(list("CUDA_SIM_MEMORY_MIB", "8192")).c_str(), nullptr) * (1 << 20);
        listed.push_back({model_named(names[i]), static_cast<int>(i),
                          schedule_named(own(list("CUDA_SIM_SCHEDULE", "forward"))), bytes});
    }
    return listed;
}

}  // namespace

std::vector<Gpu>& gpus() {
    static std::vector<Gpu> all = listed_gpus();
    return all;
}

const Gpu& running_gpu() { return *running; }

void run_on(const Gpu& gpu) {
    if (running && running != &gpu) {
        for (const auto& [start, bytes] : running->memory) set_reachable(start, bytes, false);
        for (const auto& [start, bytes] : gpu.memory) set_reachable(start, bytes, true);
    }
    running = &gpu;
}

}  // namespace sim
