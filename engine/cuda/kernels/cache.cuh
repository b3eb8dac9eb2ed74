// How the KV cache stores its values, and how they come back as pairs for the tensor cores.
//
// Defined by the host: CACHED, the format that attention multiplies in, and FP8, which is 1 if the cache is in 8 bits.
#pragma once

#include "step.cuh"

#if FP8
// E4M3, with no infinity and no NaN. No instruction of a later card is used, so sm_75 has it too.
using Slot = u8;
// Moved to their places in an f16, its bits are a number this many times too small, subnormal or not.
constexpr float CACHE_GAIN = 256;

DEVICE u32 narrow(float value) {
    const float magnitude = fminf(fabsf(value), 448);
    const u32 bits = __float_as_uint(magnitude);
    // Sums with 2^14 are multiples of the smallest subnormal, so the addition does the rounding.
    const u32 subnormal = __float_as_uint(magnitude + 16384) & 0xff;
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    return (magnitude < 1.f / 64 ? subnormal : normal) | (__float_as_uint(value) >> 24 & 0x80);
}

DEVICE void store_cached(Slot* to, const Vector& v) {
    u32 words[2] = {};
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) words[i / 4] |= narrow(v.at[i]) << i % 4 * 8;
    *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
}

// A vector as it is stored. It is widened only when it is used, so that nothing waits for the load before then.
struct Cached {
    u32 words[2];

    DEVICE void load(const Slot* from) {
        asm volatile("ld.global.cg.v2.u32 {%0, %1}, [%2];"
                     : "=r"(words[0]), "=r"(words[1])
                     : "l"(__cvta_generic_to_global(from))
                     : "memory");
    }

    DEVICE u32 pair(int index) const {
        const u32 high_bytes = __byte_perm(words[index / 2], 0, index % 2 ? 0x3424 : 0x1404);
        return (high_bytes & 0x80008000) | (high_bytes >> 1 & 0x3f803f80);
    }
};
#else
using Slot = u16;
constexpr float CACHE_GAIN = 1;

DEVICE void store_cached(Slot* to, const Vector& v) { store<CACHED>(to, v); }

struct Cached {
    u32 words[4];

    DEVICE void load(const Slot* from) {
        asm volatile("ld.global.cg.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                     : "l"(__cvta_generic_to_global(from))
                     : "memory");
    }

    DEVICE u32 pair(int index) const { return words[index]; }
};
#endif

// The KV cache is sized after the graphs are captured, so kernels look its addresses up.
// Both halves are indexed by block, KV head, token and dimension.
struct alignas(16) LayerCache {
    Slot* keys;
    Slot* values;
};

// Where a KV head's part of a block starts.
DEVICE u64 page_of(int block, int kv_head, int kv_heads) {
    return (u64(block) * kv_heads + kv_head) * (BLOCK_TOKENS * HEAD_DIM);
}

// The start of the first block in which a query at `position` sees a key.
DEVICE int first_seen(int position, int window) { return max(position - window + 1, 0) / BLOCK_TOKENS * BLOCK_TOKENS; }
