// What the kernels of linear attention share. engine/model/src/linear.rs has the arithmetic.
//
// Defined by the host: ACTIVATION, KEY_DIM and VALUE_DIM, which are multiples of 16, TAPS, and DELTA, which is 1
// for a gated DeltaNet and 0 for Mamba-2.
#pragma once

#include "copy.cuh"
#include "dependent.cuh"
#include "reduce.cuh"
#include "step.cuh"

// The rows of a prompt that are taken at a time, and the value dimensions of a warp.
constexpr int TILE = 16;
// A head's q, k and v.
constexpr int KEYS = KEY_DIM, VALUES = 2 * KEY_DIM, CHANNELS = VALUES + VALUE_DIM;
// A head's state is its matrix, and then the convolution's latest inputs, oldest first.
constexpr int MATRIX = KEY_DIM * VALUE_DIM, HEAD_STATE = MATRIX + (TAPS - 1) * CHANNELS;
constexpr float LENGTH_EPSILON = 1e-6f;

// The row and the column that a thread has as `element` of an mma's sum.
DEVICE int row_of(int element) { return threadIdx.x % WARP / QUAD + element / 2 * 8; }
DEVICE int column_of(int fragment, int element) { return fragment * 8 + threadIdx.x % QUAD * 2 + element % 2; }

DEVICE float query_factor(float squares) { return DELTA ? rsqrtf((squares + LENGTH_EPSILON) * KEY_DIM) : 1; }
DEVICE float key_factor(float squares) { return DELTA ? rsqrtf(squares + LENGTH_EPSILON) : 1; }

// How a row of a prompt depends on the rows of its tile, in one value head. With G the decay since the tile began, the
// rows' updates U solve (I + L) U = beta (V - G K S), where L has beta times the scores of the earlier keys. In Mamba-2
// they are just beta V.
struct alignas(16) Mixing {
    u16 scores[TILE];    // its query times each key, decayed from there to here
    u16 solution[TILE];  // its row of (I + L)^-1 beta
    float decayed;       // the logarithm of G, to base 2
    float beta;
};
// Its size in 16 bits. engine/plan/src/layout.rs has it too.
constexpr int MIXING = 40;
static_assert(sizeof(Mixing) == MIXING * sizeof(u16));

// A tile's rows in shared memory, which start in different banks.
template <int WIDTH> struct alignas(16) Rows {
    u16 at[TILE][WIDTH + VECTOR];

    // Of 16 columns, as the first operand of an mma.
    DEVICE void load(int first, u32 (&to)[4]) const { load_matrices(to, &at[threadIdx.x % 16][first + threadIdx.x % WARP / 16 * 8]); }
    DEVICE void transpose(int first, u32 (&to)[4]) const { load_transposed(to, &at[threadIdx.x % 16][first + threadIdx.x % WARP / 16 * 8]); }
};

// Adds `a` times the transpose of `b`, which is laid out as a first operand too.
DEVICE void multiply(const u32 (&a)[4], const u32 (&b)[4], float (&sums)[2][4]) {
    ACTIVATION::mma(sums[0], a, b[0], b[2]), ACTIVATION::mma(sums[1], a, b[1], b[3]);
}

// A layer's buffers and weights.
struct Layer {
    float* states;
    const u16* projected;
    const float* gates;
    const float *convolution, *bias, *decay, *scales;
    float epsilon;
    int key_heads, value_heads, gates_width;
    u16* prepared;  // for each row of a prompt: q, k and v after the convolution, and then each value head's Mixing
    u16* output;

    DEVICE int group() const { return value_heads / key_heads; }
    DEVICE int value_width() const { return value_heads * VALUE_DIM; }
    DEVICE int convolved_width() const { return 2 * key_heads * KEY_DIM + value_width(); }
    DEVICE int prepared_width() const { return convolved_width() + value_heads * MIXING; }
};

// One value head of one sequence, whose rows are counted from its first in the step.
struct Head : Layer {
    Recurrence sequence;
    int head;

    DEVICE const u16* row(int index) const { return projected + u64(sequence.first_row + index) * (convolved_width() + value_width()); }
    DEVICE u16* prepared_row(int index) const { return prepared + u64(sequence.first_row + index) * prepared_width(); }
    DEVICE Mixing* mixing(int index) const { return reinterpret_cast<Mixing*>(prepared_row(index) + convolved_width()) + head; }
    DEVICE float* slot(int index) const { return states + (u64(index) * value_heads + head) * HEAD_STATE; }

    // Where a row has one of the head's channels.
    DEVICE int column(int channel) const {
        return channel < VALUES ? (channel / KEY_DIM * key_heads + head / group()) * KEY_DIM + channel % KEY_DIM
                                : 2 * key_heads * KEY_DIM + head * VALUE_DIM + channel - VALUES;
    }

    // How strongly a row is written to the state.
    DEVICE float beta(int index) const {
        return DELTA ? sigmoid(gates[u64(sequence.first_row + index) * gates_width + head]) : LN_2 * softplus(index);
    }

    // How much of a value goes straight to the output.
    DEVICE float skip() const { return DELTA ? 0 : decay[2 * value_heads + head]; }

    // The logarithm to base 2 of what the state is multiplied by before a row.
    DEVICE float log_decay(int index) const { return -fast_exp2(LOG2_E * decay[head]) * softplus(index); }

    // Of a row's a, in powers of two.
    DEVICE float softplus(int index) const {
        const int second = value_heads + head;
        const float x = gates[u64(sequence.first_row + index) * gates_width + second] + decay[second];
        // The fast logarithm has too large an absolute error for the slow decays, which add up over a long context.
        const float small = fast_exp2(-LOG2_E * fabsf(x));
        const float rest = small < 0.01f ? LOG2_E * small * (1 - small * (0.5f - small * 0.33333333f)) : __log2f(1 + small);
        return LOG2_E * fmaxf(x, 0) + rest;
    }
};

// All take the same arguments, and `RUN` gets the step's sequences and the layer.
#define LINEAR_KERNEL(NAME, RUN)                                                                                       \
    NAME(const Recurrence* sequences, int count, float* const* states, const u16* projected, const float* gates,       \
         const float* convolution, const float* bias, const float* decay, const float* scales, float epsilon,          \
         int key_heads, int value_heads, int gates_width, u16* prepared, u16* output) {                                \
        RUN(sequences, count,                                                                                          \
            {*states, projected, gates, convolution, bias, decay, scales, epsilon, key_heads, value_heads,             \
             gates_width, prepared, output});                                                                          \
    }
