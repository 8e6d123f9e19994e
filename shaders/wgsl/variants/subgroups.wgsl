// With subgroups, `gemv`'s threads that hold the same quads reduce by shuffles first. Any subgroup size from 4 to 128 works.

struct Lane {
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) index: u32,
}

// Nothing ties `local_invocation_index` to lanes. `probe.wgsl` checks that these numbers leave no gap.
fn thread_of(lane: Lane) -> u32 { return lane.subgroup * lane.size + lane.index; }

// How many adjacent threads `subgroup_sum` spans. It adds every fourth of them.
fn subgroup_sum_width(lane: Lane) -> u32 { return min(lane.size, 32); }

// Browsers want shuffles in uniform control flow, so one that reaches past the subgroup is made and dropped.
fn subgroup_sum(lane: Lane, x: vec4f) -> vec4f {
    var sum = x;
    sum += select(vec4f(), subgroupShuffleXor(sum, 4u), lane.size > 4);
    sum += select(vec4f(), subgroupShuffleXor(sum, 8u), lane.size > 8);
    sum += select(vec4f(), subgroupShuffleXor(sum, 16u), lane.size > 16);
    return sum;
}
