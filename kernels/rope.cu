// RoPE on its own. Attention rotates its queries and keys itself.

#include "view.cuh"

struct Rope : Kernel {
    struct Args {
        View x, rotation, out;
    };

    static INLINE void run(const Args& args, Shared&) {
        const size_t head_dim = args.rotation.cols;
        for_each_quad(args.out, [&](size_t row, size_t first) {
            const auto element = [&](u32 i) {
                const size_t col = lesser(first + i, args.x.cols - 1), in_head = col % head_dim;
                const float* head = args.x.row(row) + (col - in_head);
                return rotated([=](size_t at) { return head[at]; }, args.rotation.row(row), head_dim / 2, in_head);
            };
            args.out.store(row, first, make_quad(element));
        });
    }
};

KERNEL(rope, Rope)
