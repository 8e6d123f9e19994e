// Without subgroups, every thread's sums meet in workgroup memory.

struct Lane { @builtin(local_invocation_index) thread: u32 }

fn thread_of(lane: Lane) -> u32 { return lane.thread; }

fn fold_width(lane: Lane) -> u32 { return 4; }

fn fold(lane: Lane, x: vec4f) -> vec4f { return x; }
