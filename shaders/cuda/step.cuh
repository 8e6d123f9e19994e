// What the host writes for each step, and the layout of the KV cache.
#pragma once
#include "instructions.cuh"

constexpr u32 NONE = 0xFFFFFFFF;
constexpr u32 PAGE_TOKENS = 32;

// One for each row.
struct Place {
    u32 token, position;
    // NONE for a row that only pads the step to the size of a recorded graph.
    u32 page;
    // The row that pick number `row` takes.
    u32 picked_row;
};

// cache = [page][kv head] of keys [32 tokens][dim] and then values [dim][32 tokens], in f16. Values are transposed so
// that 16 bytes of either are one lane's share of an mma. `dim` is the head's size, padded with zeros to 32s.
struct Cache {
    u16* data;
    u32 kv_heads, head_dim;

    __device__ u16* keys(u32 page, u32 kv_head, u32 dim) const {
        return data + (u64(page) * kv_heads + kv_head) * (2 * PAGE_TOKENS * dim);
    }
};

// One for each pick. Offsets count words from the start of the step's buffer.
struct Choice {
    u64 key;
    float temperature, top_p, log_min_p;
    // How many of the best tokens decide the result, or 0 for all.
    u32 shortlist;
    u32 penalties, penalty_count;
    // NONE allows every token. Words past `mask_words` allow none.
    u32 mask, mask_words;
};

struct Penalty {
    u32 token;
    float repetition, offset;
};
