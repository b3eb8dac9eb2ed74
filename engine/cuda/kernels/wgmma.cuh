// Hopper's asynchronous MMA. A warpgroup of four warps multiplies 64 rows by a matrix in shared memory.
//
// Each warp has 16 of the rows, and holds its sums and any left operand as it would for `mma`.
#pragma once

#include "copy.cuh"
#include "reduce.cuh"

constexpr int WARPGROUP = 4 * WARP;

// A matrix of 16-bit values as `wgmma` reads it: in strips of 64 columns, with the 128-byte swizzle.
template <u32 ROWS, u32 COLUMNS> struct alignas(1024) Swizzled {
    uint4 strips[COLUMNS / 64][ROWS][8];

    DEVICE uint4& at(u32 row, u32 vector) { return strips[vector / 8][row][vector % 8 ^ row % 8]; }

    // Of the operand that starts at `row`, a multiple of 8, and at `column`.
    DEVICE u64 descriptor(u32 row, u32 column) const {
        constexpr u32 TO_NEXT_STRIP = ROWS * 8, TO_NEXT_8_ROWS = 64, SWIZZLE_128 = 1 << 30;
        const u32 start = shared_address(strips) / 16 + column / 64 * TO_NEXT_STRIP + row * 8 + column % 64 / VECTOR;
        return u64(SWIZZLE_128 | TO_NEXT_8_ROWS) << 32 | (start + (TO_NEXT_STRIP << 16));
    }
};

// Comes between a thread's writes to shared memory and the barrier after which a `wgmma` reads them.
DEVICE void fence_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The compiler does not know that a `wgmma` goes on after its instruction. This keeps it from moving accesses across here.
template <int TILES> DEVICE void pin(float (&sums)[TILES][4]) {
#pragma unroll
    for (int i = 0; i < 4 * TILES; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}

template <int TILES> DEVICE void pin(u32 (&operands)[TILES][4]) {
#pragma unroll
    for (int i = 0; i < 4 * TILES; ++i) asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
}

// Queues the `wgmma` that `issue` makes as one group, once the thread's writes to their `registers` are done.
template <class Issue, class... Registers> DEVICE void start_wgmmas(Issue issue, Registers&... registers) {
    (pin(registers), ...);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    issue();
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all of the warpgroup's groups but the latest PENDING. Their `registers` are then the thread's again.
template <int PENDING, class... Registers> DEVICE void finish_wgmmas(Registers&... registers) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    (pin(registers), ...);
}

#define SUMS_4(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SUMS_32(i) \
    SUMS_4(i), SUMS_4(i + 1), SUMS_4(i + 2), SUMS_4(i + 3), SUMS_4(i + 4), SUMS_4(i + 5), SUMS_4(i + 6), SUMS_4(i + 7)
#define TEN(tens) "%" #tens "0, %" #tens "1, %" #tens "2, %" #tens "3, %" #tens "4, %" #tens "5, %" #tens "6, %" #tens "7, %" #tens "8, %" #tens "9, "
#define LIST_32 " {" TEN() TEN(1) TEN(2) "%30, %31}, "
#define LIST_64 " {" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) "%60, %61, %62, %63}, "
// The operands after the sums are numbered from 32 or from 64.
#define WGMMA_OF(TYPES, AFTER_32, AFTER_64, ...)                                                                       \
    if constexpr (TILES == 8) {                                                                                        \
        asm volatile("wgmma.mma_async.sync.aligned.m64n64" TYPES LIST_32 AFTER_32 : SUMS_32(0) : __VA_ARGS__);         \
    } else {                                                                                                           \
        asm volatile("wgmma.mma_async.sync.aligned.m64n128" TYPES LIST_64 AFTER_64                                     \
                     : SUMS_32(0), SUMS_32(8) : __VA_ARGS__);                                                          \
    }
#define WGMMA_16(...)                                                                                                  \
    if constexpr (Format::FRACTION == F16::FRACTION) {                                                                 \
        WGMMA_OF("k16.f32.f16.f16", __VA_ARGS__)                                                                       \
    } else {                                                                                                           \
        WGMMA_OF("k16.f32.bf16.bf16", __VA_ARGS__)                                                                     \
    }

// Adds a times b to 8 or 16 TILES of sums. The 16 terms of a sum lie along b's rows, or if TRANSPOSED down its columns.
template <class Format, int TILES, bool TRANSPOSED = false> DEVICE void wgmma(float (*sums)[4], const u32 (&a)[4], u64 b) {
    WGMMA_16("{%32, %33, %34, %35}, %36, 1, 1, 1, %37;", "{%64, %65, %66, %67}, %68, 1, 1, 1, %69;", "r"(a[0]), "r"(a[1]),
             "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(TRANSPOSED)))
}

// The same with a in shared memory too. Unless it ADDS, the product replaces the sums.
template <class Format, int TILES, bool ADDS> DEVICE void wgmma(float (*sums)[4], u64 a, u64 b) {
    WGMMA_16("%32, %33, %34, 1, 1, 0, 0;", "%64, %65, %66, 1, 1, 0, 0;", "l"(a), "l"(b), "n"(int(ADDS)))
}

// In E4M3, with 32 terms, and four of them in each word of a.
template <int TILES, bool ADDS> DEVICE void wgmma_fp8(float (*sums)[4], const u32 (&a)[4], u64 b) {
    WGMMA_OF("k32.f32.e4m3.e4m3", "{%32, %33, %34, %35}, %36, %37, 1, 1;", "{%64, %65, %66, %67}, %68, %69, 1, 1;", "r"(a[0]),
             "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int(ADDS)))
}
