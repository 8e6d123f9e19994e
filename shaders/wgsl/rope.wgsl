// Applies rope to queries and keys, and fills the KV cache. Bound by its dispatch. A workgroup owns one head of one row,
// and a thread two adjacent numbers, which are one word of the cache.

const THREADS = 64u;

struct Rope {
    heads: u32,
    kv_heads: u32,
    // For queries, then keys.
    normed: vec2u,
    epsilons: vec2f,
    log_gain: f32,
    pool: u32,
    // The cosines and sines that each row has in the tables of earlier rotaries.
    cos_sin_before: u32,
}

@group(0) @binding(0) var<uniform> op: Rope;
@group(0) @binding(2) var<storage> qkv: array<f32>;
@group(0) @binding(3) var<storage> query_gains: array<f32>;
@group(0) @binding(4) var<storage> key_gains: array<f32>;
@group(0) @binding(5) var<storage, read_write> queries: array<vec2f>;
@group(0) @binding(6) var<storage, read_write> cache: array<u32>;

// `pack2x16float` may round either way, and leaves an overflow undefined. This rounds to nearest, and makes that NaN.
fn to_halves(x: vec2f) -> u32 {
    let bits = bitcast<vec2u>(x);
    if any((bits & vec2u(0x7FFFFFFF)) >= vec2u(0x477FF000)) { return 0x7E007E00; }
    return pack2x16float(bitcast<vec2f>((bits + 0xFFF + ((bits >> vec2u(13)) & vec2u(1))) & vec2u(0xFFFFE000)));
}

fn with_gain(start: u32, is_key: u32, index: u32) -> f32 {
    if op.normed[is_key] == 0 { return qkv[start + index]; }
    if is_key == 0 { return qkv[start + index] * query_gains[index]; }
    return qkv[start + index] * key_gains[index];
}

fn rotated(row: u32, start: u32, is_key: u32, index: u32) -> f32 {
    let pair = index % (HEAD_DIM / 2);
    let cos_sin = inputs.cos_sin + inputs.heights.x * op.cos_sin_before + row * HEAD_DIM + 2 * pair;
    let x = with_gain(start, is_key, pair);
    let y = with_gain(start, is_key, pair + HEAD_DIM / 2);
    return select(y * number(cos_sin) + x * number(cos_sin + 1), x * number(cos_sin) - y * number(cos_sin + 1), index == pair);
}

@compute @workgroup_size(THREADS)
fn rope(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let row = id.x;
    let head = id.y;
    let start = row * padded((op.heads + 2 * op.kv_heads) * HEAD_DIM) + head * HEAD_DIM;
    let is_key = u32(head >= op.heads);
    let is_value = head >= op.heads + op.kv_heads;
    var x = vec2f();
    if 2 * thread < HEAD_DIM { x = vec2f(qkv[start + 2 * thread], qkv[start + 2 * thread + 1]); }
    var factor = 1f;
    if !is_value && op.normed[is_key] != 0 {
        factor = norm_factor(workgroup_sum(thread, dot(x, x)), HEAD_DIM, op.epsilons[is_key]);
    }
    if 2 * thread >= HEAD_DIM { return; }
    if !is_value { x = factor * vec2f(rotated(row, start, is_key, 2 * thread), rotated(row, start, is_key, 2 * thread + 1)); }
    let place = place_of(row);
    if is_key == 0 {
        let gain = max(1, log2(f32(place.position + 1)) * op.log_gain);
        queries[(row * padded(op.heads * HEAD_DIM) + head * HEAD_DIM) / 2 + thread] = x * gain;
        return;
    }
    let slot = place.position % PAGE_TOKENS;
    let page = word(inputs.pages + op.pool * inputs.heights.x + row);
    let keys = keys_at(page, op.kv_heads, (head - op.heads) % op.kv_heads);
    let vector = select(keys + thread / 4 * PAGE_TOKENS + slot, values_after(keys) + slot * head_vectors() + thread / 4, is_value);
    cache[4 * vector + thread % 4] = to_halves(x);
}
