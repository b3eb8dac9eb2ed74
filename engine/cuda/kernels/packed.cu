// Products with 4-bit weights, in the form that the crate plimsoll-packed describes.
//
// The weights are the left operand of the mma, so a batch is padded only to 8 rows. They go straight from memory into
// its fragments: lane 4g + t takes outputs 2g and 2g + 1 of a panel, and of each 32 inputs the eight from 8t on. That
// permutes the inputs, which does no harm, since the activations are loaded in the same order.
//
// Defined by the host: ACTIVATION, which is a format, and PACKED_GROUP, the inputs that share a scale.

#include "reduce.cuh"

constexpr int WARPS = 8;
constexpr int PANEL = 16, QUAD = 4;
// The inputs that one load by the warp covers.
constexpr int SLAB = QUAD * VECTOR, SLABS = PACKED_GROUP / SLAB;

// A lane's part of one group of a panel.
struct Group {
    uint2 header, levels[SLABS];

    DEVICE void load(const u32* weights, int panel, int group, int groups) {
        const int g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
        const u32* own = weights + (u64(panel) * groups + group) * PANEL * (1 + PACKED_GROUP / VECTOR) + 2 * g;
        header = __ldg(reinterpret_cast<const uint2*>(own));
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            levels[slab] = __ldg(reinterpret_cast<const uint2*>(own + PANEL * (1 + QUAD * slab + t)));
        }
    }

    // Eight weights of the lane's even output, and of its odd one.
    DEVICE void widen(int slab, u32 (&even)[4], u32 (&odd)[4]) const {
        widen_word(header.x, levels[slab].x, even);
        widen_word(header.y, levels[slab].y, odd);
    }

    // A nibble in the last bits of WHOLE is that number plus the level, so taking the zero point away rounds nothing.
    static DEVICE void widen_word(u32 header, u32 word, u32 (&pairs)[4]) {
        const float scale = __uint_as_float(header & ~15u);
        const u32 scales = ACTIVATION::pack(scale, scale), signs = 0x80008000;
        const u32 minus_zero = (header & 15) * 0x10001 | ACTIVATION::WHOLE | signs;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const u32 raised = (word >> 4 * i & 0x000f000f) | ACTIVATION::WHOLE;
            pairs[i] = ACTIVATION::fma(ACTIVATION::fma(raised, ACTIVATION::ONES, minus_zero), scales, signs);
        }
    }
};

constexpr int PANELS = 2, OUTPUTS = PANELS * PANEL;

// A thread block takes 8 * TILES rows and two panels. Its warps take turns at the groups, and add up in a fixed order.
// The rows vary fastest in the grid, so that blocks which read the same weights run together and find them in L2.
template <int TILES>
DEVICE void multiply(const u32* weights, int groups, const u16* input, int input_pitch, int rows, void* output,
                     int output_pitch, bool is_wide) {
    // With 4 more, the rows that a warp stores at once fall in different banks.
    __shared__ alignas(16) float of_warp[WARPS][8 * TILES][OUTPUTS + 4];
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
    const int first_row = blockIdx.x * 8 * TILES, first_panel = blockIdx.y * PANELS;

    float sums[TILES][PANELS][4] = {};
    Group next[PANELS];
#pragma unroll
    for (int i = 0; i < PANELS; ++i) next[i].load(weights, first_panel + i, min(warp, groups - 1), groups);
#pragma unroll 1
    for (int group = warp; group < groups; group += WARPS) {
        Group held[PANELS];
#pragma unroll
        for (int i = 0; i < PANELS; ++i) {
            held[i] = next[i];
            if (group + WARPS < groups) next[i].load(weights, first_panel + i, group + WARPS, groups);
        }
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            uint4 values[TILES];
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                const u16* row = input + u64(min(first_row + 8 * tile + g, rows - 1)) * input_pitch;
                values[tile] = __ldg(reinterpret_cast<const uint4*>(row + group * PACKED_GROUP + slab * SLAB) + t);
            }
#pragma unroll
            for (int i = 0; i < PANELS; ++i) {
                u32 even[4], odd[4];
                held[i].widen(slab, even, odd);
                const u32 first[4] = {even[0], odd[0], even[1], odd[1]}, second[4] = {even[2], odd[2], even[3], odd[3]};
#pragma unroll
                for (int tile = 0; tile < TILES; ++tile) {
                    ACTIVATION::mma(sums[tile][i], first, values[tile].x, values[tile].y);
                    ACTIVATION::mma(sums[tile][i], second, values[tile].z, values[tile].w);
                }
            }
        }
    }

#pragma unroll
    for (int i = 0; i < 2 * TILES * PANELS; ++i) {
        const int column = i % 2, panel = i / 2 % PANELS, tile = i / 2 / PANELS;
        float* pair = of_warp[warp][8 * tile + 2 * t + column] + PANEL * panel + 2 * g;
        *reinterpret_cast<float2*>(pair) = {sums[tile][panel][column], sums[tile][panel][2 + column]};
    }
    __syncthreads();

    // From here on a thread takes four outputs of a row.
    const int row = threadIdx.x / (OUTPUTS / 4), column = threadIdx.x % (OUTPUTS / 4) * 4;
    if (row >= min(8 * TILES, rows - first_row)) return;
    float4 total = {};
#pragma unroll
    for (int i = 0; i < WARPS; ++i) {
        const float4 part = *reinterpret_cast<const float4*>(of_warp[i][row] + column);
        total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    const u64 place = (u64(first_row + row) * output_pitch + first_panel * PANEL + column) / 4;
    if (is_wide) {
        static_cast<float4*>(output)[place] = total;
    } else {
        static_cast<uint2*>(output)[place] = {ACTIVATION::pack(total.x, total.y), ACTIVATION::pack(total.z, total.w)};
    }
}

// The output is in f32 if `is_wide`.
#define MULTIPLY_PACKED(ROWS)                                                                                          \
    KERNEL(WARPS * WARP)                                                                                               \
    multiply_packed_##ROWS(const u32* weights, int groups, const u16* input, int input_pitch, int rows, void* output,  \
                           int output_pitch, int is_wide) {                                                            \
        multiply<ROWS / 8>(weights, groups, input, input_pitch, rows, output, output_pitch, is_wide);                  \
    }
MULTIPLY_PACKED(8)
MULTIPLY_PACKED(16)
MULTIPLY_PACKED(32)

// Writes panels out in 16 bits, an output after an output, for cuBLASLt. The grid is panels by groups, one to a warp.
KERNEL(WARPS * WARP) unpack(const u32* weights, int groups, u16* unpacked) {
    const int group = blockIdx.y * WARPS + threadIdx.x / WARP, g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
    if (group >= groups) return;
    Group own;
    own.load(weights, blockIdx.x, group, groups);
    const int inputs = groups * PACKED_GROUP;
    u16* row = unpacked + (u64(blockIdx.x) * PANEL + 2 * g) * inputs + group * PACKED_GROUP + VECTOR * t;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
        u32 even[4], odd[4];
        own.widen(slab, even, odd);
        *reinterpret_cast<uint4*>(row + slab * SLAB) = {even[0], even[1], even[2], even[3]};
        *reinterpret_cast<uint4*>(row + inputs + slab * SLAB) = {odd[0], odd[1], odd[2], odd[3]};
    }
}
