// Reductions in a fixed order, so that a result never depends on timing. Every thread must call, and gets the result.
#pragma once

#include "numbers.cuh"

constexpr int WARP = 32;
// The lanes that share a row of an mma fragment.
constexpr int QUAD = 4;
constexpr u32 ALL_LANES = 0xffffffffu;

struct Sum {
    template <class T> DEVICE T operator()(T a, T b) const { return a + b; }
};

struct Max {
    DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
    DEVICE u64 operator()(u64 a, u64 b) const { return a > b ? a : b; }
};

// Over each run of LANES neighbouring lanes.
template <int LANES = WARP, class T, class Combine> DEVICE T warp_reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = LANES / 2; distance > 0; distance /= 2) {
        value = combine(value, __shfl_xor_sync(ALL_LANES, value, distance));
    }
    return value;
}

// Zero must be neutral for `combine`.
template <class T, class Combine> DEVICE T block_reduce(T value, Combine combine) {
    __shared__ T of_warp[WARP];
    const int lane = threadIdx.x % WARP;
    value = warp_reduce(value, combine);
    if (lane == 0) of_warp[threadIdx.x / WARP] = value;
    __syncthreads();
    value = lane < blockDim.x / WARP ? of_warp[lane] : T(0);
    __syncthreads();
    return warp_reduce(value, combine);
}

// Whether this thread block is the last of `splits` to have stored its partial results. If so, it sees those of the
// others, and the counter is zero again for the next launch.
DEVICE bool arrives_last(u32* arrivals, int splits) {
    __shared__ bool is_last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        is_last = atomicAdd(arrivals, 1) == splits - 1;
        if (is_last) *arrivals = 0;
        __threadfence();
    }
    __syncthreads();
    return is_last;
}

// The sum over this lane and those before it.
template <class T> DEVICE T warp_scan(T value) {
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2) {
        const T earlier = __shfl_up_sync(ALL_LANES, value, distance);
        if (threadIdx.x % WARP >= distance) value += earlier;
    }
    return value;
}

struct Scan {
    u64 before;  // the sum over the threads before this one
    u64 total;
};

DEVICE Scan block_scan(u64 value) {
    __shared__ u64 of_warp[WARP];
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP;
    const u64 within = warp_scan(value);
    if (lane == WARP - 1) of_warp[warp] = within;
    __syncthreads();
    const u64 own = lane < blockDim.x / WARP ? of_warp[lane] : 0;
    __syncthreads();
    const u64 across = warp_scan(own);
    return {__shfl_sync(ALL_LANES, across - own, warp) + within - value, __shfl_sync(ALL_LANES, across, WARP - 1)};
}
