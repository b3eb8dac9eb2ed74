// What happens to a head between the QKV projection and attention: its bias, its norm, RoPE, and the write to the cache.
// ROTATION_DIM is the cosines and the sines of one position, for the widest of the model's heads.
// A thread takes a vector of the head's first half, and its partner in the second.
#pragma once

#include "cache.cuh"
#include "reduce.cuh"

constexpr int HALF_HEAD = HEAD_DIM / 2;
// The lanes that share a head: a power of two, so that they can sum among themselves.
constexpr int HEAD_LANES = HEAD_DIM > 256 ? 32 : HEAD_DIM > 128 ? 16 : HEAD_DIM > 64 ? 8 : HEAD_DIM > 32 ? 4 : HEAD_DIM / 16;

struct Halves {
    Vector x, y;

    DEVICE void store_query(u16* to) const {
        store<CACHED>(to, x);
        store<CACHED>(to + HALF_HEAD, y);
    }
};

// A row's heads are counted through its queries, its keys and its values.
struct Heads {
    const float *rotation, *biases, *norms;  // the last two are null if the model has none
    float epsilon, query_scale;
    int ropes;  // how many rotations a row has, of which `rotation` starts at this layer's
    int heads, kv_heads;
    int normalizes_values;
    int caches;  // or else only its queries count

    static DEVICE int dim() { return threadIdx.x % HEAD_LANES * VECTOR; }
    DEVICE int all() const { return heads + 2 * kv_heads; }
    DEVICE bool is_value(int head) const { return head >= heads + kv_heads; }
    DEVICE u64 place(int row, int head) const { return (u64(row) * all() + head) * HEAD_DIM + dim(); }

    // Every lane of the warp must call, even an idle one.
    DEVICE Halves rotated(const u16* qkv, int row, int head, bool is_idle) const {
        Vector x = {}, y = {};
        if (!is_idle) x = load<ACTIVATION>(qkv + place(row, head)), y = load<ACTIVATION>(qkv + place(row, head) + HALF_HEAD);
        if (biases && !is_idle) {
            const Vector a = load(biases + head * HEAD_DIM + dim()), b = load(biases + head * HEAD_DIM + dim() + HALF_HEAD);
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) x.at[j] += a.at[j], y.at[j] += b.at[j];
        }
        const bool is_turned = !is_idle && !is_value(head);
        if (norms) {
            float squares = 0;
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) squares += x.at[j] * x.at[j] + y.at[j] * y.at[j];
            const float factor = rsqrtf(warp_reduce<HEAD_LANES>(squares, Sum()) * (1.f / HEAD_DIM) + epsilon);
            if (normalizes_values && is_value(head)) {
#pragma unroll
                for (int j = 0; j < VECTOR; ++j) x.at[j] *= factor, y.at[j] *= factor;
            }
            if (is_turned) {
                const float* scales = norms + (head < heads ? 0 : HEAD_DIM) + dim();
                const Vector a = load(scales), b = load(scales + HALF_HEAD);
#pragma unroll
                for (int j = 0; j < VECTOR; ++j) x.at[j] *= factor * a.at[j], y.at[j] *= factor * b.at[j];
            }
        }
        if (is_turned) {
            const float* own = rotation + u64(row) * ropes * ROTATION_DIM + dim();
            const float scale = head < heads ? query_scale : 1;
            const Vector cosine = load(own), sine = load(own + ROTATION_DIM / 2);
#pragma unroll
            for (int j = 0; j < VECTOR; ++j) {
                const float turned = x.at[j] * cosine.at[j] - y.at[j] * sine.at[j];
                y.at[j] = scale * (y.at[j] * cosine.at[j] + x.at[j] * sine.at[j]);
                x.at[j] = scale * turned;
            }
        }
        return {x, y};
    }

    // For a head of keys or of values.
    DEVICE void cache(const LayerCache& layer, const int* table, int position, int head, const Halves& halves) const {
        const u64 page = page_of(table[position / BLOCK_TOKENS], head - heads - (is_value(head) ? kv_heads : 0), kv_heads);
        Slot* slot = (is_value(head) ? layer.values : layer.keys) + page + position % BLOCK_TOKENS * HEAD_DIM + dim();
        store_cached(slot, halves.x);
        store_cached(slot + HALF_HEAD, halves.y);
    }
};
