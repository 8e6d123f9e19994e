// Checks subgroups once, before they are trusted. Each of 128 threads should get an index of its own, and a shuffle sum
// of those indices should equal its closed form. A thread writes 1 if so.

@group(0) @binding(1) var<storage, read_write> passed: array<u32>;

@compute @workgroup_size(128)
fn probe(lane: Lane) {
    let thread = thread_of(lane);
    let count = subgroup_sum_width(lane) / 4;
    let first = thread - thread % subgroup_sum_width(lane) + thread % 4;
    let found = subgroup_sum(lane, vec4f(f32(thread))).x;
    if thread < 128 { passed[thread] = u32(found == f32(count * (first + 2 * (count - 1)))); }
}
