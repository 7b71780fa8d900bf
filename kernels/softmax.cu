// The last pass of softmax and log-softmax, once reduce.cu has found each row's maximum and total.

#include "view.cuh"

struct Softmax : Kernel {
    struct Args {
        View x, out, totals;
        const u64* best;
        u32 logarithms;
    };

    static INLINE void run(const Args& args, Shared&) {
        for_each_quad(args.out, [&](size_t row, size_t col) {
            const Quad x = quad_at(args.x.row(row) + col);
            const float max = value_of(args.best[row]), total = *args.totals.row(row);
            const auto log_probability = [&](u32 i) { return x.at[i] - max - logarithm(total); };
            const auto probability = [&](u32 i) { return __fdiv_rn(exponential(x.at[i] - max), total); };
            args.out.store(row, col, args.logarithms ? make_quad(log_probability) : make_quad(probability));
        });
    }
};

KERNEL(softmax, Softmax)
