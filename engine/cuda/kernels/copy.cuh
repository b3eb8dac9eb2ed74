// Copies from global to shared memory that run while the thread works on. On sm_75 they are done at once.
#pragma once

#include "numbers.cuh"

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// Of 16 bytes. If they are not there, it reads nothing and writes zeros.
DEVICE void start_copy(void* to, const void* from, bool is_there = true) {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from)), "r"(is_there ? 16 : 0)
                 : "memory");
#else
    uint4 words = {};
    if (is_there) words = *static_cast<const uint4*>(from);
    *static_cast<uint4*>(to) = words;
#endif
}

// Closes a group of copies.
DEVICE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all of the thread's groups but the latest PENDING.
template <int PENDING> DEVICE void finish_own_copies() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// The same for the block's, and for every warp to have read what it was reading.
template <int PENDING> DEVICE void finish_copies() {
    finish_own_copies<PENDING>();
    __syncthreads();
}

// Four 8 x 8 matrices. Each lane names one of their rows.
DEVICE void load_matrices(u32 (&to)[4], const void* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}

DEVICE void load_transposed(u32 (&to)[4], const u16* row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
}
