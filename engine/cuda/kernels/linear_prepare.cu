// All of a prompt's linear attention that needs no state, for all its tiles at once. linear.cu then goes through them in turn.
//
// blockIdx.x counts the tiles of all the step's prompts, and blockIdx.y is the key head.

#include "linear.cuh"

constexpr int WARPS = 4;
// The channels of a lane.
constexpr int OWN = 4;
static_assert(KEY_DIM <= WARP * OWN && VALUE_DIM <= WARP * OWN && TAPS - 1 <= TILE);

struct Place {
    int sequence;  // or NONE, past the last tile
    int first;
};

DEVICE Place find_tile(const Recurrence* sequences, int count) {
    const int lane = threadIdx.x % WARP;
    for (int start = 0, wanted = blockIdx.x; start < count; start += WARP) {
        const int rows = start + lane < count ? sequences[start + lane].rows : 0;
        const int own = rows > 1 ? (rows + TILE - 1) / TILE : 0, end = warp_scan(own);
        const int passed = __popc(__ballot_sync(ALL_LANES, end <= wanted));
        if (passed < WARP) return {start + passed, (wanted - __shfl_sync(ALL_LANES, end - own, passed)) * TILE};
        wanted -= __shfl_sync(ALL_LANES, end, WARP - 1);
    }
    return {NONE};
}

// A warp takes the head's q, k or v, which starts at `first_channel`, through the convolution. q and k go to `kept` too.
// Rows past `count` repeat the last.
DEVICE void convolve(const Head& head, int first, int count, int first_channel, Rows<KEY_DIM>* kept) {
    const int dim = threadIdx.x % WARP * OWN;
    const bool is_key = first_channel < VALUES, is_idle = dim >= (is_key ? KEY_DIM : VALUE_DIM);
    const int channel = first_channel + (is_idle ? 0 : dim), column = head.column(channel);
    float inputs[TAPS - 1 + TILE][OWN], weights[OWN][TAPS], biases[OWN];
#pragma unroll
    for (int i = 0; i < TAPS - 1 + TILE; ++i) {
        const int index = first + i - (TAPS - 1);
        float4 own = {};
        if (i >= TAPS - 1 || index >= 0) {
            const uint2 words = *reinterpret_cast<const uint2*>(head.row(min(index, first + count - 1)) + column);
            const float2 low = ACTIVATION::unpack(words.x), high = ACTIVATION::unpack(words.y);
            own = {low.x, low.y, high.x, high.y};
        } else if (head.sequence.from != NONE) {
            own = *reinterpret_cast<const float4*>(head.slot(head.sequence.from) + MATRIX + (first + i) * CHANNELS + channel);
        }
        inputs[i][0] = own.x, inputs[i][1] = own.y, inputs[i][2] = own.z, inputs[i][3] = own.w;
    }
#pragma unroll
    for (int i = 0; i < OWN * TAPS; ++i) weights[i / TAPS][i % TAPS] = head.convolution[column * TAPS + i];
#pragma unroll
    for (int j = 0; j < OWN; ++j) biases[j] = DELTA ? 0 : head.bias[column + j];
#pragma unroll
    for (int i = 0; i < TILE; ++i) {
        float values[OWN], squares = 0, factor = 1;
#pragma unroll
        for (int j = 0; j < OWN; ++j) {
            float sum = biases[j];
#pragma unroll
            for (int tap = 0; tap < TAPS; ++tap) sum += weights[j][tap] * inputs[i + tap][j];
            values[j] = gated(sum, 1), squares += values[j] * values[j];
        }
        if (DELTA) {
            squares = warp_reduce(is_idle ? 0 : squares, Sum());
            factor = !is_key ? 1 : first_channel == KEYS ? key_factor(squares) : query_factor(squares);
        }
        const uint2 words = {ACTIVATION::pack(values[0] * factor, values[1] * factor), ACTIVATION::pack(values[2] * factor, values[3] * factor)};
        if (is_key && !is_idle) *reinterpret_cast<uint2*>(&kept[first_channel / KEY_DIM].at[i][dim]) = words;
        if (i < count && !is_idle) *reinterpret_cast<uint2*>(head.prepared_row(first + i) + column) = words;
    }
}

// A warp fills in the Mixing of one value head.
DEVICE void mix(const Head& head, int first, int count, const Rows<KEY_DIM>& queries, const Rows<KEY_DIM>& keys) {
    __shared__ float all_lower[WARPS][TILE][TILE + 1];
    const int lane = threadIdx.x % WARP;
    const float beta = lane < count ? head.beta(first + lane) : 0;
    const float decayed = warp_scan(lane < count ? head.log_decay(first + lane) : 0.0f);
    if (lane < count) head.mixing(first + lane)->decayed = decayed, head.mixing(first + lane)->beta = beta;

    float scores[2][4] = {}, overlaps[2][4] = {}, (&lower)[TILE][TILE + 1] = all_lower[threadIdx.x / WARP];
#pragma unroll
    for (int dim = 0; dim < KEY_DIM; dim += TILE) {
        u32 query[4], key[4];
        queries.load(dim, query), keys.load(dim, key);
        multiply(query, key, scores);
        if (DELTA) multiply(key, key, overlaps);
    }
#pragma unroll
    for (int index = 0; index < 8; ++index) {
        const int half = index / 4, e = index % 4, i = row_of(e), j = column_of(half, e);
        const float between = __shfl_sync(ALL_LANES, decayed, i) - __shfl_sync(ALL_LANES, decayed, j);
        const float decay = j <= i ? fast_exp2(between) : 0;
        if (i < count) head.mixing(first + i)->scores[j] = j <= i ? ACTIVATION::pack(scores[half][e] * decay, 0) : 0;
        if (DELTA) lower[i][j] = __shfl_sync(ALL_LANES, beta, i) * overlaps[half][e] * decay;
    }
    if (!DELTA) return;
    __syncwarp();
    // A lane finds a column, by forward substitution.
    float column[TILE];
#pragma unroll
    for (int i = 0; i < TILE; ++i) {
        column[i] = i == lane ? beta : 0;
#pragma unroll
        for (int j = 0; j < i; ++j) column[i] -= lower[i][j] * column[j];
        if (lane < TILE && i < count) head.mixing(first + i)->solution[lane] = ACTIVATION::pack(column[i], 0);
    }
    __syncwarp();
}

DEVICE void prepare(const Recurrence* sequences, int sequence_count, const Layer& layer) {
    __shared__ Rows<KEY_DIM> kept[2];
    const auto [sequence, first] = find_tile(sequences, sequence_count);
    overlap_with_neighbours();
    if (sequence == NONE) return;
    const Recurrence own = sequences[sequence];
    const int warp = threadIdx.x / WARP, count = min(TILE, own.rows - first);
    const auto head = [&](int index) { return Head{layer, own, int(blockIdx.y) * layer.group() + index}; };
#pragma unroll 1
    for (int part = warp; part < 2 + layer.group(); part += WARPS) convolve(head(max(part - 2, 0)), first, count, min(part, 2) * KEY_DIM, kept);
    __syncthreads();
#pragma unroll 1
    for (int index = warp; index < layer.group(); index += WARPS) mix(head(index), first, count, kept[0], kept[1]);
}

// On Turing and Blackwell it would spill if it were held to more blocks.
RESIDENT_KERNEL(WARPS * WARP, __CUDA_ARCH__ >= 800 && __CUDA_ARCH__ < 1000 ? 4 : 1) LINEAR_KERNEL(recur_prepare, prepare)
