// One warp's running softmax for 16 queries, which both attention kernels feed with keys.
#pragma once

#include "cache.cuh"
#include "reduce.cuh"

// The sums of a wide head's output would not fit in registers, so neighbouring thread blocks each take a part of it.
// In wide.cu, the warps of one do.
#ifdef VALUE_DIM
constexpr int PARTS = 4, PART_DIM = VALUE_DIM / PARTS;
#else
constexpr int PARTS = (HEAD_DIM + 127) / 128, PART_DIM = HEAD_DIM / PARTS;
#endif

DEVICE int first_dim_of_part() { return blockIdx.x % PARTS * PART_DIM; }

// Below every score but finite, so that a query that has met no key yet makes no NaN.
constexpr float NO_SCORE = -1e30f;

// What a head's sink, if it has one, adds to the sum of its weights.
DEVICE float weight_of(const float* sink, float most) { return sink ? fast_exp2(LOG2_E * *sink - most) : 0; }

// Lane 4g + t has queries g and g + 8. OUTPUT_TILES mma tiles of 8 columns hold their weighted values.
template <int OUTPUT_TILES> struct RunningSoftmax {
    float most[2] = {NO_SCORE, NO_SCORE};  // in powers of two
    float sum[2] = {};                     // this lane's share
    float output[OUTPUT_TILES][4] = {};

    // Takes in the scores of 8 * TILES keys, and gives their weights as the left operand for the values.
    template <int TILES> DEVICE void weigh(float (&scores)[TILES][4], u32 (&weights)[TILES / 2][4]) {
#pragma unroll
        for (int half = 0; half < 2; ++half) rescale(half, exponentiate(half, scores)), pack(half, scores, weights);
    }

    // Its three steps, for one of the lane's queries. The first returns the decay that the second needs.
    template <int TILES> DEVICE float exponentiate(int half, float (&scores)[TILES][4]) {
        const float scale = LOG2_E * CACHE_GAIN * rsqrtf(HEAD_DIM);
        float best = minus_infinity();
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) best = fmaxf(best, fmaxf(scores[tile][2 * half], scores[tile][2 * half + 1]));
        best = fmaxf(most[half], scale * warp_reduce<QUAD>(best, Max()));
        const float decay = fast_exp2(most[half] - best);
        most[half] = best;
        sum[half] *= decay;
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
            float* pair = scores[tile] + 2 * half;
            pair[0] = fast_exp2(scale * pair[0] - best), pair[1] = fast_exp2(scale * pair[1] - best);
            sum[half] += pair[0] + pair[1];
        }
        return decay;
    }

    DEVICE void rescale(int half, float decay) {
#pragma unroll
        for (int tile = 0; tile < OUTPUT_TILES; ++tile) output[tile][2 * half] *= decay, output[tile][2 * half + 1] *= decay;
    }

    template <int TILES> static DEVICE void pack(int half, const float (&scores)[TILES][4], u32 (&weights)[TILES / 2][4]) {
#pragma unroll
        for (int tile = 0; tile < TILES; ++tile) {
            weights[tile / 2][tile % 2 * 2 + half] = CACHED::pack(scores[tile][2 * half], scores[tile][2 * half + 1]);
        }
    }

    // A sink is as a first key whose value is zero.
    DEVICE void start_from(int half, float sink) { most[half] = LOG2_E * sink, sum[half] = threadIdx.x % QUAD == 0; }

    DEVICE float total(int half) const { return warp_reduce<QUAD>(sum[half], Sum()); }
};

// Hides the keys, counted from `first_key`, that come after each of the lane's two queries, or before its window.
template <int TILES>
DEVICE void mask(float (&scores)[TILES][4], int first_key, int position, int second_position, int window) {
#pragma unroll
    for (int tile = 0; tile < TILES; ++tile) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int key = first_key + 8 * tile + 2 * (threadIdx.x % QUAD) + i % 2;
            if (u32((i < 2 ? position : second_position) - key) >= u32(window)) scores[tile][i] = minus_infinity();
        }
    }
}
