// Without subgroups, `gemv` does its whole reduction in workgroup memory, and `subgroup_sum` is the identity.

struct Lane { @builtin(local_invocation_index) thread: u32 }

fn thread_of(lane: Lane) -> u32 { return lane.thread; }

fn subgroup_sum_width(lane: Lane) -> u32 { return 4; }

fn subgroup_sum(lane: Lane, x: vec4f) -> vec4f { return x; }
