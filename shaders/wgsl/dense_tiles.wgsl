// The tiles of a plain matmul: the grid counts rows, and then n-tiles.

fn tile_of(id: vec3u, rows: u32, n_tiles: u32) -> Tile {
    let start = rows * id.x;
    let first = n_tiles * id.y;
    return Tile(start, inputs.heights[op.height] - start, first, op.matrix.n_tiles - first, op.matrix.first_n_tile + first);
}

fn is_idle(tile: Tile) -> bool { return false; }

fn input_row(tile: Tile, row: u32) -> u32 { return tile.start + row; }

fn output_row(tile: Tile, row: u32) -> u32 { return tile.start + row; }
