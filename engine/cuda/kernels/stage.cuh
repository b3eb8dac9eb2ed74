// One stage of the GEMM's pipeline: DEPTH inputs of some rows, or of a panel of weights, in shared memory.
// Each is laid out so that neither its copies nor its reads have bank conflicts.
//
// Defined by the host: DEPTH, W8A8, WGMMA, and what quantized.cuh needs.
#pragma once

#include "copy.cuh"
#include "quantized.cuh"

// Whether a lane takes a pair of each vector of weights, and not one whole vector. See `read_in_order`.
constexpr bool IS_IN_ORDER = WGMMA && !W8A8;

// In 16 bits. Unless a stage starts on a line of 128 bytes, an H100 fetches each sector of its copies twice.
template <u32 ROWS> struct alignas(WGMMA ? 1024 : 128) Rows {
    static constexpr u32 VECTORS = DEPTH / VECTOR;
    uint4 vectors[ROWS][VECTORS];

    // Eight lanes read a slab of two neighbouring rows at once, so every other row has its slabs swapped in pairs.
    // For `wgmma` it is the same as a Swizzled.
    static DEVICE u32 swizzled(u32 row, u32 vector) { return vector ^ (WGMMA ? row % 8 : row % 2 * QUAD); }

    // THREADS neighbouring threads copy it. What lies past `rows` or `inputs` becomes zeros.
    template <u32 THREADS, class StartOf> DEVICE void copy(StartOf start_of, u32 rows, u32 first_input, u32 inputs) {
        const u32 vector = threadIdx.x % VECTORS, input = first_input + vector * VECTOR;
#pragma unroll
        for (u32 first = 0; first < ROWS; first += THREADS / VECTORS) {
            const u32 row = first + threadIdx.x % THREADS / VECTORS;
            if (ROWS * VECTORS < THREADS && row >= ROWS) break;
            start_copy(&vectors[row][swizzled(row, vector)], start_of(row) + input, row < rows && input < inputs);
        }
    }

    // The lane's eight inputs of a slab, in one of the eight rows from `first_row` on.
    DEVICE uint4 read(u32 first_row, u32 slab) const {
        const u32 g = threadIdx.x % WARP / QUAD;
        return vectors[first_row + g][swizzled(g, QUAD * slab + threadIdx.x % QUAD)];
    }
};

// A warp copies a panel, and reads each slab of it as the left operands of two mma. SPAN inputs in a row have one scale.
template <class Format> struct Panel {
    using Layout = PanelLayout<Format>;
    static constexpr bool IS_SCALED = Format::SPAN > 0, HAS_CHANNEL = Format::HAS_CHANNEL;
    static constexpr u32 SPAN = IS_SCALED ? Format::SPAN : 64;
    static constexpr u32 WORDS = Format::WORDS, HEADERS = DEPTH > WEIGHT_GROUP ? DEPTH / WEIGHT_GROUP : 1;

    uint2 values[DEPTH / SLAB * WORDS * WARP];
    uint2 headers[HEADERS][PANEL / 2];

    // Where a word of outputs 2g and 2g + 1 is: as in memory, but with a line's sectors swizzled for `read`.
    static DEVICE u32 place(u32 slab, u32 vector, u32 word, u32 g) {
        return (((slab * QUAD + vector) * WORDS + word) * 8 + g) ^ (IS_IN_ORDER ? 0 : vector * WORDS / 2 * 4);
    }

    DEVICE void copy(const void* weights, u32 panel, u32 first_input, u32 inputs) {
        const u32* own = Layout::start(weights, panel, inputs);
        const u32 lane = threadIdx.x % WARP, groups = Layout::groups(inputs);
#pragma unroll
        for (u32 first = 0; first < DEPTH / SLAB * WORDS; first += 2) {
            // Neighbouring lanes read neighbouring bytes, or the card takes more wavefronts to store them.
            const u32 own_slab = (first + lane / 16) / WORDS, slab = first_input / SLAB + own_slab;
            const u32 vector = lane / 4 / WORDS % QUAD, word = lane / 4 % WORDS, g = lane % 4 * 2;
            const u32* from = own + Layout::values(slab, vector, word) + 2 * g;
            // Integers have whole groups, and one bound in a register is all that there is room for.
            const bool is_there = Layout::IS_INTERLEAVED ? slab / Layout::GROUP_SLABS < groups : slab < Layout::slabs(inputs);
            start_copy(values + place(own_slab, vector, word, g), from, is_there);
        }
        // A panel's one header comes with its three neighbours, since no less is copied at a time.
        constexpr u32 COPIES = Format::HEADERS == NO_HEADERS ? 0 : Format::HEADERS == ONE_FOR_THE_PANEL ? 1 : 4 * HEADERS;
        if (int(lane) < int(COPIES)) {
            const u32 group = first_input / WEIGHT_GROUP + lane / 4;
            const u32 header = Layout::header(group, inputs) & (Format::HEADERS == ONE_FOR_THE_PANEL ? ~3u : ~0u);
            start_copy(&headers[lane / 4][lane % 4 * 2], own + header + lane % 4 * 4, group < groups);
        }
    }

    // `slab` is counted within the stage, whose first is `first_slab` of the matrix.
    DEVICE uint2 header(u32 first_slab, u32 slab, u32 vector = threadIdx.x % QUAD) const {
        if (Format::HEADERS == NO_HEADERS) return {};
        if (Format::HEADERS == ONE_FOR_THE_PANEL) {
            const u32 word = reinterpret_cast<const u32*>(headers)[first_slab / Layout::GROUP_SLABS % 4];
            return {word, word};
        }
        const uint2 both = headers[slab * SLAB / WEIGHT_GROUP][threadIdx.x % WARP / QUAD];
        return {Format::select(both.x, first_slab + slab, vector), Format::select(both.y, first_slab + slab, vector)};
    }

    DEVICE void read(u32 first_slab, u32 slab, u32 (&operands)[2][4]) const {
        const u32 g = threadIdx.x % WARP / QUAD;
        const uint2 both = header(first_slab, slab);
        u32 even[WORDS], odd[WORDS];
#pragma unroll
        for (u32 word = 0; word < WORDS; ++word) {
            const uint2 words = values[place(slab, threadIdx.x % QUAD, word, g)];
            even[word] = words.x, odd[word] = words.y;
        }
#pragma unroll
        for (int pair = 0; pair < 4; ++pair) {
            operands[pair / 2][pair % 2 * 2] = Format::pair(both.x, even, pair);
            operands[pair / 2][pair % 2 * 2 + 1] = Format::pair(both.y, odd, pair);
        }
    }

    // The same for `wgmma`, which takes the activations in their own order: so lane t has pair t of each vector.
    // No registers are left for unscaled sums, so the weights are scaled.
    DEVICE void read_in_order(u32 first_slab, u32 (&operands)[DEPTH / 16][4]) const {
        const u32 g = threadIdx.x % WARP / QUAD, t = threadIdx.x % QUAD;
#pragma unroll
        for (u32 i = 0; i < DEPTH / VECTOR; ++i) {
            const uint2 both = header(first_slab, i / QUAD, i % QUAD), words = values[place(i / QUAD, i % QUAD, t * WORDS / QUAD, g)];
            const auto decode = [=](u32 header, u32 word) {
                u32 own[WORDS];
                own[0] = own[WORDS - 1] = word;
                const u32 pair = Format::pair(header, own, t);
                return IS_SCALED ? times(pair, Format::scale(header)) : pair;
            };
            operands[i / 2][i % 2 * 2] = decode(both.x, words.x), operands[i / 2][i % 2 * 2 + 1] = decode(both.y, words.y);
        }
    }

    // Of the lane's even output and its odd one.
    DEVICE float2 scales(u32 first_slab, u32 slab) const {
        return {Format::scale(header(first_slab, slab).x), Format::scale(header(first_slab, slab).y)};
    }

    static DEVICE float2 channel_scales(const void* weights, u32 panel, u32 inputs) {
        return Layout::channel_scales(weights, panel, inputs);
    }
};

// Weights in the activations' own format, an output after an output.
struct Dense;

template <> struct Panel<Dense> {
    static constexpr bool IS_SCALED = false, HAS_CHANNEL = false;
    static constexpr u32 SPAN = 64;

    // The even outputs, and then the odd ones.
    Rows<PANEL> outputs;

    DEVICE void copy(const void* weights, u32 panel, u32 first_input, u32 inputs) {
        const u16* own = static_cast<const u16*>(weights) + u64(panel) * PANEL * inputs;
        outputs.copy<WARP>([=](u32 row) { return own + (row % 8 * 2 + row / 8) * inputs; }, PANEL, first_input, inputs);
    }

    DEVICE void read(u32, u32 slab, u32 (&operands)[2][4]) const {
        const uint4 even = outputs.read(0, slab), odd = outputs.read(8, slab);
        operands[0][0] = even.x, operands[0][1] = odd.x, operands[0][2] = even.y, operands[0][3] = odd.y;
        operands[1][0] = even.z, operands[1][1] = odd.z, operands[1][2] = even.w, operands[1][3] = odd.w;
    }

    DEVICE void read_in_order(u32, u32 (&operands)[DEPTH / 16][4]) const {
        const u32 row = threadIdx.x % 16, half = threadIdx.x % WARP / 16;
#pragma unroll
        for (u32 i = 0; i < DEPTH / 16; ++i) load_matrices(operands[i], &outputs.vectors[row][outputs.swizzled(row, 2 * i + half)]);
    }

    DEVICE float2 scales(u32, u32) const { return {1, 1}; }
    static DEVICE float2 channel_scales(const void*, u32, u32) { return {1, 1}; }
};
