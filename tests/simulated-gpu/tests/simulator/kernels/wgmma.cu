// C = A B for a 64 x 16 A and a 16 x 8 B in f16, all row-major, laid out as the PTX manual gives the 128-byte swizzle.

using u16 = unsigned short;
using u64 = unsigned long long;

__device__ __forceinline__ u16& at(u16* matrix, int row, int column) { return matrix[row * 64 + (column ^ row % 8 * 8)]; }

__device__ __forceinline__ u64 describe(u16* matrix) { return 1ull << 62 | 64ull << 32 | __cvta_generic_to_shared(matrix) / 16; }

#define WGMMA(TRANSPOSED)                                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%0, %1, %2, %3}, %4, %5, 1, 1, 1, 0, " TRANSPOSED \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                                          \
                 : "l"(describe(left)), "l"(describe(right)))

// Variant 1 has B transposed, and variant 2 writes to it too soon.
extern "C" __global__ void product(const u16* a, const u16* b, float* c, int variant) {
    __shared__ alignas(1024) u16 left[64 * 64], right[16 * 64];
    const int own = threadIdx.x;
    for (int i = own; i < 64 * 16; i += 128) at(left, i / 16, i % 16) = a[i];
    (variant == 1 ? at(right, own / 8, own % 8) : at(right, own % 8, own / 8)) = b[own];
    __syncthreads();
    float sums[4] = {1, 1, 1, 1};
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    if (variant == 1) WGMMA("1;"); else WGMMA("0;");
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    if (variant == 2) right[0] = ~b[0];
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    for (int i = 0; i < 4; ++i) c[(own / 32 * 16 + i / 2 * 8 + own % 32 / 4) * 8 + own % 4 * 2 + i % 2] = sums[i];
}
