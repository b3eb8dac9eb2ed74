// An encoder's kernels between its GEMMs. blockIdx.x is the row, and rows are padded with zeros to `width`.
//
// Defined by the host: ACTIVATION, which is a format.

#include "activation.cuh"
#include "dependent.cuh"
#include "reduce.cuh"
#include "step.cuh"

// The sum of the embeddings of a token, its position and its type.
KERNEL(128)
embed_input(const Row* rows, const u16* embedding, const float* positions, const float* types, int hidden, int width,
            float* residual) {
    const Row row = rows[blockIdx.x];
    overlap_with_neighbours();
    for (int column = threadIdx.x; row.position != NONE && column < hidden; column += blockDim.x) {
        const float word = ACTIVATION::unpack(embedding[u64(row.token) * width + column]).x;
        residual[u64(blockIdx.x) * width + column] = word + types[row.type * hidden + column] + positions[u64(row.position) * hidden + column];
    }
}

// Replaces the residual stream, with any `bias`, by its LayerNorm. Later passes find the row in the first-level cache.
KERNEL(128)
layer_norm(const float* bias, const float* scales, const float* shifts, int hidden, int width, float inverse_hidden,
           float epsilon, float* residual, u16* normed) {
    overlap_with_neighbours();
    const u64 start = u64(blockIdx.x) * width;
    const int first = threadIdx.x * VECTOR, step = blockDim.x * VECTOR;
    const auto centred = [&](int column, float mean) {
        Vector values = load(residual + start + column);
        const Vector added = bias ? load(bias + column) : Vector{};
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) values.at[j] = column + j < hidden ? values.at[j] + added.at[j] - mean : 0;
        return values;
    };
    const auto moment = [&](float mean, bool is_second) {
        float sum = 0;
        for (int column = first; column < width; column += step) {
            const Vector values = centred(column, mean);
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) sum += values.at[j] * (is_second ? values.at[j] : 1);
        }
        return block_reduce(sum, Sum()) * inverse_hidden;
    };
    const float mean = moment(0, false), factor = rsqrtf(moment(mean, true) + epsilon);
    for (int column = first; column < width; column += step) {
        Vector values = centred(column, mean);
        const Vector scale = load(scales + column), shift = load(shifts + column);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) values.at[j] = values.at[j] * factor * scale.at[j] + shift.at[j];
        store(residual + start + column, values);
        store<ACTIVATION>(normed + start + column, values);
    }
}

KERNEL(128) activate(int width, const float* bias, Activation activation, u16* intermediate) {
    overlap_with_neighbours();
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
    if (column >= width) return;
    u16* place = intermediate + u64(blockIdx.x) * width + column;
    Vector values = load<ACTIVATION>(place);
    const Vector added = load(bias + column);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) values.at[j] = activated(activation, values.at[j] + added.at[j]);
    store<ACTIVATION>(place, values);
}
