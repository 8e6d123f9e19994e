// One layer's paged cache, in vectors of eight f16 or sixteen int8 levels. Heads are padded to whole vectors.
//
// For each page and KV head there are keys as `[vector][slot]`, for threads that take a key each, and then values as
// `[slot][vector]`, for threads that take a few numbers of every value. Levels are followed by the grid of each key, and
// then of each value: a word with its scale and its center in f16.
//
// The host defines HEAD_DIM and KV_BITS.

const PER_VECTOR = 128 / KV_BITS;
const HEAD_VECTORS = (HEAD_DIM + PER_VECTOR - 1) / PER_VECTOR;
const PADDED_DIM = PER_VECTOR * HEAD_VECTORS;

fn keys_at(page: u32, kv_heads: u32, kv_head: u32) -> u32 {
    let grid_vectors = select(0, PAGE_TOKENS / 4, KV_BITS == 8);
    return (page * kv_heads + kv_head) * 2 * (PAGE_TOKENS * HEAD_VECTORS + grid_vectors);
}

fn values_after(keys: u32) -> u32 { return keys + PAGE_TOKENS * HEAD_VECTORS; }

fn grids_after(keys: u32) -> u32 { return keys + 2 * PAGE_TOKENS * HEAD_VECTORS; }
