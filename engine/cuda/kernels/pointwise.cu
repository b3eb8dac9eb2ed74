// The kernels between the GEMMs. blockIdx.x is the row, and rows are padded with zeros to whole vectors.
//
// Defined by the host: ACTIVATION, which is a format, the gate, and ROTATION_DIM.

#include "dependent.cuh"
#include "reduce.cuh"
#include "step.cuh"

constexpr int MAX_NORM_THREADS = 1024;
// A row stays in registers between the two halves of a norm.
constexpr int HELD_VECTORS = 2;
constexpr int PAIRS = ROTATION_DIM / 2;

// RMSNorm of the row whose vector at each column is `input(column)`. With no `scales`, it stays as it is.
template <class Input>
DEVICE void normalize(Input input, const float* scales, int width, float inverse_hidden, float epsilon, u16* normed) {
    Vector held[HELD_VECTORS] = {};
    float squares = 0;
#pragma unroll
    for (int i = 0; i < HELD_VECTORS; ++i) {
        const int column = (i * blockDim.x + threadIdx.x) * VECTOR;
        if (column >= width) continue;
        Vector scale = {{1, 1, 1, 1, 1, 1, 1, 1}};
        if (scales) scale = load(scales + column);
        const Vector value = input(column);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) {
            squares += value.at[j] * value.at[j];
            held[i].at[j] = value.at[j] * scale.at[j];
        }
    }
    const float factor = scales ? rsqrtf(block_reduce(squares, Sum()) * inverse_hidden + epsilon) : 1;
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
    for (int pair = threadIdx.x; pair < ropes * PAIRS; pair += blockDim.x) {
        // The angle is rounded to f32, as in training. The fast sine is accurate only within half a turn of zero.
        const double turns = double(float(position) * frequencies[pair]) * TURNS_A_RADIAN;
        const float angle = float(turns - rint(turns)) * 6.28318531f;
        float* own = rotation + pair / PAIRS * PAIRS + pair;
        own[0] = frequencies[pair] == 0 ? 1 : gain * __cosf(angle);
        own[PAIRS] = gain * __sinf(angle);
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
        fill_rotation(frequencies, ropes, gain, row.position, rotation + u64(blockIdx.x) * ropes * ROTATION_DIM);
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
// after a norm of its own if there are `update_scales`. Then come any `bias` and any `stream_scale`.
KERNEL(MAX_NORM_THREADS)
rms_norm(const SampleRequest* sample_requests, const float* projected, const float* update_scales, float update_scale,
         const float* bias, const float* stream_scale, const float* scales, int width, float inverse_hidden, float epsilon,
         float* residual, u16* normed) {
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
        const Vector added = bias ? load(bias + column) : Vector{};
        const float factor = stream_scale ? *stream_scale : 1;
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) sum.at[j] = (sum.at[j] + update_scale * update.at[j] + added.at[j]) * factor;
        if (!sample_requests) store(residual + start + column, sum);
        return sum;
    };
    normalize(add, scales, width, inverse_hidden, epsilon, normed + u64(blockIdx.x) * width);
}

// Replaces the first half of each row, the gate, by its activation with the second half. With no gate, there is one half.
KERNEL(128) swiglu(int width, u16* gate_up) {
    overlap_with_neighbours();
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
    if (column >= width) return;
    u16* place = gate_up + u64(blockIdx.x) * GATE_INPUTS * width + column;
    Vector gate = load<ACTIVATION>(place);
    const Vector up = load<ACTIVATION>(place + (GATE_INPUTS - 1) * width);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) gate.at[j] = gated(gate.at[j], up.at[j]);
    store<ACTIVATION>(place, gate);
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
