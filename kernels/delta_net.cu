// Gated DeltaNet, in three kernels. Only the middle one has to take a sequence's rows in turn.
//
// 1. Prepare: a warp convolves one head of one row. It scales a query or a key, and adds the gates to a value.
// 2. Scan: columns of a head's matrix never meet, so a block takes some of them through every row of a sequence. They
//    stay in registers, with eight lanes to a column: one for each partial sum of the definition.
// 3. Finish: a warp takes one head of one row through the gated norm.
//
// A slot holds each value head's matrix, column by column, and then the convolution's earlier inputs, oldest first.
// Heads are padded with zeros to DIM elements. That can change the sign of a zero, or make a NaN of an infinity, and
// the definition hides both.

#include "view.cuh"

namespace delta_net {

constexpr u32 DIM = 128;
constexpr u32 PARTS = 8;
constexpr u32 NO_SLOT = 0xffffffff;

struct Recurrence {
    u32 row, rows, from, first_save, saves;
};

struct Save {
    u32 rows, slot;
};

// Where one of q, k, v, z, b and a starts in a row of the input.
struct Place {
    size_t first, group, head;
};

// One head of q, k or v.
struct Source {
    size_t column;
    u32 channel, dim;
};

struct Layer {
    View x, states, out;
    Place q, k, v, z, b, a;
    const float *convolution, *rate, *bias, *gain;
    const Recurrence* sequences;
    const u32* sequence_of_row;
    const Save* saves;
    float* keys;    // [row][key head][q, then k][DIM]
    float* values;  // [row][value head][DIM]. The scan replaces each v with its o.
    Quad* gates;    // [row][value head]: the decay and the strength.
    u32 key_heads, value_heads, key_dim, value_dim, taps, is_tiled, padded_keys, padded_values, first_part;
    float query_scale, epsilon;

    INLINE u32 sharing() const { return value_heads / key_heads; }
    INLINE u32 sources() const { return 2 * key_heads + value_heads; }
    INLINE u32 channels() const { return 2 * key_heads * key_dim + value_heads * value_dim; }

    INLINE size_t column(const Place& place, u32 value_head) const {
        return place.first + value_head / sharing() * place.group + value_head % sharing() * place.head;
    }

    // The heads are numbered as the convolution has them: every q, then every k and v.
    INLINE Source source(u32 index) const {
        if (index < key_heads) return {q.first + index * q.group, index * key_dim, key_dim};
        if (index < 2 * key_heads) return {k.first + (index - key_heads) * k.group, index * key_dim, key_dim};
        const u32 head = index - 2 * key_heads;
        return {column(v, head), 2 * key_heads * key_dim + head * value_dim, value_dim};
    }

    INLINE float* history(u32 slot, const Source& head, u32 tap) const {
        return states.row(slot) + value_heads * padded_keys * padded_values + tap * channels() + head.channel;
    }

    // A head's input at one tap, for the position that follows `done` of the sequence's rows. Null before position 0.
    INLINE const float* input(const Recurrence& sequence, u32 done, const Source& head, u32 tap) const {
        const u32 earlier = taps - 1;
        if (done + tap >= earlier) return x.row(sequence.row + done + tap - earlier) + head.column;
        return sequence.from == NO_SLOT ? nullptr : history(sequence.from, head, done + tap);
    }
};

// Lane l holds the elements l, l + 32 and so on of a head.
constexpr u32 HELD = DIM / WARP;

INLINE u32 element(u32 held) { return lane_id() + held * WARP; }

INLINE float sum_of_squares(const float (&x)[HELD]) {
    static_assert(HELD == 4, "the first two halvings of the reference's lanes are within a thread");
    return warp_sum((x[0] * x[0] + x[2] * x[2]) + (x[1] * x[1] + x[3] * x[3]));
}

INLINE size_t warp_in_grid() { return static_cast<size_t>(blockIdx.x) * (blockDim.x / WARP) + warp_id(); }

INLINE float softplus(float x) {
    const float small = exponential(-fabsf(x));
    const float rest = small < 0.25f ? log_near_one(small) : logarithm(1.0f + small);
    return x > 0.0f ? x + rest : rest;
}

struct Prepare : Kernel {
    static constexpr u32 BLOCKS = 4;
    using Args = Layer;

    static INLINE void run(const Layer& layer, Shared&) {
        const size_t row = warp_in_grid() / layer.sources();
        const u32 index = warp_in_grid() % layer.sources();
        if (row >= layer.x.rows) return;
        const Recurrence sequence = layer.sequences[layer.sequence_of_row[row]];
        const Source head = layer.source(index);

        float y[HELD] = {};
#pragma unroll 4
        for (u32 tap = 0; tap < layer.taps; ++tap) {
            const float* x = layer.input(sequence, row - sequence.row, head, tap);
            const float* weights = layer.convolution + static_cast<size_t>(tap) * layer.channels() + head.channel;
#pragma unroll
            for (u32 j = 0; j < HELD; ++j) {
                const bool exists = element(j) < head.dim;
                y[j] = __fmaf_rn(exists ? weights[element(j)] : 0.0f, exists && x ? x[element(j)] : 0.0f, y[j]);
            }
        }
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) y[j] = silu(y[j]);

        float* to;
        if (index < 2 * layer.key_heads) {
            const u32 is_key = index / layer.key_heads;
            const float inverse_length = __fdiv_rn(1.0f, __fsqrt_rn(sum_of_squares(y) + 1e-6f));
#pragma unroll
            for (u32 j = 0; j < HELD; ++j) y[j] *= inverse_length * (is_key ? 1.0f : layer.query_scale);
            to = layer.keys + (2 * (row * layer.key_heads + index % layer.key_heads) + is_key) * DIM;
        } else {
            const u32 value_head = index - 2 * layer.key_heads;
            if (lane_id() == 0) layer.gates[row * layer.value_heads + value_head] = gates(layer, row, value_head);
            to = layer.values + (row * layer.value_heads + value_head) * DIM;
        }
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) to[element(j)] = y[j];
    }

    static INLINE Quad gates(const Layer& layer, size_t row, u32 head) {
        const float a = layer.x.row(row)[layer.column(layer.a, head)],
                    b = layer.x.row(row)[layer.column(layer.b, head)];
        const float exponent = layer.rate[head] * softplus(a + layer.bias[head]);
        return {{exponent < -40.0f ? 0.0f : exponential(exponent), __fdiv_rn(1.0f, 1.0f + exponential(-b))}};
    }
};

// Each thread has its part of OWN neighbouring columns.
template <u32 OWN>
struct Scan : Kernel {
    static constexpr u32 THREADS = 128, BLOCKS = 4, ROWS = 16, COLUMNS = THREADS / PARTS * OWN;
    // A lane's part of a column is one quad in each round of 32 elements.
    static constexpr u32 ROUNDS = DIM / (4 * PARTS);
    using Args = Layer;
    using Part = Quad[ROUNDS];

    struct Row {
        Quad q[DIM / 4], k[DIM / 4], v[COLUMNS / 4], gates;
    };
    // One stage of rows arrives while the other is used.
    struct Shared {
        Row stages[2][ROWS];
    };

    static INLINE void run(const Layer& layer, Shared& shared) {
        const u32 blocks_of_head = layer.padded_values / COLUMNS,
                  blocks_of_sequence = layer.value_heads * blocks_of_head;
        const Recurrence sequence = layer.sequences[blockIdx.x / blocks_of_sequence];
        const u32 head = blockIdx.x % blocks_of_sequence / blocks_of_head;
        const u32 first_column = blockIdx.x % blocks_of_head * COLUMNS, own_column = threadIdx.x / PARTS * OWN;
        const u32 part = (threadIdx.x + layer.first_part) % PARTS;
        // Visits each of this thread's quads of the matrix, with its place in a slot.
        Part state[OWN] = {};
        const auto with_slot = [&](u32 slot, auto visit) {
            const u32 column = head * layer.padded_values + first_column + own_column;
            Quad* quads = reinterpret_cast<Quad*>(layer.states.row(slot) + column * layer.padded_keys) + part;
#pragma unroll
            for (u32 i = 0; i < OWN * ROUNDS; ++i) {
                const u32 own = i / ROUNDS, round = i % ROUNDS;
                if (4 * PARTS * round >= layer.padded_keys) continue;
                visit(state[own][round], quads[own * layer.padded_keys / 4 + round * PARTS]);
            }
        };

        fetch(layer, sequence, 0, head, first_column, shared.stages[0]);
        if (sequence.from != NO_SLOT) with_slot(sequence.from, [](Quad& held, Quad& kept) { held = kept; });
        save_history(layer, sequence, blockIdx.x % blocks_of_sequence, blocks_of_sequence);

        const Save* save = layer.saves + sequence.first_save;
        const Save* const saves_end = save + sequence.saves;
        for (u32 done = 0; done < sequence.rows;) {
            if (done % ROWS == 0) {
                wait_copies<0>();
                __syncthreads();
                fetch(layer, sequence, done + ROWS, head, first_column, shared.stages[(done / ROWS + 1) % 2]);
            }
            const u32 stop = save < saves_end ? save->rows : sequence.rows;
            const u32 count = lesser(stop - done, ROWS - done % ROWS);
            const size_t stride = layer.value_heads * DIM;
            float* o = layer.values + (sequence.row + done) * stride + head * DIM + first_column + own_column;
            advance(state, &shared.stages[done / ROWS % 2][done % ROWS], count, part, own_column, o, stride);
            done += count;
            if (done == stop && save < saves_end) with_slot(save++->slot, [](Quad& held, Quad& kept) { kept = held; });
        }
    }

    // Starts copying the stage that follows `done` of the sequence's rows. Each warp takes whole rows.
    static INLINE void fetch(const Layer& layer, const Recurrence& sequence, u32 done, u32 head, u32 first_column,
                             Row* stage) {
        static_assert(DIM / 4 == WARP, "a lane copies one quad of q and one of k");
        const auto copy = [](const Quad* to, const void* from, u32 quad, bool wanted) {
            copy_async(shared_address(to + quad), static_cast<const uint4*>(from) + quad, true, wanted);
        };
        const u32 key_head = layer.is_tiled ? head % layer.key_heads : head / layer.sharing();
        for (u32 i = warp_id(); i < ROWS && done + i < sequence.rows; i += THREADS / WARP) {
            const size_t row = sequence.row + done + i, own = row * layer.value_heads + head;
            const float* q = layer.keys + 2 * (row * layer.key_heads + key_head) * DIM;
            copy(stage[i].q, q, lane_id(), true);
            copy(stage[i].k, q + DIM, lane_id(), true);
            copy(stage[i].v, layer.values + own * DIM + first_column, lane_id(), lane_id() < COLUMNS / 4);
            copy(&stage[i].gates, layer.gates + own, 0, lane_id() == 0);
        }
        commit_copies();
    }

    // Takes the columns through `count` rows. A row's product with q is summed together with the next row's with k, so
    // that each row waits for only one run of shuffles.
    static INLINE void advance(Part (&state)[OWN], const Row* rows, u32 count, u32 part, u32 own_column, float* o,
                               size_t stride) {
        Part q, k;
        float recall[OWN], output[OWN];
        take(k, rows[0].k, part);
        multiply(recall, k, state);
        add_pairs(recall);
#pragma unroll 2
        for (u32 i = 0; i < count; ++i, o += stride) {
            const float decay = rows[i].gates.at[0], strength = rows[i].gates.at[1];
            take(q, rows[i].q, part);
#pragma unroll
            for (u32 own = 0; own < OWN; ++own) {
                const float v = reinterpret_cast<const float*>(rows[i].v)[own_column + own];
                const float delta = (v - decay * recall[own]) * strength;
#pragma unroll
                for (u32 round = 0; round < ROUNDS; ++round) {
                    const Quad old = state[own][round];
                    state[own][round] =
                        make_quad([&](u32 at) { return __fmaf_rn(k[round].at[at], delta, decay * old.at[at]); });
                }
            }
            take(k, rows[lesser(i + 1, count - 1)].k, part);
            multiply(recall, k, state);
            multiply(output, q, state);
            add_pairs(recall, output);
#pragma unroll
            for (u32 own = 0; own < OWN; ++own) {
                if (part == 0) o[own] = output[own] + 0.0f;
            }
        }
    }

    static INLINE void take(Part& held, const Quad* head, u32 part) {
#pragma unroll
        for (u32 round = 0; round < ROUNDS; ++round) held[round] = head[round * PARTS + part];
    }

    // This lane's partial sum for each of its columns.
    static INLINE void multiply(float (&sums)[OWN], const Part& x, const Part (&state)[OWN]) {
#pragma unroll
        for (u32 own = 0; own < OWN; ++own) {
            sums[own] = 0.0f;
#pragma unroll
            for (u32 i = 0; i < 4 * ROUNDS; ++i) {
                sums[own] = __fmaf_rn(x[i / 4].at[i % 4], state[own][i / 4].at[i % 4], sums[own]);
            }
        }
    }

    // Gives each of a column's lanes the total of their partial sums, in each array.
    template <class... Sums>
    static INLINE void add_pairs(Sums&... sums) {
#pragma unroll
        for (u32 distance = 1; distance < PARTS; distance *= 2) {
#pragma unroll
            for (u32 own = 0; own < OWN; ++own) ((sums[own] += across(sums[own], distance)), ...);
        }
    }

    // Saves the convolution's inputs, which Prepare could not do while other warps were reading the old ones. A thread
    // keeps to its channels, and overwrites the slot that the sequence started from last, oldest tap first.
    static INLINE void save_history(const Layer& layer, const Recurrence& sequence, u32 block, u32 blocks) {
        for (u32 index = warp_id() * blocks + block; index < layer.sources(); index += THREADS / WARP * blocks) {
            const Source head = layer.source(index);
            for (u32 turn = 0; turn < 2 * sequence.saves; ++turn) {
                const Save save = layer.saves[sequence.first_save + turn % sequence.saves];
                if ((save.slot == sequence.from) != (turn >= sequence.saves)) continue;
                for (u32 tap = 0; tap + 1 < layer.taps; ++tap) {
                    const float* x = layer.input(sequence, save.rows, head, tap);
                    const Quad held =
                        make_quad([&](u32 j) { return x && element(j) < head.dim ? x[element(j)] : 0.0f; });
#pragma unroll
                    for (u32 j = 0; j < HELD; ++j) {
                        if (element(j) < head.dim) layer.history(save.slot, head, tap)[element(j)] = held.at[j];
                    }
                }
            }
        }
    }
};

struct Finish : Kernel {
    static constexpr u32 BLOCKS = 4;
    using Args = Layer;

    static INLINE void run(const Layer& layer, Shared&) {
        const size_t row = warp_in_grid() / layer.value_heads;
        const u32 head = warp_in_grid() % layer.value_heads, dim = layer.value_dim;
        if (row >= layer.x.rows) return;
        float o[HELD], z[HELD], gain[HELD];
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) {
            const bool exists = element(j) < dim;
            o[j] = exists ? layer.values[warp_in_grid() * DIM + element(j)] : 0.0f;
            z[j] = exists ? layer.x.row(row)[layer.column(layer.z, head) + element(j)] : 0.0f;
            gain[j] = exists ? layer.gain[element(j)] : 0.0f;
        }
        const float squares = sum_of_squares(o);
        const float scale =
            is_finite(squares) ? inverse_rms(squares, static_cast<float>(dim), layer.epsilon) : canonical_nan();
#pragma unroll
        for (u32 j = 0; j < HELD; ++j) {
            if (element(j) < dim) layer.out.store(row, head * dim + element(j), o[j] * scale * gain[j] * silu(z[j]));
        }
    }
};

}  // namespace delta_net

KERNEL(delta_net_prepare, delta_net::Prepare)
KERNEL(delta_net_narrow, delta_net::Scan<1>)
KERNEL(delta_net_wide, delta_net::Scan<2>)
KERNEL(delta_net_finish, delta_net::Finish)
