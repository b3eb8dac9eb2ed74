// Linear attention, from the convolution to the gate. engine/model/src/linear.rs has the arithmetic.
//
// blockIdx.x is the sequence and blockIdx.y the value head, whose state stays in registers for all of the sequence's rows.
// Defined by the host: ACTIVATION, KEY_DIM and VALUE_DIM, which are multiples of 16, TAPS, and DELTA, which is 1
// for a gated DeltaNet and 0 for Mamba-2.

#include "dependent.cuh"
#include "reduce.cuh"
#include "step.cuh"

// The rows that the chunked kernel takes at a time, and the value dimensions of a warp.
constexpr int TILE = 16;
constexpr int WARPS = VALUE_DIM / TILE, THREADS = WARPS * WARP;
// A head's q, k and v.
constexpr int KEYS = KEY_DIM, VALUES = 2 * KEY_DIM, CHANNELS = VALUES + VALUE_DIM;
constexpr int OWN_CHANNELS = (CHANNELS + THREADS - 1) / THREADS;
constexpr int FRAGMENTS = KEY_DIM / 8;
constexpr int HEAD_STATE = KEY_DIM * VALUE_DIM + (TAPS - 1) * CHANNELS;
constexpr float LENGTH_EPSILON = 1e-6f;

// The row and the column that a thread has as `element` of an mma's sum.
DEVICE int row_of(int element) { return threadIdx.x % WARP / QUAD + element / 2 * 8; }
DEVICE int column_of(int fragment, int element) { return fragment * 8 + threadIdx.x % QUAD * 2 + element % 2; }
DEVICE int value_dim_of(int element) { return threadIdx.x / WARP * TILE + row_of(element); }

// A thread's part of a head's state. Memory has it in the same order, so that every access is whole sectors.
struct State {
    // Transposed, as the sums of an mma: a row for each value dimension.
    float matrix[FRAGMENTS][4];
    // For each of the thread's channels, the convolution's inputs, oldest first. The last is not kept.
    float inputs[OWN_CHANNELS][TAPS];

    template <bool STORES> DEVICE void exchange(float* slot) {
#pragma unroll
        for (int n = 0; n < FRAGMENTS; ++n) {
            float4* place = reinterpret_cast<float4*>(slot) + n * THREADS + threadIdx.x;
            if (STORES) {
                *place = {matrix[n][0], matrix[n][1], matrix[n][2], matrix[n][3]};
            } else {
                const float4 held = *place;
                matrix[n][0] = held.x, matrix[n][1] = held.y, matrix[n][2] = held.z, matrix[n][3] = held.w;
            }
        }
#pragma unroll
        for (int own = 0; own < OWN_CHANNELS; ++own) {
            const int channel = own * THREADS + threadIdx.x;
#pragma unroll
            for (int tap = 0; tap < TAPS - 1 && channel < CHANNELS; ++tap) {
                float& place = slot[KEY_DIM * VALUE_DIM + tap * CHANNELS + channel];
                if (STORES) place = inputs[own][tap]; else inputs[own][tap] = place;
            }
        }
    }
};

// What one head of one sequence works on.
struct Head {
    Recurrence sequence;
    float* states;
    const u16* projected;
    const float* gates;
    const float *convolution, *bias, *decay, *scales;
    float epsilon;
    int key_heads, gates_width;
    u16* output;

    DEVICE int value_width() const { return gridDim.y * VALUE_DIM; }
    DEVICE int convolved_width() const { return 2 * key_heads * KEY_DIM + value_width(); }
    DEVICE const u16* row(int index) const {
        return projected + u64(sequence.first_row + index) * (convolved_width() + value_width());
    }
    DEVICE float* slot(int index) const { return states + (u64(index) * gridDim.y + blockIdx.y) * HEAD_STATE; }

    DEVICE State start() const {
        State state = {};
        if (sequence.from != NONE) state.exchange<false>(slot(sequence.from));
        return state;
    }

    // The next number of rows after which the state is stored.
    DEVICE int stop_after(int done) const {
        const int first = sequence.copy_rows[0], second = sequence.copy_rows[1];
        return min(first > done ? first : sequence.rows, second > done ? second : sequence.rows);
    }

    DEVICE void save(State& state, int done) const {
        if (done == sequence.copy_rows[0]) state.exchange<true>(slot(sequence.copies[0]));
        if (done == sequence.copy_rows[1]) state.exchange<true>(slot(sequence.copies[1]));
        if (done == sequence.rows) state.exchange<true>(slot(sequence.to));
    }

    // Fills `count` rows of `convolved` from row `first` of the sequence on, and the rest with zeros.
    template <int ROWS, int PITCH> DEVICE void convolve(State& state, int first, int count, float (&convolved)[ROWS][PITCH]) const {
#pragma unroll
        for (int own = 0; own < OWN_CHANNELS; ++own) {
            const int channel = own * THREADS + threadIdx.x, key_head = blockIdx.y / (gridDim.y / key_heads);
            if (channel >= CHANNELS) continue;
            const int column = channel < VALUES ? (channel / KEY_DIM * key_heads + key_head) * KEY_DIM + channel % KEY_DIM
                                                : 2 * key_heads * KEY_DIM + blockIdx.y * VALUE_DIM + channel - VALUES;
            float weights[TAPS], (&inputs)[TAPS] = state.inputs[own];
            u32 stored[ROWS];
#pragma unroll
            for (int tap = 0; tap < TAPS; ++tap) weights[tap] = convolution[column * TAPS + tap];
#pragma unroll
            for (int i = 0; i < ROWS; ++i) stored[i] = i < count ? row(first + i)[column] : 0;
#pragma unroll
            for (int i = 0; i < ROWS; ++i) {
                float sum = 0;
                if (i < count) {
                    if (!DELTA) sum = bias[column];
                    inputs[TAPS - 1] = ACTIVATION::unpack(stored[i]).x;
#pragma unroll
                    for (int tap = 0; tap < TAPS; ++tap) sum += weights[tap] * inputs[tap];
#pragma unroll
                    for (int tap = 0; tap < TAPS - 1; ++tap) inputs[tap] = inputs[tap + 1];
                }
                convolved[i][channel] = gated(sum, 1);
            }
        }
    }

    // How strongly a row is written to the state.
    DEVICE float beta(int index) const {
        return DELTA ? sigmoid(gates[u64(sequence.first_row + index) * gates_width + blockIdx.y]) : LN_2 * softplus(index);
    }

    // How much of a value goes straight to the output.
    DEVICE float skip() const { return DELTA ? 0 : decay[2 * gridDim.y + blockIdx.y]; }

    // The logarithm to base 2 of what the state is multiplied by before a row.
    DEVICE float log_decay(int index) const { return -fast_exp2(LOG2_E * decay[blockIdx.y]) * softplus(index); }

    // Of a row's a, in powers of two.
    DEVICE float softplus(int index) const {
        const int second = gridDim.y + blockIdx.y;
        const float x = gates[u64(sequence.first_row + index) * gates_width + second] + decay[second];
        // The fast logarithm has too large an absolute error for the slow decays, which add up over a long context.
        const float small = fast_exp2(-LOG2_E * fabsf(x));
        const float rest = small < 0.01f ? LOG2_E * small * (1 - small * (0.5f - small * 0.33333333f)) : __log2f(1 + small);
        return LOG2_E * fmaxf(x, 0) + rest;
    }

    // A warp gates a row of `recalled` with z, in a gated DeltaNet after a norm.
    template <int PITCH> DEVICE void finish(int first, int count, const float (*recalled)[PITCH]) const {
        for (int i = threadIdx.x / WARP; i < count; i += WARPS) {
            float squares = 0;
            for (int dim = threadIdx.x % WARP; dim < VALUE_DIM; dim += WARP) squares += recalled[i][dim] * recalled[i][dim];
            const float factor = rsqrtf(warp_reduce(squares, Sum()) * (1.0f / VALUE_DIM) + epsilon);
            const auto normed = [&](int dim) { return recalled[i][dim] * (DELTA ? factor * scales[dim] : 1); };
            for (int dim = threadIdx.x % WARP * 2; dim < VALUE_DIM; dim += 2 * WARP) {
                const int column = blockIdx.y * VALUE_DIM + dim;
                const float2 z = ACTIVATION::unpack(*reinterpret_cast<const u32*>(row(first + i) + convolved_width() + column));
                *reinterpret_cast<u32*>(output + u64(sequence.first_row + first + i) * value_width() + column) =
                    ACTIVATION::pack(gated(z.x, normed(dim)), gated(z.y, normed(dim + 1)));
            }
        }
    }
};

DEVICE float query_factor(float squares) { return DELTA ? rsqrtf((squares + LENGTH_EPSILON) * KEY_DIM) : 1; }
DEVICE float key_factor(float squares) { return DELTA ? rsqrtf(squares + LENGTH_EPSILON) : 1; }

// One row, all in f32. A quad has all the key dimensions of two value dimensions.
DEVICE void step(const Head& head) {
    __shared__ float convolved[1][CHANNELS], recalled[1][VALUE_DIM];
    State state = head.start();
    const float beta = head.beta(0), decay = fast_exp2(head.log_decay(0));
    head.convolve(state, 0, 1, convolved);
    __syncthreads();

    float qq = 0, kk = 0, qk = 0, by_query[2] = {}, by_key[2] = {};
#pragma unroll
    for (int n = 0; n < FRAGMENTS; ++n) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
            const float q = convolved[0][column_of(n, e)], k = convolved[0][KEYS + column_of(n, e)];
            if (e < 2) qq += q * q, kk += k * k, qk += q * k;
            by_query[e / 2] += state.matrix[n][e] * q, by_key[e / 2] += state.matrix[n][e] * k;
        }
    }
    const auto all = [](float part) { return warp_reduce<QUAD>(part, Sum()); };
    const float of_query = query_factor(all(qq)), of_key = key_factor(all(kk)), overlap = all(qk);
    float update[2];
    // Or the keys would stay in registers meanwhile, and only one thread block would fit a multiprocessor.
    asm volatile("" ::: "memory");
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int dim = value_dim_of(2 * half);
        update[half] = of_key * beta * (convolved[0][VALUES + dim] - (DELTA ? decay * of_key * all(by_key[half]) : 0));
        const float value = of_query * (decay * all(by_query[half]) + overlap * update[half]) + head.skip() * convolved[0][VALUES + dim];
        if (threadIdx.x % QUAD == 0) recalled[0][dim] = value;
    }
#pragma unroll
    for (int n = 0; n < FRAGMENTS; ++n) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
            state.matrix[n][e] = decay * state.matrix[n][e] + convolved[0][KEYS + column_of(n, e)] * update[e / 2];
        }
    }
    head.save(state, 1);
    __syncthreads();
    head.finish(0, 1, recalled);
}

// A matrix of 16 bits in shared memory, whose rows start in different banks.
template <int ROWS, int WIDTH> struct alignas(16) Matrix {
    u16 at[ROWS][WIDTH + VECTOR];

    DEVICE void set(int row, int column, float value) { at[row][column] = ACTIVATION::pack(value, 0); }
    DEVICE u32 pair(int row, int column) const { return *reinterpret_cast<const u32*>(&at[row][column]); }

    // Adds `a` times the transpose of 8 rows and 16 columns to `sum`.
    DEVICE void multiply(const u32 (&a)[4], int fragment, int first_column, float (&sum)[4]) const {
        const int row = fragment * 8 + row_of(0), column = first_column + column_of(0, 0);
        ACTIVATION::mma(sum, a, pair(row, column), pair(row, column + 8));
    }
};

// Two sums side by side, as the first operand of another mma.
struct Operand {
    u32 words[4];

    DEVICE Operand(const float (&left)[4], const float (&right)[4])
        : words{ACTIVATION::pack(left[0], left[1]), ACTIVATION::pack(left[2], left[3]),
                ACTIVATION::pack(right[0], right[1]), ACTIVATION::pack(right[2], right[3])} {}
};

// One warp gives `visit` the product of row i of `rows` with key j, decayed from j to i. It is zero where j is later.
template <class Visit>
DEVICE void score(const Matrix<TILE, KEY_DIM>& rows, const Matrix<TILE, KEY_DIM>& keys, const float* decayed, Visit visit) {
    float sums[2][4] = {};
#pragma unroll
    for (int first = 0; first < KEY_DIM; first += TILE) {
        const int i = row_of(0), column = first + column_of(0, 0);
        const u32 a[4] = {rows.pair(i, column), rows.pair(i + 8, column), rows.pair(i, column + 8), rows.pair(i + 8, column + 8)};
        keys.multiply(a, 0, first, sums[0]), keys.multiply(a, 1, first, sums[1]);
    }
#pragma unroll
    for (int index = 0; index < 8; ++index) {
        const int i = row_of(index % 4), j = column_of(index / 4, index % 4);
        visit(i, j, j <= i ? sums[index / 4][index % 4] * fast_exp2(decayed[i] - decayed[j]) : 0);
    }
}

// A tile of rows at a time, on tensor cores. With G the decay since the tile began, its rows' updates U solve
// (I + L) U = beta (V - G K S), where L has beta times the scores of the earlier keys. In Mamba-2 they are just
// beta V. The state itself stays in f32.
DEVICE void chunked(const Head& head) {
    __shared__ float convolved[TILE][CHANNELS + 4], decayed[TILE], betas[TILE], lower[TILE][TILE + 1];
    __shared__ Matrix<TILE, KEY_DIM> queries, keys;
    __shared__ Matrix<KEY_DIM, TILE> keys_by_dim;
    __shared__ Matrix<TILE, TILE> solution, scores;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    State state = head.start();
    for (int done = 0, count; done < head.sequence.rows; done += count) {
        count = min(TILE, head.stop_after(done) - done);
        head.convolve(state, done, count, convolved);
        if (warp == 0) {
            // A row that only fills the tile neither decays the state nor adds to it.
            const float since_start = warp_scan(lane < count ? head.log_decay(done + lane) : 0.0f);
            if (lane < TILE) decayed[lane] = since_start, betas[lane] = lane < count ? head.beta(done + lane) : 0;
        }
        __syncthreads();

        for (int i = warp; i < TILE; i += WARPS) {
            float qq = 0, kk = 0;
            for (int dim = lane; dim < KEY_DIM; dim += WARP) {
                qq += convolved[i][dim] * convolved[i][dim], kk += convolved[i][KEYS + dim] * convolved[i][KEYS + dim];
            }
            const float of_query = query_factor(warp_reduce(qq, Sum())), of_key = key_factor(warp_reduce(kk, Sum()));
            for (int dim = lane; dim < KEY_DIM; dim += WARP) {
                const float key = convolved[i][KEYS + dim] * of_key;
                queries.set(i, dim, convolved[i][dim] * of_query), keys.set(i, dim, key), keys_by_dim.set(dim, i, key);
            }
        }
        __syncthreads();

        if (warp == WARPS - 1) score(queries, keys, decayed, [](int i, int j, float value) { scores.set(i, j, value); });
        if (DELTA && warp == 0) {
            score(keys, keys, decayed, [](int i, int j, float value) { lower[i][j] = betas[i] * value; });
            __syncwarp();
            // A lane finds a column of (I + L)^-1 beta, by forward substitution.
            float column[TILE];
#pragma unroll
            for (int i = 0; i < TILE; ++i) {
                column[i] = i == lane ? betas[i] : 0;
#pragma unroll
                for (int j = 0; j < i; ++j) column[i] -= lower[i][j] * column[j];
                if (lane < TILE) solution.set(i, lane, column[i]);
            }
        }
        // From here on a sum has a row for each value dimension, and a column for each row of the tile.
        float errors[2][4] = {}, recalled[2][4] = {}, updates[2][4] = {};
#pragma unroll
        for (int n = 0; n < FRAGMENTS; n += 2) {
            const Operand matrix(state.matrix[n], state.matrix[n + 1]);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                if (DELTA) keys.multiply(matrix.words, half, 8 * n, errors[half]);
                queries.multiply(matrix.words, half, 8 * n, recalled[half]);
            }
        }
#pragma unroll
        for (int index = 0; index < 8; ++index) {
            const int half = index / 4, e = index % 4, i = column_of(half, e);
            const float value = convolved[i][VALUES + value_dim_of(e)];
            errors[half][e] = value - fast_exp2(decayed[i]) * errors[half][e];
            recalled[half][e] = recalled[half][e] * fast_exp2(decayed[i]) + head.skip() * value;
            if (!DELTA) updates[half][e] = betas[i] * value;
        }
        __syncthreads();

        const Operand error(errors[0], errors[1]);
        if (DELTA) solution.multiply(error.words, 0, 0, updates[0]), solution.multiply(error.words, 1, 0, updates[1]);
        const Operand update(updates[0], updates[1]);
        scores.multiply(update.words, 0, 0, recalled[0]), scores.multiply(update.words, 1, 0, recalled[1]);
#pragma unroll
        for (int index = 0; index < 8; ++index) {
            const int half = index / 4, e = index % 4, i = column_of(half, e);
            // Every thread has read what was there.
            convolved[i][value_dim_of(e)] = recalled[half][e];
            updates[half][e] *= fast_exp2(decayed[TILE - 1] - decayed[i]);
        }
        const Operand at_end(updates[0], updates[1]);
        const float decay = fast_exp2(decayed[TILE - 1]);
#pragma unroll
        for (int n = 0; n < FRAGMENTS; ++n) {
#pragma unroll
            for (int e = 0; e < 4; ++e) state.matrix[n][e] *= decay;
            keys_by_dim.multiply(at_end.words, n, 0, state.matrix[n]);
        }
        head.save(state, done + count);
        __syncthreads();
        head.finish(done, count, convolved);
        __syncthreads();
    }
}

// Each takes its own sequences of a step: those that have one row, or those that have more. An idle one has none.
#define RECUR(NAME, RUN, IS_OWN)                                                                                       \
    KERNEL(THREADS)                                                                                                    \
    NAME(const Recurrence* sequences, float* const* states, const u16* projected, const float* gates,                  \
         const float* convolution, const float* bias, const float* decay, const float* scales, float epsilon,          \
         int key_heads, int gates_width, u16* output) {                                                                \
        const Head head = {sequences[blockIdx.x], *states, projected, gates,     convolution, bias,                    \
                           decay,                 scales,  epsilon,   key_heads, gates_width, output};                 \
        overlap_with_neighbours();                                                                                     \
        if (head.sequence.rows IS_OWN) RUN(head);                                                                      \
    }
RECUR(recur_step, step, == 1)
RECUR(recur_chunked, chunked, > 1)
