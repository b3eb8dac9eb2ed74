// What the splits of a sequence that decodes leave, and how the last of them adds it up.
#pragma once

#include "softmax.cuh"

// One head's attention to some of its keys, not yet divided by the sum of the weights.
struct alignas(16) Partial {
    float output[PART_DIM];
    float most, sum;
};

// The same for four dimensions.
struct Merged {
    float4 output;
    float most, sum;
};

DEVICE Merged merge(const Partial* partials, int count, int stride, int dim) {
    Merged all = {{}, NO_SCORE, 0};
#pragma unroll 8
    for (int i = 0; i < count; ++i) {
        const Partial& next = partials[i * stride];
        const float4 a = all.output, b = *reinterpret_cast<const float4*>(next.output + dim);
        const float most = fmaxf(all.most, next.most);
        const float p = fast_exp2(all.most - most), q = fast_exp2(next.most - most);
        const float4 output = {p * a.x + q * b.x, p * a.y + q * b.y, p * a.z + q * b.z, p * a.w + q * b.w};
        all = {output, most, p * all.sum + q * next.sum};
    }
    return all;
}

DEVICE void finish(const Merged& all, const float* sink, u16* to) {
    const float factor = CACHE_GAIN * fast_reciprocal(all.sum + weight_of(sink, all.most));
    *reinterpret_cast<uint2*>(to) = {ACTIVATION::pack(all.output.x * factor, all.output.y * factor),
                                     ACTIVATION::pack(all.output.z * factor, all.output.w * factor)};
}
