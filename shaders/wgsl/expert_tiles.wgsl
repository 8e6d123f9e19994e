// The tiles of a stack of experts: the grid counts the routes of `routes.wgsl`, and then n-tiles of that route's expert.
// The output has a row for each pair.
//
// The host cannot know how many routes there are, nor which of the stack's buffers holds an expert. So it dispatches
// the most that there can be for each buffer, and the workgroups that are left over return before they read a weight.

@group(0) @binding(7) var<storage> routes: array<u32>;

fn tile_of(id: vec3u, rows: u32, n_tiles: u32) -> Tile {
    if id.x >= routes[op.list] { return Tile(); }
    let route = route_at(op.list, max(rows, GEMV_CAPACITY), id.x);
    let expert_start = routes[route] * op.expert_n_tiles;
    let first = max(expert_start, op.matrix.first_n_tile) + n_tiles * id.y;
    let end = min(expert_start + op.expert_n_tiles, op.matrix.first_n_tile + op.matrix.n_tiles);
    if first >= end { return Tile(); }
    return Tile(route + ROUTE_HEADER, routes[route + 1], first - op.matrix.first_n_tile, end - first, first - expert_start);
}

fn is_idle(tile: Tile) -> bool { return tile.rows == 0; }

fn input_row(tile: Tile, row: u32) -> u32 { return output_row(tile, row) / op.pairs_per_input; }

fn output_row(tile: Tile, row: u32) -> u32 { return routes[tile.start + row]; }
