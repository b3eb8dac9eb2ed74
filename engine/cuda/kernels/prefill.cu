// Flash attention over the paged cache, for sequences that have several rows in the step.
//
// A thread block takes 64 queries of one KV head, 16 for each warp. The heads of a group count as queries side by side,
// so they share each tile of keys. While one of the two shared tiles is multiplied, the other is on its way.
//
// Defined by the host: ACTIVATION, what cache.cuh needs, HEAD_DIM and GROUP.

#include "softmax.cuh"

constexpr int WARPS = 4;
// Each warp fetches one block of the cache.
constexpr int KEYS = WARPS * BLOCK_TOKENS;
// An odd number of vectors, so that the 8 rows of an ldmatrix fall in different banks.
constexpr int PITCH = HEAD_DIM + VECTOR;

DEVICE u32 shared_address(const u16* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

DEVICE void start_copy(u16* to, const Slot* from) {
#if __CUDA_ARCH__ >= 800 && !FP8
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
                 "l"(__cvta_generic_to_global(from))
                 : "memory");
#else
    Cached vector;
    vector.load(from);
    *reinterpret_cast<uint4*>(to) = {vector.pair(0), vector.pair(1), vector.pair(2), vector.pair(3)};
#endif
}

// After this, the tile that was being fetched is whole, and no warp is still reading the other.
DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800 && !FP8
    asm volatile("cp.async.wait_all;" ::: "memory");
#endif
    __syncthreads();
}

// Four 8 x 8 matrices. Each lane names one of their rows.
DEVICE void load_matrices(u32 (&to)[4], const u16* row) {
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

// Starts to fetch the warp's block, whose first token is at `position`, into its rows of `tile`.
// Slots past `last` may hold NaN, which a weight of zero would not hide, so the token at `last` stands in for them.
DEVICE void fetch(u16* tile, const Slot* page, int position, int last) {
    constexpr int VECTORS = HEAD_DIM / VECTOR;
    u16* rows = tile + threadIdx.x / WARP * BLOCK_TOKENS * PITCH;
#pragma unroll
    for (int i = 0; i < BLOCK_TOKENS * VECTORS / WARP; ++i) {
        const u32 index = i * WARP + threadIdx.x % WARP, token = index / VECTORS, dim = index % VECTORS * VECTOR;
        const u32 slot = u32(min(position + int(token), last)) % BLOCK_TOKENS;
        start_copy(rows + token * PITCH + dim, page + slot * HEAD_DIM + dim);
    }
}

// The grid is tiles by KV heads.
KERNEL(WARPS * WARP)
attend_prefill(const Tile* tiles, const int* blocks, const LayerCache* cache, int window, const u16* qkv, u16* attended) {
    __shared__ alignas(16) u16 keys[KEYS * PITCH];
    __shared__ alignas(16) u16 values[KEYS * PITCH];
    const Tile tile = tiles[blockIdx.x];
    const LayerCache layer = *cache;
    const int kv_head = blockIdx.y, kv_heads = gridDim.y;
    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;

    const auto position_of = [&](int query) { return tile.first_position + min(query, tile.last_query) / GROUP; };
    // Where a query's head is in a buffer that has `row_heads` heads in each row.
    const auto place_of = [&](int query, int row_heads) {
        const u64 row = tile.first_row + query / GROUP;
        return (row * row_heads + kv_head * GROUP + query % GROUP) * HEAD_DIM + 2 * (lane % QUAD);
    };
    const int oldest = first_seen(position_of(tile.first_query), window), last = position_of(tile.last_query);
    const auto page_at = [&](int position) {
        return page_of(blocks[tile.table + min(position, last) / BLOCK_TOKENS], kv_head, kv_heads);
    };
    u64 page = page_at(oldest + warp * BLOCK_TOKENS);
    fetch(keys, layer.keys + page, oldest + warp * BLOCK_TOKENS, last);

    const int warp_query = tile.first_query + 16 * warp, query = warp_query + lane / QUAD;
    const int warp_last = warp_query <= tile.last_query ? position_of(warp_query + 15) : NONE;
    u32 queries[HEAD_DIM / 16][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const u16* own = qkv + place_of(min(query + 8 * half, tile.last_query), (GROUP + 2) * kv_heads);
#pragma unroll
        for (int i = 0; i < HEAD_DIM / 8; ++i) {
            queries[i / 2][i % 2 * 2 + half] = *reinterpret_cast<const u32*>(own + 8 * i);
        }
    }

    RunningSoftmax<HEAD_DIM / 8> softmax;
    for (int start = oldest; start <= last; start += KEYS) {
        const int fetched = start + warp * BLOCK_TOKENS;
        finish_copies();
        fetch(values, layer.values + page, fetched, last);
        page = page_at(fetched + KEYS);

        float scores[KEYS / 8][4] = {};
        if (start <= warp_last) {
            const u16* row = keys + (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 8;
#pragma unroll
            for (int dims = 0; dims < HEAD_DIM / 16; ++dims) {
#pragma unroll
                for (int part = 0; part < KEYS / 16; ++part) {
                    u32 key[4];
                    load_matrices(key, row + 16 * part * PITCH + 16 * dims);
                    CACHED::mma(scores[2 * part], queries[dims], key[0], key[1]);
                    CACHED::mma(scores[2 * part + 1], queries[dims], key[2], key[3]);
                }
            }
        }

        finish_copies();
        if (start + KEYS <= last) fetch(keys, layer.keys + page, fetched + KEYS, last);

        if (start <= warp_last) {
            if (start + KEYS - 1 > position_of(warp_query) || warp_last - start >= window) {
                mask(scores, start, position_of(query), position_of(query + 8), window);
            }
            u32 weights[KEYS / 16][4];
            softmax.weigh(scores, weights);
            const u16* row = values + lane % 16 * PITCH + lane / 16 * 8;
#pragma unroll
            for (int part = 0; part < KEYS / 16; ++part) {
#pragma unroll
                for (int dims = 0; dims < HEAD_DIM / 16; ++dims) {
                    u32 value[4];
                    load_transposed(value, row + 16 * part * PITCH + 16 * dims);
                    CACHED::mma(softmax.output[2 * dims], weights[part], value[0], value[1]);
                    CACHED::mma(softmax.output[2 * dims + 1], weights[part], value[2], value[3]);
                }
            }
        }
    }

#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float factor = CACHE_GAIN * fast_reciprocal(softmax.total(half));
        if (query + 8 * half > tile.last_query) continue;
        u16* own = attended + place_of(query + 8 * half, GROUP * kv_heads);
#pragma unroll
        for (int i = 0; i < HEAD_DIM / 8; ++i) {
            const float* pair = softmax.output[i] + 2 * half;
            *reinterpret_cast<u32*>(own + 8 * i) = ACTIVATION::pack(pair[0] * factor, pair[1] * factor);
        }
    }
}
