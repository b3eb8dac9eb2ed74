// Makes one vector of each input that ends in the step. blockIdx.x is its sample request.
//
// Defined by the host: ACTIVATION, which is a format.

#include "activation.cuh"
#include "dependent.cuh"
#include "reduce.cuh"
#include "step.cuh"

// engine/model/src/pooler.rs says what each is.
enum Pooling { CLS, MAX, MEAN, MEAN_SQRT_LEN, WEIGHTED_MEAN, LAST };

// A thread takes a column. With no `sample_requests`, each input is one row, and they lie side by side.
KERNEL(128)
pool(const SampleRequest* sample_requests, const Row* rows, Pooling pooling, const u16* normed, int hidden, int width,
     float* pooled, int pooled_pitch) {
    const int last = sample_requests ? sample_requests[blockIdx.x].row : int(blockIdx.x);
    const int count = sample_requests ? rows[last].position + 1 : 1, column = blockIdx.y * blockDim.x + threadIdx.x;
    overlap_with_neighbours();
    if (column >= hidden) return;
    const u16* first = normed + u64(last + 1 - count) * width + column;
    const int from = pooling == LAST ? count - 1 : 0, to = pooling == CLS ? 1 : count;
    float sum = 0, most = minus_infinity();
#pragma unroll 8
    for (int index = from; index < to; ++index) {
        const float value = ACTIVATION::unpack(first[u64(index) * width]).x;
        sum += value * (pooling == WEIGHTED_MEAN ? index + 1 : 1), most = fmaxf(most, value);
    }
    const float weights = pooling == WEIGHTED_MEAN ? 0.5f * count * (count + 1) : to - from;
    const float mean = sum * (pooling == MEAN_SQRT_LEN ? rsqrtf(weights) : fast_reciprocal(weights));
    // fmaxf passes over NaN, which the sum keeps.
    pooled[u64(blockIdx.x) * pooled_pitch + column] = pooling == MAX && sum == sum ? most : mean;
}

// A warp makes an output, all in f32.
KERNEL(128)
dense(const float* weights, const float* bias, Activation activation, int inputs, int outputs, const float* input,
      int input_pitch, float* output, int output_pitch) {
    const int own = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
    overlap_with_neighbours();
    if (own >= outputs) return;
    float sum = 0;
#pragma unroll 4
    for (int column = threadIdx.x % WARP; column < inputs; column += WARP) {
        sum += weights[u64(own) * inputs + column] * input[u64(blockIdx.x) * input_pitch + column];
    }
    sum = warp_reduce(sum, Sum()) + (bias ? bias[own] : 0);
    if (threadIdx.x % WARP == 0) output[u64(blockIdx.x) * output_pitch + own] = activated(activation, sum);
}
