// Linear attention's recurrence: a row at a time where a sequence decodes, and a tile at a time in a prompt.
//
// blockIdx.x is the sequence and blockIdx.y the value head, whose state stays in registers for all of the sequence's rows.
// Each kernel takes its own sequences of a step: those that have one row, or those that have more. An idle one has none.

#include "linear.cuh"

constexpr int WARPS = VALUE_DIM / TILE, THREADS = WARPS * WARP;
constexpr int OWN_CHANNELS = (CHANNELS + THREADS - 1) / THREADS;
constexpr int FRAGMENTS = KEY_DIM / 8;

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
                float& place = slot[MATRIX + tap * CHANNELS + channel];
                if (STORES) place = inputs[own][tap]; else inputs[own][tap] = place;
            }
        }
    }
};

DEVICE State start(const Head& head) {
    State state = {};
    if (head.sequence.from != NONE) state.exchange<false>(head.slot(head.sequence.from));
    return state;
}

// Visits the slots that get the state, each with the number of rows after which it does.
template <class Visit> DEVICE void each_stop(const Recurrence& sequence, Visit visit) {
#pragma unroll 1
    for (int i = 0; i < 3; ++i) {
        visit(i == 0 ? sequence.copies[0] : i == 1 ? sequence.copies[1] : sequence.to,
              i == 0 ? sequence.copy_rows[0] : i == 1 ? sequence.copy_rows[1] : sequence.rows);
    }
}

// Gates up to ROWS rows with z, in a gated DeltaNet after a norm. A warp takes a row. It asks for z long before it is used.
template <int ROWS> struct Output {
    static constexpr int OWN_ROWS = (ROWS + WARPS - 1) / WARPS, PAIRS = (VALUE_DIM + 2 * WARP - 1) / (2 * WARP);
    int first, count;
    u32 z[OWN_ROWS][PAIRS];

    static DEVICE int row(int own) { return own * WARPS + threadIdx.x / WARP; }
    static DEVICE int dim(int pair) { return 2 * (pair * WARP + threadIdx.x % WARP); }
    DEVICE bool has(int own, int pair) const { return row(own) < count && dim(pair) < VALUE_DIM; }

    DEVICE Output(const Head& head, int first, int count) : first(first), count(count), z{} {
#pragma unroll
        for (int i = 0; i < OWN_ROWS * PAIRS; ++i) {
            const int own = i / PAIRS, pair = i % PAIRS;
            const u16* place = head.row(first + row(own)) + head.convolved_width() + head.head * VALUE_DIM + dim(pair);
            if (has(own, pair)) z[own][pair] = *reinterpret_cast<const u32*>(place);
        }
    }

    template <int PITCH> DEVICE void store(const Head& head, const float (&recalled)[ROWS][PITCH]) const {
#pragma unroll
        for (int own = 0; own < OWN_ROWS; ++own) {
            float2 values[PAIRS] = {};
            float squares = 0;
#pragma unroll
            for (int pair = 0; pair < PAIRS; ++pair) {
                if (has(own, pair)) values[pair] = *reinterpret_cast<const float2*>(&recalled[row(own)][dim(pair)]);
                squares += values[pair].x * values[pair].x + values[pair].y * values[pair].y;
            }
            const float factor = DELTA ? rsqrtf(warp_reduce(squares, Sum()) * (1.0f / VALUE_DIM) + head.epsilon) : 1;
            u16* to = head.output + u64(head.sequence.first_row + first + row(own)) * head.value_width() + head.head * VALUE_DIM;
#pragma unroll
            for (int pair = 0; pair < PAIRS; ++pair) {
                const float2 gate = ACTIVATION::unpack(z[own][pair]);
                const float2 scales = DELTA ? *reinterpret_cast<const float2*>(head.scales + dim(pair) % VALUE_DIM) : float2{1, 1};
                const u32 both = ACTIVATION::pack(gated(gate.x, values[pair].x * factor * scales.x), gated(gate.y, values[pair].y * factor * scales.y));
                if (has(own, pair)) *reinterpret_cast<u32*>(to + dim(pair)) = both;
            }
        }
    }
};

// Gives `visit` each of the thread's channels, with the convolution's inputs there once row `index` is the last of them.
template <class Visit> DEVICE void shift_in(const Head& head, int index, State& state, Visit visit) {
#pragma unroll
    for (int own = 0; own < OWN_CHANNELS; ++own) {
        const int channel = own * THREADS + threadIdx.x;
        if (channel >= CHANNELS) continue;
        float(&inputs)[TAPS] = state.inputs[own];
        inputs[TAPS - 1] = ACTIVATION::unpack(head.row(index)[head.column(channel)]).x;
        visit(channel, inputs);
#pragma unroll
        for (int tap = 0; tap < TAPS - 1; ++tap) inputs[tap] = inputs[tap + 1];
    }
}

// One row, all in f32. A quad has all the key dimensions of two value dimensions.
DEVICE void step(const Recurrence* sequences, int, const Layer& layer) {
    __shared__ alignas(16) float convolved[CHANNELS], recalled[1][VALUE_DIM];
    const Head head = {layer, sequences[blockIdx.x], int(blockIdx.y)};
    overlap_with_neighbours();
    if (head.sequence.rows != 1) return;
    State state = start(head);
    const Output<1> output(head, 0, 1);
    const float beta = head.beta(0), decay = fast_exp2(head.log_decay(0));
    shift_in(head, 0, state, [&](int channel, const float(&inputs)[TAPS]) {
        float sum = DELTA ? 0 : head.bias[head.column(channel)];
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) sum += head.convolution[head.column(channel) * TAPS + tap] * inputs[tap];
        convolved[channel] = gated(sum, 1);
    });
    __syncthreads();

    float qq = 0, kk = 0, qk = 0, by_query[2] = {}, by_key[2] = {};
#pragma unroll
    for (int n = 0; n < FRAGMENTS; ++n) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
            const float q = convolved[column_of(n, e)], k = convolved[KEYS + column_of(n, e)];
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
        update[half] = of_key * beta * (convolved[VALUES + dim] - (DELTA ? decay * of_key * all(by_key[half]) : 0));
        const float value = of_query * (decay * all(by_query[half]) + overlap * update[half]) + head.skip() * convolved[VALUES + dim];
        if (threadIdx.x % QUAD == 0) recalled[0][dim] = value;
    }
#pragma unroll
    for (int n = 0; n < FRAGMENTS; ++n) {
#pragma unroll
        for (int e = 0; e < 4; ++e) {
            state.matrix[n][e] = decay * state.matrix[n][e] + convolved[KEYS + column_of(n, e)] * update[e / 2];
        }
    }
    each_stop(head.sequence, [&](int slot, int rows) {
        if (rows == 1) state.exchange<true>(head.slot(slot));
    });
    __syncthreads();
    output.store(head, recalled);
}

// What linear_prepare.cu has made of a tile, for one value head.
struct Prepared {
    Rows<KEY_DIM> queries, keys;
    Rows<VALUE_DIM> values;
    Mixing mixing[TILE];

    // Rows past the sequence's last become zeros.
    template <int VECTORS, class Row> static DEVICE void copy(Row (&to)[TILE], const Head& head, int first, int column) {
#pragma unroll
        for (int start = 0; start < TILE * VECTORS; start += THREADS) {
            const int row = (start + threadIdx.x) / VECTORS, at = (start + threadIdx.x) % VECTORS * VECTOR;
            if (TILE * VECTORS % THREADS != 0 && row >= TILE) break;
            start_copy(reinterpret_cast<u16*>(&to[row]) + at, head.prepared_row(first + row) + column + at, first + row < head.sequence.rows);
        }
    }

    DEVICE void fetch(const Head& head, int first) {
        copy<KEY_DIM / VECTOR>(queries.at, head, first, head.column(0));
        copy<KEY_DIM / VECTOR>(keys.at, head, first, head.column(KEYS));
        copy<VALUE_DIM / VECTOR>(values.at, head, first, head.column(VALUES));
        copy<MIXING / VECTOR>(mixing, head, first, head.convolved_width() + head.head * MIXING);
        commit_copies();
    }

    // Adds `a` times the transpose of one of the matrices in `mixing`.
    DEVICE void mix(const u32 (&a)[4], u16 (Mixing::*matrix)[TILE], float (&sums)[2][4]) const {
        u32 b[4];
        load_matrices(b, mixing[threadIdx.x % 16].*matrix + threadIdx.x % WARP / 16 * 8);
        multiply(a, b, sums);
    }
};

// Two sums side by side, as the first operand of another mma.
struct Operand {
    u32 words[4];

    DEVICE Operand(const float (&left)[4], const float (&right)[4])
        : words{ACTIVATION::pack(left[0], left[1]), ACTIVATION::pack(left[2], left[3]),
                ACTIVATION::pack(right[0], right[1]), ACTIVATION::pack(right[2], right[3])} {}
};

// The matrix after the first `count` rows of a tile.
DEVICE State advance(State state, const Prepared& tile, const float (&updates)[2][4], int count) {
    const float decayed = tile.mixing[count - 1].decayed, decay = fast_exp2(decayed);
    float left[2][4];
#pragma unroll
    for (int index = 0; index < 8; ++index) {
        const int half = index / 4, e = index % 4, i = column_of(half, e);
        left[half][e] = i < count ? updates[half][e] * fast_exp2(decayed - tile.mixing[i].decayed) : 0;
    }
    const Operand at_end(left[0], left[1]);
#pragma unroll
    for (int n = 0; n < FRAGMENTS; n += 2) {
        u32 keys[4];
        tile.keys.transpose(8 * n, keys);
#pragma unroll
        for (int i = 0; i < 8; ++i) state.matrix[n + i / 4][i % 4] *= decay;
        ACTIVATION::mma(state.matrix[n], at_end.words, keys[0], keys[1]), ACTIVATION::mma(state.matrix[n + 1], at_end.words, keys[2], keys[3]);
    }
    return state;
}

// On tensor cores, where a sum has a row for each value dimension and a column for each row of the tile. The state itself
// stays in f32. While a tile is worked on, the next is fetched and the one before is stored.
DEVICE void chunked(const Recurrence* sequences, int, const Layer& layer) {
    __shared__ Prepared tiles[2];
    __shared__ alignas(16) float outputs[2][TILE][VALUE_DIM + 4];
    const Head head = {layer, sequences[blockIdx.x], int(blockIdx.y)};
    overlap_with_neighbours();
    if (head.sequence.rows <= 1) return;
    tiles[0].fetch(head, 0);
    State state = start(head);
    const float skip = head.skip();
    Output<TILE> output(head, 0, 0);
#pragma unroll 1
    for (int first = 0; first < head.sequence.rows; first += TILE) {
        const int turn = first / TILE % 2, count = min(TILE, head.sequence.rows - first);
        const Prepared& tile = tiles[turn];
        finish_copies<0>();
        tiles[1 - turn].fetch(head, first + TILE);

        float errors[2][4] = {}, recalled[2][4] = {}, updates[2][4] = {};
#pragma unroll
        for (int n = 0; n < FRAGMENTS; n += 2) {
            const Operand matrix(state.matrix[n], state.matrix[n + 1]);
            u32 keys[4], queries[4];
            if (DELTA) tile.keys.load(8 * n, keys), multiply(matrix.words, keys, errors);
            tile.queries.load(8 * n, queries), multiply(matrix.words, queries, recalled);
        }
        output.store(head, outputs[1 - turn]);
        output = Output<TILE>(head, first, count);

        u32 values[4];
        tile.values.transpose(threadIdx.x / WARP * TILE, values);
#pragma unroll
        for (int index = 0; index < 8; ++index) {
            const int half = index / 4, e = index % 4;
            const Mixing& own = tile.mixing[column_of(half, e)];
            const float2 pair = ACTIVATION::unpack(values[e / 2 * 2 + half]);
            const float value = e % 2 ? pair.y : pair.x, decay = fast_exp2(own.decayed);
            errors[half][e] = value - decay * errors[half][e];
            recalled[half][e] = recalled[half][e] * decay + skip * value;
            if (!DELTA) updates[half][e] = own.beta * value;
        }
        if (DELTA) tile.mix(Operand(errors[0], errors[1]).words, &Mixing::solution, updates);
        tile.mix(Operand(updates[0], updates[1]).words, &Mixing::scores, recalled);
#pragma unroll
        for (int i = 0; i < 8; ++i) outputs[turn][column_of(i / 4, i % 4)][value_dim_of(i % 4)] = recalled[i / 4][i % 4];

        const auto is_here = [&](int rows) { return first < rows && rows <= first + TILE; };
        if (is_here(head.sequence.copy_rows[0]) || is_here(head.sequence.copy_rows[1]) || is_here(head.sequence.rows)) {
            each_stop(head.sequence, [&](int slot, int rows) {
                if (!is_here(rows)) return;
                State then = advance(state, tile, updates, rows - first);
                // The convolution's inputs are still those from before the first row.
#pragma unroll 1
                for (int index = max(rows - (TAPS - 1), 0); index < rows; ++index) shift_in(head, index, then, [](int, const float*) {});
                then.exchange<true>(head.slot(slot));
            });
        }
        state = advance(state, tile, updates, count);
    }
    finish_copies<0>();
    output.store(head, outputs[output.first / TILE % 2]);
}

RESIDENT_KERNEL(THREADS, THREADS > 128 ? 2 : 4) LINEAR_KERNEL(recur_step, step)
KERNEL(THREADS) LINEAR_KERNEL(recur_chunked, chunked)
