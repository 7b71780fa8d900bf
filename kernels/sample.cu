// The sampler and the log-probabilities. A block takes a row, whose maximum and total reduce.cu has found.
//
// Top-k and top-p each keep a prefix of the ranking, so each is a last key, which a radix search finds without
// sorting. Counts and weights are integers, so the order of the atomic additions doesn't matter.

#include "noise.cuh"
#include "reduce.cuh"

constexpr u32 NO_TOKEN = 0xffffffff;

struct Adjustment {
    u32 token;
    float bias;
    u32 in_prompt, count;
};

// The distribution that was sampled. The host takes the logarithm. A token and the bits of its z follow for each of the
// likeliest. z is -inf for a token that doesn't survive.
struct Survivors {
    u64 wholes, fractions;  // The sums of their weights, and of what rounding dropped, in units of 2^-23.
    u32 last;
    float z;  // The pick's.
};

struct RowSettings {
    double temperature;
    u64 top_p, min_weight, position;
    const Adjustment* adjustments;
    const u32* mask;       // A bit for each token that may be chosen.
    float* adjusted;       // Room for a copy of the row, if there are adjustments or a mask.
    uint2* results;        // Tokens and the bits of their log-probabilities: the pick, or NO_TOKEN, then the likeliest.
    Survivors* survivors;  // Null unless they are wanted.
    u32 key[8];
    u32 adjustment_count, top_k, top_logprobs;
    u32 given;  // NO_TOKEN to sample.
    float repetition_penalty, frequency_penalty, presence_penalty;
    u32 has_mask;
};

// A histogram of 64-bit amounts, in halves, because only 32-bit additions are atomic in one step in shared memory.
struct Histogram {
    static constexpr u32 BITS = 11, BINS = 1 << BITS, PER_LANE = BINS / WARP;
    u32 low[BINS], high[BINS];
    u64 of_lanes[WARP];
    struct Found {
        u32 bin;
        u64 before, through;
    } found;

    INLINE u64 at(u32 bin) const { return static_cast<u64>(high[bin]) << 32 | low[bin]; }

    INLINE void clear() {
        for (u32 bin = threadIdx.x; bin < BINS; bin += blockDim.x) low[bin] = high[bin] = 0;
        __syncthreads();
    }

    INLINE void add(u32 bin, u64 amount) {
        const u32 small = static_cast<u32>(amount);
        const u32 carried = (amount + atomicAdd(&low[bin], small)) >> 32;
        if (carried) atomicAdd(&high[bin], carried);
    }

    // The first bin at which the running sum reaches `target`.
    INLINE Found reach(u64 target) {
        __syncthreads();
        if (threadIdx.x < WARP) {
            u64 sum = 0;
            for (u32 i = 0; i < PER_LANE; ++i) sum += at(threadIdx.x * PER_LANE + (i + threadIdx.x) % PER_LANE);
            of_lanes[threadIdx.x] = sum;
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            u64 before = 0;
            u32 bin = 0;
            for (; before + of_lanes[bin / PER_LANE] < target; bin += PER_LANE) before += of_lanes[bin / PER_LANE];
            for (; before + at(bin) < target; ++bin) before += at(bin);
            found = {bin, before, before + at(bin)};
        }
        __syncthreads();
        return found;
    }
};

struct Sample : Kernel {
    static constexpr u32 THREADS = 512;
    struct Args {
        View logits, totals;
        const u64* best;
        const RowSettings* settings;
    };
    struct Shared {
        Reducer reducer;
        Histogram histogram;
    };

    // A row after the bias, the penalties and the mask.
    struct Row {
        const float* logits;
        u32 count;
        double max, temperature;

        INLINE float scaled(float logit) const { return static_cast<float>(__ddiv_rn(logit - max, temperature)); }
        static INLINE float unrounded_weight(float z) { return exponential(z) * 0x1p40f; }
        static INLINE u64 weight(float z) { return static_cast<u64>(unrounded_weight(z)); }

        // Calls `visit(key, logit)` for this thread's share of the keys from `first` to `last`, a few loads at a time.
        template <class Visit>
        INLINE void for_each(u64 first, u64 last, Visit visit) const {
#pragma unroll 2
            for (u32 token = 4 * threadIdx.x; token < count; token += 4 * blockDim.x) {
                const Quad quad = quad_at(logits + token);
#pragma unroll
                for (u32 i = 0; i < 4; ++i) {
                    const u64 key = rank_key(quad.at[i], token + i);
                    if (token + i < count && key >= first && key <= last) visit(key, quad.at[i]);
                }
            }
        }
    };

    static INLINE void adjust(const float* logits, u32 count, const RowSettings& settings) {
        // The lowest bit is this token's.
        const auto allowed = [&](u32 token) {
            return settings.has_mask ? settings.mask[token / 32] >> token % 32 : ~0u;
        };
        for (u32 token = 4 * threadIdx.x; token < count; token += 4 * blockDim.x) {
            Quad quad = quad_at(logits + token);
            const u32 bits = allowed(token);
#pragma unroll
            for (u32 i = 0; i < 4; ++i) quad.at[i] = bits >> i & 1 ? quad.at[i] : -INFINITY;
            *reinterpret_cast<Quad*>(settings.adjusted + token) = quad;
        }
        __syncthreads();
        for (u32 i = threadIdx.x; i < settings.adjustment_count; i += blockDim.x) {
            const Adjustment adjustment = settings.adjustments[i];
            if (!(allowed(adjustment.token) & 1)) continue;
            float logit = logits[adjustment.token] + adjustment.bias;
            if (adjustment.in_prompt > 0 || adjustment.count > 0) {
                logit =
                    logit < 0.0f ? logit * settings.repetition_penalty : __fdiv_rn(logit, settings.repetition_penalty);
            }
            if (adjustment.count > 0) {
                const float times = static_cast<float>(adjustment.count);
                logit = __fmaf_rn(times, -settings.frequency_penalty, logit) - settings.presence_penalty;
            }
            settings.adjusted[adjustment.token] = logit;
        }
        __syncthreads();
    }

    // The end of the shortest prefix whose amounts reach `target`, among the keys up to `last`, which do reach it.
    template <class Amount>
    static INLINE u64 prefix_end(const Row& row, u64 last, u64 target, Histogram& histogram, Amount amount) {
        u64 first = 0;
        for (u32 shift = 64 - Histogram::BITS;; shift -= lesser(shift, Histogram::BITS)) {
            histogram.clear();
            row.for_each(first, last, [&](u64 key, float logit) {
                if (const u64 own = amount(logit)) histogram.add((key - first) >> shift, own);
            });
            const Histogram::Found found = histogram.reach(target);
            first += static_cast<u64>(found.bin) << shift;
            last = lesser(last, first + ((u64{1} << shift) - 1));
            if (found.through == target || shift == 0) return last;
            target -= found.before;
        }
    }

    // The last key that top-k and top-p keep.
    static INLINE u64 last_kept(const Row& row, const RowSettings& settings, Shared& shared) {
        u64 last = LAST_KEY;
        if (settings.top_k > 0 && settings.top_k < row.count) {
            last = prefix_end(row, last, settings.top_k, shared.histogram, [](float) { return u64{1}; });
        }
        if (settings.top_p >> 32) return last;
        const auto weight = [&](float logit) { return Row::weight(row.scaled(logit)); };
        u64 total = 0;
        row.for_each(0, last, [&](u64, float logit) { total += weight(logit); });
        total = shared.reducer.fold(total, [](u64 a, u64 b) { return a + b; });
        const u64 needed =
            (total >> 32) * settings.top_p + (((total & 0xffffffff) * settings.top_p + 0xffffffff) >> 32);
        return prefix_end(row, last, greater<u64>(needed, 1), shared.histogram, weight);
    }

    // The best key of scaled logit plus noise in this thread's share, which is whole blocks of noise.
    static INLINE u64 race(const Row& row, const RowSettings& settings, u64 last) {
        constexpr u32 WORDS = NoiseBlock::WORDS;
        u64 winner = LAST_KEY;
        for (u32 first = WORDS * threadIdx.x; first < row.count; first += WORDS * blockDim.x) {
            u32 kept = 0;
#pragma unroll
            for (u32 j = 0; j < WORDS; j += 4) {
                const Quad quad = first + j < row.count ? quad_at(row.logits + first + j) : Quad{};
#pragma unroll
                for (u32 i = j; i < j + 4; ++i) {
                    kept |= (first + i < row.count && rank_key(quad.at[i - j], first + i) <= last) << i;
                }
            }
            if (!kept) continue;
            const NoiseBlock noise(settings.key, settings.position, first / WORDS);
            for (; kept; kept &= kept - 1) {
                const u32 i = __ffs(kept) - 1;
                const float z = row.scaled(row.logits[first + i]);
                if (Row::weight(z) < settings.min_weight) continue;
                winner = lesser(winner, rank_key(z + gumbel(noise.word(i)), first + i));
            }
        }
        return winner;
    }

    // Describes the tokens up to the key `last` that min-p keeps.
    static INLINE void describe(const Row& row, const RowSettings& settings, u64 last, u32 picked, Reducer& reducer) {
        u64 wholes = 0, fractions = 0, lowest = 0;
        row.for_each(0, last, [&](u64 key, float logit) {
            const float unrounded = Row::unrounded_weight(row.scaled(logit));
            const u64 weight = static_cast<u64>(unrounded);
            if (weight < settings.min_weight) return;
            wholes += weight;
            fractions += static_cast<u32>((unrounded - static_cast<float>(weight)) * 0x1p23f);
            lowest = greater(lowest, key);
        });
        const auto add = [](u64 a, u64 b) { return a + b; };
        wholes = reducer.fold(wholes, add);
        fractions = reducer.fold(fractions, add);
        lowest = ~reducer.least(~lowest);

        const auto z_of = [&](u32 token) {
            const float logit = row.logits[token], z = row.scaled(logit);
            return rank_key(logit, token) <= last && Row::weight(z) >= settings.min_weight ? z : -INFINITY;
        };
        if (threadIdx.x == 0) *settings.survivors = {wholes, fractions, index_of(lowest), z_of(picked)};
        uint2* likeliest = reinterpret_cast<uint2*>(settings.survivors + 1);
        for_each_ranked(row.logits, row.count, settings.top_logprobs, reducer, [&](u32 place, u64 key) {
            if (threadIdx.x == 0) likeliest[place] = uint2{index_of(key), __float_as_uint(z_of(index_of(key)))};
        });
    }

    static INLINE u32 pick(const float* logits, u32 count, u64 best, const RowSettings& settings, Shared& shared) {
        if (settings.given != NO_TOKEN && !settings.survivors) return settings.given;
        if (settings.adjustment_count > 0 || settings.has_mask) {
            adjust(logits, count, settings);
            logits = settings.adjusted;
            best = shared.reducer.least(first_key(logits, count));
            if (!is_finite(value_of(best))) return NO_TOKEN;
        }
        // At temperature 0 only the first token survives, and its z is 0 at any other.
        const bool is_greedy = settings.temperature == 0.0;
        const Row row = {logits, count, value_of(best), is_greedy ? 1.0 : settings.temperature};
        const u64 last = is_greedy ? best : last_kept(row, settings, shared);
        u32 token = settings.given;
        if (token == NO_TOKEN) token = index_of(is_greedy ? best : shared.reducer.least(race(row, settings, last)));
        if (settings.survivors) describe(row, settings, last, token, shared.reducer);
        return token;
    }

    static INLINE void run(const Args& args, Shared& shared) {
        const RowSettings& settings = args.settings[blockIdx.x];
        const float* logits = args.logits.row(blockIdx.x);
        const u32 count = args.logits.cols;
        const u64 best = args.best[blockIdx.x];
        const float max = value_of(best), log_total = logarithm(*args.totals.row(blockIdx.x));
        const auto report = [&](u32 place, u32 token) {
            if (threadIdx.x != 0) return;
            const float logprob = token == NO_TOKEN ? 0.0f : logits[token] - max - log_total;
            settings.results[place] = uint2{token, __float_as_uint(logprob)};
        };
        report(0, is_finite(max) ? pick(logits, count, best, settings, shared) : NO_TOKEN);
        for_each_ranked(logits, count, settings.top_logprobs, shared.reducer,
                        [&](u32 place, u64 key) { report(1 + place, index_of(key)); });
    }
};

// Replaces each row's number with the token that it picked. A row that failed gives 0, which is safe to look up.
struct TakePicks : Kernel {
    struct Args {
        const RowSettings* settings;
        u32* rows;
        size_t count;
    };

    static INLINE void run(const Args& args, Shared&) {
        for (size_t i = threadIdx.x; i < args.count; i += blockDim.x) {
            const u32 token = args.settings[args.rows[i]].results[0].x;
            args.rows[i] = token == NO_TOKEN ? 0 : token;
        }
    }
};

KERNEL(take_picks, TakePicks)
KERNEL(sample, Sample)
