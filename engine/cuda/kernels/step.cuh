// What the host says of a step, and what it gets back. src/step/records.rs has the same structures.
//
// A graph freezes its kernels' arguments, so all that changes from step to step is read from these.
#pragma once

#include "numbers.cuh"

constexpr int BLOCK_TOKENS = 16;
constexpr int MAX_ALTERNATIVES = 20;
// In place of an index or a position. A record that only fills up a graph's batch has it.
constexpr int NONE = -1;

// Where a sequence's block table starts, in each group of the cache.
struct Tables {
    int paged, window;

    DEVICE int of(int group) const { return group ? window : paged; }
};

struct alignas(16) Row {
    int token;  // or if it is negative, the complement of the sample request of the step before whose token this row takes
    int position;
    union {
        Tables tables;
        int type;  // of the token, in an encoder, which has no tables
    };
};

// One split of the keys of a sequence that has one row in the step. Each row of a draft counts as such a sequence.
struct alignas(16) Decode {
    int row;
    int position;
    Tables tables;
    int fresh;  // how many of its keys come from this step: this row's, and those of the rows just before it
    int split, splits;
    int partials;  // where the partial results of its splits start, if it has several
};

// Some queries of a sequence that has several rows. Its queries are counted by row, then by head within a group.
struct alignas(16) Tile {
    int first_row;
    int first_position;
    Tables tables;
    int first_query;
    int last_query;
    int rows;  // of the sequence, in this step
};

constexpr int ADAPTER_ROWS = 16;

// Some rows that have one LoRA adapter.
struct alignas(16) AdapterTile {
    u64 slots;  // a bit for each
    int count, padding;
    int rows[ADAPTER_ROWS];
};

// A sequence's rows, and its slots in the layers that keep a state.
struct alignas(16) Recurrence {
    int first_row, rows;
    int from;  // or NONE to start from zeros
    int to;
    int copy_rows[2], copies[2];  // after how many rows, if not 0, the state is also stored in these slots
};

struct alignas(16) SampleRequest {
    int row;
    int given;         // the token to score, or NONE to sample one
    int alternatives;  // or NONE for no log probabilities
    int prompt_length;
    u64 uniform;                // a fraction of 2^64
    float inverse_temperature;  // 0 takes the likeliest token
    u32 top_k;                  // 0 keeps all
    float top_p, min_p;
    float repetition, frequency, presence;
    // Its logits processor comes after the block tables, and these count words from the start of those.
    int additions, addition_count;
    int mask;  // a bit for each token that may be sampled, or NONE for all
};

// To a token's logit. Minus infinity bans it.
struct Addition {
    int token;
    float value;
};

struct alignas(8) Scored {
    int token;  // NONE if the logits were not finite
    float logprob;
};

DEVICE u64 slot_of(const int* table, int position) {
    return u64(table[position / BLOCK_TOKENS]) * BLOCK_TOKENS + position % BLOCK_TOKENS;
}
