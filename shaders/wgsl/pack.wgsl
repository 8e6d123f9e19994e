// Repacks a slab into one buffer of its matrix, in the layout of `matrix.wgsl`, so that the host only copies. Runs only
// while loading, and is bound by the upload. A thread owns one word of one output.

struct Slab {
    matrix: Matrix,
    first_output: u32,
    outputs: u32,
    first_input: u32,
    inputs: u32,
    // Where a quantized slab's scales and zero points start, as `[group][output]` words.
    groups: u32,
}

@group(0) @binding(0) var<uniform> op: Slab;
@group(0) @binding(1) var<storage> slab: array<u32>;
@group(0) @binding(2) var<storage, read_write> packed: array<u32>;

// Reads 16-bit weights one at a time, because a row of an odd length leaves the next row unaligned.
fn half_at(output: u32, input: u32) -> u32 {
    let at = output * op.inputs + input;
    return select(0, (slab[at / 2] >> (at % 2 * 16)) & 0xFFFF, input < op.inputs);
}

@compute @workgroup_size(16, 8)
fn pack(@builtin(global_invocation_id) id: vec3u) {
    let output = id.x;
    let input = id.y * (32 / BITS);
    let slot = slot_of(op.matrix, op.first_output + output);
    if output >= op.outputs || input >= op.inputs || !holds(op.matrix, slot) { return; }
    let k_block = (op.first_input + input) / 32;
    let word = (op.first_input + input) % 32 * BITS / 32;
    if !IS_QUANTIZED {
        let at = 4 * vector_at(op.matrix, slot / 4, word / 4 * 4 + slot % 4, k_block) + word % 4;
        if BITS == 32 { packed[at] = slab[output * op.inputs + input]; }
        if BITS == 16 { packed[at] = half_at(output, input) | (half_at(output, input + 1) << 16); }
        return;
    }
    packed[4 * vector_at(op.matrix, slot / 4, word, k_block) + slot % 4] = slab[id.y * op.outputs + output];
    let starts_group = word == 0 && k_block % GROUP_K_BLOCKS == 0;
    if starts_group {
        let at = 4 * vector_at(op.matrix, slot / 4, BITS, k_block / GROUP_K_BLOCKS) + slot % 4;
        packed[at] = slab[op.groups + input / 32 / GROUP_K_BLOCKS * op.outputs + output];
    }
}
