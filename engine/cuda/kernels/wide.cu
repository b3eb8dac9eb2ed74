// Attention for heads that are too wide for one warp's registers, and for latent attention, whose keys are its values.
//
// Four warps share 16 queries. Each has a quarter of their dimensions and of their output's, and they add their shares
// of the scores up in shared memory. A block of the cache is fetched there once, while the one before is multiplied.
//
// Defined by the host: ACTIVATION, what cache.cuh needs, HEAD_DIM, VALUE_DIM, GROUP, LATENT and ROTATION_DIM.

#include "dependent.cuh"
#include "fragments.cuh"
#include "partials.cuh"

constexpr int KEY_PART = HEAD_DIM / PARTS, SET_THREADS = PARTS * WARP;
// An odd number of vectors, so that the 8 rows of an ldmatrix fall in different banks.
constexpr int PITCH = HEAD_DIM + VECTOR;
constexpr int SLICES = (GROUP + 15) / 16;
// The sets of 16 queries in a thread block of a prompt.
constexpr int PREFILL_SETS = 2;

using Softmax = RunningSoftmax<PART_DIM / 8>;

DEVICE int own_part() { return threadIdx.x / WARP % PARTS; }

// What a thread block attends to: every `stride`th block of a KV head, from the one at `first` to the one with `last`.
struct Span {
    LayerCache layer;
    const int* table;
    int kv_head, kv_heads, first, stride, last, window;

    // Slots past `last` may hold NaN, which a weight of zero would not hide, so they become zeros.
    template <int THREADS> DEVICE void fetch(u16* tile, const Slot* all, int position) const {
        constexpr int VECTORS = HEAD_DIM / VECTOR;
        const Slot* page = all + page_of(table[position / BLOCK_TOKENS], kv_head, kv_heads);
#pragma unroll 3
        for (int index = threadIdx.x; index < BLOCK_TOKENS * VECTORS; index += THREADS) {
            const int token = index / VECTORS;
            start_widening(tile + (index + token) * VECTOR, page + index * VECTOR, position + token <= last);
        }
        commit_copies();
    }
};

// The lane's two queries start at `heads`, and are at `positions`.
template <int SETS> DEVICE Softmax attend(const Span& span, const u16* const (&heads)[2], const int (&positions)[2]) {
    __shared__ alignas(16) u16 tiles[2][BLOCK_TOKENS * PITCH];
    __shared__ float4 shares[SETS][PARTS][2][WARP];
    const int lane = threadIdx.x % WARP, set = threadIdx.x / SET_THREADS;
    span.fetch<SETS * SET_THREADS>(tiles[0], span.layer.keys, span.first);
    u32 queries[KEY_PART / 16][4];
#pragma unroll
    for (int i = 0; i < KEY_PART / 4; ++i) {
        u32 pair = *reinterpret_cast<const u32*>(heads[i % 2] + own_part() * KEY_PART + i / 2 * 8 + lane % QUAD * 2);
        // No kernel before this has gone over all of a latent query.
        if (LATENT) pair = CACHED::pack(ACTIVATION::unpack(pair).x, ACTIVATION::unpack(pair).y);
        queries[i / 4][i % 4] = pair;
    }

    Softmax softmax;
#pragma unroll 1
    for (int start = span.first, turn = 0; start <= span.last; start += span.stride, ++turn) {
        const u16 *keys = tiles[LATENT ? turn % 2 : 0], *values = LATENT ? keys : tiles[1];
        const auto fetch_next_keys = [&] {
            const int next = start + span.stride;
            if (next <= span.last) span.fetch<SETS * SET_THREADS>(tiles[LATENT ? 1 - turn % 2 : 0], span.layer.keys, next);
        };
        finish_copies<0>();
        if (LATENT) fetch_next_keys(); else span.fetch<SETS * SET_THREADS>(tiles[1], span.layer.values, start);

        float scores[2][4] = {};
        const u16* key_row = keys + (lane / 16 * 8 + lane % 8) * PITCH + lane / 8 % 2 * 8 + own_part() * KEY_PART;
#pragma unroll
        for (int dims = 0; dims < KEY_PART / 16; ++dims) {
            u32 key[4];
            load_matrices(key, key_row + 16 * dims);
            CACHED::mma(scores[0], queries[dims], key[0], key[1]), CACHED::mma(scores[1], queries[dims], key[2], key[3]);
        }
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
            shares[set][own_part()][tile][lane] = {scores[tile][0], scores[tile][1], scores[tile][2], scores[tile][3]};
            scores[tile][0] = scores[tile][1] = scores[tile][2] = scores[tile][3] = 0;
        }
        if (LATENT) __syncthreads(); else finish_copies<0>(), fetch_next_keys();
#pragma unroll
        for (int i = 0; i < 2 * PARTS; ++i) {
            const float4 share = shares[set][i / 2][i % 2][lane];
            scores[i % 2][0] += share.x, scores[i % 2][1] += share.y, scores[i % 2][2] += share.z, scores[i % 2][3] += share.w;
        }

        u32 weights[1][4];
        mask(scores, start, positions[0], positions[1], span.window);
        softmax.weigh(scores, weights);
        const u16* value_row = values + lane % 16 * PITCH + lane / 16 * 8 + own_part() * PART_DIM;
#pragma unroll
        for (int dims = 0; dims < PART_DIM / 16; ++dims) {
            u32 value[4];
            load_transposed(value, value_row + 16 * dims);
            CACHED::mma(softmax.output[2 * dims], weights[0], value[0], value[1]);
            CACHED::mma(softmax.output[2 * dims + 1], weights[0], value[2], value[3]);
        }
    }
    let_next_kernel_start();
    return softmax;
}

// Stores the lane's part of one of its queries' outputs, whose weights add up to `total`.
DEVICE void store_output(const Softmax& softmax, int half, float total, u16* head) {
    const float factor = CACHE_GAIN * fast_reciprocal(total);
#pragma unroll
    for (int i = 0; i < PART_DIM / 8; ++i) {
        const float* pair = softmax.output[i] + 2 * half;
        u16* place = head + own_part() * PART_DIM + 8 * i + threadIdx.x % QUAD * 2;
        *reinterpret_cast<u32*>(place) = ACTIVATION::pack(pair[0] * factor, pair[1] * factor);
    }
}

// The host's tiles count `tile_group` queries to a row, and each takes `tile_blocks` thread blocks. blockIdx.y is the KV head.
KERNEL(PREFILL_SETS * SET_THREADS)
wide_prefill(const Tile* tiles, const int* blocks, const LayerCache* cache, int group, int window, const u16* qkv,
             u16* attended, int tile_group, int tile_blocks) {
    const Tile tile = tiles[blockIdx.x / tile_blocks];
    const int first = tile.first_query * GROUP / tile_group + blockIdx.x % tile_blocks * 16 * PREFILL_SETS;
    const int last = min((tile.last_query + 1) * GROUP / tile_group, first + 16 * PREFILL_SETS) - 1;
    const LayerCache layer = *cache;
    wait_for_earlier_kernels();
    if (first > last) return;

    const int own = first + threadIdx.x / SET_THREADS * 16 + threadIdx.x % WARP / QUAD;
    const auto position_of = [&](int query) { return tile.first_position + min(query, last) / GROUP; };
    const auto place_of = [&](int query, int group_heads) {
        const u64 row = tile.first_row + min(query, last) / GROUP;
        return (row * group_heads * gridDim.y + blockIdx.y * GROUP + min(query, last) % GROUP) * HEAD_DIM;
    };
    const Span span = {layer, blocks + tile.tables.of(group), int(blockIdx.y), int(gridDim.y),
                       first_seen(position_of(first), window), BLOCK_TOKENS, position_of(last), window};
    const Softmax softmax = attend<PREFILL_SETS>(span, {qkv + place_of(own, GROUP + 2), qkv + place_of(own + 8, GROUP + 2)},
                                                 {position_of(own), position_of(own + 8)});
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float total = softmax.total(half);
        if (own + 8 * half <= last) store_output(softmax, half, total, attended + place_of(own + 8 * half, GROUP));
    }
}

// The grid is the host's list of splits, by KV heads and their slices of 16 query heads.
KERNEL(SET_THREADS)
wide_decode(const Decode* decodes, const int* blocks, const LayerCache* cache, int group, int window, const u16* qkv,
            u16* attended, Partial* partials, u32* arrivals) {
    const Decode decode = decodes[blockIdx.x];
    const LayerCache layer = *cache;
    const int oldest = first_seen(decode.position, window);
    const int splits = min(decode.splits, (decode.position - oldest) / BLOCK_TOKENS + 1);
    wait_for_earlier_kernels();
    if (decode.row == NONE || decode.split >= splits) return;

    const int kv_head = blockIdx.y / SLICES, kv_heads = gridDim.y / SLICES, skipped = blockIdx.y % SLICES * 16;
    const int first_head = kv_head * GROUP + skipped, heads = min(GROUP - skipped, 16), row_heads = GROUP * kv_heads;
    const int own = threadIdx.x % WARP / QUAD;
    const u16* queries = qkv + (u64(decode.row) * (GROUP + 2) * kv_heads + first_head) * HEAD_DIM;
    const Span span = {layer, blocks + decode.tables.of(group), kv_head, kv_heads,
                       oldest + decode.split * BLOCK_TOKENS, splits * BLOCK_TOKENS, decode.position, window};
    const Softmax softmax = attend<1>(span, {queries + min(own, heads - 1) * HEAD_DIM, queries + min(own + 8, heads - 1) * HEAD_DIM},
                                      {decode.position, decode.position});

    // Partials are indexed by split, head and part.
    u16* output = attended + (u64(decode.row) * row_heads + first_head) * HEAD_DIM;
    Partial* of_slice = partials + (decode.partials * row_heads + first_head) * PARTS;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int head = own + 8 * half;
        const float total = softmax.total(half);
        if (head >= heads) continue;
        if (splits == 1) {
            store_output(softmax, half, total, output + head * HEAD_DIM);
            continue;
        }
        Partial& partial = of_slice[(decode.split * row_heads + head) * PARTS + own_part()];
        if (threadIdx.x % QUAD == 0) partial.most = softmax.most[half], partial.sum = total;
#pragma unroll
        for (int i = 0; i < PART_DIM / 8; ++i) {
            const float* pair = softmax.output[i] + 2 * half;
            *reinterpret_cast<float2*>(partial.output + 8 * i + threadIdx.x % QUAD * 2) = {pair[0], pair[1]};
        }
    }
    if (splits == 1 || !arrives_last(arrivals + decode.partials * gridDim.y + blockIdx.y, splits)) return;
    for (int i = threadIdx.x; i < heads * VALUE_DIM / 4; i += SET_THREADS) {
        const int head = i * 4 / VALUE_DIM, dim = i * 4 % VALUE_DIM;
        const Merged all = merge(of_slice + head * PARTS + dim / PART_DIM, splits, row_heads * PARTS, dim % PART_DIM);
        finish(all, nullptr, output + head * HEAD_DIM + dim);
    }
}

#if LATENT
// Turns the ends of a row's queries into `qkv`, and caches its key. A value is paired with its neighbour.
KERNEL(128)
cache_latent(const Row* rows, const int* blocks, const LayerCache* cache, int group, u16* qkv, const float* rotation, int ropes,
             const u16* key, int key_pitch, const u16* ends, int ends_pitch, int query_pitch) {
    constexpr int TURNING = HEAD_DIM - VALUE_DIM;
    const Row row = rows[blockIdx.x];
    const LayerCache layer = *cache;
    // The key comes first, and then the end of each query.
    const int at = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR, head = at < HEAD_DIM ? NONE : (at - HEAD_DIM) / TURNING;
    const int dim = head == NONE ? at : VALUE_DIM + (at - HEAD_DIM) % TURNING;
    overlap_with_neighbours();
    if (row.position == NONE || head >= GROUP) return;
    const u64 index = blockIdx.x;
    Vector values = load<ACTIVATION>(head == NONE ? key + index * key_pitch + dim
                                                  : ends + index * ends_pitch + head * query_pitch + dim - VALUE_DIM);
    if (dim >= VALUE_DIM) {
        const float* cosines = rotation + index * ropes * ROTATION_DIM + (dim - VALUE_DIM) / 2;
#pragma unroll
        for (int pair = 0; pair < VECTOR / 2; ++pair) {
            const float x = values.at[2 * pair], y = values.at[2 * pair + 1];
            const float cosine = cosines[pair], sine = cosines[ROTATION_DIM / 2 + pair];
            values.at[2 * pair] = x * cosine - y * sine, values.at[2 * pair + 1] = y * cosine + x * sine;
        }
    }
    if (head != NONE) return store<ACTIVATION>(qkv + (index * (GROUP + 2) + head) * HEAD_DIM + dim, values);
    store_cached(layer.keys + slot_of(blocks + row.tables.of(group), row.position) * HEAD_DIM + dim, values);
}
#endif
