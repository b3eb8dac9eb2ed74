// C = A B for a 16 x 32 A and a 32 x 8 B, rounded to E4M3, with the fragments as NVIDIA's figures give them.

__device__ __forceinline__ unsigned pair(const float* first, int apart) {
    unsigned short both;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(first[apart]), "f"(first[0]));
    return both;
}

extern "C" __global__ void product(const float* a, const float* b, float* c) {
    int group = threadIdx.x / 4, quad = threadIdx.x % 4 * 4;
    auto pack = [](const float* first, int apart) { return pair(first, apart) | pair(first + 2 * apart, apart) << 16; };
    auto x = [&](int row, int k) { return pack(a + (group + row) * 32 + quad + k, 1); };
    auto y = [&](int k) { return pack(b + (quad + k) * 8 + group, 8); };
    float* out = c + group * 8 + quad / 2;
    asm("mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
        : "=f"(out[0]), "=f"(out[1]), "=f"(out[64]), "=f"(out[65])
        : "r"(x(0, 0)), "r"(x(8, 0)), "r"(x(0, 16)), "r"(x(8, 16)), "r"(y(0)), "r"(y(16)), "f"(0.0f));
}
