// `gemv` multiplies as `dot4.wgsl` says.

// The thread's sums for `quad` and the quad two further on.
fn accumulate(tile: Tile, thread: u32, quad: u32) -> Sums {
    let staged_row = thread / STAGED_K_BLOCKS;
    let start = first_k_block_of(tile, staged_row);
    var sums = Sums();
    var squares = 0f;
    for (var first = 0u; first < op.matrix.k_blocks; first += STAGED_K_BLOCKS) {
        if first > 0 { workgroupBarrier(); }
        let staged_k_block = first + thread % STAGED_K_BLOCKS;
        if staged_k_block < op.matrix.k_blocks { squares += stage(thread, start, staged_k_block); }
        workgroupBarrier();
        for (var slot = thread / ACROSS; slot < min(op.matrix.k_blocks - first, STAGED_K_BLOCKS); slot += K_LANES) {
            let slots = slot + vec4u(0, 1, 2, 3) % ROWS * STAGED_K_BLOCKS;
            sums.first = add_quad(sums.first, quad, first + slot, slots);
            sums.second = add_quad(sums.second, quad + 2, first + slot, slots);
        }
    }
    sums.squares = select(vec4f(), vec4f(squares), vec4u(staged_row) == vec4u(0, 1, 2, 3));
    return sums;
}
