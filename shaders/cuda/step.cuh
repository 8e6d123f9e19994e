// What the host writes for each step.
#pragma once
#include "instructions.cuh"

constexpr u32 NONE = 0xFFFFFFFF;
// Marks a token that an earlier step samples. The other bits are its slot in the ring of sampled tokens.
constexpr u32 PENDING = 1u << 31;

// One for each row.
struct Place {
    u32 token;
    u32 position;
    // The row that output row number `row` is gathered from.
    u32 output_source;
};

// One for each row, if the graph has states or adapters.
struct RowLease {
    // Of the row's span.
    u32 first_row;
    u32 read_slot;
    // Takes the state after this row.
    u32 write_slot;
    u32 adapter;
};

// One for each output row. Offsets count words from the start of the step's buffer.
struct Sampling {
    u64 key;
    float temperature;
    float top_p;
    float log_min_p;
    // How many of the best tokens decide the result, or 0 for all.
    u32 shortlist;
    // NONE allows every token. Words past `mask_words` allow none.
    u32 mask;
    u32 mask_words;
    float repetition;
    float presence;
    float frequency;
    // A list of `Penalty`, sorted by token.
    u32 penalties;
    u32 penalty_count;
    // A list of slots in the ring, whose tokens belong to the answer too.
    u32 pending;
    u32 pending_count;
    // The slot that the sampled token goes to.
    u32 token_slot;
};

struct Penalty {
    u32 token;
    // Twice its count in the answer, plus 1 if the prompt has it.
    u32 occurrences;
    float bias;
};
