// Activations in FP8, for a GEMM that multiplies FP8 weights as they are, on the FP8 tensor cores of sm_89 and later.
//
// A row is E4M3 quants, and then a scale for each group of 128, as DeepSeek-V3 has them. For `mma`, the eight inputs that
// a lane takes of one slab lie beside its eight of the next, so that it reads both at once. For `wgmma`, a slab has the first
// four of each vector and then the rest, which is how the lanes hold the weights.
//
// These tensor cores add with only about 13 bits, so each stage's sums are taken by themselves, and added up in f32.
#pragma once

#include "dependent.cuh"
#include "stage.cuh"
#include "wgmma.cuh"

static_assert(DEPTH == (WGMMA ? 4 : 2) * SLAB, "a stage has one swizzled strip, or one vector of quants for each lane");

constexpr u32 INPUT_GROUP = 128;
constexpr float LARGEST_FP8 = 448;

DEVICE u32 input_groups(u32 inputs) { return (inputs + INPUT_GROUP - 1) / INPUT_GROUP; }

DEVICE u32 to_fp8(float low, float high) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
}

// blockIdx.x is the row. Its last group is filled up with zeros. Pitches count 16 bits, as the GEMM's do.
KERNEL(128) quantize_rows(const u16* input, u32 input_pitch, u32 inputs, u16* quantized, u32 quantized_pitch) {
    const u32 vector = blockIdx.y * blockDim.x + threadIdx.x, first = vector * VECTOR, groups = input_groups(inputs);
    overlap_with_neighbours();
    Vector values = {};
    if (first < inputs) values = load<ACTIVATION>(input + u64(blockIdx.x) * input_pitch + first);
    // A group of zeros must have a scale that can be divided by.
    float most = 1e-20f;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) most = fmaxf(most, fabsf(values.at[i]));
    const float scale = warp_reduce<INPUT_GROUP / VECTOR>(most, Max()) * (1 / LARGEST_FP8), factor = fast_reciprocal(scale);
    if (first >= groups * INPUT_GROUP) return;

    const auto pair = [&](int i) { return to_fp8(values.at[2 * i] * factor, values.at[2 * i + 1] * factor); };
    u16* row = quantized + u64(blockIdx.x) * quantized_pitch;
    const uint2 words = {pair(0) | pair(1) << 16, pair(2) | pair(3) << 16};
    if (WGMMA) {
        u32* place = reinterpret_cast<u32*>(row) + vector / QUAD * 8 + vector % QUAD;
        place[0] = words.x, place[QUAD] = words.y;
    } else {
        reinterpret_cast<uint2*>(row)[vector / 8 * 8 + vector % QUAD * 2 + vector / QUAD % 2] = words;
    }
    if (first % INPUT_GROUP == 0) reinterpret_cast<float*>(row + groups * INPUT_GROUP / 2)[first / INPUT_GROUP] = scale;
}

// Takes the place of Rows in a stage.
template <u32 ROWS> struct alignas(WGMMA ? 1024 : 128) Fp8Rows {
    static constexpr u32 VECTORS = DEPTH / 16;
    uint4 quants[ROWS][VECTORS];
    float scales[ROWS];

    template <u32 THREADS, class StartOf> DEVICE void copy(StartOf start_of, u32 rows, u32 first_input, u32 inputs) {
#pragma unroll
        for (u32 first = 0; first < ROWS; first += THREADS / VECTORS) {
            const u32 row = first + threadIdx.x / VECTORS, vector = threadIdx.x % VECTORS;
            start_copy(&quants[row][vector ^ (WGMMA ? row % 8 : 0)], start_of(row) + first_input / 2 + vector * VECTOR, row < rows);
        }
        if (threadIdx.x >= ROWS) return;
        const float* own = reinterpret_cast<const float*>(start_of(threadIdx.x) + input_groups(inputs) * INPUT_GROUP / 2);
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(scales + threadIdx.x)),
                     "l"(__cvta_generic_to_global(own + first_input / INPUT_GROUP)), "r"(threadIdx.x < rows ? 4 : 0)
                     : "memory");
    }
};

#if WGMMA
template <class Weights, int PANELS, u32 ROWS>
DEVICE void multiply(const Weights (&weights)[PANELS], const Fp8Rows<ROWS>& activations, u32 first_input, u32,
                     float (&sums)[PANELS][ROWS / 8][4]) {
    const u32 g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
    const auto& right = reinterpret_cast<const Swizzled<ROWS, DEPTH / 2>&>(activations);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
        u32 operands[DEPTH / SLAB][4];
#pragma unroll
        for (int i = 0; i < 2 * DEPTH / SLAB; ++i) {
            const uint2 words = weights[panel].values[Weights::place(i / 2, t, i % 2, g)];
            operands[i / 2][i % 2 * 2] = words.x, operands[i / 2][i % 2 * 2 + 1] = words.y;
        }
        float unscaled[ROWS / 8][4];
        const auto issue = [&] {
            wgmma_fp8<ROWS / 8, false>(unscaled, operands[0], right.descriptor(0, 0));
#pragma unroll
            for (int slab = 1; slab < DEPTH / SLAB; ++slab) wgmma_fp8<ROWS / 8, true>(unscaled, operands[slab], right.descriptor(0, 16 * slab));
        };
        start_wgmmas(issue, operands);
        const float block = Weights::IS_SCALED ? weights[panel].scales(first_input / SLAB, 0).x : 1;
        finish_wgmmas<0>(unscaled);
#pragma unroll
        for (int fragment = 0; fragment < ROWS / 8; ++fragment) {
            const float2 scales = *reinterpret_cast<const float2*>(activations.scales + 8 * fragment + 2 * t);
#pragma unroll
            for (int i = 0; i < 4; ++i) sums[panel][fragment][i] += unscaled[fragment][i] * (block * (i % 2 ? scales.y : scales.x));
        }
    }
}
#else
// As the 16-bit mma, but with four values to a word.
DEVICE void mma_fp8(float (&sum)[4], uint2 low, uint2 high, u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                 : "r"(low.x), "r"(low.y), "r"(high.x), "r"(high.y), "r"(b0), "r"(b1));
}

template <class Weights, int PANELS, u32 ROWS>
DEVICE void multiply(const Weights (&weights)[PANELS], const Fp8Rows<ROWS>& activations, u32 first_input, u32 rows,
                     float (&sums)[PANELS][ROWS / 8][4]) {
    constexpr int RUN = 4;
    const u32 g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
    uint2 operands[PANELS][4];
    float blocks[PANELS];
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
        blocks[panel] = Weights::IS_SCALED ? weights[panel].scales(first_input / SLAB, 0).x : 1;
#pragma unroll
        for (int word = 0; word < 4; ++word) operands[panel][word] = weights[panel].values[Weights::place(word / 2, t, word % 2, g)];
    }
#pragma unroll
    for (int first = 0; first < ROWS / 8; first += RUN) {
        if (first > 0 && 8 * first >= rows) continue;
#pragma unroll
        for (int fragment = first; fragment < first + RUN; ++fragment) {
            const uint4 quants = activations.quants[8 * fragment + g][t];
            const float2 scales = *reinterpret_cast<const float2*>(activations.scales + 8 * fragment + 2 * t);
#pragma unroll
            for (int panel = 0; panel < PANELS; ++panel) {
                float unscaled[4] = {};
                mma_fp8(unscaled, operands[panel][0], operands[panel][1], quants.x, quants.y);
                mma_fp8(unscaled, operands[panel][2], operands[panel][3], quants.z, quants.w);
#pragma unroll
                for (int i = 0; i < 4; ++i) sums[panel][fragment][i] += unscaled[i] * (blocks[panel] * (i % 2 ? scales.y : scales.x));
            }
        }
    }
}
#endif
