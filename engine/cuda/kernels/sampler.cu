// Turns each row of logits into a token and its log probabilities, with no sort. A thread block takes a row.
//
// Probabilities are summed as integers, so the order of the atomics cannot change what a seed samples.

#include "dependent.cuh"
#include "reduce.cuh"
#include "step.cuh"

constexpr int THREADS = 1024;
// The mass of the likeliest token. One that is 2^32 times less likely has none.
constexpr float FULL_MASS = 2147483648.0f;

// A row, which goes on past `vocab` to whole vectors.
struct Logits {
    const float* values;
    int vocab;

    DEVICE int quads() const { return (vocab + 3) / 4; }

    // Calls `visit(token, logit)` for the four tokens of `quad`, in order.
    template <class Visit> DEVICE void each_of(int quad, Visit visit) const {
        const float4 loaded = reinterpret_cast<const float4*>(values)[quad];
        const float logits[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            if (4 * quad + i < vocab) visit(4 * quad + i, logits[i]);
        }
    }

    // The same for this thread's share of the row.
    template <class Visit> DEVICE void each(Visit visit) const {
#pragma unroll 4
        for (int quad = threadIdx.x; quad < quads(); quad += THREADS) each_of(quad, visit);
    }
};

// An integer that orders as `logit` does.
DEVICE u32 rank_of(float logit) { return logit < 0 ? ~__float_as_uint(logit) : __float_as_uint(logit) | 1u << 31; }

// A key orders tokens by logit, and puts the lower id first among equals.
DEVICE u64 key_of(int token, float logit) { return u64(rank_of(logit)) << 32 | ~u32(token); }
DEVICE int token_of(u64 key) { return ~u32(key); }
constexpr u64 ABOVE_ALL_KEYS = ~0ull;

// The best key in this thread's share, or ABOVE_ALL_KEYS if any of it is not finite. Every row pays for this pass.
DEVICE u64 best_if_finite(const Logits& logits) {
    float most = minus_infinity(), zero_or_nan = 0;
    int likeliest = NONE;
    logits.each([&](int token, float logit) {
        zero_or_nan = fmaf(logit, 0, zero_or_nan);
        if (logit > most) most = logit, likeliest = token;
    });
    return zero_or_nan == 0 ? key_of(likeliest, most) : ABOVE_ALL_KEYS;
}

// The best key below `ceiling` in this thread's share.
DEVICE u64 best_below(const Logits& logits, u64 ceiling) {
    u64 best = 0;
    logits.each([&](int token, float logit) {
        const u64 key = key_of(token, logit);
        if (key < ceiling && key > best) best = key;
    });
    return best;
}

// Fills `scratch` with the logits after penalties. Until then it counts how often each token has come.
DEVICE void penalise(const SampleRequest& sample_request, const Logits& logits, const int* table, int last,
                     const int* cached_tokens, u32* scratch) {
    constexpr u32 IN_PROMPT = 1u << 31;
    logits.each([&](int token, float) { scratch[token] = 0; });
    __syncthreads();
    for (int position = threadIdx.x; position <= last; position += THREADS) {
        u32* count = scratch + cached_tokens[slot_of(table, position)];
        position < sample_request.prompt_length ? atomicOr(count, IN_PROMPT) : atomicAdd(count, 1);
    }
    __syncthreads();
    logits.each([&](int token, float logit) {
        if (const u32 seen = scratch[token]) {
            const float count = seen & ~IN_PROMPT;
            logit *= logit > 0 ? fast_reciprocal(sample_request.repetition) : sample_request.repetition;
            logit = logit - sample_request.frequency * count - sample_request.presence * fminf(count, 1);
        }
        scratch[token] = __float_as_uint(logit);
    });
    __syncthreads();
}

// Fills `scratch`, which `logits` may be in already, with the logits after the mask and the additions.
DEVICE void processor_for(const SampleRequest& sample_request, const Logits& logits, const int* words, float* scratch) {
    logits.each([&](int token, float logit) {
        const bool is_allowed = sample_request.mask == NONE || u32(words[sample_request.mask + token / 32]) >> token % 32 & 1;
        scratch[token] = is_allowed ? logit : minus_infinity();
    });
    __syncthreads();
    const Addition* additions = reinterpret_cast<const Addition*>(words + sample_request.additions);
    for (int index = threadIdx.x; index < sample_request.addition_count; index += THREADS) {
        scratch[additions[index].token] += additions[index].value;
    }
    __syncthreads();
}

// The highest rank such that the tokens at or above it have `wanted_of(total)` of the mass, which is from 1 to all.
// A radix select: each of three passes settles 11 bits.
template <class Mass, class Wanted> DEVICE u32 floor_of(const Logits& logits, Mass mass_of, Wanted wanted_of) {
    constexpr int BITS = 11, BUCKETS = 1 << BITS;
    static_assert(BUCKETS == 2 * THREADS, "a thread takes two buckets");
    // In two words, since shared memory has no native 64-bit add.
    __shared__ u32 low[BUCKETS], high[BUCKETS];
    __shared__ u32 found;
    __shared__ u64 still_wanted;

    const int upper = BUCKETS - 1 - 2 * threadIdx.x, lower = upper - 1;
    u32 floor = 0;
#pragma unroll 1
    for (int shift = 2 * BITS; shift >= 0; shift -= BITS) {
        low[upper] = low[lower] = high[upper] = high[lower] = 0;
        __syncthreads();
        logits.each([&](int, float logit) {
            const u32 bucket = (rank_of(logit) ^ floor) >> shift;
            const u32 mass = bucket < BUCKETS ? mass_of(logit) : 0;
            if (mass && atomicAdd(low + bucket, mass) > ~mass) atomicAdd(high + bucket, 1);
        });
        __syncthreads();
        const u64 in_upper = u64(high[upper]) << 32 | low[upper], in_lower = u64(high[lower]) << 32 | low[lower];
        const u64 carried = shift == 2 * BITS ? 0 : still_wanted;
        const Scan scan = block_scan(in_upper + in_lower);
        if (scan.total == 0) return 0;
        const u64 wanted = carried ? carried : wanted_of(scan.total);
        if (scan.before < wanted && wanted <= scan.before + in_upper + in_lower) {
            const bool is_upper = wanted <= scan.before + in_upper;
            found = is_upper ? upper : lower;
            still_wanted = wanted - scan.before - (is_upper ? 0 : in_upper);
        }
        __syncthreads();
        floor |= found << shift;
    }
    return floor;
}

// The token at `uniform` of the way through the mass, or `otherwise` if there is none.
// Each warp sums a stretch of the row, and then the whole block searches the stretch that has the point.
template <class Mass> DEVICE int sample_token(const Logits& logits, Mass mass_of, u64 uniform, int otherwise) {
    __shared__ int stretch_start, sampled;
    __shared__ u64 point_in_stretch;
    const int lane = threadIdx.x % WARP, length = (logits.quads() + THREADS - 1) / THREADS * WARP;
    const int start = threadIdx.x / WARP * length;

    u64 mass = 0;
#pragma unroll 4
    for (int quad = start + lane; quad < min(start + length, logits.quads()); quad += WARP) {
        logits.each_of(quad, [&](int, float logit) { mass += mass_of(logit); });
    }
    // A thread's mass is scattered over its warp's stretch, but the warp's is in one piece.
    const Scan threads = block_scan(mass);
    if (threads.total == 0) return otherwise;
    u64 point = __umul64hi(uniform, threads.total);
    const u64 before_warp = __shfl_sync(ALL_LANES, threads.before, 0);
    if (threads.before <= point && point < threads.before + mass) {
        stretch_start = start;
        point_in_stretch = point - before_warp;
    }
    __syncthreads();

    point = point_in_stretch;
    for (int first = stretch_start; first < logits.quads(); first += THREADS) {
        const int quad = first + threadIdx.x;
        mass = 0;
        if (quad < logits.quads()) logits.each_of(quad, [&](int, float logit) { mass += mass_of(logit); });
        const Scan scan = block_scan(mass);
        if (scan.before <= point && point < scan.before + mass) {
            u64 reached = scan.before;
            logits.each_of(quad, [&](int token, float logit) {
                if (reached <= point) sampled = token;
                reached += mass_of(logit);
            });
        }
        if (point < scan.total) break;
        point -= scan.total;
    }
    __syncthreads();
    return sampled;
}

// Temperature, top-k, top-p and min-p, in that order. Tokens that tie with the last one kept are kept too.
DEVICE int sample(const SampleRequest& sample_request, const Logits& logits, int likeliest) {
    const float most = logits.values[likeliest], scale = sample_request.inverse_temperature * LOG2_E;
    u32 floor = 0;
    float least_weight = 0;
    // Its roundings are spelled out, so that every pass gives a token the very same mass.
    const auto mass_of = [&](float logit) {
        const float weight = fast_exp2(__fmul_rn(__fsub_rn(logit, most), scale));
        return rank_of(logit) >= floor && weight >= least_weight ? __float2uint_rn(weight * FULL_MASS) : 0;
    };
    if (sample_request.top_k != 0 && sample_request.top_k < logits.vocab) {
        floor = floor_of(logits, [](float) { return 1u; }, [&](u64) { return u64(sample_request.top_k); });
    }
    if (sample_request.top_p < 1) {
        floor = floor_of(logits, mass_of, [&](u64 total) {
            return Max()(__double2ull_ru(double(sample_request.top_p) * double(total)), 1ull);
        });
    }
    least_weight = sample_request.min_p;
    return sample_token(logits, mass_of, sample_request.uniform, likeliest);
}

KERNEL(THREADS)
sample(const SampleRequest* sample_requests, const Row* rows, const int* blocks, const int* const* cached_tokens,
         const float* tile, int vocab, int width, u32* scratch, Scored* sampled, Scored* alternatives) {
    const SampleRequest sample_request = sample_requests[blockIdx.x];
    wait_for_earlier_kernels();
    if (sample_request.row == NONE) return;
    const Logits logits = {tile + u64(blockIdx.x) * width, vocab};

    u64 own_best = best_if_finite(logits);
    u64 best = block_reduce(own_best, Max());
    if (best == ABOVE_ALL_KEYS) {
        if (threadIdx.x == 0) sampled[blockIdx.x] = {NONE, 0};
        return;
    }

    int token = sample_request.given;
    if (token == NONE) {
        Logits adjusted = logits;
        u32* own = scratch + u64(blockIdx.x) * width;
        if (sample_request.repetition != 1 || sample_request.frequency != 0 || sample_request.presence != 0) {
            const Row row = rows[sample_request.row];
            penalise(sample_request, logits, blocks + row.tables.paged, row.position, *cached_tokens, own);
            adjusted.values = reinterpret_cast<const float*>(own);
        }
        if (sample_request.mask != NONE || sample_request.addition_count != 0) {
            processor_for(sample_request, adjusted, blocks, reinterpret_cast<float*>(own));
            adjusted.values = reinterpret_cast<const float*>(own);
        }
        const bool is_adjusted = adjusted.values != logits.values;
        token = token_of(is_adjusted ? block_reduce(best_below(adjusted, ABOVE_ALL_KEYS), Max()) : best);
        if (sample_request.inverse_temperature != 0) token = sample(sample_request, adjusted, token);
    }
    if (sample_request.alternatives == NONE) {
        if (threadIdx.x == 0) sampled[blockIdx.x] = {token, 0};
        return;
    }

    // Log probabilities are the model's own, from before the penalties, the logits processor and the temperature.
    const float most = logits.values[token_of(best)];
    float sum = 0;
    logits.each([&](int, float logit) { sum += fast_exp2((logit - most) * LOG2_E); });
    const float log_sum = __log2f(block_reduce(sum, Sum())) * LN_2;
    const auto score = [&](int token) { return Scored{token, __fsub_rn(logits.values[token] - most, log_sum)}; };
    if (threadIdx.x == 0) sampled[blockIdx.x] = score(token);
    // Only the thread whose token was taken has to look for another.
    for (int place = 0; place < sample_request.alternatives; ++place) {
        if (place > 0) {
            if (own_best == best) own_best = best_below(logits, best);
            best = block_reduce(own_best, Max());
        }
        if (threadIdx.x == 0) alternatives[u64(blockIdx.x) * MAX_ALTERNATIVES + place] = score(token_of(best));
    }
}
