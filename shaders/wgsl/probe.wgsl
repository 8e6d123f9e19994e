// Runs once, before subgroups are trusted: each of 128 threads should find its own number, and its share of a known sum.

@group(0) @binding(1) var<storage, read_write> sums: array<u32>;

@compute @workgroup_size(128)
fn probe(lane: Lane) {
    let thread = thread_of(lane);
    let count = fold_width(lane) / 4;
    let first = thread - thread % fold_width(lane) + thread % 4;
    let found = fold(lane, vec4f(f32(thread))).x;
    if thread < 128 { sums[thread] = u32(found == f32(count * (first + 2 * (count - 1)))); }
}
