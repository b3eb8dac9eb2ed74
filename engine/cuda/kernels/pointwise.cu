// The kernels between the GEMMs. blockIdx.x is the row, and rows are padded with zeros to whole vectors.
//
// Defined by the host: ACTIVATION, which is a format, what cache.cuh needs, and HEAD_DIM.

#include "dependent.cuh"
#include "rope.cuh"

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

// For each rotary embedding, the cosines for `position` and then the sines. Pairs that turn have them times `gain`.
DEVICE void fill_rotation(const float* frequencies, int ropes, float gain, int position, float* rotation) {
    constexpr double TURNS_A_RADIAN = 0.15915494309189535;
    for (int pair = threadIdx.x; pair < ropes * HALF_HEAD; pair += blockDim.x) {
        // The angle is rounded to f32, as in training. The fast sine is accurate only within half a turn of zero.
        const double turns = double(float(position) * frequencies[pair]) * TURNS_A_RADIAN;
        const float angle = float(turns - rint(turns)) * 6.28318531f;
        float* own = rotation + pair / HALF_HEAD * HALF_HEAD + pair;
        own[0] = frequencies[pair] == 0 ? 1 : gain * __cosf(angle);
        own[HALF_HEAD] = gain * __sinf(angle);
    }
}

// Starts a step: settles each row's token and caches it, looks it up, and applies the first norm.
// This GPU's table has the tokens from `first_token` to `end_token`. The others are zeros here.
KERNEL(MAX_NORM_THREADS)
embed(const Row* rows, const int* blocks, const Scored* sampled, int* const* cached_tokens, const u16* embedding,
      int first_token, int end_token, float embedding_scale, const float* frequencies, int ropes, float gain,
      const float* scales, int width, float inverse_hidden, float epsilon, float* rotation, float* residual, u16* normed) {
    overlap_with_neighbours();
    const Row row = rows[blockIdx.x];
    // A sequence that sampled no token has ended, and nobody reads what comes of its row.
    const int token = row.token >= 0 ? row.token : max(sampled[~row.token].token, 0);
    if (row.position != NONE) {
        if (threadIdx.x == 0) (*cached_tokens)[slot_of(blocks + row.tables.paged, row.position)] = token;
        fill_rotation(frequencies, ropes, gain, row.position, rotation + u64(blockIdx.x) * ropes * HEAD_DIM);
    }
    const u64 start = u64(blockIdx.x) * width;
    const auto look_up = [&](int column) {
        Vector value = {};
        if (first_token <= token && token < end_token) {
            value = load<ACTIVATION>(embedding + u64(token - first_token) * width + column);
        }
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) value.at[j] *= embedding_scale;
        store(residual + start + column, value);
        return value;
    };
    normalize(look_up, scales, width, inverse_hidden, epsilon, normed + start);
}

// Normalises the residual stream. With `sample_requests`, it gathers their rows.
// What a GEMM could not add to the stream itself comes as `projected`, and is added first: times `update_scale`, and
// after a norm of its own if there are `update_scales`.
KERNEL(MAX_NORM_THREADS)
rms_norm(const SampleRequest* sample_requests, const float* projected, const float* update_scales, float update_scale,
         const float* scales, int width, float inverse_hidden, float epsilon, float* residual, u16* normed) {
    const int row = sample_requests ? sample_requests[blockIdx.x].row : int(blockIdx.x);
    overlap_with_neighbours();
    if (row == NONE) return;
    const u64 start = u64(row) * width;
    if (update_scales) {
        float squares = 0;
        for (int column = threadIdx.x * VECTOR; column < width; column += blockDim.x * VECTOR) {
            const Vector update = load(projected + start + column);
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) squares += update.at[j] * update.at[j];
        }
        update_scale *= rsqrtf(block_reduce(squares, Sum()) * inverse_hidden + epsilon);
    }
    const auto add = [&](int column) {
        Vector sum = load(residual + start + column);
        if (!projected) return sum;
        Vector update = load(projected + start + column);
        if (update_scales) {
            const Vector own = load(update_scales + column);
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) update.at[j] *= own.at[j];
        }
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) sum.at[j] += update_scale * update.at[j];
        if (!sample_requests) store(residual + start + column, sum);
        return sum;
    };
    normalize(add, scales, width, inverse_hidden, epsilon, normed + u64(blockIdx.x) * width);
}

// Turns the queries and keys, and caches the keys and values. The queries stay in place, in CACHED.
KERNEL(128)
rotate_and_cache(const Row* rows, const int* blocks, const LayerCache* cache, int group, u16* qkv, const float* rotation,
                 const float* biases, const float* head_norms, float epsilon, float query_scale, int ropes, int query_heads,
                 int kv_heads) {
    const Heads heads = {rotation, biases, head_norms, epsilon, query_scale, ropes, query_heads, kv_heads};
    const int head = (blockIdx.y * blockDim.x + threadIdx.x) / HEAD_LANES;
    const bool is_idle = head >= heads.all() || Heads::dim() >= HALF_HEAD;
    const Row row = rows[blockIdx.x];
    const LayerCache layer = *cache;
    overlap_with_neighbours();
    const Halves halves = heads.rotated(qkv, blockIdx.x, head, is_idle);
    if (is_idle || row.position == NONE) return;
    if (head < query_heads) {
        halves.store_query(qkv + heads.place(blockIdx.x, head));
    } else {
        heads.cache(layer, blocks + row.tables.of(group), row.position, head, halves);
    }
}

// Replaces the first half of each row, the gate, by its activation times the second half.
KERNEL(128) swiglu(int width, u16* gate_up) {
    overlap_with_neighbours();
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
    if (column >= width) return;
    u16* place = gate_up + u64(blockIdx.x) * 2 * width + column;
    Vector gate = load<ACTIVATION>(place);
    const Vector up = load<ACTIVATION>(place + width);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) gate.at[j] = gated(gate.at[j], up.at[j]);
    store<ACTIVATION>(place, gate);
}

// Multiplies attention's output by the sigmoid of `logits`.
KERNEL(128) gate_output(int width, const u16* logits, u16* attended) {
    overlap_with_neighbours();
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
    if (column >= width) return;
    const u64 at = u64(blockIdx.x) * width + column;
    Vector values = load<ACTIVATION>(attended + at);
    const Vector gate = load<ACTIVATION>(logits + at);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) values.at[j] *= sigmoid(gate.at[j]);
    store<ACTIVATION>(attended + at, values);
}

// The rest are for several GPUs, whose kernels never overlap.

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
