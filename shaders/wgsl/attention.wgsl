// Flash attention over the paged KV cache. Decode is bound by the latency of its loads, prefill by workgroup memory.
//
// A workgroup owns one task: queries that share a KV head, over a range of pages, with an online softmax. Each team of
// `heads.wgsl` takes four queries, which share every load. For a page, a thread first scores one key, and then accumulates
// up to eight numbers of every value. In decode a row's pages are split over many tasks (split-KV), which `combine` merges.
// Scores are in powers of two. Loops take four or eight steps at a time: a turn waits for its loads, and a compiler may not
// unroll them.
//
// The host defines FUSES_ROPE. With it a task rotates its own queries, and first appends the span's new keys and values
// that lie in its pages. Tasks that share such a page write the same bits there.

const LOG2_E = 1.442695041f;
// The row_max of a row that has seen no key.
const NO_SCORE = -1e30f;

// Each KV head's first query head, then the number of query heads.
@group(0) @binding(6) var<storage> first_heads: array<u32>;
// For each part and head: its acc, then its row_max and row_sum.
@group(0) @binding(7) var<storage, read_write> parts: array<vec2f>;
@group(0) @binding(8) var<storage, read_write> output: array<vec2f>;

var<workgroup> probs: array<vec4f, THREADS>;

struct Task {
    first_row: u32,
    rows: u32,
    first_position: u32,
    // A row sees as far as its position, which stops here.
    last_position: u32,
    first_query: u32,
    end_query: u32,
    // Where the ids of its pages are.
    page_table: u32,
    // Its pages, counted from position 0. An empty range is no task.
    first_page: u32,
    end_page: u32,
    // Where the span's first row puts its partial result, or NONE if the task covers all pages.
    part: u32,
    // How far on each later row puts its own.
    parts: u32,
}

fn task_of(index: u32) -> Task {
    let at = inputs.tasks + 11 * (op.plan * inputs.task_count + index);
    return Task(word(at), word(at + 1), word(at + 2), word(at + 3), word(at + 4),
        word(at + 5), word(at + 6), word(at + 7), word(at + 8), word(at + 9), word(at + 10));
}

fn part_at(part: u32, head: u32) -> u32 { return (part * op.heads + head) * (HEAD_DIM / 2 + 1); }

// Some drivers' `exp2` gives NaN far out of range. `select` keeps a NaN score, where `max` would drop it.
fn safe_exp2(difference: vec4f) -> vec4f { return select(exp2(difference), vec4f(), difference < vec4f(-120)); }

// The scale and the center of a page's key `index`, or past those of a value. An f16 cache has none.
fn grid_of(keys: u32, index: u32) -> vec2f {
    if KV_BITS == 16 { return vec2f(); }
    return unpack2x16float(cache[grids_after(keys) + index / 4].words[index % 4]);
}

fn from_levels(levels: u32, grid: vec2f) -> vec4f {
    return vec4f(bitcast<vec4i>(vec4u(levels) << vec4u(24, 16, 8, 0)) >> vec4u(24)) * grid.x + grid.y;
}

fn four_scores(at: u32, key: vec4f) -> vec4f { return mat4x4f(staged[at], staged[at + 1], staged[at + 2], staged[at + 3]) * key; }

fn vector_scores(at: u32, stored: Words, grid: vec2f) -> vec4f {
    let key = vec4u(stored.words[0], stored.words[1], stored.words[2], stored.words[3]);
    if KV_BITS == 16 {
        return four_scores(at, vec4f(unpack2x16float(key.x), unpack2x16float(key.y)))
            + four_scores(at + 4, vec4f(unpack2x16float(key.z), unpack2x16float(key.w)));
    }
    return four_scores(at, from_levels(key.x, grid)) + four_scores(at + 4, from_levels(key.y, grid))
        + four_scores(at + 8, from_levels(key.z, grid)) + four_scores(at + 12, from_levels(key.w, grid));
}

// A key's share of the scores, from four of its vectors. `key` is where the cache has its first.
fn four_vector_scores(queries: u32, key: u32, first: u32, grid: vec2f) -> vec4f {
    let vectors = min(first + vec4u(0, 1, 2, 3), vec4u(HEAD_VECTORS - 1));
    let at = queries + PER_VECTOR * vectors;
    let stored = key + PAGE_TOKENS * vectors;
    let scores = mat4x4f(vector_scores(at.x, cache[stored.x], grid), vector_scores(at.y, cache[stored.y], grid),
        vector_scores(at.z, cache[stored.z], grid), vector_scores(at.w, cache[stored.w], grid));
    return scores * select(vec4f(), vec4f(1), vectors == first + vec4u(0, 1, 2, 3));
}

fn max_of_four(at: u32) -> vec4f { return max(max(exchanged[at], exchanged[at + 1]), max(exchanged[at + 2], exchanged[at + 3])); }

// `acc` has a column for each of a pair of numbers, and a component for each query.
fn add_value(acc: mat2x4f, prob: vec4f, values: u32, grid: vec2f, pair: u32) -> mat2x4f {
    let bit = 2 * KV_BITS * pair;
    let packed_pair = cache[values + min(bit / 128, HEAD_VECTORS - 1)].words[bit / 32 % 4] >> (bit % 32);
    let value = select(from_levels(packed_pair, grid).xy, unpack2x16float(packed_pair), KV_BITS == 16);
    return mat2x4f(fma(prob, vec4f(value.x), acc[0]), fma(prob, vec4f(value.y), acc[1]));
}

// For each 64 numbers of the head.
alias Accumulators = array<mat2x4f, 4>;

// Slots from `slots` on hold anything, NaN included. They have no weight, and the last good value stands in for theirs.
fn add_slot(before: Accumulators, thread: u32, keys: u32, slot: u32, slots: u32) -> Accumulators {
    let lane = thread % TEAM;
    let prob = probs[thread - lane + slot];
    let values = values_after(keys) + min(slot, slots - 1) * HEAD_VECTORS;
    let grid = grid_of(keys, PAGE_TOKENS + min(slot, slots - 1));
    var acc = before;
    acc[0] = add_value(acc[0], prob, values, grid, lane);
    if HEAD_DIM > 64 { acc[1] = add_value(acc[1], prob, values, grid, lane + TEAM); }
    if HEAD_DIM > 128 { acc[2] = add_value(acc[2], prob, values, grid, lane + 2 * TEAM); }
    if HEAD_DIM > 192 { acc[3] = add_value(acc[3], prob, values, grid, lane + 3 * TEAM); }
    return acc;
}

fn add_four_slots(before: Accumulators, thread: u32, keys: u32, first: u32, slots: u32) -> Accumulators {
    let halfway = add_slot(add_slot(before, thread, keys, first, slots), thread, keys, first + 1, slots);
    return add_slot(add_slot(halfway, thread, keys, first + 2, slots), thread, keys, first + 3, slots);
}

fn sum_of_four(at: u32) -> vec4f { return probs[at] + probs[at + 1] + probs[at + 2] + probs[at + 3]; }

fn scaled(acc: mat2x4f, factors: vec4f) -> mat2x4f { return mat2x4f(acc[0] * factors, acc[1] * factors); }

// A team's four queries, and their online softmax.
struct Queries { rows: vec4u, heads: vec4u, are_real: vec4<bool>, row_max: vec4f, row_sum: vec4f }

fn write(task: Task, queries: Queries, pair: u32, acc: mat2x4f) {
    if pair >= HEAD_DIM / 2 { return; }
    for (var own = 0u; own < 4; own++) {
        if !queries.are_real[own] { continue; }
        let numbers = vec2f(acc[0][own], acc[1][own]);
        if task.part == NONE {
            output[head_at(queries.rows[own], queries.heads[own]) / 2 + pair] = numbers / queries.row_sum[own];
            continue;
        }
        let at = part_at(task.part + (queries.rows[own] - task.first_row) * task.parts, queries.heads[own]);
        parts[at + pair] = numbers;
        if pair == 0 { parts[at + HEAD_DIM / 2] = vec2f(queries.row_max[own], queries.row_sum[own]); }
    }
}

// Even teams take keys, and odd ones values.
fn append_new_rows(thread: u32, task: Task, kv_head: u32) {
    let end_position = task.last_position + 1;
    let start = end_position - task.rows;
    let first_row = task.first_row + clamp(task.first_page * PAGE_TOKENS, start, end_position) - start;
    let end_row = task.first_row + clamp(task.end_page * PAGE_TOKENS, start, end_position) - start;
    let team = thread / TEAM;
    let head = op.heads + team % 2 * op.kv_heads + kv_head;
    for (var first = first_row; first < end_row; first += 2 * TEAMS) {
        let own_first = first + team / 2 * 4;
        stage_rotated(thread, min(own_first + vec4u(0, 1, 2, 3), vec4u(end_row - 1)), vec4u(head), KEY + team % 2, vec4f(1));
        append(thread, own_first, end_row, kv_head, KEY + team % 2);
        workgroupBarrier();
    }
    storageBarrier();
}

fn stage_queries(thread: u32, task: Task, rows: vec4u, heads: vec4u) {
    let scale = LOG2_E * op.softmax_scale;
    if FUSES_ROPE {
        let positions = task.last_position + 1 - task.rows + (rows - task.first_row);
        stage_rotated(thread, rows, heads, QUERY, scale * query_factors(positions));
        return;
    }
    let starts = rows * padded(op.heads * HEAD_DIM) + heads * HEAD_DIM;
    for (var index = thread % TEAM; index < PADDED_DIM; index += TEAM) {
        let x = scale * four_inputs(starts + min(index, HEAD_DIM - 1));
        staged[first_staged(thread) + index] = select(vec4f(), x, index < HEAD_DIM);
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn attention(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let task = task_of(id.x);
    if task.first_page == task.end_page { return; }
    if FUSES_ROPE { append_new_rows(thread, task, id.y); }
    let lane = thread % TEAM;
    let first_of_team = thread - lane;
    let own_queries = task.first_query + thread / TEAM * 4 + vec4u(0, 1, 2, 3);
    let is_busy = own_queries.x < task.end_query;
    let tokens = min(own_queries, vec4u(task.end_query - 1)) / op.group;
    let heads = first_heads[id.y] + own_queries % op.group;
    let are_real = (own_queries < vec4u(task.end_query)) & (heads < vec4u(first_heads[id.y + 1]));
    let rows = task.first_row + tokens;
    let positions = min(task.first_position + tokens, vec4u(task.last_position));
    stage_queries(thread, task, rows, min(heads, vec4u(op.heads - 1)));

    var row_max = vec4f(NO_SCORE);
    var row_sum = vec4f();
    var acc = Accumulators();
    for (var page = task.first_page; page < task.end_page; page++) {
        let keys = keys_at(word(task.page_table + page - task.first_page), op.kv_heads, id.y);
        let slots = select(0, min(PAGE_TOKENS, max(positions.w + 1, page * PAGE_TOKENS) - page * PAGE_TOKENS), is_busy);
        var score = vec4f();
        if lane < slots {
            let grid = grid_of(keys, lane);
            for (var vector = 0u; vector < HEAD_VECTORS; vector += 4) {
                score += four_vector_scores(first_staged(thread), keys + lane, vector, grid);
            }
        }
        let are_visible = (positions - (page * PAGE_TOKENS + lane)) < vec4u(op.window);
        score = select(vec4f(2 * NO_SCORE), score, are_visible);
        exchanged[thread] = score;
        workgroupBarrier();

        let old_max = row_max;
        for (var slot = 0u; slot < slots; slot += 4) { row_max = max(row_max, max_of_four(first_of_team + slot)); }
        probs[thread] = safe_exp2(score - row_max);
        workgroupBarrier();

        let rescale = safe_exp2(old_max - row_max);
        row_sum *= rescale;
        acc = array(scaled(acc[0], rescale), scaled(acc[1], rescale), scaled(acc[2], rescale), scaled(acc[3], rescale));
        for (var slot = 0u; slot < slots; slot += 8) {
            row_sum += sum_of_four(first_of_team + slot) + sum_of_four(first_of_team + slot + 4);
            acc = add_four_slots(add_four_slots(acc, thread, keys, slot, slots), thread, keys, slot + 4, slots);
        }
    }

    let queries = Queries(rows, heads, are_real, row_max, row_sum);
    write(task, queries, lane, acc[0]);
    if HEAD_DIM > 64 { write(task, queries, lane + TEAM, acc[1]); }
    if HEAD_DIM > 128 { write(task, queries, lane + 2 * TEAM, acc[2]); }
    if HEAD_DIM > 192 { write(task, queries, lane + 3 * TEAM, acc[3]); }
}

// Two numbers of acc, row_sum and row_max. A part past the last has seen no key.
fn load_part(part: u32, end: u32, head: u32, pair: u32) -> vec4f {
    let at = part_at(min(part, end - 1), head);
    return select(vec4f(0, 0, 0, NO_SCORE), vec4f(parts[at + pair], parts[at + HEAD_DIM / 2].yx), part < end);
}

fn merge(a: vec4f, b: vec4f) -> vec4f {
    let row_max = max(a.w, b.w);
    let factors = safe_exp2(vec4f(a.w, b.w, row_max, row_max) - row_max);
    return vec4f(a.xyz * factors.x + b.xyz * factors.y, row_max);
}

fn four_parts(first: u32, end: u32, head: u32, pair: u32) -> vec4f {
    return merge(merge(load_part(first, end, head, pair), load_part(first + 1, end, head, pair)),
        merge(load_part(first + 2, end, head, pair), load_part(first + 3, end, head, pair)));
}

// A workgroup owns one head of one split row, and a thread two of its numbers.
@compute @workgroup_size(HEAD_DIM / 2)
fn combine(@builtin(local_invocation_index) pair: u32, @builtin(workgroup_id) id: vec3u) {
    // A split is its row, its first part and its number of parts. No parts is no row.
    let split = inputs.splits + 3 * (op.plan * inputs.split_count + id.x);
    let end = word(split + 1) + word(split + 2);
    if word(split + 2) == 0 { return; }
    var merged = vec4f(0, 0, 0, NO_SCORE);
    for (var part = word(split + 1); part < end; part += 8) {
        merged = merge(merged, merge(four_parts(part, end, id.y, pair), four_parts(part + 4, end, id.y, pair)));
    }
    output[head_at(word(split), id.y) / 2 + pair] = merged.xy / merged.z;
}
