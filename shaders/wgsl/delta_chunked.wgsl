// Gated DeltaNet for prefill, by the chunkwise delta rule. Bound by the chain of chunks, each of which needs the state
// that the one before it leaves. With γᵢ the decay from a chunk's start through row i, and Dᵢⱼ that after j through i:
//
//     δ = T (V − γ K S)       T = (I + β (D ∘ K Kᵀ, below the diagonal))⁻¹ β
//     O = γ Q S + P δ         P = D ∘ Q Kᵀ, up to the diagonal
//     S ← γₙ S + Σⱼ Dₙⱼ kⱼ ⊗ δⱼ, where n is its last row
//
// The step's rows are cut into bands of 16. A chunk ends with its band, with its span, or at a row that writes a slot.
//
// `delta_prepare` does all that needs no state: a workgroup owns one value head of a band, and a thread one element of T
// and P. `delta_scan` follows a span's chunks: a workgroup keeps 16 values of one head's matrix in workgroup memory, and
// a thread owns four values of a row. `delta_norm` then applies the gated norm, which needs the whole head.

const BAND = 16u;

// What `prepared` has for a row after the head's convolved quads: its rows of T and P, and its factors. Queries and keys
// stay as the convolution gives them, and what makes them unit vectors goes into these.
const T_QUADS = HEAD_QUADS;
const P_QUADS = T_QUADS + 4;
// On the row's Sᵀk, on its Sᵀq, on its k ⊗ δ at the chunk's end, and γ.
const FACTORS = P_QUADS + 4;

// `[band][head][quad][row]`.
@group(0) @binding(10) var<storage, read_write> prepared: array<vec4f>;

fn band_at(band: u32, head: u32) -> u32 { return (band * VALUE_HEADS + head) * (FACTORS + 1) * BAND; }

// Both have a bit for each row of the band.
fn chunk_ends(band: u32) -> u32 { return word(inputs.bands + band) & 0xFFFF; }

fn chunked_rows(band: u32) -> u32 { return word(inputs.bands + band) >> BAND; }

// The first and the last row of the chunk that has row `own` of a band.
fn chunk_first(band: u32, own: u32) -> u32 { return 32 - countLeadingZeros(chunk_ends(band) & ((1u << own) - 1)); }

fn chunk_last(band: u32, own: u32) -> u32 { return own + countTrailingZeros(chunk_ends(band) >> own); }

// The past of `end_row`, from that of `first_row`.
fn past_at(end_row: u32, first_row: u32, first_past: mat3x4f, channel: u32) -> mat3x4f {
    var past = first_past;
    for (var row = max(end_row, first_row + 3) - 3; row < end_row; row++) { past = shifted(past, row, channel); }
    return past;
}

// Rows past the step's end repeat its last, and no chunk has them.
fn row_of(band: u32, own: u32) -> u32 { return min(BAND * band + own, inputs.heights.x - 1); }

fn prepare_quad(band: u32, head: u32, own: u32, quad: u32) -> vec4f {
    let row = row_of(band, own);
    let lease = lease_of(row);
    let channel = channel_of(head, quad);
    let first_past = load_past(select(NONE, lease.read_slot, row < lease.first_row + 3), head, quad);
    let x = convolve(past_at(row, lease.first_row, first_past, channel), row, channel);
    prepared[band_at(band, head) + quad * BAND + own] = x;
    return x;
}

// Eight quads of the queries and then of the keys, as `[quad][row]`. The extra row avoids bank conflicts.
const STAGED_ROWS = BAND + 1;
var<workgroup> staged: array<vec4f, 16 * STAGED_ROWS>;
var<workgroup> band_gates: array<Gates, BAND>;
var<workgroup> units: array<vec2f, BAND>;
// `[i][j]` of the matrix that is inverted, of T and of P.
var<workgroup> overlaps: array<f32, BAND * BAND>;
var<workgroup> solved: array<f32, BAND * BAND>;
var<workgroup> scores: array<f32, BAND * BAND>;

// A product, since the difference of two sums of logarithms would lose a slow row's decay after a fast one's.
fn decay(first: u32, last: u32) -> f32 {
    var product = 1f;
    for (var own = first; own <= last; own++) { product *= band_gates[own].alpha; }
    return product;
}

@compute @workgroup_size(BAND * BAND)
fn delta_prepare(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let band = id.x;
    let head = id.y;
    if chunked_rows(band) == 0 { return; }
    if thread < BAND { band_gates[thread] = gates_of(row_of(band, thread), head); }

    // In the convolution, eight adjacent threads take adjacent quads of a row.
    let own = thread / 8 % BAND;
    let lane = thread / 128 * 8 + thread % 8;
    for (var quad = FIRST_VALUE_QUAD + lane; quad < HEAD_QUADS; quad += 16) { prepare_quad(band, head, own, quad); }
    let i = thread / BAND;
    let j = thread % BAND;
    // kᵢ · kⱼ, qᵢ · kⱼ and qᵢ · qᵢ.
    var dots = vec3f();
    for (var first_quad = 0u; first_quad < KEY_QUADS; first_quad += 8) {
        staged[lane * STAGED_ROWS + own] = prepare_quad(band, head, own, lane / 8 * KEY_QUADS + first_quad + lane % 8);
        workgroupBarrier();
        for (var at = 0u; at < 8 * STAGED_ROWS; at += STAGED_ROWS) {
            let query = staged[at + i];
            let key = staged[at + 8 * STAGED_ROWS + j];
            dots += vec3f(dot(staged[at + 8 * STAGED_ROWS + i], key), dot(query, key), dot(query, query));
        }
        workgroupBarrier();
    }
    if i == j { units[i] = unit_factors(dots.x, dots.z); }
    workgroupBarrier();

    // Other chunks are left out by tests and not by zeros, so that one sequence's NaN cannot reach another.
    let first = chunk_first(band, i);
    let beta = band_gates[i].beta;
    let reach = decay(j + 1, i) * units[j].x;
    overlaps[thread] = beta * units[i].x * reach * dots.x;
    scores[thread] = select(0, units[i].y * reach * dots.y, first <= j && j <= i);
    // Forward substitution: each turn completes a row of T.
    var element = select(0, beta, i == j);
    for (var done = 0u; done < BAND; done++) {
        if i == done { solved[thread] = element; }
        workgroupBarrier();
        if first <= j && j <= done && done < i { element -= overlaps[BAND * i + done] * solved[BAND * done + j]; }
    }

    let into = band_at(band, head) + i;
    if j < 4 {
        let at = BAND * i + 4 * j;
        prepared[into + (T_QUADS + j) * BAND] = vec4f(solved[at], solved[at + 1], solved[at + 2], solved[at + 3]);
        prepared[into + (P_QUADS + j) * BAND] = vec4f(scores[at], scores[at + 1], scores[at + 2], scores[at + 3]);
    } else if j == 4 {
        let gamma = decay(first, i);
        prepared[into + FACTORS * BAND] = vec4f(gamma * units[i], decay(i + 1, chunk_last(band, i)) * units[i].x, gamma);
    }
}

// The value quads that a workgroup of `delta_scan` owns.
const LANES = 4u;
const SLICES = VALUE_QUADS / LANES;
const SCANNERS = BAND * LANES;

// `[key quad][lane]`.
var<workgroup> blocks: array<mat4x4f, KEY_QUADS * LANES>;
// Three tables of `[row][lane]`, with zeros for the rows of other chunks: V − γ K S, δ, and δ as the state takes it.
var<workgroup> exchanged: array<vec4f, 3 * SCANNERS>;
const RESIDUALS = 0u;
const DELTAS = SCANNERS;
const UPDATES = 2 * SCANNERS;

// A row of T or P, times a lane of one of those tables.
fn weighted_sum(weights: u32, lane: u32) -> vec4f {
    var sum = vec4f();
    for (var quad = 0u; quad < 4; quad++) {
        let at = lane + 4 * quad * LANES;
        let four_rows = mat4x4f(exchanged[at], exchanged[at + LANES], exchanged[at + 2 * LANES], exchanged[at + 3 * LANES]);
        sum += four_rows * prepared[weights + quad * BAND];
    }
    return sum;
}

@compute @workgroup_size(SCANNERS)
fn delta_scan(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let span = span_of(inputs.chunked_spans, id.x);
    let head = id.y / SLICES;
    let own = thread / LANES;
    let lane = thread % LANES;
    let value_quad = id.y % SLICES * LANES + lane;
    let read_slot = lease_of(span.first_row).read_slot;
    for (var key_quad = own; key_quad < KEY_QUADS; key_quad += BAND) {
        blocks[key_quad * LANES + lane] = load_block(read_slot, head, key_quad, value_quad);
    }
    // A head's threads outnumber its quads. Each keeps the past of one, from before any slot is written.
    let past_quad = id.y % SLICES * SCANNERS + thread;
    let first_past = load_past(select(NONE, read_slot, past_quad < HEAD_QUADS), head, past_quad);

    for (var first_row = span.first_row; first_row < span.end_row;) {
        let band = first_row / BAND;
        let first = first_row % BAND;
        let last = chunk_last(band, first);
        let is_inside = first <= own && own <= last;
        let start = band_at(band, head);
        let factors = prepared[start + FACTORS * BAND + own];
        workgroupBarrier();

        var by_key = vec4f();
        var by_query = vec4f();
        for (var key_quad = 0u; key_quad < KEY_QUADS; key_quad++) {
            let block = blocks[key_quad * LANES + lane];
            by_query += block * prepared[start + key_quad * BAND + own];
            by_key += block * prepared[start + (KEY_QUADS + key_quad) * BAND + own];
        }
        let value = prepared[start + (FIRST_VALUE_QUAD + value_quad) * BAND + own];
        exchanged[RESIDUALS + thread] = select(vec4f(), value - factors.x * by_key, is_inside);
        workgroupBarrier();

        let delta = select(vec4f(), weighted_sum(start + T_QUADS * BAND + own, RESIDUALS + lane), is_inside);
        exchanged[DELTAS + thread] = delta;
        exchanged[UPDATES + thread] = factors.z * delta;
        workgroupBarrier();

        if is_inside {
            let within = weighted_sum(start + P_QUADS * BAND + own, DELTAS + lane);
            output[output_at(BAND * band + own, head, value_quad)] = factors.y * by_query + within;
        }
        let end_row = BAND * band + last + 1;
        let slot = lease_of(end_row - 1).write_slot;
        let gamma = prepared[start + FACTORS * BAND + last].w;
        for (var key_quad = own; key_quad < KEY_QUADS; key_quad += BAND) {
            var block = gamma * blocks[key_quad * LANES + lane];
            for (var row = first; row <= last; row++) {
                let key = prepared[start + (KEY_QUADS + key_quad) * BAND + row];
                block += outer(key, exchanged[UPDATES + row * LANES + lane]);
            }
            blocks[key_quad * LANES + lane] = block;
            if slot != NONE { store_block(slot, head, key_quad, value_quad, block); }
        }
        if slot != NONE && past_quad < HEAD_QUADS {
            store_past(slot, head, past_quad, past_at(end_row, span.first_row, first_past, channel_of(head, past_quad)));
        }
        first_row = end_row;
    }
}

const NORM_LANES = 8u;
var<workgroup> lane_squares: array<f32, BAND * NORM_LANES>;

@compute @workgroup_size(BAND * NORM_LANES)
fn delta_norm(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let head = id.y;
    let own = thread / NORM_LANES;
    let row = BAND * id.x + own;
    let is_chunked = ((chunked_rows(id.x) >> own) & 1) != 0;
    let quads = select(0, VALUE_QUADS, is_chunked);
    var squares = 0f;
    for (var quad = thread % NORM_LANES; quad < quads; quad += NORM_LANES) {
        let result = output[output_at(row, head, quad)];
        squares += dot(result, result);
    }
    lane_squares[thread] = squares;
    workgroupBarrier();
    squares = 0;
    for (var lane = 0u; lane < NORM_LANES; lane++) { squares += lane_squares[own * NORM_LANES + lane]; }
    for (var quad = thread % NORM_LANES; quad < quads; quad += NORM_LANES) {
        store_gated(row, head, quad, output[output_at(row, head, quad)], squares);
    }
}
