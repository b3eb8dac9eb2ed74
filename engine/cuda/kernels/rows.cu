// The small kernels that only some models have. blockIdx.x is the row, or a tile of rows.
//
// Defined by the host: ACTIVATION, which is a format, and the gate.

#include "dependent.cuh"
#include "reduce.cuh"
#include "step.cuh"

// Some columns of a matrix, in f32 or in 16 bits.
struct Columns {
    void* start;
    int pitch, is_f32;

    DEVICE u64 place(int column) const { return u64(blockIdx.x) * pitch + column; }

    DEVICE float get(int column) const {
        return is_f32 ? static_cast<float*>(start)[place(column)] : ACTIVATION::unpack(static_cast<u16*>(start)[place(column)]).x;
    }

    DEVICE void set(int column, float value) const {
        if (is_f32) static_cast<float*>(start)[place(column)] = value;
        else static_cast<u16*>(start)[place(column)] = ACTIVATION::pack(value, 0);
    }
};

// An RMSNorm of each group of `width` columns, which is blockIdx.y. Where the GPUs share a group, a first launch
// puts this one's part of the mean square in `stored`, and a second finds their sum in `summed`.
KERNEL(256)
group_norm(void* input, int input_pitch, int input_is_f32, void* output, int output_pitch, int output_is_f32, void* added,
           int added_pitch, int added_is_f32, int width, const float* scales, int scales_pitch, float inverse_width,
           float epsilon, float* stored, const float* summed, int squares_pitch) {
    const Columns from = {input, input_pitch, input_is_f32}, to = {output, output_pitch, output_is_f32};
    const Columns other = {added, added_pitch, added_is_f32};
    const int first = blockIdx.y * width;
    overlap_with_neighbours();
    float squares = 0;
    for (int i = threadIdx.x; !summed && i < width; i += blockDim.x) squares += from.get(first + i) * from.get(first + i);
    const float mean = summed ? summed[blockIdx.x * squares_pitch] : block_reduce(squares, Sum()) * inverse_width;
    if (stored) {
        if (threadIdx.x == 0) stored[blockIdx.x * squares_pitch] = mean;
        return;
    }
    const float factor = rsqrtf(mean + epsilon);
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        const float normed = from.get(first + i) * factor * scales[blockIdx.y * scales_pitch + i];
        to.set(first + i, added ? normed + other.get(first + i) : normed);
    }
}

DEVICE int own_column() { return (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR; }

// engine/model/src/program/ops.rs says what each is.
enum GateBy { BY_ACTIVATION, BY_SIGMOID, BY_ROW_SIGMOID };

KERNEL(128) gate(int width, u16* target, const void* other, int other_pitch, GateBy by) {
    overlap_with_neighbours();
    if (own_column() >= width) return;
    u16* place = target + u64(blockIdx.x) * width + own_column();
    const u64 start = u64(blockIdx.x) * other_pitch;
    Vector values = load<ACTIVATION>(place), others = {};
    const float of_row = by == BY_ROW_SIGMOID ? static_cast<const float*>(other)[start] : 0;
    if (by != BY_ROW_SIGMOID) others = load<ACTIVATION>(static_cast<const u16*>(other) + start + own_column());
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) {
        values.at[j] = by == BY_ACTIVATION ? gated(values.at[j], others.at[j]) : values.at[j] * sigmoid(others.at[j] + of_row);
    }
    store<ACTIVATION>(place, values);
}

// Looks up the token that `embed` has settled.
KERNEL(128)
embed_layers(int width, const Row* rows, const int* blocks, int* const* cached_tokens, const u16* table, float scale, u16* inputs) {
    const Row row = rows[blockIdx.x];
    overlap_with_neighbours();
    if (row.position == NONE || own_column() >= width) return;
    const int token = (*cached_tokens)[slot_of(blocks + row.tables.paged, row.position)];
    Vector values = load<ACTIVATION>(table + u64(token) * width + own_column());
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) values.at[j] *= scale;
    store<ACTIVATION>(inputs + u64(blockIdx.x) * width + own_column(), values);
}

// cap * tanh(logit / cap), by way of a sigmoid.
KERNEL(128) cap_logits(int width, float cap, float* logits) {
    overlap_with_neighbours();
    if (own_column() >= width) return;
    float* place = logits + u64(blockIdx.x) * width + own_column();
    Vector values = load(place);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) values.at[j] = cap * (2 * sigmoid(2 * fast_reciprocal(cap) * values.at[j]) - 1);
    store(place, values);
}

// A GEMM for each head, which is blockIdx.z. A warp makes 16 outputs of 32 rows, with its operands straight from memory.
// Lane 4g + t takes outputs 2g and 2g + 1, and 8 neighbouring inputs of each 32, as gemm.cu does.
KERNEL(128)
project_heads(const u16* weights, int inputs, int outputs, int rows, const u16* input, int input_pitch, int input_head,
              u16* output, int output_pitch, int output_head) {
    constexpr int FRAGMENTS = 4;
    const int g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD, first_row = blockIdx.x * 8 * FRAGMENTS;
    const int own = (blockIdx.y * blockDim.x + threadIdx.x) / WARP * 16 + 2 * g;
    overlap_with_neighbours();
    if (own >= outputs) return;
    const u16* even = weights + (u64(blockIdx.z) * outputs + own) * inputs;
    float sums[FRAGMENTS][4] = {};
#pragma unroll 2
    for (int first = t * VECTOR; first < inputs; first += QUAD * VECTOR) {
        const uint4 a = *reinterpret_cast<const uint4*>(even + first), b = *reinterpret_cast<const uint4*>(even + inputs + first);
#pragma unroll
        for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
            const int row = first_row + 8 * fragment + g;
            uint4 values = {};
            if (row < rows) values = *reinterpret_cast<const uint4*>(input + u64(row) * input_pitch + blockIdx.z * input_head + first);
            ACTIVATION::mma(sums[fragment], {a.x, b.x, a.y, b.y}, values.x, values.y);
            ACTIVATION::mma(sums[fragment], {a.z, b.z, a.w, b.w}, values.z, values.w);
        }
    }
#pragma unroll
    for (int i = 0; i < 2 * FRAGMENTS; ++i) {
        const int row = first_row + i / 2 * 8 + 2 * t + i % 2;
        u16* place = output + u64(row) * output_pitch + blockIdx.z * output_head + own;
        if (row < rows) *reinterpret_cast<u32*>(place) = ACTIVATION::pack(sums[i / 2][i % 2], sums[i / 2][2 + i % 2]);
    }
}
