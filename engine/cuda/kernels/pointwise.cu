// The kernels between the matrix products. blockIdx.x is the row, and rows are padded with zeros to whole vectors.
//
// Defined by the host: ACTIVATION, which is a format, what cache.cuh needs, and HEAD_DIM.

#include "cache.cuh"
#include "reduce.cuh"

constexpr int MAX_NORM_THREADS = 1024;
// A row stays in registers between the two halves of a norm.
constexpr int HELD_VECTORS = 2;

// RMSNorm of the row whose vector at each column is `input(column)`.
template <class Input>
DEVICE void normalize(Input input, const float* scales, int width, float inverse_hidden, float epsilon, u16* normed) {
    Vector held[HELD_VECTORS] = {};
    float squares = 0;
#pragma unroll
    for (int i = 0; i < HELD_VECTORS; ++i) {
        const int column = (i * blockDim.x + threadIdx.x) * VECTOR;
        if (column >= width) continue;
        const Vector scale = load(scales + column), value = input(column);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
            squares += value.at[j] * value.at[j];
            held[i].at[j] = value.at[j] * scale.at[j];
        }
    }
    const float factor = rsqrtf(block_reduce(squares, Sum()) * inverse_hidden + epsilon);
#pragma unroll
    for (int i = 0; i < HELD_VECTORS; ++i) {
        const int column = (i * blockDim.x + threadIdx.x) * VECTOR;
        if (column >= width) continue;
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) held[i].at[j] *= factor;
        store<ACTIVATION>(normed + column, held[i]);
    }
}

// The cosines for `position`, and then the sines, times `gain`.
DEVICE void fill_rotation(const float* frequencies, float gain, int position, float* rotation) {
    constexpr double TURNS_A_RADIAN = 0.15915494309189535;
    for (int pair = threadIdx.x; pair < HEAD_DIM / 2; pair += blockDim.x) {
        // The angle is rounded to f32, as in training. The fast sine is accurate only within half a turn of zero.
        const double turns = double(float(position) * frequencies[pair]) * TURNS_A_RADIAN;
        const float angle = float(turns - rint(turns)) * 6.28318531f;
        rotation[pair] = gain * __cosf(angle);
        rotation[HEAD_DIM / 2 + pair] = gain * __sinf(angle);
    }
}

// Starts a step: settles each row's token and caches it, looks it up, and applies the first norm.
// This GPU's table has the tokens from `first_token` to `end_token`. The others are zeros here.
KERNEL(MAX_NORM_THREADS)
embed(const Row* rows, const int* blocks, const Scored* drawn, int* const* cached_tokens, const u16* embedding,
      int first_token, int end_token, const float* frequencies, float gain, const float* scales, int width,
      float inverse_hidden, float epsilon, float* rotation, float* residual, u16* normed) {
    const Row row = rows[blockIdx.x];
    // A sequence that drew no token has ended, and nobody reads what comes of its row.
    const int token = row.carried == NONE ? row.token : max(drawn[row.carried].token, 0);
    if (row.position != NONE) {
        if (threadIdx.x == 0) (*cached_tokens)[slot_of(blocks + row.table, row.position)] = token;
        fill_rotation(frequencies, gain, row.position, rotation + u64(blockIdx.x) * HEAD_DIM);
    }
    const u64 start = u64(blockIdx.x) * width;
    const auto look_up = [&](int column) {
        Vector value = {};
        if (first_token <= token && token < end_token) {
            value = load<ACTIVATION>(embedding + u64(token - first_token) * width + column);
        }
        store(residual + start + column, value);
        return value;
    };
    normalize(look_up, scales, width, inverse_hidden, epsilon, normed + start);
}

// Adds a projection to the residual stream, and normalises the sum. With `readouts`, it gathers their rows.
KERNEL(MAX_NORM_THREADS)
add_norm(const Readout* readouts, const float* __restrict__ projected, const float* __restrict__ scales, int width,
         float inverse_hidden, float epsilon, float* __restrict__ residual, u16* __restrict__ normed) {
    const int row = readouts ? readouts[blockIdx.x].row : int(blockIdx.x);
    if (row == NONE) return;
    const u64 start = u64(row) * width;
    const auto add = [&](int column) {
        Vector sum = load(residual + start + column);
        const Vector update = load(projected + start + column);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) sum.at[j] += update.at[j];
        if (!readouts) store(residual + start + column, sum);
        return sum;
    };
    normalize(add, scales, width, inverse_hidden, epsilon, normed + u64(blockIdx.x) * width);
}

// The lanes that share a head: a power of two, so that they can sum among themselves.
constexpr int HEAD_LANES = HEAD_DIM > 64 ? 8 : HEAD_DIM > 32 ? 4 : HEAD_DIM / 16;

// Adds the biases and applies the heads' norms, if there are any. Then turns the queries and keys, and caches the keys
// and values. The queries stay in place, in CACHED. A thread takes a vector of a head's first half, and its partner.
KERNEL(128)
rotate_and_cache(const Row* rows, const int* blocks, const LayerCache* cache, const float* rotation,
                 const float* biases, const float* head_norms, float epsilon, int heads, int kv_heads, u16* qkv) {
    constexpr int HALF = HEAD_DIM / 2;
    const int index = blockIdx.y * blockDim.x + threadIdx.x, all_heads = heads + 2 * kv_heads;
    const int head = index / HEAD_LANES, dim = index % HEAD_LANES * VECTOR;
    const bool is_idle = head >= all_heads || dim >= HALF, is_value = head >= heads + kv_heads;

    const Row row = rows[blockIdx.x];
    const LayerCache layer = *cache;
    u16* place = qkv + (u64(blockIdx.x) * all_heads + head) * HEAD_DIM + dim;
    Vector x = {}, y = {};
    if (!is_idle) x = load<ACTIVATION>(place), y = load<ACTIVATION>(place + HALF);
    if (biases && !is_idle) {
        const Vector a = load(biases + head * HEAD_DIM + dim), b = load(biases + head * HEAD_DIM + dim + HALF);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) x.at[j] += a.at[j], y.at[j] += b.at[j];
    }
    if (head_norms) {
        float squares = 0;
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) squares += x.at[j] * x.at[j] + y.at[j] * y.at[j];
        const float factor = rsqrtf(warp_reduce<HEAD_LANES>(squares, Sum()) * (1.f / HEAD_DIM) + epsilon);
        if (!is_idle && !is_value) {
            const float* scales = head_norms + (head < heads ? 0 : HEAD_DIM) + dim;
            const Vector a = load(scales), b = load(scales + HALF);
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) x.at[j] *= factor * a.at[j], y.at[j] *= factor * b.at[j];
        }
    }
    if (is_idle) return;
    if (!is_value) {
        const float* own = rotation + u64(blockIdx.x) * HEAD_DIM + dim;
        const Vector cosine = load(own), sine = load(own + HALF);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
            const float turned = x.at[j] * cosine.at[j] - y.at[j] * sine.at[j];
            y.at[j] = y.at[j] * cosine.at[j] + x.at[j] * sine.at[j];
            x.at[j] = turned;
        }
    }
    if (row.position == NONE) return;
    if (head < heads) {
        store<CACHED>(place, x);
        store<CACHED>(place + HALF, y);
        return;
    }
    const int block = blocks[row.table + row.position / BLOCK_TOKENS];
    const u64 page = page_of(block, head - heads - (is_value ? kv_heads : 0), kv_heads);
    Slot* slot = (is_value ? layer.values : layer.keys) + page + row.position % BLOCK_TOKENS * HEAD_DIM + dim;
    store_cached(slot, x);
    store_cached(slot + HALF, y);
}

// Replaces the first half of each row, the gate, by silu(gate) * up.
KERNEL(128) swiglu(int width, u16* gate_up) {
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
    if (column >= width) return;
    u16* place = gate_up + u64(blockIdx.x) * 2 * width + column;
    Vector gate = load<ACTIVATION>(place);
    const Vector up = load<ACTIVATION>(place + width);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) gate.at[j] *= fast_reciprocal(1 + fast_exp2(-LOG2_E * gate.at[j])) * up.at[j];
    store<ACTIVATION>(place, gate);
}

// Makes whole rows of the GPUs' logits, which come one GPU after another, `stride` apart. blockIdx.z is the GPU.
KERNEL(128) join_logits(const float* __restrict__ parts, int stride, int width, float* __restrict__ logits) {
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
    if (column >= width) return;
    const Vector part = load(parts + u64(blockIdx.z) * stride + u64(blockIdx.x) * width + column);
    store(logits + (u64(blockIdx.x) * gridDim.z + blockIdx.z) * width + column, part);
}

// These two take a large sum among the GPUs through 16 bits.
KERNEL(128) narrow_rows(const float* __restrict__ from, int width, u16* __restrict__ to) {
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
    const u64 at = u64(blockIdx.x) * width + column;
    if (column < width) store<ACTIVATION>(to + at, load(from + at));
}

KERNEL(128) widen_rows(const u16* __restrict__ from, int width, float* __restrict__ to) {
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
    const u64 at = u64(blockIdx.x) * width + column;
    if (column < width) store(to + at, load<ACTIVATION>(from + at));
}
