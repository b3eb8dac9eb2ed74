// A checksum of the weights, for a worker that takes them up from another.
#include "reduce.cuh"

// One to one in `word`, so no change to a single word leaves the sum as it was.
DEVICE u64 scramble(u64 word, u64 index) {
    const u64 product = (word ^ index * 0x9e3779b97f4a7c15ull) * 0xd6e8feb86659fd93ull;
    return product ^ product >> 32;
}

extern "C" __global__ void checksum(const ulonglong2* pairs, u64 count, u64* total) {
    u64 sum = 0;
#pragma unroll 4
    for (u64 at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
        const ulonglong2 pair = pairs[at];
        sum += scramble(pair.x, 2 * at) + scramble(pair.y, 2 * at + 1);
    }
    sum = warp_reduce(sum, Sum());
    if (threadIdx.x % WARP == 0) atomicAdd(total, sum);
}
