// The 16-bit formats and the fast functions. With these in inline PTX, NVRTC needs no CUDA header.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__
// Its registers leave room for so many blocks on a multiprocessor.
#define RESIDENT_KERNEL(threads, blocks) extern "C" __global__ __launch_bounds__(threads, blocks) void
// Unless it is told that one block at a time will do, ptxas may spill to fit in more.
#define KERNEL(threads) RESIDENT_KERNEL(threads, 1)

constexpr float LOG2_E = 1.44269504f;
constexpr float LN_2 = 0.69314718f;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

DEVICE float fast_exp2(float x) {
    float y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

// Plain division calls a subroutine for its rare cases.
DEVICE float fast_reciprocal(float x) {
    float y;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

DEVICE float sigmoid(float logit) { return fast_reciprocal(1 + fast_exp2(-LOG2_E * logit)); }

// In its tanh form, GELU is its input times the sigmoid of this.
DEVICE float gelu_logit(float x) { return x * (1.59576912f + 0.07135482f * x * x); }

// The host defines one of these for any gate but SwiGLU. engine/model/src/ffn.rs says what each is.
#ifdef RELU2
constexpr int GATE_INPUTS = 1;

DEVICE float gated(float gate, float) { return gate * fmaxf(gate, 0); }
#else
constexpr int GATE_INPUTS = 2;

DEVICE float gated(float gate, float up) {
#if defined(GELU)
    const float logit = gelu_logit(gate);
#elif defined(CLAMPED)
    // Comparisons, unlike fminf, let NaN through.
    gate = gate > 7 ? 7 : gate, up = (up > 7 ? 7 : up < -7 ? -7 : up) + 1;
    const float logit = 1.702f * gate;
#else
    const float logit = gate;
#endif
    return gate * sigmoid(logit) * up;
}
#endif

// A format packs two values into a word, the first in the low half. `mma` adds a 16 x 16 by 16 x 8 product to `sum`.
// Lane 4g + t of the warp holds
//   of a:    row g, then row g + 8, at columns 2t and 2t + 1; then the same at columns 2t + 8 and 2t + 9
//   of b:    column g, at rows 2t and 2t + 1; then at rows 2t + 8 and 2t + 9
//   of sum:  row g, then row g + 8, at columns 2t and 2t + 1
struct F16 {
    // Pairs of 1, and of the number whose last bit is worth 1.
    static constexpr u32 ONES = 0x3c003c00, WHOLE = 0x64006400;
    static constexpr int FRACTION = 10, BIAS = 15;

    static DEVICE u32 fma(u32 a, u32 b, u32 c) {
        u32 pair;
        asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
        return pair;
    }

    static DEVICE u32 pack(float low, float high) {
        u16 first, second;
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(first) : "f"(low));
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(second) : "f"(high));
        return first | u32(second) << 16;
    }

    static DEVICE float2 unpack(u32 pair) {
        float2 values;
        asm("cvt.f32.f16 %0, %1;" : "=f"(values.x) : "h"(u16(pair)));
        asm("cvt.f32.f16 %0, %1;" : "=f"(values.y) : "h"(u16(pair >> 16)));
        return values;
    }

    static DEVICE void mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                         "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                         : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                         : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b1 : b0));
        }
#endif
    }
};

#if __CUDA_ARCH__ >= 800
struct Bf16 {
    static constexpr u32 ONES = 0x3f803f80, WHOLE = 0x43004300;
    static constexpr int FRACTION = 7, BIAS = 127;

    static DEVICE u32 fma(u32 a, u32 b, u32 c) {
        u32 pair;
        asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
        return pair;
    }

    static DEVICE u32 pack(float low, float high) {
        u32 pair;
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
        return pair;
    }

    static DEVICE float2 unpack(u32 pair) { return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000u)}; }

    static DEVICE void mma(float (&sum)[4], const u32 (&a)[4], u32 b0, u32 b1) {
        asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                     "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                     : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
                     : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
    }
};
#endif

// The values in one 16-byte access to a 16-bit buffer.
constexpr int VECTOR = 8;

struct Vector {
    float at[VECTOR];
};

template <class Format> DEVICE Vector load(const u16* from) {
    const uint4 words = *reinterpret_cast<const uint4*>(from);
    const float2 a = Format::unpack(words.x), b = Format::unpack(words.y);
    const float2 c = Format::unpack(words.z), d = Format::unpack(words.w);
    return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <class Format> DEVICE void store(u16* to, const Vector& v) {
    *reinterpret_cast<uint4*>(to) = {Format::pack(v.at[0], v.at[1]), Format::pack(v.at[2], v.at[3]),
                                     Format::pack(v.at[4], v.at[5]), Format::pack(v.at[6], v.at[7])};
}

DEVICE Vector load(const float* from) {
    const float4 a = reinterpret_cast<const float4*>(from)[0], b = reinterpret_cast<const float4*>(from)[1];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
}

DEVICE void store(float* to, const Vector& v) {
    reinterpret_cast<float4*>(to)[0] = {v.at[0], v.at[1], v.at[2], v.at[3]};
    reinterpret_cast<float4*>(to)[1] = {v.at[4], v.at[5], v.at[6], v.at[7]};
}
