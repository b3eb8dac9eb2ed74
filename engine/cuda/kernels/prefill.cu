// Flash attention over the paged cache, for sequences that have several rows in the step.
//
// A thread block takes queries of one KV head: 16 for each warp, or 32, which halves the reads of shared memory for each
// mma. The heads of a group count as queries side by side, so they share each tile of keys. While one of the two shared
// tiles is multiplied, the other is on its way.
//
// An ENCODER has no cache. Its keys and values are in `qkv`, every query sees what the last one does, and `per_head` has
// the biases of `qkv`. In a decoder that has any sinks.
//
// Defined by the host: ACTIVATION, what cache.cuh needs, HEAD_DIM, GROUP and ENCODER.

#include "dependent.cuh"
#include "fragments.cuh"
#include "softmax.cuh"

constexpr int WARPS = 4;
// Each warp fetches one block of the cache.
constexpr int KEYS = WARPS * BLOCK_TOKENS;
// An odd number of vectors, so that the 8 rows of an ldmatrix fall in different banks.
constexpr int PITCH = HEAD_DIM + VECTOR, VALUE_PITCH = PART_DIM + VECTOR;

// The tile of values, and then the queries that wait. With the keys, that is more than may be declared.
extern __shared__ uint4 dynamic_shared[];

// Starts to fetch the warp's block, whose first token is at `position`, into its `rows` of a tile.
// Slots past `last` may hold NaN, which a weight of zero would not hide, so they become zeros.
template <int DIMS> DEVICE void fetch(u16* rows, const Slot* page, int position, int last) {
    constexpr int VECTORS = DIMS / VECTOR;
#pragma unroll
    for (int i = 0; i < BLOCK_TOKENS * VECTORS / WARP; ++i) {
        const u32 index = i * WARP + threadIdx.x % WARP, token = index / VECTORS, dim = index % VECTORS * VECTOR;
        const Slot* from = page + index * VECTOR + token * ((ENCODER ? 3 * gridDim.y : 1) * HEAD_DIM - DIMS);
        start_widening(rows + token * (DIMS + VECTOR) + dim, from, int(token) <= last - position);
    }
    commit_copies();
}

// Where the lane's part of a query's head is, in a buffer that has `group_heads` heads in each row for each KV head.
DEVICE u64 place_of(const Tile& tile, int query, int group_heads) {
    const u64 row = tile.first_row + query / GROUP;
    return (row * group_heads * gridDim.y + blockIdx.y * GROUP + query % GROUP) * HEAD_DIM + 2 * (threadIdx.x % QUAD);
}

// A lane's part of its warp's queries, in SETS of 16. Two sets would not fit in registers beside their output,
// so they wait in shared memory, where each thread has a column of its own.
template <int SETS> struct Queries {
    uint4 held[HEAD_DIM / 16];

    DEVICE uint4& at(int set, int dims) {
        uint4* waiting = dynamic_shared + KEYS * VALUE_PITCH / VECTOR;
        return SETS == 1 ? held[dims] : waiting[(set * (HEAD_DIM / 16) + dims) * WARPS * WARP + threadIdx.x];
    }
};

// An encoder's biases for the lane's pair in the 8 dimensions from `first`, of the queries (0) or the values (2).
DEVICE float2 biases_of(const float* all, int section, int first) {
    return *reinterpret_cast<const float2*>(all + (section * gridDim.y + blockIdx.y) * HEAD_DIM + first + 2 * (threadIdx.x % QUAD));
}

template <int SETS>
DEVICE void store_output(const RunningSoftmax<PART_DIM / 8> (&softmax)[SETS], Tile tile, const float* per_head, u16* attended) {
#pragma unroll
    for (int eighth = 0; eighth < 2 * SETS; ++eighth) {
        const int query = tile.first_query + threadIdx.x / WARP * 16 * SETS + 8 * eighth + threadIdx.x % WARP / QUAD;
        const float factor = CACHE_GAIN * fast_reciprocal(softmax[eighth / 2].total(eighth % 2));
        if (query > tile.last_query) continue;
        u16* own = attended + place_of(tile, query, GROUP) + first_dim_of_part();
#pragma unroll
        for (int i = 0; i < PART_DIM / 8; ++i) {
            const float* pair = softmax[eighth / 2].output[i] + eighth % 2 * 2;
            const float2 bias = ENCODER ? biases_of(per_head, 2, 8 * i) : float2{-0.f, -0.f};
            *reinterpret_cast<u32*>(own + 8 * i) = ACTIVATION::pack(pair[0] * factor + bias.x, pair[1] * factor + bias.y);
        }
    }
}

// The grid is tiles and their parts, by KV heads.
template <int SETS>
DEVICE void attend(const Tile* tiles, const int* blocks, const LayerCache* cache, int group, int window, const u16* qkv,
                   u16* attended, const float* per_head) {
    __shared__ alignas(16) u16 keys[KEYS * PITCH];
    u16* values = reinterpret_cast<u16*>(dynamic_shared);
    const Tile tile = tiles[blockIdx.x / PARTS];
    const int kv_head = blockIdx.y, kv_heads = gridDim.y;
    Slot* const heads = reinterpret_cast<Slot*>(const_cast<u16*>(qkv));
    const LayerCache layer = ENCODER ? LayerCache{heads + kv_heads * HEAD_DIM, heads + 2 * kv_heads * HEAD_DIM} : *cache;
    // The shuffle shows ptxas that all lanes agree, so what follows from it stays out of their registers.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0), lane = threadIdx.x % WARP;

    const auto position_of = [&](int query) {
        return ENCODER ? tile.rows - 1 : tile.first_position + min(query, tile.last_query) / GROUP;
    };
    const int oldest = first_seen(position_of(tile.first_query), window), last = position_of(tile.last_query);
    const int table = tile.tables.of(group);
    const auto page_at = [&](int position) {
        if (ENCODER) return (u64(tile.first_row + min(position, last)) * 3 * kv_heads + kv_head) * HEAD_DIM;
        return page_of(blocks[table + min(position, last) / BLOCK_TOKENS], kv_head, kv_heads);
    };
    const int own_rows = warp * BLOCK_TOKENS * PITCH;
    u64 page = page_at(oldest + warp * BLOCK_TOKENS);
    wait_for_earlier_kernels();
    fetch<HEAD_DIM>(keys + own_rows, layer.keys + page, oldest + warp * BLOCK_TOKENS, last);

    const int warp_query = tile.first_query + 16 * SETS * warp, query = warp_query + lane / QUAD;
    const int warp_last = warp_query <= tile.last_query ? position_of(warp_query + 16 * SETS - 1) : NONE;
    Queries<SETS> queries;
#pragma unroll
    for (int set = 0; set < SETS; ++set) {
        const auto start_of = [&](int half) {
            const int own = min(query + 16 * set + 8 * half, tile.last_query);
            return reinterpret_cast<const u32*>(qkv + place_of(tile, own, GROUP + 2));
        };
        const u32 *first = start_of(0), *second = start_of(1);
#pragma unroll
        for (int i = 0; i < HEAD_DIM / 16; ++i) {
            const auto pair = [&](const u32* row, int word) {
                if (!ENCODER) return row[word];
                const float2 values = CACHED::unpack(row[word]), bias = biases_of(per_head, 0, 2 * word);
                return CACHED::pack(values.x + bias.x, values.y + bias.y);
            };
            queries.at(set, i) = {pair(first, 8 * i), pair(second, 8 * i), pair(first, 8 * i + 4), pair(second, 8 * i + 4)};
        }
    }

    RunningSoftmax<PART_DIM / 8> softmax[SETS];
#pragma unroll
    for (int i = 0; !ENCODER && per_head && i < 2 * SETS; ++i) {
        softmax[i / 2].start_from(i % 2, per_head[blockIdx.y * GROUP + (query + 8 * i) % GROUP]);
    }
    for (int start = oldest; start <= last; start += KEYS) {
        const int fetched = start + warp * BLOCK_TOKENS;
        finish_copies<0>();
        fetch<PART_DIM>(values + warp * BLOCK_TOKENS * VALUE_PITCH, layer.values + page + first_dim_of_part(), fetched, last);
        page = page_at(fetched + KEYS);

        u32 weights[SETS][KEYS / 16][4];
        float scores[SETS][KEYS / 8][4] = {};
        if (start <= warp_last) {
            const u16* row = keys + (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 8;
#pragma unroll
            for (int dims = 0; dims < HEAD_DIM / 16; ++dims) {
                u32 own[SETS][4];
#pragma unroll
                for (int set = 0; set < SETS; ++set) {
                    const uint4 words = queries.at(set, dims);
                    own[set][0] = words.x, own[set][1] = words.y, own[set][2] = words.z, own[set][3] = words.w;
                }
#pragma unroll
                for (int part = 0; part < KEYS / 16; ++part) {
                    u32 key[4];
                    load_matrices(key, row + 16 * part * PITCH + 16 * dims);
#pragma unroll
                    for (int set = 0; set < SETS; ++set) {
                        CACHED::mma(scores[set][2 * part], own[set], key[0], key[1]);
                        CACHED::mma(scores[set][2 * part + 1], own[set], key[2], key[3]);
                    }
                }
            }
            const bool hides_keys = start + KEYS - 1 > position_of(warp_query) || warp_last - start >= window;
#pragma unroll
            for (int set = 0; set < SETS; ++set) {
                if (hides_keys) {
                    int own = query + 16 * set;
                    // Or the positions would be worked out before the loop, and held in registers that are needed.
                    asm volatile("" : "+r"(own));
                    mask(scores[set], start, position_of(own), position_of(own + 8), window);
                }
                softmax[set].weigh(scores[set], weights[set]);
            }
        }

        finish_copies<0>();
        if (start + KEYS <= last) fetch<HEAD_DIM>(keys + own_rows, layer.keys + page, fetched + KEYS, last);

        if (start <= warp_last) {
            const u16* row = values + lane % 16 * VALUE_PITCH + lane / 16 * 8;
#pragma unroll
            for (int part = 0; part < KEYS / 16; ++part) {
#pragma unroll
                for (int dims = 0; dims < PART_DIM / 16; ++dims) {
                    u32 value[4];
                    load_transposed(value, row + 16 * part * VALUE_PITCH + 16 * dims);
#pragma unroll
                    for (int set = 0; set < SETS; ++set) {
                        CACHED::mma(softmax[set].output[2 * dims], weights[set][part], value[0], value[1]);
                        CACHED::mma(softmax[set].output[2 * dims + 1], weights[set][part], value[2], value[3]);
                    }
                }
            }
        }
    }
    let_next_kernel_start();
    // The tile is read again, or all that the stores need would be held in registers meanwhile.
    store_output(softmax, tiles[blockIdx.x / PARTS], per_head, attended);
}

#define ATTEND_PREFILL(NAME, SETS)                                                                                     \
    KERNEL(WARPS * WARP)                                                                                               \
    NAME(const Tile* tiles, const int* blocks, const LayerCache* cache, int group, int window, const u16* qkv,         \
         u16* attended, const float* per_head) {                                                                       \
        attend<SETS>(tiles, blocks, cache, group, window, qkv, attended, per_head);                                    \
    }
ATTEND_PREFILL(attend_prefill, 1)
// sm_75 has too little shared memory for it, and so has any card with heads in parts.
#if __CUDA_ARCH__ >= 800 && HEAD_DIM <= 128 && !ENCODER
ATTEND_PREFILL(attend_prefill_large, 2)
#endif
