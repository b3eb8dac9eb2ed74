// Split-K attention over the paged cache, for sequences that have one row in the step.
//
// The heads of a group are the rows of one mma, so each KV head is read once for all of them. The host splits each
// sequence by its length, and its blocks are dealt out to the warps of its splits. A warp uses each key and value once,
// so they go straight from memory into its fragments, 8 values at a time. That permutes the dimensions, which does no
// harm: the queries are loaded in the same order, and the output is put right as it is stored.
//
// Defined by the host: ACTIVATION, what cache.cuh needs, HEAD_DIM and GROUP.

#include "dependent.cuh"
#include "partials.cuh"
#include "rope.cuh"

constexpr int WARPS = 4;
// A group of more than 16 heads is taken in slices.
constexpr int SLICES = (GROUP + 15) / 16, SLICE_HEADS = GROUP < 16 ? GROUP : 16;
// One load by the warp covers 32 dimensions of 8 keys, or 64 dimensions of 4 values.
constexpr int KEY_LOADS = (HEAD_DIM + 31) / 32, VALUE_LOADS = (PART_DIM + 63) / 64;

// Past its `dims` it repeats the last vector, for which the queries are zero and the output is dropped.
DEVICE void load_vector(Cached& to, const Slot* head, int dim, int dims) { to.load(head + min(dim, dims - VECTOR)); }

using Softmax = RunningSoftmax<8 * VALUE_LOADS>;

// A block's keys and values. Its slots past `last` may hold NaN, so that one stands in for them.
struct Keys {
    Cached vectors[2][KEY_LOADS];

    DEVICE void load(const Slot* page, int last) {
        const int g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
#pragma unroll
        for (int i = 0; i < 2 * KEY_LOADS; ++i) {
            const int tile = i / KEY_LOADS, part = i % KEY_LOADS;
            load_vector(vectors[tile][part], page + min(8 * tile + g, last) * HEAD_DIM, 32 * part + VECTOR * t, HEAD_DIM);
        }
    }

    DEVICE void score(const u32 (&queries)[2][KEY_LOADS][4], float (&scores)[2][4]) const {
#pragma unroll
        for (int i = 0; i < 2 * KEY_LOADS; ++i) {
            const int part = i / 2, word = i % 2 * 2;
            const u32 query[4] = {queries[0][part][word], queries[1][part][word], queries[0][part][word + 1],
                                  queries[1][part][word + 1]};
            CACHED::mma(scores[0], query, vectors[0][part].pair(word), vectors[0][part].pair(word + 1));
            CACHED::mma(scores[1], query, vectors[1][part].pair(word), vectors[1][part].pair(word + 1));
        }
    }
};

struct Values {
    Cached vectors[4][VALUE_LOADS];

    DEVICE void load(const Slot* page, int last) {
        const int g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
#pragma unroll
        for (int i = 0; i < 4 * VALUE_LOADS; ++i) {
            const int token = i / VALUE_LOADS, part = i % VALUE_LOADS, slot = token / 2 * 8 + 2 * t + token % 2;
            load_vector(vectors[token][part], page + first_dim_of_part() + min(slot, last) * HEAD_DIM,
                        64 * part + VECTOR * g, PART_DIM);
        }
    }

    // Column n of the output's tile 8 * part + j is dimension 64 * part + 8 * n + j.
    DEVICE void add_to(Softmax& softmax, const u32 (&weights)[4]) const {
#pragma unroll
        for (int tile = 0; tile < 8 * VALUE_LOADS; ++tile) {
            const int part = tile / 8, word = tile % 8 / 2;
            const auto pair = [&](int token) {
                const u32 first = vectors[token][part].pair(word), second = vectors[token + 1][part].pair(word);
                return __byte_perm(first, second, tile % 2 ? 0x7632 : 0x5410);
            };
            CACHED::mma(softmax.output[tile], weights, pair(0), pair(2));
        }
    }
};

DEVICE void store_partials(const Softmax& softmax, Partial (&of_head)[SLICE_HEADS]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int head = threadIdx.x % WARP / QUAD + 8 * half, t = threadIdx.x % QUAD;
        const float sum = softmax.total(half);
        if (head >= SLICE_HEADS) continue;
        if (t == 0) of_head[head].most = softmax.most[half], of_head[head].sum = sum;
#pragma unroll
        for (int i = 0; i < 2 * VALUE_LOADS; ++i) {
            const int part = i / 2, column = i % 2, dim = 64 * part + VECTOR * (2 * t + column);
            Vector output;
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) output.at[j] = softmax.output[8 * part + j][2 * half + column];
            if (dim < PART_DIM) store(of_head[head].output + dim, output);
        }
    }
}

// Asks L2 for a page, which is harmless even while an earlier kernel is writing it.
DEVICE void prefetch(const Slot* page) {
    constexpr int LINE = 128 / sizeof(Slot);
    const int at = threadIdx.x % WARP * LINE;
    if (at < BLOCK_TOKENS * HEAD_DIM) asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(page + at)));
}

// With a slab more, the two heads that eight lanes read at once fall in different banks.
constexpr int QUERY_PITCH = (HEAD_DIM + 63) / 64 * 64 + 32;

// Does the work of `rotate_and_cache` that this block needs: its queries go to `queries`, and its fresh keys and values to
// the cache. Other blocks that need the same keys write the very same bits, so none waits for another.
DEVICE void rotate_fresh(const Heads& all, const Decode& decode, const LayerCache& layer, const int* table,
                         const u16* qkv, int kv_head, int first_head, int heads, u16* queries) {
    const int items = heads + (all.caches ? 2 * decode.fresh : 0);
    for (int first = 0; first < items; first += WARPS * WARP / HEAD_LANES) {
        const int item = first + threadIdx.x / HEAD_LANES, back = max(item - heads, 0) / 2;
        const int head = item < heads ? first_head + item : all.heads + (item - heads) % 2 * all.kv_heads + kv_head;
        const bool is_idle = item >= items || Heads::dim() >= HALF_HEAD;
        const Halves halves = all.rotated(qkv, decode.row - back, head, is_idle);
        if (is_idle) continue;
        if (item < heads) {
            halves.store_query(queries + item * QUERY_PITCH + Heads::dim());
        } else {
            all.cache(layer, table, decode.position - back, head, halves);
        }
    }
}

// The grid is the host's list of splits and their parts, by KV heads and their slices.
template <bool ROTATES>
DEVICE void attend(const Decode* decodes, const int* blocks, const LayerCache* cache, int group, const u16* qkv,
                   const Heads& all_heads, int window, Partial* partials, u32* arrivals, u16* attended, const float* sinks) {
    __shared__ Partial of_warp[WARPS][SLICE_HEADS];
    const Decode decode = decodes[blockIdx.x / PARTS];
    const LayerCache layer = *cache;
    // The host splits for the layer with the longest window, so this one may need fewer.
    const int oldest = first_seen(decode.position, window);
    const int split = decode.split, splits = min(decode.splits, (decode.position - oldest) / (WARPS * BLOCK_TOKENS) + 1);
    if (decode.row == NONE || split >= splits) return wait_for_earlier_kernels();

    const int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const int kv_head = blockIdx.y / SLICES, kv_heads = gridDim.y / SLICES, skipped = blockIdx.y % SLICES * 16;
    const int first_head = kv_head * GROUP + skipped, heads = min(GROUP - skipped, SLICE_HEADS);
    const int* table = blocks + decode.tables.of(group);
    const auto page_at = [&](int first) {
        return page_of(table[min(first, decode.position) / BLOCK_TOKENS], kv_head, kv_heads);
    };
    const int stride = splits * WARPS * BLOCK_TOKENS;
    int first = oldest + (split * WARPS + warp) * BLOCK_TOKENS;
    u64 page = page_at(first), next_page = page_at(first + stride);
    prefetch(layer.keys + page);
    // With both prefetches and a wide head, NVRTC 12.9 crashes for sm_120.
    if (PARTS == 1) prefetch(layer.values + page);
    wait_for_earlier_kernels();

    const u16* turned = qkv + (u64(decode.row) * (GROUP + 2) * kv_heads + first_head) * HEAD_DIM;
    // A wide head's queries are read again in each turn. From global memory, that would spill on Blackwell.
    constexpr bool IS_STAGED = ROTATES || PARTS > 1;
    if constexpr (IS_STAGED) {
        __shared__ alignas(16) u16 staged[SLICE_HEADS * QUERY_PITCH];
        if (ROTATES) rotate_fresh(all_heads, decode, layer, table, qkv, kv_head, first_head, heads, staged);
        for (int at = threadIdx.x * VECTOR; !ROTATES && at < heads * HEAD_DIM; at += WARPS * WARP * VECTOR) {
            *reinterpret_cast<uint4*>(staged + at / HEAD_DIM * QUERY_PITCH + at % HEAD_DIM) = *reinterpret_cast<const uint4*>(turned + at);
        }
        __syncthreads();
        turned = staged;
    }
    u32 queries[2][KEY_LOADS][4];
    const auto load_queries = [&] {
#pragma unroll
        for (int i = 0; i < 2 * KEY_LOADS; ++i) {
            const int half = i / KEY_LOADS, part = i % KEY_LOADS;
            const int head = lane / QUAD + 8 * half, dim = 32 * part + VECTOR * (lane % QUAD);
            uint4 words = {};
            if (8 * half < SLICE_HEADS && head < heads && dim < HEAD_DIM) {
                words = *reinterpret_cast<const uint4*>(turned + head * (IS_STAGED ? QUERY_PITCH : HEAD_DIM) + dim);
            }
            u32(&query)[4] = queries[half][part];
            query[0] = words.x, query[1] = words.y, query[2] = words.z, query[3] = words.w;
        }
    };
    if (PARTS == 1) load_queries();

    // Each half of the next block is asked for as soon as its registers are free, so loads are always in flight.
    // Within one turn of the loop, ptxas would put off those of the values until the keys had come.
    Softmax softmax;
    Keys keys;
    Values values;
    keys.load(layer.keys + page, max(decode.position - first, 0));
    values.load(layer.values + page, max(decode.position - first, 0));
#pragma unroll 1
    for (; first <= decode.position; first += stride) {
        const int last = decode.position - first, next_last = last - stride;
        page = next_page;
        next_page = page_at(first + 2 * stride);
        float scores[2][4] = {};
        // A wide head's queries do not fit in registers beside its softmax.
        if (PARTS > 1) load_queries();
        keys.score(queries, scores);
        if (next_last >= 0) keys.load(layer.keys + page, next_last);
        mask(scores, 0, last, last, window);
        u32 weights[1][4];
        softmax.weigh(scores, weights);
        values.add_to(softmax, weights[0]);
        if (next_last >= 0) values.load(layer.values + page, next_last);
    }
    let_next_kernel_start();
    store_partials(softmax, of_warp[warp]);
    __syncthreads();

    // From here on a thread takes four dimensions of a head. Partials are indexed by split, part and head.
    constexpr int QUARTERS = PART_DIM / 4;
    const int row_heads = GROUP * kv_heads, first_part = decode.partials * PARTS + blockIdx.x % PARTS;
    u16* output = attended + (u64(decode.row) * row_heads + first_head) * HEAD_DIM + first_dim_of_part();
    const auto sink_of = [&](int head) { return sinks ? sinks + first_head + head : nullptr; };
    Partial* of_split = partials + first_part * row_heads + first_head;
    for (int i = threadIdx.x; i < heads * QUARTERS; i += WARPS * WARP) {
        const int head = i / QUARTERS, dim = i % QUARTERS * 4;
        const Merged all = merge(&of_warp[0][head], WARPS, SLICE_HEADS, dim);
        if (splits == 1) {
            finish(all, sink_of(head), output + head * HEAD_DIM + dim);
        } else {
            Partial& own = of_split[split * PARTS * row_heads + head];
            *reinterpret_cast<float4*>(own.output + dim) = all.output;
            if (dim == 0) own.most = all.most, own.sum = all.sum;
        }
    }
    if (splits == 1 || !arrives_last(arrivals + first_part * gridDim.y + blockIdx.y, splits)) return;
    for (int i = threadIdx.x; i < heads * QUARTERS; i += WARPS * WARP) {
        const int head = i / QUARTERS, dim = i % QUARTERS * 4;
        finish(merge(of_split + head, splits, PARTS * row_heads, dim), sink_of(head), output + head * HEAD_DIM + dim);
    }
}

#define ATTEND_DECODE(NAME, ROTATES)                                                                                   \
    KERNEL(WARPS * WARP)                                                                                               \
    NAME(const Decode* decodes, const int* blocks, const LayerCache* cache, int group, const u16* qkv,                 \
         const float* rotation, const float* biases, const float* head_norms, float epsilon, float query_scale,        \
         int ropes, int heads, int kv_heads, int normalizes_values, int caches, int window, Partial* partials,         \
         u32* arrivals, u16* attended, const float* sinks) {                                                           \
        const Heads all = {rotation, biases, head_norms, epsilon,           query_scale,                               \
                           ropes,    heads,  kv_heads,   normalizes_values, caches};                                   \
        attend<ROTATES>(decodes, blocks, cache, group, qkv, all, window, partials, arrivals, attended, sinks);         \
    }
ATTEND_DECODE(attend_decode, false)
ATTEND_DECODE(attend_decode_rope, true)
