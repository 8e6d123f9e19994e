// What surrounds the two matmuls of a mixture of experts. Each kernel is bound by its dispatch.
//
// `route` chooses each row's experts: a workgroup owns a row, and a thread an expert. `group` is one workgroup, which
// deals all pairs into the lists of `routes.wgsl`. `mix_results` sums each row's, best expert first: a thread owns four
// numbers.

const THREADS = 256u;
const MAX_EXPERTS = 512u;
const MAX_TOP_K = 16u;
const QUIET_NAN = 0x7FC00000u;
const SIGN = 0x80000000u;

struct Experts {
    // Which of the step's heights is the input's.
    height: u32,
    experts: u32,
    top_k: u32,
    renormalizes: u32,
    has_shared: u32,
    residual: u32,
    // The vectors in a row of the output.
    quads: u32,
    // An expert with more pairs goes to `gemm`.
    max_gemv_pairs: u32,
    // Where that list starts. `gemv`'s is at 0.
    gemm_list: u32,
}

// The weight is kept as bits, since it may be NaN.
struct Choice { expert: u32, weight: u32 }

@group(0) @binding(0) var<uniform> op: Experts;
@group(0) @binding(2) var<storage> logits: array<f32>;
// Both are by pair.
@group(0) @binding(3) var<storage> results: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> choices: array<Choice>;
@group(0) @binding(5) var<storage, read_write> routes: array<u32>;
@group(0) @binding(6) var<storage> shared_results: array<vec4f>;
@group(0) @binding(7) var<storage, read_write> output: array<vec4f>;

fn logit_of(row: u32, expert: u32) -> f32 { return logits[row * padded(op.experts + op.has_shared) + expert]; }

var<workgroup> keys: array<u32, MAX_EXPERTS>;
// By rank.
var<workgroup> chosen: array<u32, MAX_TOP_K>;

// Keys order as finite logits do, and order NaNs too. So whatever the logits are, each rank has exactly one expert.
fn key_of(logit: f32) -> u32 {
    let bits = bitcast<u32>(logit);
    return select(bits | SIGN, ~bits, bits > SIGN);
}

fn rank_of(expert: u32) -> u32 {
    let own = vec4u(keys[expert]);
    var ahead = vec4u();
    for (var first = 0u; first < op.experts; first += 4) {
        let others = vec4u(keys[first], keys[first + 1], keys[first + 2], keys[first + 3]);
        let is_earlier = first + vec4u(0, 1, 2, 3) < vec4u(expert);
        ahead += vec4u((others > own) | ((others == own) & is_earlier));
    }
    return dot(ahead, vec4u(1));
}

// A softmax's numerator. A logit that is not finite is passed on, and spoils the sum.
fn numerator(row: u32, expert: u32) -> f32 {
    let logit = logit_of(row, expert);
    let term = select(0, exp(clamp(logit - logit_of(row, chosen[0]), -80, 0)), expert < op.experts);
    return select(logit, term, are_finite(vec4f(logit)));
}

@compute @workgroup_size(THREADS)
fn route(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let row = id.x;
    for (var expert = thread; expert < MAX_EXPERTS; expert += THREADS) {
        keys[expert] = select(0, key_of(logit_of(row, min(expert, op.experts - 1))), expert < op.experts);
    }
    workgroupBarrier();
    for (var expert = thread; expert < op.experts; expert += THREADS) {
        let rank = rank_of(expert);
        if rank < op.top_k { chosen[rank] = expert; }
    }
    workgroupBarrier();
    var own_terms = 0f;
    for (var expert = thread; expert < op.experts + op.has_shared; expert += THREADS) { own_terms += numerator(row, expert); }
    var total = workgroup_sum(thread, own_terms);
    if thread >= op.top_k { return; }

    let spoiler = select(QUIET_NAN, 0, are_finite(vec4f(total)));
    if op.renormalizes != 0 {
        total = 0;
        for (var rank = 0u; rank < op.top_k; rank++) { total += numerator(row, chosen[rank]); }
    }
    let expert = chosen[thread];
    choices[row * op.top_k + thread] = Choice(expert, bitcast<u32>(numerator(row, expert) / total) | spoiler);

    // A lone row's experts all differ, so it needs no `group`.
    if inputs.heights[op.height] == 1 {
        let at = route_at(0u, GEMV_CAPACITY, thread);
        routes[at] = expert;
        routes[at + 1] = 1;
        routes[at + ROUTE_HEADER] = thread;
        if thread == 0 { routes[0] = op.top_k; }
    }
}

// An expert's routes, which are adjacent in their list.
struct Share { list: u32, capacity: u32, first_route: u32 }

var<workgroup> pair_counts: array<atomic<u32>, MAX_EXPERTS>;
var<workgroup> shares: array<Share, MAX_EXPERTS>;
// Of `gemv`'s list, and of `gemm`'s.
var<workgroup> lengths: array<atomic<u32>, 2>;

fn open_routes(expert: u32, pairs: u32) -> Share {
    let is_tall = pairs > op.max_gemv_pairs;
    let list = select(0, op.gemm_list, is_tall);
    let capacity = select(GEMV_CAPACITY, GEMM_CAPACITY, is_tall);
    let count = (pairs + capacity - 1) / capacity;
    let first_route = atomicAdd(&lengths[u32(is_tall)], count);
    for (var index = 0u; index < count; index++) {
        let at = route_at(list, capacity, first_route + index);
        routes[at] = expert;
        routes[at + 1] = min(pairs - index * capacity, capacity);
    }
    return Share(list, capacity, first_route);
}

// Atomics leave the order of routes and pairs to chance. No sum follows that order, so results still repeat.
@compute @workgroup_size(THREADS)
fn group(@builtin(local_invocation_index) thread: u32) {
    let pairs = inputs.heights[op.height] * op.top_k;
    for (var expert = thread; expert < op.experts; expert += THREADS) { atomicStore(&pair_counts[expert], 0u); }
    if thread < 2 { atomicStore(&lengths[thread], 0u); }
    workgroupBarrier();
    for (var pair = thread; pair < pairs; pair += THREADS) { atomicAdd(&pair_counts[choices[pair].expert], 1u); }
    workgroupBarrier();
    for (var expert = thread; expert < op.experts; expert += THREADS) {
        shares[expert] = open_routes(expert, atomicExchange(&pair_counts[expert], 0u));
    }
    workgroupBarrier();
    if thread < 2 { routes[thread * op.gemm_list] = atomicLoad(&lengths[thread]); }
    for (var pair = thread; pair < pairs; pair += THREADS) {
        let expert = choices[pair].expert;
        let share = shares[expert];
        let place = atomicAdd(&pair_counts[expert], 1u);
        let at = route_at(share.list, share.capacity, share.first_route + place / share.capacity);
        routes[at + ROUTE_HEADER + place % share.capacity] = pair;
    }
}

@compute @workgroup_size(1, THREADS)
fn mix_results(@builtin(global_invocation_id) id: vec3u) {
    let row = id.x;
    let quad = id.y;
    if quad >= op.quads { return; }
    var sum = vec4f();
    for (var pair = row * op.top_k; pair < (row + 1) * op.top_k; pair++) {
        sum += bitcast<f32>(choices[pair].weight) * results[pair * op.quads + quad];
    }
    let at = row * op.quads + quad;
    if op.has_shared != 0 { sum += sigmoid(logit_of(row, op.experts)) * shared_results[at]; }
    if op.residual != 0 { sum += output[at]; }
    output[at] = sum;
}
