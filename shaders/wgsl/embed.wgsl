// Looks up each token's row, if this buffer of the table has it. Bound by its dispatch. A workgroup owns a row.

struct Embed { table: Matrix, scale: f32 }

@group(0) @binding(0) var<uniform> op: Embed;
// The ring of sampled tokens.
@group(0) @binding(3) var<storage> tokens: array<u32>;
@group(0) @binding(4) var<storage, read_write> output: array<mat2x4f>;

fn table_eight(slot: u32, k_block: u32, eighth: u32) -> mat2x4f {
    if !IS_QUANTIZED { return dense_eight(op.table, slot, k_block, eighth); }
    let levels = load_eight(op.table, slot / 4, k_block, eighth);
    let group = group_of(op.table, slot / 4, k_block);
    let own = slot % 4;
    let low = transpose(levels.low)[own] - group.zeros[own];
    let high = transpose(levels.high)[own] - group.zeros[own];
    return mat2x4f(low, high) * group.scales[own];
}

@compute @workgroup_size(128)
fn embed(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    var token = place_of(id.x).token;
    if token >= PENDING { token = tokens[token - PENDING]; }
    // A failed sample must not index the table. The host drops this row's result.
    let slot = slot_of(op.table, select(token, 0, token == NONE));
    if !holds(op.table, slot) { return; }
    for (var eighth = thread; eighth < 4 * op.table.k_blocks; eighth += 128) {
        output[id.x * 4 * op.table.k_blocks + eighth] = table_eight(slot, eighth / 4, eighth % 4) * op.scale;
    }
}
