// Quantizes a dense head into its int4 copy, by round to nearest, for the tokens that a buffer of the head and a buffer of
// the copy share. Both have the layout of `matrix.wgsl`. Runs only while loading. A thread owns a token.
//
// The host defines COPY_LEVEL_OFFSET.

const COPY_GROUP_K_BLOCKS = 4u;

struct Screening { head: Matrix, copy: Matrix }

@group(0) @binding(0) var<uniform> op: Screening;
@group(0) @binding(3) var<storage, read_write> copy: array<u32>;
// Each token's largest quantization step. The RMS of its steps would bound the error only for evenly spread inputs.
@group(0) @binding(4) var<storage, read_write> steps: array<f32>;

fn copy_at(slot: u32, plane: u32, k_block: u32) -> u32 {
    return 4 * vector_at(op.copy, slot / 4, plane, k_block) + slot % 4;
}

fn quantize_four(x: vec4f, scale: f32, zero: f32) -> u32 {
    return dot(vec4u(clamp(round(x / scale + zero), vec4f(), vec4f(15))), vec4u(1, 0x10, 0x100, 0x1000));
}

@compute @workgroup_size(64)
fn screen(@builtin(global_invocation_id) id: vec3u) {
    let token = 16 * op.head.first_n_tile + id.x;
    let slot = slot_of(op.copy, token);
    if !holds(op.head, id.x) || !holds(op.copy, slot) { return; }
    var max_step = 0f;
    for (var first = 0u; first < op.head.k_blocks; first += COPY_GROUP_K_BLOCKS) {
        let end = 4 * min(first + COPY_GROUP_K_BLOCKS, op.head.k_blocks);
        var lows = vec4f();
        var highs = vec4f();
        for (var eighth = 4 * first; eighth < end; eighth++) {
            let x = dense_eight(op.head, id.x, eighth / 4, eighth % 4);
            lows = min(lows, min(x[0], x[1]));
            highs = max(highs, max(x[0], x[1]));
        }
        let low = min(min(lows.x, lows.y), min(lows.z, lows.w));
        let high = max(max(highs.x, highs.y), max(highs.z, highs.w));
        // The scale is at least the smallest normal f16, because a GPU may flush subnormals to zero.
        let scale = unpack2x16float(pack2x16float(vec2f(clamp((high - low) / 15, 0x1p-14f, 65504), 0))).x;
        let group = pack2x16float(vec2f(scale, f32(COPY_LEVEL_OFFSET) + min(-low / scale, 15)));
        let zero = unpack2x16float(group).y - f32(COPY_LEVEL_OFFSET);
        copy[copy_at(slot, 4u, first / COPY_GROUP_K_BLOCKS)] = group;
        for (var eighth = 4 * first; eighth < end; eighth++) {
            let x = dense_eight(op.head, id.x, eighth / 4, eighth % 4);
            copy[copy_at(slot, eighth % 4, eighth / 4)] =
                quantize_four(x[0], scale, zero) | (quantize_four(x[1], scale, zero) << 16);
        }
        max_step = max(max_step, scale);
    }
    steps[token] = max_step;
}
