// Functions of one value, with no gate.
#pragma once

#include "numbers.cuh"

// engine/model/src/pooler.rs has the same.
enum Activation { IDENTITY, RELU, TANH, GELU_ERF, GELU_TANH };

// To one part in ten million, by formula 7.1.26 of Abramowitz and Stegun.
DEVICE float normal_cdf(float x) {
    const float t = fast_reciprocal(1 + 0.23164189f * fabsf(x));
    const float series = t * (0.25482959f + t * (-0.28449674f + t * (1.42141374f + t * (-1.45315203f + t * 1.06140543f))));
    const float tail = 0.5f * series * fast_exp2(-0.5f * LOG2_E * x * x);
    return x < 0 ? tail : 1 - tail;
}

DEVICE float activated(Activation activation, float x) {
    if (activation == GELU_ERF) return x * normal_cdf(x);
    if (activation == GELU_TANH) return x * sigmoid(gelu_logit(x));
    if (activation == TANH) return 2 * sigmoid(2 * x) - 1;
    return activation == RELU && x < 0 ? 0 : x;
}
