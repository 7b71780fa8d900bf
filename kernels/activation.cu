// SwiGLU and GELU on their own. In a model they are a matmul's epilogue.

#include "quantise.cuh"

struct Activate : Kernel {
    struct Args {
        View x, up, out;  // GELU has no data in `up`.
    };

    static INLINE void run(const Args& args, Shared&) {
        store_rows(args.out, [&](size_t row, size_t col) {
            const Quad x = quad_at(args.x.row(row) + col);
            if (!args.up.data) return make_quad([&](u32 i) { return gelu(x.at[i]); });
            const Quad up = quad_at(args.up.row(row) + col);
            return make_quad([&](u32 i) { return silu(x.at[i]) * up.at[i]; });
        });
    }
};

KERNEL(activate, Activate)
