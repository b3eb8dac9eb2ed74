// Writes quantised panels out in 16 bits, an output after an output, for cuBLASLt.
//
// Defined by the host: WEIGHTS, which is a quantised format, and what quantized.cuh needs.

#include "dependent.cuh"
#include "quantized.cuh"

constexpr int WARPS = 8;

// The grid is panels by groups, one to a warp.
KERNEL(WARPS * WARP) unpack(const void* weights, u32 inputs, u16* unpacked) {
    using Layout = PanelLayout<WEIGHTS>;
    wait_for_earlier_kernels();
    const u32 group = blockIdx.y * WARPS + threadIdx.x / WARP, g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
    if (group >= Layout::groups(inputs)) return;
    const u32* own = Layout::start(weights, blockIdx.x, inputs);
    const float2 channel = Layout::channel_scales(weights, blockIdx.x, inputs);
#pragma unroll
    for (u32 i = 0; i < 2 * Layout::GROUP_SLABS; ++i) {
        const u32 slab = group * Layout::GROUP_SLABS + i / 2, output = 2 * g + i % 2, first = slab * SLAB + t * VECTOR;
        if (first >= inputs) break;
        const u32* stored = own + Layout::header(group, inputs) + (WEIGHTS::HEADERS == ONE_FOR_THE_PANEL ? 0 : output);
        const u32 header = WEIGHTS::HEADERS == NO_HEADERS ? 0 : WEIGHTS::select(__ldg(stored), slab, t);
        const float scale = WEIGHTS::SPAN > 0 ? WEIGHTS::scale(header) : i % 2 ? channel.y : channel.x;
        u32 words[WEIGHTS::WORDS];
#pragma unroll
        for (int word = 0; word < WEIGHTS::WORDS; ++word) words[word] = __ldg(own + Layout::values(slab, t, word) + output);
        Vector scaled;
#pragma unroll
        for (int pair = 0; pair < VECTOR / 2; ++pair) {
            const float2 values = ACTIVATION::unpack(WEIGHTS::pair(header, words, pair));
            scaled.at[2 * pair] = values.x * scale, scaled.at[2 * pair + 1] = values.y * scale;
        }
        store<ACTIVATION>(unpacked + (u64(blockIdx.x) * PANEL + output) * inputs + first, scaled);
    }
}
