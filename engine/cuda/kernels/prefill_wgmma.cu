// Flash attention on Hopper's `wgmma`, with the ping-pong schedule of FlashAttention-3 (Shah et al., 2024).
//
// A thread block takes 128 queries of one KV head. Two warpgroups have 64 each, and a third fetches keys and values.
// A turn has two phases, with a barrier after each: the GEMMs, and the softmax. The second warpgroup runs one phase behind
// the first, so one of them always feeds the tensor cores.
//
// Defined by the host: ACTIVATION, what cache.cuh needs, HEAD_DIM, GROUP and SHARED_BYTES.

#include "dependent.cuh"
#include "fragments.cuh"
#include "softmax.cuh"
#include "wgmma.cuh"

constexpr int QUERIES = 128, KEYS = 128 / PARTS, VECTORS = HEAD_DIM / VECTOR;
// Values are multiplied a turn after their keys, so they stay for longer.
constexpr int KEY_STAGES = 2, VALUE_STAGES = 3;
// The blocks of the cache that a warp fetches for each turn.
constexpr int PAGES = KEYS / BLOCK_TOKENS / 4;
// Each thread starts with 168.
constexpr int FETCHING_REGISTERS = 56, ATTENDING_REGISTERS = 224;

struct Shared {
    Swizzled<QUERIES, HEAD_DIM> queries;
    Swizzled<KEYS, HEAD_DIM> keys[KEY_STAGES], values[VALUE_STAGES];
};
static_assert(sizeof(Shared) == SHARED_BYTES, "the host sizes it as it is laid out here");

// Unlike with `__syncthreads`, each warpgroup may come to it from its own code.
DEVICE void end_phase() { asm volatile("barrier.sync 0;" ::: "memory"); }

// A lane moves so many of the vectors of 16 rows. These give the row of each, and its place in the row.
constexpr int LANE_VECTORS = 16 * VECTORS / WARP;
DEVICE u32 row_of(u32 i) { return i % 4 * 4 + threadIdx.x % WARP / 8; }
DEVICE u32 vector_of(u32 i) { return i / 4 * 8 + threadIdx.x % 8; }

// A tile of queries, and the keys that they see.
struct Span {
    Tile tile;
    int window;

    DEVICE int position_of(int query) const { return tile.first_position + min(query, tile.last_query) / GROUP; }
    DEVICE int last() const { return position_of(tile.last_query); }
    DEVICE int first_key(int turn) const { return first_seen(position_of(tile.first_query), window) + turn * KEYS; }
    DEVICE int turns() const { return (last() - first_key(0)) / KEYS + 1; }

    // Where a query's head starts, in a buffer that has `group_heads` heads in each row for each KV head.
    DEVICE u64 place_of(int query, int group_heads) const {
        const u64 row = tile.first_row + query / GROUP;
        return (row * group_heads * gridDim.x + blockIdx.x * GROUP + query % GROUP) * HEAD_DIM;
    }
};

DEVICE void fetch(const Span& span, const int* table, LayerCache layer, int warp, Shared& shared) {
    const int turns = span.turns(), last = span.last();
    const auto first_row = [&](int page) { return (warp * PAGES + page) * BLOCK_TOKENS; };
    int blocks[PAGES];
    const auto look_up = [&](int turn) {
#pragma unroll
        for (int i = 0; i < PAGES; ++i) blocks[i] = table[min(span.first_key(turn) + first_row(i), last) / BLOCK_TOKENS];
    };
    // Slots past `last` may hold NaN, which a weight of zero would not hide, so they become zeros.
    const auto start = [&](Swizzled<KEYS, HEAD_DIM>& stage, const Slot* all, int turn) {
        constexpr int BATCH = LANE_VECTORS / PARTS;
#pragma unroll
        for (int batch = 0; batch < PAGES * PARTS && turn < turns; ++batch) {
            const int own = batch / PARTS, first = batch % PARTS * BATCH;
            const Slot* page = all + page_of(blocks[own], blockIdx.x, gridDim.x);
            start_widening<BATCH>([&](int i) { return &stage.at(first_row(own) + row_of(i), vector_of(first + i)); },
                                  [&](int i) { return page + row_of(i) * HEAD_DIM + vector_of(first + i) * VECTOR; },
                                  [&](int i) { return int(row_of(i)) <= last - span.first_key(turn) - first_row(own); });
        }
        commit_copies();
    };
    look_up(0);
    wait_for_earlier_kernels();
#pragma unroll 1
    for (u32 turn = 0; turn <= turns; ++turn) {
        start(shared.keys[turn % KEY_STAGES], layer.keys, turn);
        if (turn > 0) end_phase();
        start(shared.values[turn % VALUE_STAGES], layer.values, turn);
        look_up(turn + 1);
        finish_own_copies<1>(), fence_shared();
        end_phase();
    }
    end_phase();
}

DEVICE void attend(const Span& span, int warp, const u16* qkv, const float* sinks, Shared& shared, u16* attended) {
    const int lane = threadIdx.x % WARP, turns = span.turns(), last_query = span.tile.last_query;
    const int warp_query = span.tile.first_query + 16 * warp, query = warp_query + lane / QUAD;
    const bool is_second = warp >= 4;
    wait_for_earlier_kernels();
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; ++i) {
        const u16* head = qkv + span.place_of(min(warp_query + int(row_of(i)), last_query), GROUP + 2);
        start_copy(&shared.queries.at(16 * warp + row_of(i), vector_of(i)), head + vector_of(i) * VECTOR);
    }
    commit_copies();

    RunningSoftmax<HEAD_DIM / 8> softmax;
#pragma unroll
    for (int half = 0; sinks && half < 2; ++half) softmax.start_from(half, sinks[blockIdx.x * GROUP + (query + 8 * half) % GROUP]);
    float scores[KEYS / 8][4];
    u32 weights[KEYS / 16][4] = {};

    const auto start_scoring = [&](u32 turn) {
        const auto& queries = shared.queries;
        const auto& keys = shared.keys[turn % KEY_STAGES];
        start_wgmmas([&] {
            wgmma<CACHED, KEYS / 8, false>(scores, queries.descriptor(64 * is_second, 0), keys.descriptor(0, 0));
#pragma unroll
            for (int dim = 16; dim < HEAD_DIM; dim += 16) {
                wgmma<CACHED, KEYS / 8, true>(scores, queries.descriptor(64 * is_second, dim), keys.descriptor(0, dim));
            }
        });
    };
    const auto start_adding_values = [&](u32 turn) {
        const auto& values = shared.values[turn % VALUE_STAGES];
        const auto issue = [&] {
#pragma unroll
            for (int i = 0; i < KEYS / 16 * PARTS; ++i) {
                const int key = i / PARTS * 16, dim = i % PARTS * PART_DIM;
                wgmma<CACHED, PART_DIM / 8, true>(softmax.output + dim / 8, weights[key / 16], values.descriptor(key, dim));
            }
        };
        start_wgmmas(issue, softmax.output, weights);
    };
    float decays[2];
    const auto exponentiate = [&](int turn) {
        const int start = span.first_key(turn);
        if (start + KEYS - 1 > span.position_of(warp_query) || span.position_of(warp_query + 15) - start >= span.window) {
            mask(scores, start, span.position_of(query), span.position_of(query + 8), span.window);
        }
        decays[0] = softmax.exponentiate(0, scores), decays[1] = softmax.exponentiate(1, scores);
    };
    // The rest of the softmax needs the registers that the values are being multiplied in.
    const auto finish_softmax = [&] {
        finish_wgmmas<0>(softmax.output, weights);
        softmax.pack(0, scores, weights), softmax.pack(1, scores, weights);
        pin(weights);
        // Late in a long context, a key seldom beats all before it.
        if (__any_sync(ALL_LANES, decays[0] * decays[1] < 1)) softmax.rescale(0, decays[0]), softmax.rescale(1, decays[1]);
        end_phase();
    };

    finish_own_copies<0>(), fence_shared();
    end_phase();
    if (is_second) end_phase();
    start_scoring(0);
    finish_wgmmas<0>(scores);
    end_phase();
    exponentiate(0);
    // ptxas moves arithmetic across waits and barriers, but not across the loop's end.
#pragma unroll 1
    for (int turn = 1; turn < turns; ++turn) {
        finish_softmax();
        start_scoring(turn);
        start_adding_values(turn - 1);
        finish_wgmmas<1>(scores);
        end_phase();
        exponentiate(turn);
        pin(scores);
    }
    finish_softmax();
    start_adding_values(turns - 1);
    if (!is_second) end_phase();
    let_next_kernel_start();
    finish_wgmmas<0>(softmax.output, weights);

    // The output goes by way of the warp's own queries, so that it is stored in whole vectors.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const float factor = CACHE_GAIN * fast_reciprocal(softmax.total(half));
#pragma unroll
        for (int i = 0; i < VECTORS; ++i) {
            const float* pair = softmax.output[i] + 2 * half;
            u32* words = reinterpret_cast<u32*>(&shared.queries.at(16 * warp + 8 * half + lane / QUAD, i));
            words[lane % QUAD] = ACTIVATION::pack(pair[0] * factor, pair[1] * factor);
        }
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < LANE_VECTORS; ++i) {
        const int own = warp_query + row_of(i);
        uint4* head = reinterpret_cast<uint4*>(attended + span.place_of(own, GROUP));
        if (own <= last_query) head[vector_of(i)] = shared.queries.at(16 * warp + row_of(i), vector_of(i));
    }
}

// The grid is KV heads by tiles, so that the tiles with the most keys start first.
KERNEL(3 * WARPGROUP)
attend_prefill_wgmma(const Tile* tiles, const int* blocks, const LayerCache* cache, int group, int window, const u16* qkv,
                     u16* attended, const float* sinks) {
    extern __shared__ Shared shared[];
    const Span span = {tiles[blockIdx.y], window};
    // The shuffle shows ptxas that all lanes agree, so what follows from it stays out of their registers.
    const int warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    if (warp >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(FETCHING_REGISTERS));
        fetch(span, blocks + span.tile.tables.of(group), *cache, warp - 8, *shared);
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(ATTENDING_REGISTERS));
        attend(span, warp, qkv, sinks, *shared, attended);
    }
}
