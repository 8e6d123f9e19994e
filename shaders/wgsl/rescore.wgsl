// Gives the tokens that a screened head listed their true logits. Bound by the latency of its loads.

@group(0) @binding(7) var<storage, read_write> lists: array<u32>;

var<workgroup> shared_length: u32;

// Barriers may depend on what this returns.
fn list_length(thread: u32) -> u32 {
    if thread == 0 { shared_length = lists[header + LENGTH]; }
    return workgroupUniformLoad(&shared_length);
}

// Each thread's share of a dot product and of the squares.
var<workgroup> partial_sums: array<vec2f, THREADS>;

// Rescores the listed tokens that this buffer of the head has, with 16 threads to each.
@compute @workgroup_size(THREADS)
fn rescore(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
) {
    take_row(id.x);
    let count = list_length(thread);
    for (var first = 16 * id.y; first < count; first += 16 * grid.y) {
        let token = lists[list + min(first + thread / 16, count - 1)];
        let slot = slot_of(op.head, token);
        let is_here = first + thread / 16 < count && holds(op.head, slot);
        var sums = vec2f();
        for (var eighth = thread % 16; is_here && eighth < 4 * op.head.k_blocks; eighth += 16) {
            let x = inputs_of(id.x, eighth);
            sums += vec2f(inner(x.gained, dense_eight(op.head, slot, eighth / 4, eighth % 4)), x.squares);
        }
        partial_sums[thread] = sums;
        workgroupBarrier();
        if is_here && thread % 16 == 0 {
            for (var other = 1u; other < 16; other++) { sums += partial_sums[thread + other]; }
            logits[row + token] = with_penalty(token, sums.x * norm_factor(sums.y, op.head.inputs, op.epsilon));
        }
        workgroupBarrier();
    }
}
