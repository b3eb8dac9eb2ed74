// Products with weights of 4 bits or 8, in the forms that the crate plimsoll-packed describes.
//
// The weights are the left operand of the mma, so a batch is padded only to 8 rows. They go straight from memory into
// its fragments: lane 4g + t takes outputs 2g and 2g + 1 of a panel, and of each 32 inputs the eight from 8t on. That
// permutes the inputs, which does no harm, since the activations are loaded in the same order.
//
// Defined by the host: ACTIVATION, which is a format; PACKED_BITS; and PACKED_GROUP, which is the inputs that share a scale.

#include "reduce.cuh"

constexpr int WARPS = 8;
constexpr int PANEL = 16, QUAD = 4;
// The inputs that one load by the warp covers.
constexpr int SLAB = QUAD * VECTOR, SLABS = PACKED_GROUP / SLAB;
// The words that hold a lane's eight levels of a slab.
constexpr int WORDS = PACKED_BITS / 4;
constexpr u32 SIGNS = 0x80008000;

// Bits at the end of WHOLE add their value to it, so a difference of two such numbers rounds nothing.
DEVICE u32 subtract(u32 pair, u32 other) {
    return ACTIVATION::fma(pair | ACTIVATION::WHOLE, ACTIVATION::ONES, other | ACTIVATION::WHOLE | SIGNS);
}

#if PACKED_BITS == 4
DEVICE float scale_of(u32 header) { return __uint_as_float(header & ~15u); }

DEVICE u32 pair_of(u32 header, const u32 (&words)[WORDS], int pair) {
    return subtract(words[0] >> 4 * pair & 0x000f000f, (header & 15) * 0x10001);
}
#else
DEVICE float scale_of(u32 header) { return __uint_as_float(header); }

// bf16 has room for only 7 bits at its end. The eighth is worth -128, and is taken away by itself.
DEVICE u32 pair_of(u32, const u32 (&words)[WORDS], int pair) {
    const u32 levels = __byte_perm(words[pair / 2], 0, pair % 2 ? 0x4342 : 0x4140);
    return subtract(levels & 0x007f007f, levels & 0x00800080);
}
#endif

// A lane's part of one group of a panel, for its even output and its odd one.
struct Group {
    u32 headers[2], words[SLABS][2][WORDS];

    DEVICE void load(const u32* weights, int panel, int group, int groups) {
        const int g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
        const u32* own = weights + (u64(panel) * groups + group) * PANEL * (1 + SLABS * QUAD * WORDS) + 2 * g;
        const auto read = [own](int vector, u32& even, u32& odd) {
            const uint2 both = __ldg(reinterpret_cast<const uint2*>(own + PANEL * vector));
            even = both.x, odd = both.y;
        };
        read(0, headers[0], headers[1]);
#pragma unroll
        for (int i = 0; i < SLABS * WORDS; ++i) {
            const int slab = i / WORDS, word = i % WORDS;
            read(1 + (QUAD * slab + t) * WORDS + word, words[slab][0][word], words[slab][1][word]);
        }
    }

    // Two weights in units of their scale, which are exact in 16 bits. The scale may not be, so it stays in f32.
    DEVICE u32 pair(int slab, int odd, int pair) const { return pair_of(headers[odd], words[slab][odd], pair); }
    DEVICE float scale(int odd) const { return scale_of(headers[odd]); }
};

// A matrix has whole vectors of inputs, but its last group may reach past them.
DEVICE int groups_of(int inputs) { return (inputs + PACKED_GROUP - 1) / PACKED_GROUP; }
DEVICE int first_input(int group, int slab) { return group * PACKED_GROUP + slab * SLAB + threadIdx.x % QUAD * VECTOR; }

constexpr int PANELS = 2, OUTPUTS = PANELS * PANEL;

// A thread block takes 8 * TILES rows and two panels. Its warps take turns at the groups, and add up in a fixed order.
// The rows vary fastest in the grid, so that blocks which read the same weights run together and find them in L2.
template <int TILES>
DEVICE void multiply(const u32* weights, int inputs, int outputs, const u16* input, int input_pitch, int rows,
                     void* output, int output_pitch, bool is_wide) {
    // With 4 more, the rows that a warp stores at once fall in different banks.
    __shared__ alignas(16) float of_warp[WARPS][8 * TILES][OUTPUTS + 4];
    const int warp = threadIdx.x / WARP, g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
    const int first_row = blockIdx.x * 8 * TILES, first_panel = blockIdx.y * PANELS, groups = groups_of(inputs);
    // A last panel that has no partner is read twice.
    const auto own_panel = [&](int i) { return min(first_panel + i, outputs / PANEL - 1); };

    float sums[TILES][PANELS][4] = {};
    Group next[PANELS];
#pragma unroll
    for (int i = 0; i < PANELS; ++i) next[i].load(weights, own_panel(i), min(warp, groups - 1), groups);
#pragma unroll 1
    for (int group = warp; group < groups; group += WARPS) {
        Group held[PANELS];
#pragma unroll
        for (int i = 0; i < PANELS; ++i) {
            held[i] = next[i];
            if (group + WARPS < groups) next[i].load(weights, own_panel(i), group + WARPS, groups);
        }
        float unscaled[TILES][PANELS][4] = {};
#pragma unroll
        for (int slab = 0; slab < SLABS; ++slab) {
            const int first = first_input(group, slab);
            uint4 values[TILES] = {};
#pragma unroll
            for (int tile = 0; tile < TILES; ++tile) {
                const u16* row = input + u64(min(first_row + 8 * tile + g, rows - 1)) * input_pitch;
                if (first < inputs) values[tile] = __ldg(reinterpret_cast<const uint4*>(row + first));
            }
#pragma unroll
            for (int i = 0; i < PANELS; ++i) {
                u32 levels[2][4];
#pragma unroll
                for (int j = 0; j < 8; ++j) levels[j / 4][j % 4] = held[i].pair(slab, j % 2, j / 2);
#pragma unroll
                for (int tile = 0; tile < TILES; ++tile) {
                    ACTIVATION::mma(unscaled[tile][i], levels[0], values[tile].x, values[tile].y);
                    ACTIVATION::mma(unscaled[tile][i], levels[1], values[tile].z, values[tile].w);
                }
            }
        }
#pragma unroll
        for (int j = 0; j < 4 * PANELS * TILES; ++j) {
            const int at = j % 4, i = j / 4 % PANELS, tile = j / 4 / PANELS;
            sums[tile][i][at] += unscaled[tile][i][at] * held[i].scale(at / 2);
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
    if (row >= min(8 * TILES, rows - first_row) || first_panel * PANEL + column >= outputs) return;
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
    multiply_packed_##ROWS(const u32* weights, int inputs, int outputs, const u16* input, int input_pitch, int rows,   \
                           void* output, int output_pitch, int is_wide) {                                              \
        multiply<ROWS / 8>(weights, inputs, outputs, input, input_pitch, rows, output, output_pitch, is_wide);         \
    }
MULTIPLY_PACKED(8)
MULTIPLY_PACKED(16)
MULTIPLY_PACKED(32)

// Writes panels out in 16 bits, an output after an output, for cuBLASLt. The grid is panels by groups, one to a warp.
KERNEL(WARPS * WARP) unpack(const u32* weights, int inputs, u16* unpacked) {
    const int group = blockIdx.y * WARPS + threadIdx.x / WARP, g = threadIdx.x % WARP / QUAD;
    if (group >= groups_of(inputs)) return;
    Group own;
    own.load(weights, blockIdx.x, group, groups_of(inputs));
#pragma unroll
    for (int i = 0; i < 2 * SLABS; ++i) {
        const int slab = i / 2, odd = i % 2, first = first_input(group, slab);
        Vector scaled;
#pragma unroll
        for (int pair = 0; pair < VECTOR / 2; ++pair) {
            const float2 levels = ACTIVATION::unpack(own.pair(slab, odd, pair));
            scaled.at[2 * pair] = levels.x * own.scale(odd), scaled.at[2 * pair + 1] = levels.y * own.scale(odd);
        }
        u16* row = unpacked + (u64(blockIdx.x) * PANEL + 2 * g + odd) * inputs;
        if (first < inputs) store<ACTIVATION>(row + first, scaled);
    }
}
