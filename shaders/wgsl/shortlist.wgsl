// Finds the tokens that can decide each output row; `sample.wgsl` draws among them. Bound by one workgroup's reading of
// the row, which it does twice: to find a floor that all useful tokens reach, and to list those.
//
// With a screened head the logits are int4 scores, each within a margin of the truth. The floor then comes from their
// lower bounds, the list from their upper bounds, and `rescore` gives the listed tokens their true logits.

const THREADS = 256u;
// In standard deviations of the rounding error. A token is missed only if two errors together pass both margins.
const MARGIN_ABOVE = 6f;
const MARGIN_BELOW = 3f;
// A list starts with its length, and the weight of all allowed tokens if the nucleus is taken from all.
const LIST_HEADER = 2u;

struct Sample {
    head: Matrix,
    epsilon: f32,
    screened: u32,
}

@group(0) @binding(0) var<uniform> op: Sample;
@group(0) @binding(3) var<storage> input: array<mat2x4f>;
@group(0) @binding(4) var<storage> gains: array<mat2x4f>;
// Each token's rounding step in the int4 copy.
@group(0) @binding(5) var<storage> steps: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> logits: array<f32>;
@group(0) @binding(7) var<storage, read_write> lists: array<u32>;
// The ring of sampled tokens. A row's is NONE if a logit is not finite or no token is allowed.
@group(0) @binding(8) var<storage, read_write> tokens: array<u32>;

struct Sampling {
    key: vec2u,
    temperature: f32,
    top_p: f32,
    log_min_p: f32,
    // 0 if there is none.
    shortlist: u32,
    // NONE allows every token.
    mask: u32,
    mask_words: u32,
    repetition: f32,
    presence: f32,
    frequency: f32,
    // A list of `Penalty`, sorted by token.
    penalties: u32,
    penalty_count: u32,
    // A list of slots in the ring, whose tokens belong to the answer too.
    pending: u32,
    pending_count: u32,
    // The slot that the sampled token goes to.
    token_slot: u32,
}

struct Penalty {
    token: u32,
    // Twice its count in the answer, plus 1 if the prompt has it.
    occurrences: u32,
    bias: f32,
}

var<private> sampling: Sampling;
// Where the output row's logits and its list start.
var<private> row: u32;
var<private> list: u32;

fn sampling_of(output_row: u32) -> Sampling {
    let at = 16 * output_row;
    let shortlist = select(0, word(at + 5), word(at + 5) < op.head.width || word(at + 5) == 1);
    return Sampling(vec2u(word(at), word(at + 1)), clamp(number(at + 2), 1e-30, 1e30), number(at + 3), number(at + 4),
        shortlist, word(at + 6), word(at + 7), number(at + 8), number(at + 9), number(at + 10),
        word(at + 11), word(at + 12), word(at + 13), word(at + 14), word(at + 15));
}

fn take_row(output_row: u32) {
    sampling = sampling_of(output_row);
    row = output_row * padded(op.head.width);
    list = output_row * (padded(op.head.width) + LIST_HEADER) + LIST_HEADER;
}

// A token's logprob less the best one's. No noise makes up for 100,
// and the limit keeps a tiny temperature from overflowing.
fn log_ratio(logit: f32, best: f32) -> f32 { return max(logit - best, -100 * sampling.temperature) / sampling.temperature; }

fn listed_penalty(index: u32) -> Penalty {
    let at = sampling.penalties + 3 * index;
    return Penalty(word(at), word(at + 1), number(at + 2));
}

fn pending_token(index: u32) -> u32 { return tokens[word(sampling.pending + index)]; }

// How many of the first `count` pending tokens are this one.
fn count_pending(token: u32, count: u32) -> u32 {
    var found = 0u;
    for (var index = 0u; index < count; index++) { found += u32(pending_token(index) == token); }
    return found;
}

// A token's place in the host's list, or NONE.
fn find_penalty(token: u32) -> u32 {
    var low = 0u;
    for (var high = sampling.penalty_count; low < high;) {
        let middle = (low + high) / 2;
        if listed_penalty(middle).token < token { low = middle + 1; } else { high = middle; }
    }
    return select(NONE, low, low < sampling.penalty_count && listed_penalty(low).token == token);
}

fn penalize(penalty: Penalty, logit: f32) -> f32 {
    let occurrences = penalty.occurrences + 2 * count_pending(penalty.token, sampling.pending_count);
    let repetition = select(1f, sampling.repetition, occurrences > 0);
    let scaled = select(logit * repetition, logit / repetition, logit > 0);
    let count = occurrences / 2;
    let offset = select(0f, -sampling.presence - sampling.frequency * f32(count), count > 0);
    return clamp(scaled + (offset + penalty.bias), -LARGEST, LARGEST);
}

fn with_penalty(token: u32, logit: f32) -> f32 {
    var penalty = Penalty(token, 0, 0);
    let place = find_penalty(token);
    if place != NONE { penalty = listed_penalty(place); }
    return penalize(penalty, logit);
}

// The host's list, and then the pending tokens. One that has come up already becomes NONE.
fn nth_penalty(index: u32) -> Penalty {
    if index < sampling.penalty_count { return listed_penalty(index); }
    let earlier = index - sampling.penalty_count;
    let token = pending_token(earlier);
    let is_new = find_penalty(token) == NONE && count_pending(token, earlier) == 0;
    return Penalty(select(NONE, token, is_new), 0, 0);
}

// Eight normalised inputs, but for the norm's factor, and the sum of their squares before the gains.
struct Inputs { gained: mat2x4f, squares: f32 }

fn inputs_of(output_row: u32, eighth: u32) -> Inputs {
    let x = input[output_row * 4 * op.head.k_blocks + eighth];
    return Inputs(mat2x4f(x[0] * gains[eighth][0], x[1] * gains[eighth][1]), inner(x, x));
}

fn inner(a: mat2x4f, b: mat2x4f) -> f32 { return dot(a[0], b[0]) + dot(a[1], b[1]); }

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

// The best lower bound among each thread's tokens. The k-th best of these is a floor for the k best of all.
var<workgroup> thread_bests: array<f32, THREADS>;
// The best of those, and the k-th best.
var<workgroup> marks: array<f32, 2>;
var<workgroup> listed: atomic<u32>;

@compute @workgroup_size(THREADS)
fn shortlist(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    take_row(id.x);
    var deviation = 0f;
    if op.screened != 0 { deviation = deviation_of(thread, id.x); }
    // Penalties act on upper bounds, and the margin is added again when listing.
    for (var index = thread; index < sampling.penalty_count + sampling.pending_count; index += THREADS) {
        let penalty = nth_penalty(index);
        let token = penalty.token;
        if token >= op.head.width || !are_finite(vec4f(logits[row + token])) { continue; }
        let slack = MARGIN_ABOVE * deviations(token, deviation)[token % 4];
        logits[row + token] = penalize(penalty, logits[row + token] + slack) - slack;
    }
    storageBarrier();

    let below = (MARGIN_ABOVE + MARGIN_BELOW) * inputs.steepest_penalty - MARGIN_ABOVE;
    var bests = vec4f(-2 * LARGEST);
    var finite = true;
    for (var first = 4 * thread; first < op.head.width; first += 4 * THREADS) {
        let x = four_logits(first);
        finite &= are_finite(x);
        bests = select(bests, max(bests, x - below * deviations(first, deviation)), are_allowed(first));
    }
    let own = max(max(bests.x, bests.y), max(bests.z, bests.w));
    thread_bests[thread] = own;
    if thread == 0 { atomicStore(&listed, 0u); }
    if workgroup_sum(thread, f32(!finite)) > 0 {
        if thread == 0 { lists[list - 2] = 0; }
        return;
    }
    var rank = 1u;
    for (var other = 0u; other < THREADS; other++) {
        rank += u32(thread_bests[other] > own || (thread_bests[other] == own && other < thread));
    }
    if rank == 1 { marks[0] = own; }
    if rank == sampling.shortlist { marks[1] = own; }
    workgroupBarrier();

    let best = marks[0];
    let nucleus_of_all = sampling.shortlist == 0 && sampling.top_p < 1;
    var floor = -4 * LARGEST;
    // Tokens this unlikely cannot together fill the tail that is cut.
    if nucleus_of_all { floor = best + sampling.temperature * log((1 - sampling.top_p) / f32(op.head.width)); }
    if sampling.shortlist > 0 && sampling.shortlist <= THREADS { floor = marks[1]; }
    var total = 0f;
    for (var first = 4 * thread; first < op.head.width; first += 4 * THREADS) {
        let ceilings = four_logits(first) + MARGIN_ABOVE * deviations(first, deviation);
        let allowed = are_allowed(first);
        if !nucleus_of_all && all(ceilings < vec4f(floor)) { continue; }
        for (var index = 0u; index < 4; index++) {
            if !allowed[index] { continue; }
            if ceilings[index] >= floor { lists[list + atomicAdd(&listed, 1u)] = first + index; }
            if nucleus_of_all { total += exp(log_ratio(ceilings[index], best)); }
        }
    }
    total = workgroup_sum(thread, total);
    if thread == 0 {
        lists[list - 2] = atomicLoad(&listed);
        lists[list - 1] = bitcast<u32>(total);
    }
}

var<workgroup> shared_length: u32;

// Barriers may depend on what this returns.
fn list_length(thread: u32) -> u32 {
    if thread == 0 { shared_length = lists[list - 2]; }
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
