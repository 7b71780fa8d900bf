// SwiGLU and GELU on their own. In a model they are a matmul's epilogue.

#include "view.cuh"

struct Activate : Kernel {
    struct Args {
        View x, up, out;  // GELU has no data in `up`.
    };

    static INLINE void run(const Args& args, Shared&) {
        for_each_quad(args.out, [&](size_t row, size_t col) {
            const Quad x = quad_at(args.x.row(row) + col);
            if (args.up.data) {
                const Quad up = quad_at(args.up.row(row) + col);
                args.out.store(row, col, make_quad([&](u32 i) { return silu(x.at[i]) * up.at[i]; }));
            } else {
                args.out.store(row, col, make_quad([&](u32 i) { return gelu(x.at[i]); }));
            }
        });
    }
};

KERNEL(activate, Activate)
