// Finds the tokens that can decide each pick; `choose.wgsl` draws among them. Bound by one workgroup's reading of the row,
// which it does twice: to find a floor that all useful tokens reach, and to list those.
//
// With a screened head the logits are int4 scores, each within a margin of the truth. The floor then comes from their
// lower bounds, the list from their upper bounds, and `rescore` gives the listed tokens their true logits.

const THREADS = 256u;
// In standard deviations of the rounding error. A token is missed only if two errors together pass both margins.
const MARGIN_ABOVE = 6f;
const MARGIN_BELOW = 3f;
// A list starts with its length, and the odds of all allowed tokens if the nucleus is taken from all.
const LIST_HEADER = 2u;

struct Select {
    head: Matrix,
    epsilon: f32,
    screened: u32,
}

@group(0) @binding(0) var<uniform> op: Select;
@group(0) @binding(3) var<storage> input: array<mat2x4f>;
@group(0) @binding(4) var<storage> gains: array<mat2x4f>;
// Each token's rounding step in the int4 copy.
@group(0) @binding(5) var<storage> steps: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> logits: array<f32>;
@group(0) @binding(7) var<storage, read_write> lists: array<u32>;
// NONE if a logit is not finite or no token is allowed.
@group(0) @binding(8) var<storage, read_write> tokens: array<u32>;

struct Choice {
    key: vec2u,
    temperature: f32,
    top_p: f32,
    log_min_p: f32,
    // 0 if there is none.
    shortlist: u32,
    penalties: u32,
    penalty_count: u32,
    mask: u32,
    mask_words: u32,
}

var<private> choice: Choice;
// Where the pick's logits and its list start.
var<private> row: u32;
var<private> list: u32;

fn choice_of(pick: u32) -> Choice {
    let at = 10 * pick;
    let shortlist = select(0, word(at + 5), word(at + 5) < op.head.width || word(at + 5) == 1);
    return Choice(vec2u(word(at), word(at + 1)), clamp(number(at + 2), 1e-30, 1e30), number(at + 3), number(at + 4),
        shortlist, word(at + 6), word(at + 7), word(at + 8), word(at + 9));
}

fn take_pick(pick: u32) {
    choice = choice_of(pick);
    row = pick * padded(op.head.width);
    list = pick * (padded(op.head.width) + LIST_HEADER) + LIST_HEADER;
}

// No noise makes up for 100, and the limit keeps a tiny temperature from overflowing.
fn log_odds(logit: f32, best: f32) -> f32 { return max(logit - best, -100 * choice.temperature) / choice.temperature; }

fn penalize(penalty: u32, logit: f32) -> f32 {
    let at = choice.penalties + 3 * penalty;
    return clamp(select(logit * number(at + 1), logit / number(at + 1), logit > 0) + number(at + 2), -LARGEST, LARGEST);
}

fn with_penalty(token: u32, logit: f32) -> f32 {
    var low = 0u;
    for (var high = choice.penalty_count; low < high;) {
        let middle = (low + high) / 2;
        if word(choice.penalties + 3 * middle) < token { low = middle + 1; } else { high = middle; }
    }
    if low < choice.penalty_count && word(choice.penalties + 3 * low) == token { return penalize(low, logit); }
    return logit;
}

// Eight normalised inputs, but for the norm's factor, and the sum of their squares before the gains.
struct Inputs { gained: mat2x4f, squares: f32 }

fn inputs_of(pick: u32, eighth: u32) -> Inputs {
    let x = input[pick * 4 * op.head.k_blocks + eighth];
    return Inputs(mat2x4f(x[0] * gains[eighth][0], x[1] * gains[eighth][1]), inner(x, x));
}

fn inner(a: mat2x4f, b: mat2x4f) -> f32 { return dot(a[0], b[0]) + dot(a[1], b[1]); }

// A score's standard deviation for a rounding step of 1. Rounding errors are spread evenly, so theirs is 1 / √12.
fn deviation_of(thread: u32, pick: u32) -> f32 {
    var squares = vec2f();
    for (var eighth = thread; eighth < 4 * op.head.k_blocks; eighth += THREADS) {
        let x = inputs_of(pick, eighth);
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
    if choice.mask != NONE { bits = 0; }
    if first / 32 < choice.mask_words { bits = word(choice.mask + first / 32); }
    let four = first + vec4u(0, 1, 2, 3);
    return (four < vec4u(op.head.width)) & (((vec4u(bits) >> (four % 32)) & vec4u(1)) == vec4u(1));
}

// The best lower bound among each thread's tokens. The k-th best of these is a floor for the k best of all.
var<workgroup> hands: array<f32, THREADS>;
// The best hand, and the k-th best.
var<workgroup> marks: array<f32, 2>;
var<workgroup> listed: atomic<u32>;

@compute @workgroup_size(THREADS)
fn shortlist(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    take_pick(id.x);
    var deviation = 0f;
    if op.screened != 0 { deviation = deviation_of(thread, id.x); }
    // Penalties act on upper bounds, and the margin is added again when listing.
    for (var penalty = thread; penalty < choice.penalty_count; penalty += THREADS) {
        let token = word(choice.penalties + 3 * penalty);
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
    hands[thread] = own;
    if thread == 0 { atomicStore(&listed, 0u); }
    if workgroup_sum(thread, f32(!finite)) > 0 {
        if thread == 0 { lists[list - 2] = 0; }
        return;
    }
    var rank = 1u;
    for (var other = 0u; other < THREADS; other++) {
        rank += u32(hands[other] > own || (hands[other] == own && other < thread));
    }
    if rank == 1 { marks[0] = own; }
    if rank == choice.shortlist { marks[1] = own; }
    workgroupBarrier();

    let best = marks[0];
    let nucleus_of_all = choice.shortlist == 0 && choice.top_p < 1;
    var floor = -4 * LARGEST;
    // Tokens this unlikely cannot together fill the tail that is cut.
    if nucleus_of_all { floor = best + choice.temperature * log((1 - choice.top_p) / f32(op.head.width)); }
    if choice.shortlist > 0 && choice.shortlist <= THREADS { floor = marks[1]; }
    var total = 0f;
    for (var first = 4 * thread; first < op.head.width; first += 4 * THREADS) {
        let ceilings = four_logits(first) + MARGIN_ABOVE * deviations(first, deviation);
        let allowed = are_allowed(first);
        if !nucleus_of_all && all(ceilings < vec4f(floor)) { continue; }
        for (var index = 0u; index < 4; index++) {
            if !allowed[index] { continue; }
            if ceilings[index] >= floor { lists[list + atomicAdd(&listed, 1u)] = first + index; }
            if nucleus_of_all { total += exp(log_odds(ceilings[index], best)); }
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

// Each thread's share of a product and of the squares.
var<workgroup> shares: array<vec2f, THREADS>;

// Rescores the listed tokens that this buffer of the head has, with 16 threads to each.
@compute @workgroup_size(THREADS)
fn rescore(
    @builtin(local_invocation_index) thread: u32,
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
) {
    take_pick(id.x);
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
        shares[thread] = sums;
        workgroupBarrier();
        if is_here && thread % 16 == 0 {
            for (var other = 1u; other < 16; other++) { sums += shares[thread + other]; }
            logits[row + token] = with_penalty(token, sums.x * norm_factor(sums.y, op.head.inputs, op.epsilon));
        }
        workgroupBarrier();
    }
}
