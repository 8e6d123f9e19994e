// Looks up each token's row, if this buffer of the table has it. Bound by its dispatch. A workgroup owns a row.

@group(0) @binding(0) var<uniform> table: Matrix;
// The ring of sampled tokens.
@group(0) @binding(3) var<storage> tokens: array<u32>;
@group(0) @binding(4) var<storage, read_write> output: array<mat2x4f>;

@compute @workgroup_size(128)
fn embed(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    var token = place_of(id.x).token;
    if token >= PENDING { token = tokens[token - PENDING]; }
    // A failed sample must not index the table. The host drops this row's result.
    let slot = slot_of(table, select(token, 0, token == NONE));
    if !holds(table, slot) { return; }
    for (var eighth = thread; eighth < 4 * table.k_blocks; eighth += 128) {
        output[id.x * 4 * table.k_blocks + eighth] = dense_eight(table, slot, eighth / 4, eighth % 4);
    }
}
