//! The kernels, generic over [`crate::isa::Isa`].
//!
//! Each number that they write is one fixed chain of operations on its own row. Tiles and threads only decide when
//! that chain runs, so a row's result is bit-equal in any batch.

#![expect(clippy::needless_range_loop, reason = "tiles are register arrays, indexed by loops that unroll")]

pub mod activations;
pub mod attention;
pub mod cache;
pub mod copy;
pub mod delta_net;
pub mod dense;
pub mod full_attention;
#[cfg(not(target_arch = "wasm32"))]
pub mod gram;
pub mod heads;
pub mod lanes;
pub mod lora;
pub mod map;
pub mod math;
pub mod matmul;
pub mod panels;
pub mod peaks;
pub mod prefetch;
pub mod quantized;
pub mod rope;
pub mod routing;
pub mod screen;
pub mod short_heads;
pub mod shorts;
pub mod slots;
mod unpacked;

/// Evaluates `$body` with `$rows`, from 1 to `$max`, as the constant `$R`.
macro_rules! with_rows {
    ($rows:expr, $max:expr, |$R:ident| $body:expr) => {
        with_rows!(@arms $rows, $max, $R, $body, 1 2 3 4 5 6 7 8 9 10 11 12)
    };
    (@arms $rows:expr, $max:expr, $R:ident, $body:expr, $($count:literal)*) => {
        match $rows {
            $($count if const { $count <= $max } => {
                const $R: usize = $count;
                $body
            })*
            rows => unreachable!("a tile of {rows} rows"),
        }
    };
}
use with_rows;

/// Cuts `rows` into the fewest tiles, as even as can be: eight rows run better as four and four than as six and two.
#[inline(always)]
fn even_tiles(rows: usize, max_height: usize) -> impl ExactSizeIterator<Item = std::ops::Range<usize>> + Clone {
    let count = rows.div_ceil(max_height);
    let height = rows / count;
    let taller = rows % count;
    let first_row = move |tile: usize| tile * height + tile.min(taller);
    (0..count).map(move |tile| first_row(tile)..first_row(tile + 1))
}
