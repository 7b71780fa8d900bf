// Tensor maps, with the limits that cuda.h gives them, and the bulk copies that use them.

#include <algorithm>
#include <cstring>

#include "cluster.h"
#include "sm90.h"

namespace sim {
namespace {

constexpr uint32_t ELEMENT_BYTES = 2, CHUNK_ELEMENTS = 16 / ELEMENT_BYTES;

// Dimensions go from the innermost, and those beyond `dimensions` have one element.
struct Map {
    const char* data;
    uint64_t sizes[3] = {1, 1, 1}, strides[3] = {ELEMENT_BYTES};
    uint32_t box[3] = {1, 1, 1};
    uint32_t dimensions = 0;
    bool swizzled = false;

    uint32_t chunks() const { return box[0] / CHUNK_ELEMENTS * box[1] * box[2]; }
};
static_assert(sizeof(Map) <= 128);

// One box on its way to one block.
struct BoxCopy {
    Map map;
    std::array<int64_t, 3> corner;
    uint32_t to, rank;

    Chunk read(uint32_t index) const {
        const uint32_t across = map.box[0] / CHUNK_ELEMENTS;
        const uint32_t in_box[3] = {index % across * CHUNK_ELEMENTS, index / across % map.box[1],
                                    index / across / map.box[1]};
        const char* from = map.data;
        Chunk chunk = {};
        for (uint32_t d = 0; d < 3; ++d) {
            const uint64_t at = corner[d] + in_box[d];
            if (at >= map.sizes[d]) return chunk;
            from += at * map.strides[d];
        }
        std::memcpy(&chunk, from, 16);
        return chunk;
    }

    // The destination holds NaN until the copy lands.
    void write(bool lands) const {
        Block& target = block(rank);
        for (uint32_t index = 0; index < map.chunks(); ++index) {
            const uint32_t address = map.swizzled ? swizzle_128(to + 16 * index) : to + 16 * index;
            if (address + 16 > shared_bytes()) fault("access outside shared memory");
            if (!lands && target.in_flight[address / 16]) fault("two bulk copies are on their way to one place");
            target.in_flight[address / 16] = !lands;
            target.fenced[address / 16] = lands ? read(index) : Chunk{~0u, ~0u, ~0u, ~0u};
            std::memcpy(shared_of(rank) + address, &target.fenced[address / 16], 16);
        }
    }
};

}  // namespace

void copy_box(uint32_t to, const void* opaque, uint32_t barrier, uint32_t dimensions, const int32_t* corner,
              uint32_t blocks) {
    const Map& map = *static_cast<const Map*>(opaque);
    if (map.dimensions != dimensions) fault("a copy in %u dimensions has a map of %u", dimensions, map.dimensions);
    if (to % 128 != 0 || corner[0] % CHUNK_ELEMENTS != 0) fault("misaligned access");
    if (blocks > cluster_blocks()) fault("the cluster has fewer than %u blocks", blocks);
    for (uint32_t i = 0; i < std::max(blocks, 1u); ++i) {
        const BoxCopy copy = {map, {corner[0], corner[1], corner[2]}, to, blocks > 0 ? i : place.rank};
        copy.write(false);
        count_copy(barrier, copy.rank, 16 * map.chunks(), [copy] { copy.write(true); });
    }
}

void copy_bulk(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
    if ((to | bytes | reinterpret_cast<uintptr_t>(from)) % 16 != 0) fault("misaligned access");
    Map row = {static_cast<const char*>(from)};
    row.sizes[0] = row.box[0] = bytes / ELEMENT_BYTES;
    const BoxCopy copy = {row, {}, to, place.rank};
    copy.write(false);
    count_copy(barrier, copy.rank, bytes, [copy] { copy.write(true); });
}

// Plain stores can't be traced to their threads, so any warp's fence counts for the whole block.
void fence_proxy(void* const*) {
    std::vector<Chunk>& fenced = block(place.rank).fenced;
    std::memcpy(fenced.data(), place.shared, 16 * fenced.size());
}

}  // namespace sim

extern "C" int cuTensorMapEncodeTiled(void* opaque, int type, uint32_t dimensions, const char* data,
                                      const uint64_t* sizes, const uint64_t* strides, const uint32_t* box,
                                      const uint32_t* element_strides, int interleave, int swizzle, int, int fill) {
    using namespace sim;
    constexpr int BFLOAT16 = 9, SWIZZLE_128B = 3;
    const auto require = [](bool holds, const char* what) {
        if (!holds) fault("a tensor map must have %s", what);
    };
    require(type == BFLOAT16 && dimensions >= 2 && dimensions <= 3 && interleave == 0 && fill == 0 &&
                (swizzle == 0 || swizzle == SWIZZLE_128B) && sizes[0] % CHUNK_ELEMENTS == 0,
            "a form that is simulated");
    require(reinterpret_cast<uintptr_t>(opaque) % 64 == 0, "an address that is a multiple of 64");
    require(data && reinterpret_cast<uintptr_t>(data) % 16 == 0, "data that starts on 16 bytes");
    require(box[0] % CHUNK_ELEMENTS == 0, "a box of whole chunks");
    require(swizzle == 0 || box[0] * ELEMENT_BYTES == 128, "a box as wide as its swizzle");
    Map map = {data};
    map.dimensions = dimensions;
    map.swizzled = swizzle == SWIZZLE_128B;
    for (uint32_t d = 0; d < dimensions; ++d) {
        require(sizes[d] >= 1 && sizes[d] <= 1ull << 32, "sizes from 1 to 2^32");
        require(box[d] >= 1 && box[d] <= 256, "a box of 1 to 256 in each dimension");
        require(element_strides[d] == 1, "no gaps between its elements");
        require(d == 0 || (strides[d - 1] % 16 == 0 && strides[d - 1] < 1ull << 40), "strides of whole chunks");
        map.sizes[d] = sizes[d];
        map.box[d] = box[d];
        if (d > 0) map.strides[d] = strides[d - 1];
    }
    std::memcpy(opaque, &map, sizeof map);
    return 0;
}
