// What the kernels that sample share: each output row's settings, its penalties and its list. They run in the order
// `scan`, `shortlist`, `rescore` and `sample_token`. Each declares `lists` itself, since only the first two need atomics.

const THREADS = 256u;
// The most slices that a row of logits is cut into. A workgroup of `scan` or `shortlist` takes one.
const MAX_SLICES = 64u;

// Before each list lie: its length; each slice's mass, if the nucleus is taken from all allowed tokens; and for each
// thread the best lower bound that it saw in any slice, as `ordered` bits. Those are zero between steps.
const LENGTH = 0u;
const MASSES = 1u;
const BESTS = MASSES + MAX_SLICES;
const LIST_HEADER = BESTS + THREADS;

struct Sample {
    head: Matrix,
    epsilon: f32,
    screened: u32,
    slices: u32,
}

@group(0) @binding(0) var<uniform> op: Sample;
@group(0) @binding(3) var<storage> input: array<mat2x4f>;
@group(0) @binding(4) var<storage> gains: array<mat2x4f>;
@group(0) @binding(6) var<storage, read_write> logits: array<f32>;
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
// Where the output row's logits, its list's header and its list start.
var<private> row: u32;
var<private> header: u32;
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
    header = output_row * (padded(op.head.width) + LIST_HEADER);
    list = header + LIST_HEADER;
}

// A logit's bits, changed to sort as it does.
fn ordered(logit: f32) -> u32 {
    let bits = select(bitcast<u32>(logit), 0u, logit == 0);
    return select(bits | 0x80000000, ~bits, bits >= 0x80000000);
}

fn from_ordered(bits: u32) -> f32 { return bitcast<f32>(select(~bits, bits & 0x7FFFFFFF, bits >= 0x80000000)); }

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
