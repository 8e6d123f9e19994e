// LoRA's two thin products, for rows that each name their own adapter. Bound by the latency of loads. Both tables are
// dense, with the layout of `matrix.wgsl` and an output for each rank.
//
// A run is the adjacent rows of an aligned four that have one adapter, and so share each load of a weight. The grid
// counts rows, and only a run's first does any work. In `lora_shrink` a workgroup owns four ranks of A x, and its threads
// split K. In `lora_expand` a thread owns eight columns of one update.

const THREADS = 64u;
const RUN_ROWS = 4u;
const MAX_UPDATES = 3u;

struct Lora {
    table: Matrix,
    // Which of the step's heights is the input's.
    height: u32,
    normed: u32,
    epsilon: f32,
    // This op's entries in `adapters`.
    first_adapter: u32,
    adapter_count: u32,
    // The room that each run has for A x, which is `[rank][row of the run]`.
    max_ranks: u32,
    output_width: u32,
}

struct Update { first_rank: u32, end_rank: u32, first_column: u32, columns: u32, scale: f32 }

struct Adapter { first_rank: u32, end_rank: u32, updates: array<Update, MAX_UPDATES> }

@group(0) @binding(0) var<uniform> op: Lora;
@group(0) @binding(3) var<storage> adapters: array<Adapter>;
@group(0) @binding(4) var<storage> gains: array<vec4f>;
// The rows and A x, and then A x and the matmul's result. Not vectors, since an update may start at any column.
@group(0) @binding(5) var<storage> input: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> output: array<f32>;

fn adapter_of(row: u32) -> u32 {
    var source = row;
    if op.height != 0 { source = place_of(row).output_source; }
    return lease_of(source).adapter;
}

// The rows in the run that starts at `row`, or 0 if none does.
fn run_rows(row: u32) -> u32 {
    let adapter = adapter_of(row);
    if adapter >= op.adapter_count || (row % RUN_ROWS > 0 && adapter_of(row - 1) == adapter) { return 0; }
    let limit = min(row - row % RUN_ROWS + RUN_ROWS, inputs.heights[op.height]);
    var end = row + 1;
    while end < limit && adapter_of(end) == adapter { end++; }
    return end - row;
}

// `products` has a column for each rank. Its columns and `squares` have a component for each row.
struct Sums { products: mat4x4f, squares: vec4f }

var<workgroup> partial_sums: array<Sums, THREADS>;

fn add_sums(x: Sums, y: Sums) -> Sums { return Sums(x.products + y.products, x.squares + y.squares); }

// Four inputs of each row, times those of each rank in `a`.
fn sums_of_four(starts: vec4u, quad: u32, a: mat4x4f) -> Sums {
    let x = transpose(mat4x4f(input[starts.x + quad], input[starts.y + quad], input[starts.z + quad], input[starts.w + quad]));
    var gain = vec4f(1);
    if op.normed != 0 { gain = gains[quad]; }
    let gained = mat4x4f(x[0] * gain.x, x[1] * gain.y, x[2] * gain.z, x[3] * gain.w);
    return Sums(gained * a, x[0] * x[0] + x[1] * x[1] + x[2] * x[2] + x[3] * x[3]);
}

@compute @workgroup_size(THREADS)
fn lora_shrink(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let rows = run_rows(id.x);
    if rows == 0 { return; }
    let adapter = op.first_adapter + adapter_of(id.x);
    let first_rank = adapters[adapter].first_rank + 4 * id.y;
    let end_rank = adapters[adapter].end_rank;
    if first_rank >= end_rank { return; }

    // Ranks and rows past the end repeat the last, and `lora_expand` does not use them.
    let ranks = min(first_rank + vec4u(0, 1, 2, 3), vec4u(end_rank - 1));
    let starts = (id.x + min(vec4u(0, 1, 2, 3), vec4u(rows - 1))) * 8 * op.table.k_blocks;
    var sums = Sums();
    for (var eighth = thread; eighth < 4 * op.table.k_blocks; eighth += THREADS) {
        let a = dense_eight(op.table, ranks.x, eighth / 4, eighth % 4);
        let b = dense_eight(op.table, ranks.y, eighth / 4, eighth % 4);
        let c = dense_eight(op.table, ranks.z, eighth / 4, eighth % 4);
        let d = dense_eight(op.table, ranks.w, eighth / 4, eighth % 4);
        sums = add_sums(sums, sums_of_four(starts, 2 * eighth, mat4x4f(a[0], b[0], c[0], d[0])));
        sums = add_sums(sums, sums_of_four(starts, 2 * eighth + 1, mat4x4f(a[1], b[1], c[1], d[1])));
    }
    partial_sums[thread] = sums;
    for (var count = THREADS / 2; count > 0; count /= 2) {
        workgroupBarrier();
        if thread < count { partial_sums[thread] = add_sums(partial_sums[thread], partial_sums[thread + count]); }
    }
    workgroupBarrier();

    if thread >= 4 * RUN_ROWS { return; }
    let row = thread % RUN_ROWS;
    let factor = select(1, norm_factor(partial_sums[0].squares[row], op.table.inputs, op.epsilon), op.normed != 0);
    output[(id.x * op.max_ranks + 4 * id.y) * RUN_ROWS + thread] = partial_sums[0].products[thread / RUN_ROWS][row] * factor;
}

// Adds to the first `count` of four numbers.
fn add_four(at: u32, count: u32, x: vec4f) {
    if count > 0 { output[at] += x.x; }
    if count > 1 { output[at + 1] += x.y; }
    if count > 2 { output[at + 2] += x.z; }
    if count > 3 { output[at + 3] += x.w; }
}

fn add_eight(row: u32, update: Update, column: u32, low: vec4f, high: vec4f) {
    let at = row * padded(op.output_width) + update.first_column + column;
    let count = update.columns - column;
    add_four(at, count, update.scale * low);
    add_four(at + 4, max(count, 4) - 4, update.scale * high);
}

@compute @workgroup_size(THREADS)
fn lora_expand(@builtin(local_invocation_index) thread: u32, @builtin(workgroup_id) id: vec3u) {
    let rows = run_rows(id.x);
    if rows == 0 { return; }
    let adapter = op.first_adapter + adapter_of(id.x);
    let update = adapters[adapter].updates[id.y % MAX_UPDATES];
    let eighth = id.y / MAX_UPDATES * THREADS + thread;
    if 8 * eighth >= update.columns { return; }

    let first_rank = adapters[adapter].first_rank;
    var low = mat4x4f();
    var high = mat4x4f();
    for (var rank = update.first_rank; rank < update.end_rank; rank++) {
        let shrunk = input[id.x * op.max_ranks + rank - first_rank];
        let b = dense_eight(op.table, rank, eighth / 4, eighth % 4);
        low += outer(shrunk, b[0]);
        high += outer(shrunk, b[1]);
    }
    add_eight(id.x, update, 8 * eighth, low[0], high[0]);
    if rows > 1 { add_eight(id.x + 1, update, 8 * eighth, low[1], high[1]); }
    if rows > 2 { add_eight(id.x + 2, update, 8 * eighth, low[2], high[2]); }
    if rows > 3 { add_eight(id.x + 3, update, 8 * eighth, low[3], high[3]); }
}
