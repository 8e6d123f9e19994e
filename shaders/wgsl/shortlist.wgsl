// Finds the tokens that can decide each output row; `sample.wgsl` draws among them. Bound by its two dispatches. The grid
// is (rows, slices): `scan` finds what a floor for all useful tokens is made from, and `shortlist` lists those.
//
// With a screened head the logits are int4 scores, each within a margin of the truth. The floor then comes from their
// lower bounds, the list from their upper bounds, and `rescore` gives the listed tokens their true logits.

// In standard deviations of the rounding error. A token is missed only if two errors together pass both margins.
const MARGIN_ABOVE = 6f;
const MARGIN_BELOW = 3f;

// Each token's rounding step in the int4 copy.
@group(0) @binding(5) var<storage> steps: array<vec4f>;
@group(0) @binding(7) var<storage, read_write> lists: array<atomic<u32>>;

// A score's standard deviation for a rounding step of 1. Rounding errors are spread evenly, so theirs is 1 / √12.
fn deviation_of(thread: u32, output_row: u32) -> f32 {
    var squares = vec2f();
    for (var eighth = thread; eighth < 4 * op.head.k_blocks; eighth += THREADS) {
        let x = inputs_of(output_row, eighth);
        squares += vec2f(x.squares, inner(x.gained, x.gained));
    }
    let factor = norm_factor(workgroup_sum(thread, squares.x), op.head.inputs, op.epsilon);
    return factor * sqrt(workgroup_sum(thread, squares.y) / 12);
}

fn deviations(first: u32, deviation: f32) -> vec4f {
    if op.screened == 0 { return vec4f(); }
    return deviation * steps[first / 4];
}

fn four_logits(first: u32) -> vec4f {
    return vec4f(logits[row + first], logits[row + first + 1], logits[row + first + 2], logits[row + first + 3]);
}

fn are_allowed(first: u32) -> vec4<bool> {
    var bits = NONE;
    if sampling.mask != NONE { bits = 0; }
    if first / 32 < sampling.mask_words { bits = word(sampling.mask + first / 32); }
    let four = first + vec4u(0, 1, 2, 3);
    return (four < vec4u(op.head.width)) & (((vec4u(bits) >> (four % 32)) & vec4u(1)) == vec4u(1));
}

// A slice is every `op.slices`-th run of this many tokens, four to a thread.
const RUN = 4 * THREADS;

// Penalties act on upper bounds, and the margin is added again when listing.
fn penalize_slice(thread: u32, slice: u32, deviation: f32) {
    for (var index = thread; index < sampling.penalty_count + sampling.pending_count; index += THREADS) {
        let penalty = nth_penalty(index);
        let token = penalty.token;
        let is_own = token < op.head.width && token / RUN % op.slices == slice;
        if !is_own || !are_finite(vec4f(logits[row + token])) { continue; }
        let slack = MARGIN_ABOVE * deviations(token, deviation)[token % 4];
        logits[row + token] = penalize(penalty, logits[row + token] + slack) - slack;
    }
    storageBarrier();
}

@compute @workgroup_size(THREADS)
fn scan(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    take_row(id.x);
    var deviation = 0f;
    if op.screened != 0 { deviation = deviation_of(thread, id.x); }
    penalize_slice(thread, id.y, deviation);

    let below = (MARGIN_ABOVE + MARGIN_BELOW) * inputs.steepest_penalty - MARGIN_ABOVE;
    var bests = vec4f(-2 * LARGEST);
    var finite = true;
    for (var first = RUN * id.y + 4 * thread; first < op.head.width; first += RUN * op.slices) {
        let x = four_logits(first);
        finite &= are_finite(x);
        bests = select(bests, max(bests, x - below * deviations(first, deviation)), are_allowed(first));
    }
    let best = max(max(bests.x, bests.y), max(bests.z, bests.w));
    atomicMax(&lists[header + BESTS + thread], select(NONE, ordered(best), finite));
    if thread == 0 && id.y == 0 { atomicStore(&lists[header + LENGTH], 0u); }
}

// The k-th best of the threads' bests is a floor for the k best of all.
var<workgroup> thread_bests: array<u32, THREADS>;
// The best of those, and the k-th best.
var<workgroup> marks: array<u32, 2>;

fn rank_bests(thread: u32) {
    let own = atomicLoad(&lists[header + BESTS + thread]);
    thread_bests[thread] = own;
    workgroupBarrier();
    var rank = 1u;
    for (var other = 0u; other < THREADS; other++) {
        rank += u32(thread_bests[other] > own || (thread_bests[other] == own && other < thread));
    }
    if rank == 1 { marks[0] = own; }
    if rank == sampling.shortlist { marks[1] = own; }
}

@compute @workgroup_size(THREADS)
fn shortlist(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    take_row(id.x);
    var deviation = 0f;
    if op.screened != 0 { deviation = deviation_of(thread, id.x); }
    rank_bests(thread);
    let best_bits = workgroupUniformLoad(&marks[0]);
    // A logit is not finite, so the list stays empty.
    if best_bits == NONE { return; }

    let best = from_ordered(best_bits);
    let nucleus_of_all = sampling.shortlist == 0 && sampling.top_p < 1;
    var floor = -4 * LARGEST;
    // Tokens this unlikely cannot together fill the tail that is cut.
    if nucleus_of_all { floor = best + sampling.temperature * log((1 - sampling.top_p) / f32(op.head.width)); }
    if sampling.shortlist > 0 && sampling.shortlist <= THREADS { floor = from_ordered(marks[1]); }
    var mass = 0f;
    for (var first = RUN * id.y + 4 * thread; first < op.head.width; first += RUN * op.slices) {
        let ceilings = four_logits(first) + MARGIN_ABOVE * deviations(first, deviation);
        let allowed = are_allowed(first);
        if !nucleus_of_all && all(ceilings < vec4f(floor)) { continue; }
        for (var index = 0u; index < 4; index++) {
            if !allowed[index] { continue; }
            if ceilings[index] >= floor { atomicStore(&lists[list + atomicAdd(&lists[header + LENGTH], 1u)], first + index); }
            if nucleus_of_all { mass += exp(log_ratio(ceilings[index], best)); }
        }
    }
    mass = workgroup_sum(thread, mass);
    if thread == 0 { atomicStore(&lists[header + MASSES + id.y], bitcast<u32>(mass)); }
}
