// What `rope.wgsl` and `attention.wgsl` share: heads on their way from `qkv`, through the QK norm and rope, to workgroup
// memory, and from there to the cache.
//
// A team of 32 threads owns four heads, as the components of its vectors. The host defines NORMED, and TEAMS: as many as
// the default limit on workgroup memory has room for.

const TEAM = 32u;
const THREADS = TEAMS * TEAM;

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

const NAN_HALVES = 0x7E007E00u;
const MIN_NORMAL_F16 = 0x1p-14f;

struct Attention {
    heads: u32,
    kv_heads: u32,
    // For queries, then keys.
    normed: vec2u,
    epsilons: vec2f,
    log_gain: f32,
    pool: u32,
    // The cosines and sines that each row has in the tables of earlier rotaries.
    cos_sin_before: u32,
    // The most query heads that a KV head has. Queries are counted token by token, and then head by head.
    group: u32,
    // Which of the step's tables of tasks and splits to follow.
    plan: u32,
    // A query sees keys less than this far behind it. A later key's distance wraps to 2³¹ or more.
    window: u32,
    softmax_scale: f32,
}

struct Words { @align(16) words: array<u32, 4> }

@group(0) @binding(0) var<uniform> op: Attention;
// Rows of `qkv`. For attention that follows `rope`, the rotated queries.
@group(0) @binding(2) var<storage> input: array<f32>;
@group(0) @binding(3) var<storage> query_gains: array<f32>;
@group(0) @binding(4) var<storage> key_gains: array<f32>;
// Not vectors, since a store to one word of those may write all four, and neighbouring grids have different writers.
@group(0) @binding(5) var<storage, read_write> cache: array<Words>;

// `[team][number]`, padded with zeros.
var<workgroup> staged: array<vec4f, TEAMS * PADDED_DIM>;
// What each thread hands to its team.
var<workgroup> exchanged: array<vec4f, THREADS>;

fn first_staged(thread: u32) -> u32 { return thread / TEAM * PADDED_DIM; }

fn head_at(row: u32, head: u32) -> u32 { return row * padded(op.heads * HEAD_DIM) + head * HEAD_DIM; }

fn four_inputs(at: vec4u) -> vec4f { return vec4f(input[at.x], input[at.y], input[at.z], input[at.w]); }

fn four_numbers(at: vec4u) -> vec4f { return vec4f(number(at.x), number(at.y), number(at.z), number(at.w)); }

fn is_normed(kind: u32) -> bool { return NORMED && kind != VALUE && op.normed[kind % 2] != 0; }

fn with_gain(starts: vec4u, kind: u32, index: u32) -> vec4f {
    let x = four_inputs(starts + index);
    if !is_normed(kind) { return x; }
    if kind == QUERY { return x * query_gains[index]; }
    return x * key_gains[index];
}

fn rotated(rows: vec4u, starts: vec4u, kind: u32, index: u32) -> vec4f {
    if kind == VALUE { return four_inputs(starts + index); }
    let pair = index % (HEAD_DIM / 2);
    let cos_sin = inputs.cos_sin + inputs.heights.x * op.cos_sin_before + rows * HEAD_DIM + 2 * pair;
    let cosines = four_numbers(cos_sin);
    let sines = four_numbers(cos_sin + 1);
    let x = with_gain(starts, kind, pair);
    let y = with_gain(starts, kind, pair + HEAD_DIM / 2);
    return select(y * cosines + x * sines, x * cosines - y * sines, index == pair);
}

fn norm_factors(thread: u32, starts: vec4u, kind: u32) -> vec4f {
    var squares = vec4f();
    for (var index = thread % TEAM; index < HEAD_DIM; index += TEAM) {
        let x = four_inputs(starts + index);
        squares += x * x;
    }
    exchanged[thread] = squares;
    workgroupBarrier();
    if !is_normed(kind) { return vec4f(1); }
    squares = vec4f();
    for (var other = 0u; other < TEAM; other++) { squares += exchanged[thread - thread % TEAM + other]; }
    let epsilon = op.epsilons[kind % 2];
    return vec4f(norm_factor(squares.x, HEAD_DIM, epsilon), norm_factor(squares.y, HEAD_DIM, epsilon),
        norm_factor(squares.z, HEAD_DIM, epsilon), norm_factor(squares.w, HEAD_DIM, epsilon));
}

// Log-n attention's factor on the queries at these positions.
fn query_factors(positions: vec4u) -> vec4f { return max(vec4f(1), log2(vec4f(positions + 1)) * op.log_gain); }

// Stages heads of one kind, counted as in `qkv`, times `factors`. The whole workgroup calls it.
fn stage_rotated(thread: u32, rows: vec4u, heads: vec4u, kind: u32, factors: vec4f) {
    let starts = rows * padded((op.heads + 2 * op.kv_heads) * HEAD_DIM) + heads * HEAD_DIM;
    var all_factors = factors;
    if NORMED { all_factors *= norm_factors(thread, starts, kind); }
    for (var index = thread % TEAM; index < PADDED_DIM; index += TEAM) {
        let x = all_factors * rotated(rows, starts, kind, min(index, HEAD_DIM - 1));
        staged[first_staged(thread) + index] = select(vec4f(), x, index < HEAD_DIM);
    }
    workgroupBarrier();
}

// `pack2x16float` may round either way, and leaves an overflow undefined. This rounds to nearest, and makes that NaN.
fn to_halves(x: vec2f) -> u32 {
    let bits = bitcast<vec2u>(x);
    if any((bits & vec2u(0x7FFFFFFF)) >= vec2u(0x477FF000)) { return NAN_HALVES; }
    return pack2x16float(bitcast<vec2f>((bits + 0xFFF + ((bits >> vec2u(13)) & vec2u(1))) & vec2u(0xFFFFE000)));
}

// As core's `Grid::of`, for component `own` of a team's heads. Each thread works it out for itself, which needs no barrier.
fn grid_of_staged(first: u32, own: u32) -> u32 {
    var least = staged[first][own];
    var greatest = least;
    for (var index = 0u; index < HEAD_DIM; index++) {
        let x = staged[first + index][own];
        if !are_finite(vec4f(x)) { return NAN_HALVES; }
        least = min(least, x);
        greatest = max(greatest, x);
    }
    let midpoint = 0.5 * (least + greatest);
    let center = unpack2x16float(to_halves(vec2f(midpoint))).x;
    let radius = max(greatest - center, center - least);
    return to_halves(vec2f(max(radius * (1f / 127), MIN_NORMAL_F16), midpoint));
}

// The word of the cache for the staged numbers from `at` on.
fn cache_word(at: u32, own: u32, grid: vec2f) -> u32 {
    let pair = vec2f(staged[at][own], staged[at + 1][own]);
    if KV_BITS == 16 { return to_halves(pair); }
    let levels = round((vec4f(pair, staged[at + 2][own], staged[at + 3][own]) - grid.y) * (1 / grid.x));
    return dot(bitcast<vec4u>(vec4i(levels)) & vec4u(0xFF), vec4u(1, 0x100, 0x10000, 0x1000000));
}

// Writes a team's staged keys or values of the rows from `first_row` to `end_row` to the cache. Eight threads take a row.
fn append(thread: u32, first_row: u32, end_row: u32, kv_head: u32, kind: u32) {
    let own = thread % 4;
    let row = first_row + own;
    if row >= end_row { return; }
    let slot = place_of(row).position % PAGE_TOKENS;
    let keys = keys_at(word(inputs.pages + op.pool * inputs.heights.x + row), op.kv_heads, kv_head);
    var grid = vec2f();
    if KV_BITS == 8 {
        let halves = grid_of_staged(first_staged(thread), own);
        grid = unpack2x16float(halves);
        let index = u32(kind == VALUE) * PAGE_TOKENS + slot;
        if thread % TEAM < 4 { cache[grids_after(keys) + index / 4].words[index % 4] = halves; }
    }
    let per_word = PER_VECTOR / 4;
    for (var vector = thread % TEAM / 4; vector < HEAD_VECTORS; vector += TEAM / 4) {
        let at = first_staged(thread) + vector * PER_VECTOR;
        let into = select(keys + vector * PAGE_TOKENS + slot, values_after(keys) + slot * HEAD_VECTORS + vector, kind == VALUE);
        cache[into] = Words(array(cache_word(at, own, grid), cache_word(at + per_word, own, grid),
            cache_word(at + 2 * per_word, own, grid), cache_word(at + 3 * per_word, own, grid)));
    }
}
