// Samples each output row's token from its list, as core's `sampling` defines it. A workgroup owns a row. The list's
// order varies from run to run, so every sum over it is of integers.

// A candidate is a 64-bit key, high word first, that sorts by logit and then lowest token first.
fn candidate(logit: f32, token: u32) -> vec2u { return vec2u(ordered(logit), ~token << 8); }

fn token_of(key: vec2u) -> u32 { return ~key.y >> 8; }

fn logit_of(key: vec2u) -> f32 { return from_ordered(key.x); }

fn reaches(key: vec2u, lowest: vec2u) -> bool { return key.x > lowest.x || (key.x == lowest.x && key.y >= lowest.y); }

fn entry(index: u32) -> vec2u { return candidate(logits[row + lists[list + index]], lists[list + index]); }

var<workgroup> bins: array<atomic<u32>, THREADS>;
var<workgroup> verdict: vec3u;

fn clear_bins(thread: u32) {
    workgroupBarrier();
    atomicStore(&bins[thread], 0u);
    workgroupBarrier();
}

fn greatest(thread: u32, own: vec2u) -> vec2u {
    clear_bins(thread);
    atomicMax(&bins[0], own.x);
    workgroupBarrier();
    if own.x == atomicLoad(&bins[0]) { atomicMax(&bins[1], own.y); }
    workgroupBarrier();
    return vec2u(atomicLoad(&bins[0]), atomicLoad(&bins[1]));
}

// Candidates from `lowest` up weigh their probability relative to `best`, times `scale`. With a scale of 0, each
// weighs 1.
struct Scales { lowest: vec2u, best: f32, scale: f32 }

fn weight_of(key: vec2u, scales: Scales) -> u32 {
    if !reaches(key, scales.lowest) { return 0; }
    return select(u32(round(exp(log_ratio(logit_of(key), scales.best)) * scales.scale)), 1u, scales.scale == 0);
}

fn total_weight(thread: u32, count: u32, scales: Scales) -> u32 {
    var own = 0u;
    for (var index = thread; index < count; index += THREADS) { own += weight_of(entry(index), scales); }
    clear_bins(thread);
    atomicAdd(&bins[0], own);
    workgroupBarrier();
    return atomicLoad(&bins[0]);
}

fn mass_of_all() -> f32 {
    var mass = 0f;
    for (var slice = 0u; slice < op.slices; slice++) { mass += bitcast<f32>(lists[header + MASSES + slice]); }
    return mass;
}

// Top-k and top-p by radix select: the highest cut that leaves at least `wanted` of weight at or above it.
fn cut(thread: u32, count: u32, wanted: u32, scales: Scales) -> vec2u {
    var found = vec2u();
    var known = vec2u();
    var missing = wanted;
    for (var digit = 0u; digit < 7; digit++) {
        let shift = 24 - 8 * (digit % 4);
        clear_bins(thread);
        for (var index = thread; index < count; index += THREADS) {
            let key = entry(index);
            if all((key & known) == found) { atomicAdd(&bins[(key[digit / 4] >> shift) & 0xFF], weight_of(key, scales)); }
        }
        workgroupBarrier();
        let own = atomicLoad(&bins[thread]);
        if own > 0 || thread == 0 {
            var above = 0u;
            for (var bin = thread + 1; bin < THREADS; bin++) { above += atomicLoad(&bins[bin]); }
            if above < missing && (above + own >= missing || thread == 0) { verdict = vec3u(thread, missing - above, own); }
        }
        let bin = workgroupUniformLoad(&verdict);
        found[digit / 4] |= bin.x << shift;
        known[digit / 4] |= 0xFFu << shift;
        missing = bin.y;
        if bin.z <= bin.y { break; }
    }
    return found;
}

// These work on 64-bit integers, low word first.
fn multiply(a: vec2u, b: vec2u) -> vec2u {
    let halves = vec4u(a.x & 0xFFFF, a.x >> 16, b.x & 0xFFFF, b.x >> 16);
    let middle = halves.y * halves.z + ((halves.x * halves.z) >> 16);
    let carry = halves.y * halves.w + (middle >> 16) + ((halves.x * halves.w + (middle & 0xFFFF)) >> 16);
    return vec2u(a.x * b.x, carry + a.x * b.y + a.y * b.x);
}

fn xor_shifted(a: vec2u, shift: u32) -> vec2u { return a ^ vec2u((a.x >> shift) | (a.y << (32 - shift)), a.y >> shift); }

// Gumbel-max's noise, from SplitMix64. It works from 1 − u, where f32 has the precision that winners need.
fn noise(token: u32) -> f32 {
    var bits = multiply(vec2u(token + 1, 0), vec2u(0x7F4A7C15, 0x9E3779B9)) + sampling.key;
    bits.y += u32(bits.x < sampling.key.x);
    bits = multiply(xor_shifted(bits, 30u), vec2u(0x1CE4E5B9, 0xBF58476D));
    bits = multiply(xor_shifted(bits, 27u), vec2u(0x133111EB, 0x94D049BB));
    let high = xor_shifted(bits, 31u).y;
    let rest = (f32(~high) + 0.5) * 0x1p-32f;
    // Near 1, WGSL bounds only the absolute error of `log`.
    let series = rest * (1 + rest * (1.0 / 2 + rest * (1.0 / 3 + rest * (1.0 / 4 + rest / 5))));
    return -log(select(-log((f32(high) + 0.5) * 0x1p-32f), series, rest < 0.05));
}

@compute @workgroup_size(THREADS)
fn sample_token(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    take_row(id.x);
    lists[header + BESTS + thread] = 0;
    // A browser takes all private variables to differ between threads, so barriers depend on this copy.
    let uniform_sampling = sampling_of(id.x);
    let count = list_length(thread);
    var own = vec2u();
    for (var index = thread; index < count; index += THREADS) {
        if reaches(entry(index), own) { own = entry(index); }
    }
    let best = greatest(thread, own);
    if count <= 1 || uniform_sampling.shortlist == 1 {
        if thread == 0 { tokens[sampling.token_slot] = select(token_of(best), NONE, count == 0); }
        return;
    }

    var scales = Scales(vec2u(), logit_of(best), 0);
    if uniform_sampling.shortlist > 0 { scales.lowest = cut(thread, count, sampling.shortlist, scales); }
    if uniform_sampling.top_p < 1 {
        // The scale makes the total about 2³¹. For a shortlist, a coarse sum finds it.
        var total = 0x1p31f;
        if uniform_sampling.shortlist > 0 {
            scales.scale = total / f32(count);
            scales.scale *= total / f32(total_weight(thread, count, scales) + count);
            total = f32(total_weight(thread, count, scales));
        } else {
            scales.scale = total / mass_of_all();
        }
        let nucleus = cut(thread, count, max(u32(ceil(total * sampling.top_p)), 1), scales);
        if reaches(nucleus, scales.lowest) { scales.lowest = nucleus; }
    }

    own = vec2u();
    for (var index = thread; index < count; index += THREADS) {
        let key = entry(index);
        let score = log_ratio(logit_of(key), scales.best);
        if !reaches(key, scales.lowest) || (score < sampling.log_min_p && key.x != best.x) { continue; }
        let drawn = candidate(score + noise(token_of(key)), token_of(key));
        if reaches(drawn, own) { own = drawn; }
    }
    let winner = greatest(thread, own);
    if thread == 0 { tokens[sampling.token_slot] = token_of(winner); }
}
