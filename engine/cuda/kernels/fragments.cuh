// How keys and values come from the cache to shared memory, and from there to the tensor cores.
#pragma once

#include "cache.cuh"
#include "copy.cuh"

DEVICE void start_widening(void* to, const Slot* from, bool is_there) {
#if FP8
    Cached vector = {};
    if (is_there) vector.load(from);
    *static_cast<uint4*>(to) = vector.widened();
#else
    start_copy(to, from, is_there);
#endif
}

DEVICE void load_transposed(u32 (&to)[4], const u16* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}
