// Gated DeltaNet for decoded tokens and drafts, a token at a time and all in one dispatch. Bound by reading and writing
// the state, which has the layout of `delta_net.wgsl`.
//
// A workgroup owns one value head of one span. A thread keeps sixteen keys by four values of its matrix in registers, and
// the first threads also keep the past of a quad each. A token takes one reduction over the keys, because its result is
// α Sᵀq + (q · k) δ with the S from before it.

const KEY_LANES = KEY_DIM / 16;
const OWNERS = KEY_LANES * VALUE_QUADS;
const THREADS = max(OWNERS, HEAD_QUADS);

struct Blocks { a: mat4x4f, b: mat4x4f, c: mat4x4f, d: mat4x4f }

var<workgroup> convolved: array<vec4f, HEAD_QUADS>;
// Each owner's share of Sᵀk and of Sᵀq.
var<workgroup> by_key: array<vec4f, OWNERS>;
var<workgroup> by_query: array<vec4f, OWNERS>;
// Each key lane's share of k · k, q · q and q · k.
var<workgroup> products: array<vec3f, KEY_LANES>;
var<workgroup> result_squares: array<f32, VALUE_QUADS>;

fn sixteen_at(quad: u32) -> mat4x4f {
    return mat4x4f(convolved[quad], convolved[quad + 1], convolved[quad + 2], convolved[quad + 3]);
}

fn dot_sixteen(x: mat4x4f, y: mat4x4f) -> f32 { return dot(x[0], y[0]) + dot(x[1], y[1]) + dot(x[2], y[2]) + dot(x[3], y[3]); }

fn project(state: Blocks, x: mat4x4f) -> vec4f { return state.a * x[0] + state.b * x[1] + state.c * x[2] + state.d * x[3]; }

fn updated(state: Blocks, alpha: f32, key: mat4x4f, delta: vec4f) -> Blocks {
    return Blocks(alpha * state.a + outer(key[0], delta), alpha * state.b + outer(key[1], delta),
        alpha * state.c + outer(key[2], delta), alpha * state.d + outer(key[3], delta));
}

@compute @workgroup_size(THREADS)
fn delta_recurrent(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let span = span_of(inputs.recurrent_spans, id.x);
    let head = id.y;
    let key_quad = thread / VALUE_QUADS * 4;
    let value_quad = thread % VALUE_QUADS;
    let channel = channel_of(head, thread);
    let read_slot = lease_of(span.first_row).read_slot;
    var past = mat3x4f();
    var state = Blocks();
    if thread < HEAD_QUADS { past = load_past(read_slot, head, thread); }
    if thread < OWNERS {
        state = Blocks(load_block(read_slot, head, key_quad, value_quad), load_block(read_slot, head, key_quad + 1, value_quad),
            load_block(read_slot, head, key_quad + 2, value_quad), load_block(read_slot, head, key_quad + 3, value_quad));
    }

    for (var row = span.first_row; row < span.end_row; row++) {
        let slot = lease_of(row).write_slot;
        let gate = gates_of(row, head);
        if thread < HEAD_QUADS {
            convolved[thread] = convolve(past, row, channel);
            past = shifted(past, row, channel);
            if slot != NONE { store_past(slot, head, thread, past); }
        }
        workgroupBarrier();

        if thread < OWNERS {
            let query = sixteen_at(key_quad);
            let key = sixteen_at(KEY_QUADS + key_quad);
            by_key[thread] = project(state, key);
            by_query[thread] = project(state, query);
            if value_quad == 0 {
                products[key_quad / 4] = vec3f(dot_sixteen(key, key), dot_sixteen(query, query), dot_sixteen(query, key));
            }
        }
        workgroupBarrier();

        var result = vec4f();
        if thread < OWNERS {
            var recalled = vec4f();
            var dots = vec3f();
            for (var lane = 0u; lane < KEY_LANES; lane++) {
                recalled += by_key[lane * VALUE_QUADS + value_quad];
                result += by_query[lane * VALUE_QUADS + value_quad];
                dots += products[lane];
            }
            let units = unit_factors(dots.x, dots.y);
            // It takes on the key's factor, so that the key can stay as it is.
            let delta = units.x * gate.beta * (convolved[FIRST_VALUE_QUAD + value_quad] - gate.alpha * units.x * recalled);
            result = units.y * (gate.alpha * result + dots.z * delta);
            if thread < VALUE_QUADS { result_squares[thread] = dot(result, result); }
            state = updated(state, gate.alpha, sixteen_at(KEY_QUADS + key_quad), delta);
            if slot != NONE {
                store_block(slot, head, key_quad, value_quad, state.a);
                store_block(slot, head, key_quad + 1, value_quad, state.b);
                store_block(slot, head, key_quad + 2, value_quad, state.c);
                store_block(slot, head, key_quad + 3, value_quad, state.d);
            }
        }
        workgroupBarrier();

        if thread < VALUE_QUADS {
            var squares = 0f;
            for (var quad = 0u; quad < VALUE_QUADS; quad++) { squares += result_squares[quad]; }
            store_gated(row, head, thread, result, squares);
        }
    }
}
