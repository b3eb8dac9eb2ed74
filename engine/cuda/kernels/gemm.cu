// A GEMM for up to a few hundred rows, with the weights in any format, in the form of Marlin (Frantar et al., 2024).
//
// A thread block makes TILE_ROWS rows of 32 outputs for each warp. Weights and activations come through a pipeline of
// STAGES stages in shared memory, so the warps share one copy of the activations, and each weight is decoded once.
// The weights are the left operand of the mma, so a batch is padded only to 8 rows. Where there are too few tiles to fill
// the card, the inputs are split too, and the last block of a tile to finish adds the splits up in a fixed order.
//
// A GROUPED one multiplies each tile of a list by its own expert's weights, so it reads no expert that has no rows.
// With W8A8, its input is what w8a8.cuh has quantised. With WGMMA, the tensor cores read the activations where they lie.
//
// Defined by the host: NAME, GROUPED, WEIGHTS, TILE_ROWS, WARPS, STAGES, SHARED_BYTES, and what stage.cuh needs.

#include "dependent.cuh"
#include "routes.cuh"
#include "stage.cuh"
#include "wgmma.cuh"

#if W8A8
#include "w8a8.cuh"
using Activations = Fp8Rows<TILE_ROWS>;
#else
using Activations = Rows<TILE_ROWS>;
#endif

// What becomes of the sums. src/gemm/mod.rs has the same list.
enum Epilogue { STORE, STORE_F32, ACCUMULATE, SWIGLU };

constexpr u32 THREADS = WARPS * WARP;
// A warp has a panel from each half of the outputs, so that it has a gate and its up projection.
constexpr int PANELS = 2;
// Of 8 rows each.
constexpr int FRAGMENTS = TILE_ROWS / 8;

using Weights = Panel<WEIGHTS>;
// In each, lane 4g + t has rows 2t and 2t + 1 of output 2g, and then those of output 2g + 1.
using Sums = float[PANELS][FRAGMENTS][4];

struct Stage {
    Weights weights[WARPS][PANELS];
    Activations activations;
};
static_assert(STAGES * sizeof(Stage) == SHARED_BYTES, "the host sizes the stages as they are laid out here");
static_assert(alignof(Stage) >= 128, "copies to a stage that starts within a line take twice the traffic");

// How many stages are on their way. With `wgmma` in 16 bits, the last panel's still read a stage in the next turn.
constexpr int AHEAD = STAGES - 1 - IS_IN_ORDER;

#if WGMMA && !W8A8
// One panel is decoded while the other is multiplied.
template <class Meanwhile>
DEVICE void multiply(const Weights (&panels)[PANELS], const Activations& activations, u32 first_input, Sums& sums,
                     Meanwhile meanwhile) {
    const auto& right = reinterpret_cast<const Swizzled<TILE_ROWS, DEPTH>&>(activations);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel) {
        u32 operands[DEPTH / 16][4];
        panels[panel].read_in_order(first_input / SLAB, operands);
        const auto issue = [&] {
#pragma unroll
            for (int i = 0; i < DEPTH / 16; ++i) wgmma<ACTIVATION, FRAGMENTS>(sums[panel], operands[i], right.descriptor(0, 16 * i));
        };
        start_wgmmas(issue, operands);
        meanwhile(panel);
        finish_wgmmas<1>();
    }
}
#elif !W8A8
DEVICE void multiply(const Weights (&panels)[PANELS], const Activations& activations, u32 first_input, u32 rows, Sums& sums) {
    // Fragments are skipped in runs, which are long enough to keep the tensor cores busy.
    constexpr int SLABS = Weights::SPAN / SLAB, RUN = FRAGMENTS < 4 ? FRAGMENTS : 4;
#pragma unroll
    for (int first_slab = 0; first_slab < DEPTH / SLAB; first_slab += SLABS) {
        u32 operands[PANELS][SLABS][2][4];
        float2 scales[PANELS];
#pragma unroll
        for (int panel = 0; panel < PANELS; ++panel) {
            const Weights& weights = panels[panel];
            scales[panel] = weights.scales(first_input / SLAB, first_slab);
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab) weights.read(first_input / SLAB, first_slab + slab, operands[panel][slab]);
        }
#pragma unroll
        for (int first = 0; first < FRAGMENTS; first += RUN) {
            if (first > 0 && 8 * first >= rows) continue;
            float unscaled[RUN][PANELS][4] = {};
#pragma unroll
            for (int i = 0; i < SLABS * RUN; ++i) {
                const int slab = i / RUN, fragment = i % RUN;
                const uint4 values = activations.read(8 * (first + fragment), first_slab + slab);
#pragma unroll
                for (int panel = 0; panel < PANELS; ++panel) {
                    float(&sum)[4] = Weights::IS_SCALED ? unscaled[fragment][panel] : sums[panel][first + fragment];
                    ACTIVATION::mma(sum, operands[panel][slab][0], values.x, values.y);
                    ACTIVATION::mma(sum, operands[panel][slab][1], values.z, values.w);
                }
            }
#pragma unroll
            for (int i = 0; Weights::IS_SCALED && i < RUN * PANELS * 4; ++i) {
                const int fragment = i / 4 / PANELS, panel = i / 4 % PANELS, at = i % 4;
                sums[panel][first + fragment][at] += unscaled[fragment][panel][at] * (at < 2 ? scales[panel].x : scales[panel].y);
            }
        }
    }
}
#endif

// Visits the lane's sums in the first `rows`, each with its place in a split's partial sums.
// Only a block that has the same tile reads those, so they are stored as they lie in the registers.
template <class Visit> DEVICE void each_partial(Sums& sums, u32 rows, float4* of_split, Visit visit) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS * PANELS; ++i) {
        const u32 row = i / PANELS * 8 + threadIdx.x % QUAD * 2;
        if (row < rows) visit(sums[i % PANELS][i / PANELS], of_split + i * THREADS + threadIdx.x);
    }
}

// Whether this block is the last of its tile's splits to finish. If so, `sums` are now those of them all.
DEVICE bool add_splits(float4* partials, u32* arrivals, u32 rows, Sums& sums) {
    const u32 tile = blockIdx.y * gridDim.x + blockIdx.x;
    const auto of_split = [&](u32 split) { return partials + (tile * gridDim.z + split) * FRAGMENTS * PANELS * THREADS; };
    each_partial(sums, rows, of_split(blockIdx.z), [](float(&sum)[4], float4* partial) {
        *partial = {sum[0], sum[1], sum[2], sum[3]};
        sum[0] = sum[1] = sum[2] = sum[3] = 0;
    });
    if (!arrives_last(arrivals + tile, gridDim.z)) return false;
#pragma unroll(FRAGMENTS <= 2 ? 4 : 1)
    for (u32 split = 0; split < gridDim.z; ++split) {
        each_partial(sums, rows, of_split(split), [](float(&sum)[4], const float4* partial) {
            const float4 part = __ldcg(partial);
            sum[0] += part.x, sum[1] += part.y, sum[2] += part.z, sum[3] += part.w;
        });
    }
    return true;
}

// A warp's part of the output. Places and distances count pairs of outputs.
struct Output {
    u64 start;
    u32 rows, panels, row_pitch, panel_pitch;

    // Visits the lane's pairs of outputs, each with its place.
    template <class Visit> DEVICE void each(Sums& sums, Visit visit) const {
        const u32 g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
#pragma unroll
        for (int i = 0; i < 2 * FRAGMENTS * PANELS; ++i) {
            const int panel = i % PANELS, odd = i / PANELS % 2, fragment = i / PANELS / 2;
            const u32 row = 8 * fragment + 2 * t + odd;
            float(&sum)[4] = sums[panel][fragment];
            if (row < rows && panel < panels) visit(sum[odd], sum[2 + odd], start + (row * row_pitch + panel * panel_pitch + g));
        }
    }
};

DEVICE void finish(Epilogue epilogue, Sums& sums, Output own, void* output) {
    if (epilogue == ACCUMULATE) {
        // All the loads come before the stores, or each would wait for the store before it.
        own.each(sums, [=](float& even, float& odd, u64 place) {
            const float2 before = static_cast<const float2*>(output)[place];
            even += before.x, odd += before.y;
        });
    } else if (epilogue == SWIGLU && GATE_INPUTS == 1) {
        own.each(sums, [](float& even, float& odd, u64) { even = gated(even, 0), odd = gated(odd, 0); });
    } else if (epilogue == SWIGLU) {
#pragma unroll
        for (int i = 0; i < 4 * FRAGMENTS; ++i) sums[0][i / 4][i % 4] = gated(sums[0][i / 4][i % 4], sums[1][i / 4][i % 4]);
        own.panels = 1;
    }
    if (epilogue == STORE || epilogue == SWIGLU) {
        own.each(sums, [=](float even, float odd, u64 place) { static_cast<u32*>(output)[place] = ACTIVATION::pack(even, odd); });
    } else {
        own.each(sums, [=](float even, float odd, u64 place) { static_cast<float2*>(output)[place] = {even, odd}; });
    }
}

// The grid is tiles of rows, by tiles of outputs, by splits. Blocks that read the same weights thus run together.
// A grouped GEMM's rows are slots. With `routes` it gathers their inputs, which are then by the step's rows.
// Only it has `biases`.
KERNEL(THREADS)
NAME(const void* weights, u32 inputs, u32 outputs, const u16* input, u32 input_pitch, u32 all_rows, void* output,
     u32 output_pitch, Epilogue epilogue, float4* partials, u32* arrivals, const ExpertTile* tiles,
     const Route* routes, const float2* biases) {
    extern __shared__ Stage stages[];
    const u32 warp = threadIdx.x / WARP, panels = outputs / PANEL, half = (panels + 1) / 2;
    const u32 first_panel = blockIdx.y * WARPS + warp;
#if GROUPED
    __shared__ u32 sources[TILE_ROWS];
    wait_for_earlier_kernels();
    const ExpertTile tile = tiles[blockIdx.x];
    const u32 first_row = tile.first_slot, rows = tile.rows, own_panel = tile.expert * panels + first_panel;
    if (rows == 0) return;
    const u32 slot = first_row + min(threadIdx.x, rows - 1);
    if (threadIdx.x < TILE_ROWS) sources[threadIdx.x] = routes ? routes[slot].row_of_slot : slot;
    __syncthreads();
    const auto start_of = [&](u32 row) { return input + u64(sources[row]) * input_pitch; };
#else
    const u32 first_row = blockIdx.x * TILE_ROWS, rows = min(all_rows - first_row, u32(TILE_ROWS)), own_panel = first_panel;
    const auto start_of = [&](u32 row) { return input + u64(first_row + row) * input_pitch; };
#endif
    // A warp past the last output only helps to copy the activations. A last panel with no partner is read twice.
    const bool has_outputs = first_panel < half, has_partner = first_panel + half < panels;

    const u32 all_turns = (inputs + DEPTH - 1) / DEPTH, first_turn = blockIdx.z * all_turns / gridDim.z;
    const u32 turns = (blockIdx.z + 1) * all_turns / gridDim.z - first_turn;
    const auto copy_weights = [&](u32 turn) {
        if (turn >= turns || !has_outputs) return;
        Weights(&own)[PANELS] = stages[turn % STAGES].weights[warp];
        own[0].copy(weights, own_panel, (first_turn + turn) * DEPTH, inputs);
        own[1].copy(weights, own_panel + (has_partner ? half : 0), (first_turn + turn) * DEPTH, inputs);
    };
    const auto copy_activations = [&](u32 turn) {
        if (turn < turns) {
            stages[turn % STAGES].activations.copy<THREADS>(start_of, rows, (first_turn + turn) * DEPTH, inputs);
        }
        commit_copies();
    };

#pragma unroll 1
    for (u32 turn = 0; turn < AHEAD; ++turn) copy_weights(turn);
    wait_for_earlier_kernels();
#pragma unroll 1
    for (u32 turn = 0; turn < AHEAD; ++turn) copy_activations(turn);

    Sums sums = {};
#pragma unroll 1
    for (u32 turn = 0; turn < turns; ++turn) {
        const Stage& stage = stages[turn % STAGES];
        const u32 first_input = (first_turn + turn) * DEPTH;
        finish_own_copies<AHEAD - 1>();
        if (WGMMA) fence_shared();
        __syncthreads();
#if WGMMA && !W8A8
        multiply(stage.weights[warp], stage.activations, first_input, sums,
                 [&](int panel) { panel == 0 ? copy_weights(turn + AHEAD) : copy_activations(turn + AHEAD); });
#else
        copy_weights(turn + AHEAD);
        copy_activations(turn + AHEAD);
        // Every warp of a warpgroup takes part in a `wgmma`.
        if (has_outputs || WGMMA) multiply(stage.weights[warp], stage.activations, first_input, rows, sums);
#endif
    }
    if constexpr (IS_IN_ORDER) finish_wgmmas<0>(sums[0], sums[1]);
    let_next_kernel_start();
    const u32 own_rows = has_outputs ? rows : 0;
    if (gridDim.z > 1 && !add_splits(partials, arrivals, own_rows, sums)) return;
#pragma unroll
    for (int panel = 0; (GROUPED || Weights::HAS_CHANNEL) && panel < PANELS; ++panel) {
        // It is worked out afresh, since no register is free to hold it meanwhile.
        const u32 index = (GROUPED ? tiles[blockIdx.x].expert * panels : 0) + min(first_panel + panel * half, panels - 1);
        const float2 scales = Weights::channel_scales(weights, index, inputs);
        const float2 added = GROUPED && biases ? biases[index * PANEL / 2 + threadIdx.x % WARP / QUAD] : float2{};
#pragma unroll
        for (int i = 0; i < 4 * FRAGMENTS; ++i) {
            float& sum = sums[panel][i / 4][i % 4];
            sum = i % 4 < 2 ? sum * scales.x + added.x : sum * scales.y + added.y;
        }
    }
    const u64 start = (u64(first_row) * output_pitch + first_panel * PANEL) / 2;
    finish(epilogue, sums, {start, own_rows, 1u + has_partner, output_pitch / 2, half * PANEL / 2}, output);
}
