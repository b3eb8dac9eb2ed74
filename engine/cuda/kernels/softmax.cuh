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
    template <int TILES> DEVICE void weigh(const float (&scores)[TILES][4], u32 (&weights)[TILES / 2][4]) {
        const float scale = LOG2_E * CACHE_GAIN * rsqrtf(HEAD_DIM);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float best = minus_infinity();
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                best = fmaxf(best, fmaxf(scores[tile][2 * half], scores[tile][2 * half + 1]));
            }
            best = fmaxf(most[half], scale * warp_reduce<QUAD>(best, Max()));
            const float decay = fast_exp2(most[half] - best);
            most[half] = best;
            sum[half] *= decay;
#pragma unroll
            for (int tile = 0; tile < OUTPUT_TILES; ++tile) {
                output[tile][2 * half] *= decay;
                output[tile][2 * half + 1] *= decay;
            }
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                const float first = fast_exp2(scale * scores[tile][2 * half] - best);
                const float second = fast_exp2(scale * scores[tile][2 * half + 1] - best);
                sum[half] += first + second;
                weights[tile / 2][tile % 2 * 2 + half] = CACHED::pack(first, second);
            }
        }
    }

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
