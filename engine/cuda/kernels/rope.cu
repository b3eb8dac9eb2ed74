// RoPE and the write to the KV cache, where attention does not do them itself.
//
// Defined by the host: ACTIVATION, what cache.cuh needs, HEAD_DIM and ROTATION_DIM.

#include "dependent.cuh"
#include "rope.cuh"

// Turns the queries and keys, and caches the keys and values. The queries stay in place, in CACHED.
KERNEL(128)
rotate_and_cache(const Row* rows, const int* blocks, const LayerCache* cache, int group, u16* qkv, const float* rotation,
                 const float* biases, const float* head_norms, float epsilon, float query_scale, int ropes, int query_heads,
                 int kv_heads, int normalizes_values, int caches) {
    const Heads heads = {rotation, biases,      head_norms, epsilon,           query_scale,
                         ropes,    query_heads, kv_heads,   normalizes_values, caches};
    const int head = (blockIdx.y * blockDim.x + threadIdx.x) / HEAD_LANES;
    const bool is_idle = head >= (caches ? heads.all() : query_heads) || Heads::dim() >= HALF_HEAD;
    const Row row = rows[blockIdx.x];
    const LayerCache layer = *cache;
    overlap_with_neighbours();
    const Halves halves = heads.rotated(qkv, blockIdx.x, head, is_idle);
    if (is_idle || row.position == NONE) return;
    if (head < query_heads) {
        halves.store_query(qkv + heads.place(blockIdx.x, head));
    } else {
        heads.cache(layer, blocks + row.tables.of(group), row.position, head, halves);
    }
}
