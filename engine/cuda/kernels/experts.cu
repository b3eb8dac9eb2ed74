// What comes before and after the grouped GEMMs of a mixture of experts. The host never learns of a route.
//
// Defined by the host: ACTIVATION.

#include "dependent.cuh"
#include "reduce.cuh"
#include "routes.cuh"
#include "step.cuh"

// In grouping, a thread stands for an expert.
constexpr int THREADS = 1024;

// Orders experts by their logits, NaN too, and equal ones by their numbers.
DEVICE u64 rank_of(float logit, int expert) {
    const u32 bits = __float_as_uint(logit);
    return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | (THREADS - expert);
}

// engine/model/src/ffn.rs says what these mean. A list that the model does not have is null.
struct Router {
    const float* logits;
    int experts, top_k, is_sigmoid, renormalizes;
    float scale;
    int groups, chosen_groups;
    const float *logit_bias, *choice_bias, *expert_scales;

    // Before any softmax.
    DEVICE float score(int expert) const {
        const float logit = logits[expert] + (logit_bias ? logit_bias[expert] : 0);
        return is_sigmoid ? sigmoid(logit) : logit;
    }

    DEVICE float choice(int expert) const { return score(expert) + (choice_bias ? choice_bias[expert] : 0); }

    // A bit for each group that may be chosen from. A lane scores one.
    DEVICE u32 open_groups() const {
        if (chosen_groups == groups) return ~0u;
        const int lane = threadIdx.x % WARP, size = experts / groups;
        float best = minus_infinity(), second = best;
        for (int expert = lane * size; lane < groups && expert < (lane + 1) * size; ++expert) {
            second = fmaxf(second, fminf(best, choice(expert))), best = fmaxf(best, choice(expert));
        }
        const u64 own = rank_of(best + second, lane);
        int better = 0;
        for (int other = 0; other < groups; ++other) better += __shfl_sync(ALL_LANES, own, other) > own;
        return __ballot_sync(ALL_LANES, lane < groups && better < chosen_groups);
    }

    // A warp finds the best `top_k` of a row's experts, and a lane keeps each.
    DEVICE void choose(bool is_idle, Route* routes) const {
        const int lane = threadIdx.x % WARP;
        // A bit for each of the lane's experts that is not in an open group.
        u32 closed = 0;
        const u32 open = open_groups();
        for (int expert = lane; open != ~0u && expert < experts; expert += WARP) {
            closed |= (~open >> expert / (experts / groups) & 1) << expert / WARP;
        }
        u64 last = ~0ull;
        int own = 0;
        for (int place = 0; place < top_k; ++place) {
            u64 best = 0;
            for (int expert = lane; expert < experts; expert += WARP) {
                const u64 rank = closed >> expert / WARP & 1 ? 0 : rank_of(choice(expert), expert);
                if (rank < last && rank > best) best = rank;
            }
            last = warp_reduce(best, Max());
            if (lane == place) own = THREADS - int(u32(last));
        }
        const float most = score(__shfl_sync(ALL_LANES, own, 0));
        const auto weight_of = [&](int expert) { return is_sigmoid ? score(expert) : fast_exp2(LOG2_E * (score(expert) - most)); };
        float share = renormalizes && lane < top_k ? weight_of(own) : 0;
        for (int expert = lane; !renormalizes && expert < experts; expert += WARP) share += weight_of(expert);
        const float total = is_sigmoid && !renormalizes ? 1 : warp_reduce(share, Sum()) + 1e-20f;
        if (lane >= top_k) return;
        routes[lane].expert = is_idle ? NONE : own;
        routes[lane].weight = weight_of(own) * fast_reciprocal(total) * scale * (expert_scales ? expert_scales[own] : 1);
    }
};

// A counting sort. The order of an expert's slots depends on timing, but no row's result depends on its slot.
DEVICE void group(Route* routes, int route_count, int top_k, int tile_rows, int tile_count, ExpertTile* tiles) {
    __shared__ u32 of_expert[THREADS];
    of_expert[threadIdx.x] = 0;
    __syncthreads();
    for (int index = threadIdx.x; index < route_count; index += THREADS) {
        const int expert = __ldcg(&routes[index].expert);
        if (expert != NONE) atomicAdd(of_expert + expert, 1);
    }
    __syncthreads();

    const int rows = of_expert[threadIdx.x], own_tiles = (rows + tile_rows - 1) / tile_rows;
    const Scan scan = block_scan(u64(own_tiles) << 32 | rows);
    const int first_slot = u32(scan.before), first_tile = scan.before >> 32;
    for (int tile = 0; tile < own_tiles; ++tile) {
        const int skipped = tile * tile_rows;
        tiles[first_tile + tile] = {int(threadIdx.x), first_slot + skipped, min(rows - skipped, tile_rows)};
    }
    for (int tile = (scan.total >> 32) + threadIdx.x; tile < tile_count; tile += THREADS) tiles[tile] = {};
    of_expert[threadIdx.x] = first_slot;
    __syncthreads();
    for (int index = threadIdx.x; index < route_count; index += THREADS) {
        const int expert = __ldcg(&routes[index].expert);
        if (expert == NONE) continue;
        const int slot = atomicAdd(of_expert + expert, 1);
        routes[index].slot = slot, routes[slot].row_of_slot = index / top_k;
    }
}

// A warp routes a row. The last block to finish groups them all, which saves a launch.
// If `shared` is 1, the last expert is every row's last, and if it `is_gated` the sigmoid of its logit weights it.
KERNEL(THREADS)
route(const Row* rows, int row_count, const float* logits, int width, int experts, int top_k, int shared, int is_gated,
      int is_sigmoid, int renormalizes, float scale, int groups, int chosen_groups, const float* logit_bias,
      const float* choice_bias, const float* expert_scales, int tile_rows, int tile_count, Route* routes, ExpertTile* tiles,
      u32* arrivals) {
    overlap_with_neighbours();
    const int row = (blockIdx.x * THREADS + threadIdx.x) / WARP;
    if (row < row_count) {
        const bool is_idle = rows[row].position == NONE;
        const Router router = {logits + u64(row) * width, experts - shared, top_k - shared, is_sigmoid, renormalizes, scale,
                               groups, chosen_groups, logit_bias, choice_bias, expert_scales};
        router.choose(is_idle, routes + row * top_k);
        if (shared && threadIdx.x % WARP == 0) {
            Route& last = routes[(row + 1) * top_k - 1];
            last.expert = is_idle ? NONE : experts - 1, last.weight = is_gated ? sigmoid(router.logits[experts - 1]) : 1;
        }
    }
    if (arrives_last(arrivals, gridDim.x)) group(routes, row_count * top_k, top_k, tile_rows, tile_count, tiles);
}

// Adds up the outputs of each row's experts, by their weights.
KERNEL(128) combine(const Route* routes, int top_k, const float* outputs, int width, void* sums, int is_f32) {
    overlap_with_neighbours();
    const int column = (blockIdx.y * blockDim.x + threadIdx.x) * VECTOR;
    if (column >= width) return;
    Vector sum = {};
    for (int place = 0; place < top_k; ++place) {
        const Route route = routes[blockIdx.x * top_k + place];
        if (route.expert == NONE) break;
        const Vector output = load(outputs + u64(route.slot) * width + column);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) sum.at[j] += route.weight * output.at[j];
    }
    const u64 at = u64(blockIdx.x) * width + column;
    if (is_f32) store(static_cast<float*>(sums) + at, sum); else store<ACTIVATION>(static_cast<u16*>(sums) + at, sum);
}
