// The quantised formats that the crate plimsoll-packed describes, decoded to pairs for the tensor cores.
//
// A weight is decoded in units of its scale, which is exact in 16 bits. The scale may not be, so it stays in f32.
//
// Defined by the host: ACTIVATION, which is a format, and WEIGHT_GROUP, which is the inputs that one header serves.
#pragma once

#include "reduce.cuh"

// The outputs that are stored together, which are the rows of one mma.
constexpr int PANEL = 16;
// The inputs of two mma. Lane 4g + t takes outputs 2g and 2g + 1 of a panel, and of each slab the eight inputs from 8t on.
// That permutes the inputs, which does no harm, since the activations are read in the same order.
constexpr int SLAB = QUAD * VECTOR;

// The bits of `mask`, at the end of WHOLE, add their value to it. So a difference of two such numbers rounds nothing.
DEVICE u32 above_whole(u32 bits, u32 mask) {
    u32 pair;
    // One instruction for (a & b) | c, which the compiler would make two.
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(pair) : "r"(bits), "r"(mask), "r"(ACTIVATION::WHOLE));
    return pair;
}

DEVICE u32 subtract(u32 pair, u32 other) { return ACTIVATION::fma(other, ACTIVATION::ONES | 0x80008000, pair); }

// With one rounding, near enough: the scale is taken in two parts. In f16 it is raised too, or a small one would be lost.
DEVICE u32 times(u32 pair, float scale) {
    constexpr u32 NEGATIVE_ZEROS = 0x80008000;
    if (ACTIVATION::FRACTION == F16::FRACTION) scale *= 256, pair = F16::fma(pair, F16::ONES - 8 * 0x04000400, NEGATIVE_ZEROS);
    const u32 high = ACTIVATION::pack(scale, scale);
    const float rest = scale - ACTIVATION::unpack(high).x;
    return ACTIVATION::fma(pair, high, ACTIVATION::fma(pair, ACTIVATION::pack(rest, rest), NEGATIVE_ZEROS));
}

// Two floats of so many bits, from the low ends of the halves of `codes`. Moved to their places in 16 bits, they are too
// small by a power of two, subnormal or not.
template <int EXPONENT, int FRACTION> DEVICE u32 widen(u32 codes) {
    constexpr u32 BITS = EXPONENT + FRACTION, BOTH = 0x10001, SIGNS = 0x8000 * BOTH;
    constexpr u32 GAIN = ((2 * ACTIVATION::BIAS - (1 << (EXPONENT - 1)) + 1) << ACTIVATION::FRACTION) * BOTH;
    const u32 moved = (codes & ((1 << BITS) - 1) * BOTH) << (ACTIVATION::FRACTION - FRACTION) | (codes << (15 - BITS) & SIGNS);
    return ACTIVATION::fma(moved, GAIN, SIGNS);
}

DEVICE u32 pair_of_bytes(const u32 (&words)[2], int pair) { return __byte_perm(pair / 2 ? words[1] : words[0], 0, pair % 2 ? 0x4342 : 0x4140); }

// Where a panel has its headers. One is a word for each output, which serves WEIGHT_GROUP inputs.
enum Headers { BEFORE_EACH_GROUP, AFTER_THE_QUANTS, ONE_FOR_THE_PANEL, NO_HEADERS };

// A format says how many words hold eight weights, and what each pair of the eight is. If SPAN is not 0, the sums of so
// many inputs are multiplied by the header's scale. With HAS_CHANNEL, the panel ends in a scale for each output.
struct Integers {
    static constexpr Headers HEADERS = BEFORE_EACH_GROUP;
    static constexpr u32 SPAN = WEIGHT_GROUP < 64 ? WEIGHT_GROUP : 64;
    static constexpr bool HAS_CHANNEL = false;

    // The part of a header that is for one of the four vectors of a slab.
    static DEVICE u32 select(u32 header, u32, u32) { return header; }
};

struct Int4 : Integers {
    static constexpr int WORDS = 1;

    static DEVICE float scale(u32 header) { return __uint_as_float(header & ~15u); }

    static DEVICE u32 pair(u32 header, const u32 (&words)[WORDS], int pair) {
        constexpr u32 NIBBLES = 0x000f000f;
        return subtract(above_whole(words[0] >> 4 * pair, NIBBLES), above_whole(__byte_perm(header, 0, 0x4040), NIBBLES));
    }
};

struct Int8 : Integers {
    static constexpr int WORDS = 2;

    static DEVICE float scale(u32 header) { return __uint_as_float(header); }

    // bf16 has room for only 7 bits at its end. The eighth is worth -128, and is taken away by itself.
    static DEVICE u32 pair(u32, const u32 (&words)[WORDS], int pair) {
        return subtract(above_whole(pair_of_bytes(words, pair), 0x007f007f), above_whole(pair_of_bytes(words, pair), 0x00800080));
    }
};

struct Fp8Block : Int8 {
    static constexpr Headers HEADERS = ONE_FOR_THE_PANEL;

    static DEVICE u32 pair(u32, const u32 (&words)[WORDS], int pair) { return widen<4, 3>(pair_of_bytes(words, pair)); }
};

struct Fp8 : Fp8Block {
    static constexpr Headers HEADERS = NO_HEADERS;
    static constexpr u32 SPAN = 0;
    static constexpr bool HAS_CHANNEL = true;
};

struct Mxfp4 {
    static constexpr Headers HEADERS = AFTER_THE_QUANTS;
    static constexpr int WORDS = 1;
    static constexpr u32 SPAN = SLAB;
    static constexpr bool HAS_CHANNEL = false;

    static DEVICE u32 select(u32 header, u32 slab, u32) { return header >> slab % 4 * 8 & 0xff; }
    static DEVICE float scale(u32 header) { return __uint_as_float(header << 23); }
    static DEVICE u32 pair(u32, const u32 (&words)[WORDS], int pair) { return widen<2, 1>(words[0] >> 4 * pair); }
};

// A quant times its scale has at most 6 bits, so it is exact in 16.
struct Nvfp4 : Mxfp4 {
    static constexpr u32 SPAN = 0;
    static constexpr bool HAS_CHANNEL = true;

    static DEVICE u32 select(u32 header, u32 slab, u32 vector) {
        return widen<4, 3>(__byte_perm(header >> (slab % 2 * 16 + vector / 2 * 8), 0, 0x4040));
    }

    static DEVICE u32 pair(u32 scales, const u32 (&words)[WORDS], int pair) {
        return ACTIVATION::fma(widen<2, 1>(words[0] >> 4 * pair), scales, 0x80008000);
    }
};

// Where things are in a panel, in words.
template <class Format> struct PanelLayout {
    static constexpr u32 GROUP_SLABS = WEIGHT_GROUP / SLAB, SLAB_VECTORS = QUAD * Format::WORDS;
    static constexpr bool IS_INTERLEAVED = Format::HEADERS == BEFORE_EACH_GROUP;

    // A matrix of integers has whole vectors of inputs, but its last group may reach past them.
    static DEVICE u32 groups(u32 inputs) { return (inputs + WEIGHT_GROUP - 1) / WEIGHT_GROUP; }
    static DEVICE u32 slabs(u32 inputs) { return IS_INTERLEAVED ? groups(inputs) * GROUP_SLABS : inputs / SLAB; }

    // That of the first output.
    static DEVICE u32 header(u32 group, u32 inputs) {
        if (IS_INTERLEAVED) return group * (1 + GROUP_SLABS * SLAB_VECTORS) * PANEL;
        const u32 pitch = Format::HEADERS == AFTER_THE_QUANTS ? PANEL : Format::HEADERS == ONE_FOR_THE_PANEL;
        return slabs(inputs) * SLAB_VECTORS * PANEL + group * pitch;
    }

    static DEVICE u32 values(u32 slab, u32 t, u32 word) {
        return PANEL * ((IS_INTERLEAVED ? slab / GROUP_SLABS + 1 : 0) + (QUAD * slab + t) * Format::WORDS + word);
    }

    static DEVICE u32 channel(u32 inputs) { return (header(groups(inputs), inputs) + PANEL - 1) / PANEL * PANEL; }

    static DEVICE const u32* start(const void* weights, u32 panel, u32 inputs) {
        return static_cast<const u32*>(weights) + u64(panel) * (channel(inputs) + Format::HAS_CHANNEL * PANEL);
    }

    // Of the lane's even output and its odd one.
    static DEVICE float2 channel_scales(const void* weights, u32 panel, u32 inputs) {
        if (!Format::HAS_CHANNEL) return {1, 1};
        return __ldg(reinterpret_cast<const float2*>(start(weights, panel, inputs) + channel(inputs)) + threadIdx.x % WARP / QUAD);
    }
};
