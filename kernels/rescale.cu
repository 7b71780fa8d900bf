// Norms of branches, factors, gates and soft caps.

#include "reduce.cuh"

enum class GateForm : u32 { None, Columns, Scalar, Sigmoid };

struct RescaleArgs {
    View x, gate, out;  // `x` may be `out`.
    const float* gain;
    size_t run;        // Columns that are normalised together.
    size_t gate_cols;  // The first value of a gate in `Columns`, or the columns that a `Scalar` multiplies.
    GateForm gate_form;
    u32 add;
    float epsilon, factor;
    float cap;  // 0 for none.

    INLINE float gate_at(size_t row, size_t col) const {
        if (gate_form == GateForm::None || col >= out.cols) return 1.0f;
        const float* gates = gate.row(gate.rows == 1 ? 0 : row);
        if (gate_form == GateForm::Columns) return gates[gate_cols + col];
        if (gate_form == GateForm::Scalar) return col < gate_cols ? gates[0] : 1.0f;
        return __fdiv_rn(1.0f, 1.0f + exponential(-gates[0]));
    }

    // All that follows the norm.
    INLINE void finish(size_t row, size_t col, Quad normed) const {
        const Quad y = make_quad([&](u32 i) {
            const float gated = normed.at[i] * factor * gate_at(row, col + i);
            return cap == 0.0f ? gated : soft_cap(gated, cap);
        });
        if (add) {
            out.add(row, col, y);
        } else {
            out.store(row, col, y);
        }
    }
};

struct Rescale : Kernel {
    using Args = RescaleArgs;

    static INLINE void run(const Args& args, Shared&) {
        for_each_quad(args.out, [&](size_t row, size_t col) { args.finish(row, col, quad_at(args.x.row(row) + col)); });
    }
};

// A block takes one run of one row. The sum ends in a barrier, so all of the run is read before any of it is written.
struct RescaleNormed : Kernel {
    static constexpr u32 BLOCKS = 2;
    using Args = RescaleArgs;
    using Shared = Reducer;

    static INLINE void run(const Args& args, Reducer& reducer) {
        const size_t runs = args.out.cols / args.run, row = blockIdx.x / runs, first = blockIdx.x % runs * args.run;
        const float* x = args.x.row(row) + first;
        const float squares = reducer.sum(x, args.run, [](float lane, float v) { return __fmaf_rn(v, v, lane); });
        const float scale = inverse_rms(squares, static_cast<float>(args.run), args.epsilon);
        for (size_t col = 4 * threadIdx.x; col < args.run; col += 4 * blockDim.x) {
            const Quad v = quad_at(x + col), gain = quad_at(args.gain + col);
            args.finish(row, first + col, make_quad([&](u32 i) { return v.at[i] * scale * gain.at[i]; }));
        }
    }
};

KERNEL(rescale, Rescale)
KERNEL(rescale_normed, RescaleNormed)
