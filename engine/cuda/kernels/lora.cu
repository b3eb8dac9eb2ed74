// Adds B A x to the rows that have a LoRA adapter. blockIdx.x is a tile of rows that have the same one, so its matrices
// are read once for all of them. engine/model/src/program/lora.rs says how a slot is laid out.
//
// `shrunk` holds A x: for each split of the inputs and each row, the ranks of each section of each slot.
//
// Defined by the host: ACTIVATION, which is a format.

#include "dependent.cuh"
#include "reduce.cuh"
#include "step.cuh"

constexpr int WARPS = 4;
constexpr int RANK = 16, SECTIONS = 3, RANKS = SECTIONS * RANK;

// The rows from `first_row` on, which are all of a step's or a tile of its sample requests, and a term of the first slot.
#define TERM                                                                                                           \
    const AdapterTile *tiles, int first_row, int rows, float *shrunk, int shrunk_pitch, const u16 *matrix, u64 slot_values

// The row at `index` of the block's tile, or NONE.
DEVICE int row_at(const AdapterTile* tiles, int index, int first_row, int rows) {
    const int row = tiles[blockIdx.x].rows[index] - first_row;
    return index < tiles[blockIdx.x].count && u32(row) < u32(rows) ? row : NONE;
}

template <class Body> DEVICE void for_each_slot(u64 slots, Body body) {
#pragma unroll 1
    for (int slot = 0; slots; ++slot, slots >>= 1) {
        if (slots & 1) body(slot);
    }
}

// blockIdx.y is the split. Lane 4g + t takes 8 neighbouring inputs of each 32, as gemm.cu does.
KERNEL(WARPS * WARP) lora_shrink(TERM, int sections, int inputs, const u16* input, int input_pitch) {
    __shared__ float partials[WARPS][ADAPTER_ROWS][RANKS];
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
    const int upper = row_at(tiles, g, first_row, rows), lower = row_at(tiles, g + 8, first_row, rows);
    overlap_with_neighbours();
    for_each_slot(tiles[blockIdx.x].slots, [&](int slot) {
        float sums[RANKS / 8][4] = {};
#pragma unroll 2
        for (int start = (blockIdx.y * WARPS + warp) * QUAD * VECTOR; start < inputs; start += gridDim.y * WARPS * QUAD * VECTOR) {
            const auto read = [first = start + t * VECTOR, inputs](const u16* all, int row, int pitch) {
                uint4 words = {};
                if (row != NONE && first < inputs) words = *reinterpret_cast<const uint4*>(all + u64(row) * pitch + first);
                return words;
            };
            const uint4 x = read(input, upper, input_pitch), y = read(input, lower, input_pitch);
#pragma unroll
            for (int i = 0; i < RANKS / 8; ++i) {
                if (8 * i >= sections * RANK) continue;
                const uint4 weights = read(matrix + slot * slot_values, 8 * i + g, inputs);
                ACTIVATION::mma(sums[i], {x.x, y.x, x.y, y.y}, weights.x, weights.y);
                ACTIVATION::mma(sums[i], {x.z, y.z, x.w, y.w}, weights.z, weights.w);
            }
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < RANKS / 2; ++i) partials[warp][g + i % 4 / 2 * 8][i / 4 * 8 + 2 * t + i % 2] = sums[i / 4][i % 4];
        __syncthreads();
        const int index = threadIdx.x / 8, row = row_at(tiles, index, first_row, rows);
        for (int rank = threadIdx.x % 8; row != NONE && rank < sections * RANK; rank += 8) {
            float sum = 0;
#pragma unroll
            for (int other = 0; other < WARPS; ++other) sum += partials[other][index][rank];
            shrunk[(u64(blockIdx.y) * rows + row) * shrunk_pitch + slot * RANKS + rank] = sum;
        }
    });
}

// The same for the embedding, whose A has a row for each of this GPU's tokens. `embed` has settled the row's own.
KERNEL(WARPS * WARP)
lora_look_up(TERM, const Row* records, const int* blocks, int* const* cached_tokens, int first_token, int end_token) {
    const int row = row_at(tiles, threadIdx.x / 8, first_row, rows), rank = threadIdx.x % 8 * 2;
    overlap_with_neighbours();
    if (row == NONE) return;
    const int token = (*cached_tokens)[slot_of(blocks + records[row].tables.paged, records[row].position)];
    for_each_slot(tiles[blockIdx.x].slots, [&](int slot) {
        u32 pair = 0;
        if (first_token <= token && token < end_token) {
            pair = *reinterpret_cast<const u32*>(matrix + slot * slot_values + u64(token - first_token) * RANK + rank);
        }
        *reinterpret_cast<float2*>(shrunk + u64(row) * shrunk_pitch + slot * RANKS + rank) = ACTIVATION::unpack(pair);
    });
}

// A warp makes GROUPS of 32 outputs. They are so ordered among the columns of four mma that a lane ends up with a vector.
constexpr int GROUPS = 4, BLOCK_OUTPUTS = WARPS * GROUPS * 32;

RESIDENT_KERNEL(WARPS * WARP, 4)
lora_expand(TERM, int splits, int first_end, int second_end, int outputs, void* output, int output_pitch, int is_f32) {
    __shared__ alignas(8) u32 pairs[SECTIONS][ADAPTER_ROWS][RANK / 2];
    const int g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
    const int start = blockIdx.y * BLOCK_OUTPUTS, own = start + threadIdx.x / WARP * GROUPS * 32;
    const auto section_of = [&](int at) { return (at >= first_end) + (at >= second_end); };
    const int first_section = section_of(start), last_section = section_of(min(start + BLOCK_OUTPUTS, outputs) - 1);
    const int summed_row = row_at(tiles, threadIdx.x / 8, first_row, rows);
    overlap_with_neighbours();

    float sums[GROUPS][4][4] = {};
    for_each_slot(tiles[blockIdx.x].slots, [&](int slot) {
        __syncthreads();
        for (int section = first_section; section <= last_section; ++section) {
            const float* first = shrunk + slot * RANKS + section * RANK + threadIdx.x % 8 * 2;
            float2 sum = {};
#pragma unroll 8
            for (int split = 0; summed_row != NONE && split < splits; ++split) {
                const float2 part = *reinterpret_cast<const float2*>(first + (u64(split) * rows + summed_row) * shrunk_pitch);
                sum.x += part.x, sum.y += part.y;
            }
            pairs[section][threadIdx.x / 8][threadIdx.x % 8] = ACTIVATION::pack(sum.x, sum.y);
        }
        __syncthreads();
#pragma unroll 1
        for (int section = first_section; section <= last_section; ++section) {
            const uint2 x = *reinterpret_cast<uint2*>(&pairs[section][g][2 * t]);
            const uint2 y = *reinterpret_cast<uint2*>(&pairs[section][g + 8][2 * t]);
#pragma unroll
            for (int i = 0; i < GROUPS * 4; ++i) {
                const int at = own + i / 4 * 32 + g / 2 * 8 + i % 4 * 2 + g % 2;
                uint2 weights = {};
                if (at < outputs && section_of(at) == section) {
                    weights = *reinterpret_cast<const uint2*>(matrix + slot * slot_values + u64(at) * RANK + 4 * t);
                }
                ACTIVATION::mma(sums[i / 4][i % 4], {x.x, y.x, x.y, y.y}, weights.x, weights.y);
            }
        }
    });

#pragma unroll
    for (int i = 0; i < 2 * GROUPS; ++i) {
        const int half = i / GROUPS, group = i % GROUPS;
        const int row = row_at(tiles, g + 8 * half, first_row, rows), at = own + group * 32 + t * VECTOR;
        if (row == NONE || at >= outputs) continue;
        float* wide = static_cast<float*>(output) + u64(row) * output_pitch + at;
        u16* narrow = static_cast<u16*>(output) + u64(row) * output_pitch + at;
        Vector values = is_f32 ? load(wide) : load<ACTIVATION>(narrow);
#pragma unroll
        for (int j = 0; j < VECTOR; ++j) values.at[j] += sums[group][j / 2][2 * half + j % 2];
        if (is_f32) store(wide, values);
        else store<ACTIVATION>(narrow, values);
    }
}
