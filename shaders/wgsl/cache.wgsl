// One layer's paged cache, in vectors of eight f16. Heads are padded with zeros to whole vectors.
//
// For each page and KV head there are keys as `[vector][slot]`, for threads that take a key each, and then values as
// `[slot][vector]`, for threads that take a few numbers of every value.

override HEAD_DIM: u32;

fn head_vectors() -> u32 { return (HEAD_DIM + 7) / 8; }

fn keys_at(page: u32, kv_heads: u32, kv_head: u32) -> u32 {
    return (page * kv_heads + kv_head) * 2 * PAGE_TOKENS * head_vectors();
}

fn values_after(keys: u32) -> u32 { return keys + PAGE_TOKENS * head_vectors(); }
