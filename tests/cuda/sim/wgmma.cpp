// wgmma. Its operands must be in place from its start to its wait, and its results land only at the wait.
//
// Descriptors are decoded as CUTLASS's `GmmaDescriptor` and `make_gmma_desc` give them. For one warp, its
// `CLayout_64xN` and `ALayout_64x16` are those of an mma for each 8 n, as is `ALayout_64x32` for bytes, so the
// arithmetic is warp.cpp's.

#include <algorithm>
#include <cstring>

#include "cluster.h"
#include "memory.h"
#include "sm90.h"

namespace sim {
namespace {

Products& own_products() { return block(place.rank).warps[place.thread.x / WARP]; }

// The canonical layouts, in chunks of 16 bytes.
class Descriptor {
public:
    explicit Descriptor(uint64_t bits)
        : start(bits & FIELD), leading(bits >> 16 & FIELD), stride(bits >> 32 & FIELD), swizzled(bits >> 62 == 1) {
        if (bits & ~(FIELD | FIELD << 16 | FIELD << 32 | 1ull << 62))
            fault("the descriptor %#lx is not simulated", bits);
    }

    // Major::K is ((8,n),2):((1,SBO),LBO), or with the swizzle ((8,n),2):((8,SBO),1).
    Chunk eight_k(uint32_t row, uint32_t half) const {
        return read(row / 8 * stride + (swizzled ? row % 8 * 8 + half : row % 8 + half * leading));
    }

    // Major::MN with the swizzle is ((8,n),(8,k)):((1,LBO),(8,SBO)).
    Chunk eight_n(uint32_t octet, uint32_t k) const {
        if (!swizzled) fault("a transposed operand with no swizzle is not simulated");
        return read(octet % 8 + octet / 8 * leading + k % 8 * 8 + k / 8 * stride);
    }

private:
    static constexpr uint64_t FIELD = (1 << 14) - 1;
    uint32_t start, leading, stride;
    bool swizzled;

    Chunk read(uint32_t offset) const {
        const uint32_t address = swizzled ? swizzle_128(16 * (start + offset)) : 16 * (start + offset);
        const void* chunk = shared_chunk(address);
        Block& own = block(place.rank);
        const Chunk& value = own.fenced[address / 16];
        if (own.in_flight[address / 16]) fault("a wgmma reads a bulk copy that has not been waited for");
        if (std::memcmp(chunk, &value, 16) != 0) fault("a wgmma reads shared memory with no proxy fence since a write");
        Products& products = own.warps[place.thread.x / WARP];
        products.reads.push_back({chunk, value, products.groups});
        return value;
    }
};

const Wgmma& operands(void* const* lanes, uint32_t lane) { return *static_cast<const Wgmma*>(lanes[lane]); }

// Takes the accumulators out of the registers, unless an earlier wgmma still has them.
Products::Accumulators& take_accumulators(void* const* lanes) {
    Products& products = own_products();
    const Wgmma& first = operands(lanes, 0);
    const auto [found, is_new] = products.accumulators.try_emplace(first.c);
    if ((is_new || first.a_registers) && !products.fenced) fault("a wgmma has no fence since its registers were used");
    Products::Accumulators& held = found->second;
    for (uint32_t lane = 0; is_new && lane < WARP; ++lane) {
        float* registers = held.registers[lane] = operands(lanes, lane).c;
        held.values.insert(held.values.end(), registers, registers + 4 * first.octets);
        std::memset(registers, NAN_BYTE, 16 * first.octets);
    }
    if (!first.adds) std::fill(held.values.begin(), held.values.end(), 0.0f);
    held.group = products.groups;
    return held;
}

void load_a(Chunk (&fragments)[WARP], void* const* lanes) {
    if (operands(lanes, 0).a_registers) {
        for (uint32_t lane = 0; lane < WARP; ++lane) {
            const uint32_t* registers = operands(lanes, lane).a_registers;
            std::copy_n(registers, 4, fragments[lane].begin());
            own_products().reads.push_back({registers, fragments[lane], own_products().groups});
        }
        return;
    }
    const Descriptor a(operands(lanes, 0).a);
    for (uint32_t m = 0; m < 16; ++m) {
        for (uint32_t half = 0; half < 2; ++half) {
            const Chunk chunk = a.eight_k(place.thread.x / WARP % 4 * 16 + m, half);
            for (uint32_t t = 0; t < 4; ++t) fragments[m % 8 * 4 + t][m / 8 + 2 * half] = chunk[t];
        }
    }
}

// Gives each lane its b for one octet of n, and returns whether all of them are finite.
bool load_b(Mma (&mmas)[WARP], const Wgmma& instruction, uint32_t octet) {
    const Descriptor b(instruction.b);
    uint16_t values[8][16];
    for (uint32_t i = 0; i < 16; ++i) {
        const Chunk chunk = instruction.transposed ? b.eight_n(octet, i) : b.eight_k(8 * octet + i / 2, i % 2);
        if (instruction.transposed) {
            for (uint32_t n = 0; n < 8; ++n) values[n][i] = chunk[n / 2] >> 16 * (n % 2);
        } else {
            std::memcpy(values[i / 2] + i % 2 * 8, &chunk, 16);
        }
    }
    bool finite = true;
    for (uint32_t i = 0; i < 8 * 16; ++i) finite &= (values[i / 16][i % 16] & 0x7f80) != 0x7f80;
    for (uint32_t i = 0; i < 2 * WARP; ++i)
        std::memcpy(mmas[i / 2].b + i % 2, values[i / 8] + i % 2 * 8 + i / 2 % 4 * 2, 4);
    return finite;
}

}  // namespace

void wgmma(void* const* lanes) {
    const Wgmma& first = operands(lanes, 0);
    if (place.threads.x % (4 * WARP) != 0) fault("a wgmma needs whole warpgroups");
    for (uint32_t lane = 1; lane < WARP; ++lane) {
        const Wgmma& own = operands(lanes, lane);
        if (own.a != first.a || own.b != first.b || own.adds != first.adds) fault("the lanes of a wgmma disagree");
    }
    Products::Accumulators& held = take_accumulators(lanes);
    Chunk a[WARP];
    load_a(a, lanes);
    // Rows past a tile's last are zeros, and with finite numbers they leave an accumulator as it is.
    const bool is_padding = std::all_of(a, a + WARP, [](const Chunk& chunk) { return chunk == Chunk{}; });
    for (uint32_t octet = 0; octet < first.octets; ++octet) {
        Mma mmas[WARP];
        IntegerMma integer_mmas[WARP];
        void* mma_lanes[WARP];
        if (load_b(mmas, first, octet) && is_padding) continue;
        for (uint32_t lane = 0; lane < WARP; ++lane) {
            mmas[lane].c = &held.values[4 * (lane * first.octets + octet)];
            mmas[lane].a = a[lane].data();
            const auto [c, own_a, b] = mmas[lane];
            integer_mmas[lane] = {reinterpret_cast<int32_t*>(c), own_a, {b[0], b[1]}};
            mma_lanes[lane] = first.is_integer ? static_cast<void*>(integer_mmas + lane) : mmas + lane;
        }
        (first.is_integer ? mma_signed : mma)(mma_lanes);
    }
}

void fence_products(void* const*) { own_products().fenced = true; }
void commit_products(void* const*) { ++own_products().groups; }

void wait_products(void* const* lanes) {
    Products& products = own_products();
    const auto has_ended = [&](uint32_t group) { return group + *static_cast<uint32_t*>(lanes[0]) < products.groups; };
    auto read = products.reads.begin();
    for (; read != products.reads.end() && has_ended(read->group); ++read) {
        if (std::memcmp(read->place, &read->value, 16) != 0) fault("a wgmma's operand is overwritten before its wait");
    }
    products.reads.erase(products.reads.begin(), read);

    for (auto next = products.accumulators.begin(); next != products.accumulators.end();) {
        const auto found = next++;
        const Products::Accumulators& held = found->second;
        if (!has_ended(held.group)) continue;
        const size_t count = held.values.size() / WARP;
        for (size_t i = 0; i < held.values.size(); ++i) {
            float& value = held.registers[i / count][i % count];
            if (__builtin_bit_cast(uint32_t, value) != ~0u) fault("a wgmma's accumulator is written before its wait");
            value = held.values[i];
        }
        products.accumulators.erase(found);
        products.fenced = false;
    }
}

}  // namespace sim
