// Copies the step's output rows. Bound by its dispatch. A workgroup owns a row.

@group(0) @binding(0) var<uniform> width: u32;
@group(0) @binding(2) var<storage> input: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> output: array<vec4f>;

@compute @workgroup_size(128)
fn gather(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let vectors = padded(width) / 4;
    for (var at = thread; at < vectors; at += 128) {
        output[id.x * vectors + at] = input[place_of(id.x).output_source * vectors + at];
    }
}
