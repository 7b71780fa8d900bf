#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <vector>

#include "threads.h"

namespace sim {
namespace {

constexpr size_t PAGE = 4096, GUARD = 16 * PAGE, NAN_FILE_BYTES = 4 << 20, MOST_SPARE_BYTES = 1 << 20;

size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

char* map(char* start, size_t bytes, int protection, int flags, int file = -1) {
    void* mapped = mmap(start, bytes, protection, flags | MAP_NORESERVE | (start ? MAP_FIXED : 0), file, 0);
    if (mapped == MAP_FAILED) fault("the host can't map %zu bytes", bytes);
    return static_cast<char*>(mapped);
}

// Private mappings of this file are NaNs that are copied only when written.
int nan_file() {
    const int file = memfd_create("NaN", MFD_CLOEXEC);
    if (file < 0 || ftruncate(file, NAN_FILE_BYTES) != 0) fault("the host can't make a file in memory");
    std::memset(map(nullptr, NAN_FILE_BYTES, PROT_WRITE, MAP_SHARED, file), NAN_BYTE, NAN_FILE_BYTES);
    return file;
}

// Small allocations that have been freed. They are out of reach, but keep their pages, because the host takes longer to
// give out fresh ones than most kernels take to run.
std::vector<char*>& spare_pages(size_t bytes) {
    static auto& spare = *new std::map<size_t, std::vector<char*>>;
    return spare[bytes];
}

}  // namespace

char* allocate(size_t bytes) {
    const size_t pages = round_up(bytes, PAGE);
    char* first_page;
    if (std::vector<char*>& spare = spare_pages(pages); !spare.empty()) {
        first_page = spare.back();
        spare.pop_back();
    } else {
        first_page = map(nullptr, pages + 2 * GUARD, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS) + GUARD;
    }
    set_reachable(first_page, pages, true);
    fill(first_page, NAN_BYTE, pages);
    return first_page + pages - round_up(bytes, 16);
}

void release(char* start, size_t bytes) {
    const size_t pages = round_up(bytes, PAGE);
    char* first_page = start - reinterpret_cast<uintptr_t>(start) % PAGE;
    if (pages <= MOST_SPARE_BYTES) {
        set_reachable(first_page, pages, false);
        spare_pages(pages).push_back(first_page);
    } else {
        munmap(first_page - GUARD, pages + 2 * GUARD);
    }
}

void set_reachable(const char* start, size_t bytes, bool is_reachable) {
    const size_t into_page = reinterpret_cast<uintptr_t>(start) % PAGE;
    const int protection = is_reachable ? PROT_READ | PROT_WRITE : PROT_NONE;
    if (mprotect(const_cast<char*>(start) - into_page, into_page + bytes, protection) != 0) {
        fault("the host can't protect %zu bytes", bytes);
    }
}

void fill(char* start, unsigned char byte, size_t bytes) {
    if (bytes >= NAN_FILE_BYTES && (byte == 0 || byte == NAN_BYTE)) {
        static const int nans = nan_file();
        const size_t head = -reinterpret_cast<uintptr_t>(start) % PAGE;
        std::memset(start, byte, head);
        for (start += head, bytes -= head; bytes >= PAGE;) {
            const size_t piece = std::min(bytes / PAGE * PAGE, byte == 0 ? bytes : NAN_FILE_BYTES);
            map(start, piece, PROT_READ | PROT_WRITE, MAP_PRIVATE | (byte == 0 ? MAP_ANONYMOUS : 0), byte ? nans : -1);
            start += piece, bytes -= piece;
        }
    }
    std::memset(start, byte, bytes);
}

}  // namespace sim
