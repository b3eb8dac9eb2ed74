// How keys and values come from the cache to shared memory, and from there to the tensor cores.
#pragma once

#include "cache.cuh"
#include "copy.cuh"

// Starts to bring COUNT vectors, each from `from(i)` to `to(i)`. Those that are not there become zeros.
template <int COUNT, class To, class From, class IsThere> DEVICE void start_widening(To to, From from, IsThere is_there) {
#if FP8
    // They pass through registers, and all are asked for before any is waited for.
    Cached vectors[COUNT] = {};
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        if (is_there(i)) vectors[i].load(from(i));
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
        *reinterpret_cast<uint4*>(to(i)) = {vectors[i].pair(0), vectors[i].pair(1), vectors[i].pair(2), vectors[i].pair(3)};
    }
#else
#pragma unroll
    for (int i = 0; i < COUNT; ++i) start_copy(to(i), from(i), is_there(i));
#endif
}

DEVICE void start_widening(u16* to, const Slot* from, bool is_there) {
    start_widening<1>([=](int) { return to; }, [=](int) { return from; }, [=](int) { return is_there; });
}
