// Applies rope to queries and keys, and fills the KV cache, in steps where attention does not. Bound by the bytes of
// `qkv`. A workgroup owns one head, and each team four rows of it.

@group(0) @binding(6) var<storage, read_write> queries: array<f32>;

@compute @workgroup_size(THREADS)
fn rope(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let first_row = 4 * (TEAMS * id.x + thread / TEAM);
    let height = inputs.heights.x;
    let rows = min(first_row + vec4u(0, 1, 2, 3), vec4u(height - 1));
    let head = id.y;
    let kind = u32(head >= op.heads) + u32(head >= op.heads + op.kv_heads);
    let positions =
        vec4u(place_of(rows.x).position, place_of(rows.y).position, place_of(rows.z).position, place_of(rows.w).position);
    stage_rotated(thread, rows, vec4u(head), kind, select(vec4f(1), query_factors(positions), kind == QUERY));
    if kind != QUERY {
        append(thread, first_row, height, (head - op.heads) % op.kv_heads, kind);
        return;
    }
    for (var row = first_row; row < min(first_row + 4, height); row++) {
        for (var index = thread % TEAM; index < HEAD_DIM; index += TEAM) {
            queries[head_at(row, head) + index] = staged[first_staged(thread) + index][row - first_row];
        }
    }
}
