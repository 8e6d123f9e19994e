//! Picks a GEMM's tile, and shares its work out among the SMs as `stream_k.cuh` describes.

use crate::parameters::{K_BLOCK, Matrix, N_TILE};

/// The rows of each kernel's tile, and the most split-k parts that its join takes.
const KERNELS: [(&str, usize, usize); 4] =
    [("gemm_16", 16, 12), ("gemm_32", 32, 6), ("gemm_64", 64, 4), ("gemm_128", 128, 2)];
/// The f32 sums of the largest tile.
pub const MAX_PART_BYTES: usize = 128 * 256 * size_of::<f32>();
/// What the kernels size their stages for.
const STAGES_BYTES: usize = 99 << 10;

/// The mean work of an SM over the most, from which a schedule counts as balanced.
const MIN_BALANCE: f64 = 0.9;
/// How much more a balanced schedule may seem to cost, and still be taken. Beyond it are matrices so small that joining
/// their parts moves more bytes than multiplying them does.
const BALANCE_PREMIUM: f64 = 1.35;

/// Rough rates of one SM of an A100 or H100, for each clock. They only rank schedules.
const INSTRUCTIONS_PER_CLOCK: f64 = 3.0;
const MMA_PER_CLOCK: f64 = 2.0 / 3.0;
const DRAM_BYTES_PER_CLOCK: f64 = 14.0;
const L2_BYTES_PER_CLOCK: f64 = 28.0;
/// While the other SMs are not reading L2 too.
const LONE_L2_BYTES_PER_CLOCK: f64 = 48.0;
const ROUND_TRIP_CLOCKS: f64 = 750.0;
/// The share of its instructions' time that a block cannot hide behind what bounds it.
const EXPOSED_ISSUE: f64 = 0.25;

/// One kernel's tile, for one weight format and PTX target. It follows `Tile` in `gemm.cuh`.
#[derive(Clone, Copy, Debug)]
pub struct Tile {
    pub kernel: &'static str,
    pub rows: usize,
    n_tiles: usize,
    max_parts: usize,
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Tile {
    /// From the smallest up.
    pub fn all(matrix: &Matrix, target: u32) -> [Self; 4] {
        KERNELS.map(|(kernel, rows, max_parts)| Self { max_parts, ..Self::new(matrix, target, kernel, rows, rows / 8) })
    }

    /// With all of its warps side by side along the outputs.
    pub fn widest(matrix: &Matrix, target: u32, kernel: &'static str, rows: usize) -> Self {
        Self::new(matrix, target, kernel, rows, usize::MAX)
    }

    fn new(matrix: &Matrix, target: u32, kernel: &'static str, rows: usize, max_n_warps: usize) -> Self {
        let warps = if matrix.bits == 4 { 8 } else { 4 };
        let n_warps = max_n_warps.min(warps);
        let stage_bytes = warps / n_warps * rows * 2 * K_BLOCK + warps * 2 * matrix.k_block_bytes();
        let stages = if target < 80 { 1 } else { (STAGES_BYTES / stage_bytes).clamp(2, 4) };
        // A warp turns this many rows of 36 floats at a time.
        let turned_rows = (rows * n_warps / warps).clamp(8, if target < 80 { 32 } else { 64 });
        let k_warp_sums = if n_warps < warps { warps * rows * 32 } else { 0 };
        let epilogue_bytes = (warps * turned_rows * 36).max(k_warp_sums) * size_of::<f32>();
        let shared_bytes = epilogue_bytes.max(stages * stage_bytes);
        Self { kernel, rows, n_tiles: 2 * n_warps, max_parts: 1, threads: 32 * warps, shared_bytes }
    }

    /// How many cover the matrix's outputs.
    pub fn across(&self, matrix: &Matrix) -> usize {
        (matrix.n_tiles as usize).div_ceil(self.n_tiles)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Schedule {
    pub tile: Tile,
    pub blocks: usize,
    pub tiles_across: usize,
    pub whole_tiles: usize,
    /// Of all the other tiles.
    pub streamed_k_blocks: usize,
    k_blocks: usize,
}

impl Schedule {
    /// The best for `rows` on a card with so many SMs, among `tiles`.
    pub fn choose(matrix: &Matrix, rows: usize, tiles: &[Tile], multiprocessors: usize) -> Option<Self> {
        let both_ways = |&tile| {
            let whole = Self::whole(matrix, rows, tile, multiprocessors);
            [whole, whole.streamed(multiprocessors)]
        };
        let score = |schedule: &Self| {
            let is_balanced = schedule.balance(multiprocessors) >= MIN_BALANCE;
            schedule.clocks(matrix, rows) * if is_balanced { 1.0 } else { BALANCE_PREMIUM }
        };
        tiles.iter().flat_map(both_ways).min_by(|a, b| score(a).total_cmp(&score(b)))
    }

    /// With no tile split.
    fn whole(matrix: &Matrix, rows: usize, tile: Tile, multiprocessors: usize) -> Self {
        let tiles_across = tile.across(matrix);
        let whole_tiles = tiles_across * rows.div_ceil(tile.rows);
        let blocks = whole_tiles.min(multiprocessors);
        Self { tile, blocks, tiles_across, whole_tiles, streamed_k_blocks: 0, k_blocks: matrix.k_blocks as usize }
    }

    /// Streams the last wave of tiles with the one before it, so that none of those has over two parts. A single wave
    /// gets as many blocks as the join allows.
    fn streamed(self, multiprocessors: usize) -> Self {
        let whole_tiles = (self.whole_tiles / multiprocessors).saturating_sub(1) * multiprocessors;
        let streamed_k_blocks = (self.whole_tiles - whole_tiles) * self.k_blocks;
        let blocks = streamed_k_blocks.min(multiprocessors);
        let mut schedule = Self { blocks, whole_tiles, streamed_k_blocks, ..self };
        while schedule.parts() > self.tile.max_parts {
            schedule.blocks -= 1;
        }
        schedule
    }

    /// The most blocks that share a tile.
    fn parts(&self) -> usize {
        let block_of = |k_block: usize| ((k_block + 1) * self.blocks - 1) / self.streamed_k_blocks;
        let starts = (0..self.streamed_k_blocks).step_by(self.k_blocks);
        starts.map(|start| block_of(start + self.k_blocks - 1) + 1 - block_of(start)).max().unwrap_or(1)
    }

    /// Of the busiest block.
    fn most_k_blocks(&self) -> usize {
        self.whole_tiles.div_ceil(self.blocks) * self.k_blocks + self.streamed_k_blocks.div_ceil(self.blocks)
    }

    /// The mean work of an SM over the most.
    fn balance(&self, multiprocessors: usize) -> f64 {
        let all_k_blocks = self.whole_tiles * self.k_blocks + self.streamed_k_blocks;
        all_k_blocks as f64 / (multiprocessors * self.most_k_blocks()) as f64
    }

    /// An estimate for the busiest block.
    fn clocks(&self, matrix: &Matrix, rows: usize) -> f64 {
        let Tile { n_tiles, rows: tile_rows, .. } = self.tile;
        let mma = (tile_rows * n_tiles) as f64;
        // Eight A fragments a k-block take 16 instructions each to fetch and dequantize. An `mma` has a quarter load.
        let instructions = 1.25 * mma + (8 * 16 * n_tiles) as f64;
        let weight_bytes = (n_tiles * matrix.k_block_bytes()) as f64;
        let issuing = instructions / INSTRUCTIONS_PER_CLOCK;
        let bounds = [
            issuing,
            mma / MMA_PER_CLOCK,
            weight_bytes / rows.div_ceil(tile_rows) as f64 / DRAM_BYTES_PER_CLOCK,
            (weight_bytes + (tile_rows * 2 * K_BLOCK) as f64) / L2_BYTES_PER_CLOCK,
        ];
        let multiplying =
            self.most_k_blocks() as f64 * (bounds.into_iter().fold(0.0, f64::max) + EXPOSED_ISSUE * issuing);

        let moving_sums = (tile_rows * n_tiles * N_TILE * size_of::<f32>()) as f64 / LONE_L2_BYTES_PER_CLOCK;
        let tiles = self.most_k_blocks() as f64 / self.k_blocks as f64;
        let parts = self.parts();
        let joining = if parts > 1 { 2.0 * ROUND_TRIP_CLOCKS + (parts + 2) as f64 * moving_sums } else { 0.0 };
        multiplying + tiles * (ROUND_TRIP_CLOCKS + moving_sums) + joining
    }
}

#[cfg(test)]
mod tests {
    use halfbyte_core::random::Random;

    use super::*;

    /// Inputs and outputs of qkv, out, gate-up and down.
    const QWEN_7B: [[u32; 2]; 4] = [[3584, 4608], [3584, 3584], [3584, 37888], [18944, 3584]];
    const QWEN_HALF_B: [[u32; 2]; 4] = [[896, 1152], [896, 896], [896, 9728], [4864, 896]];

    fn int4([inputs, outputs]: [u32; 2]) -> Matrix {
        Matrix { k_blocks: inputs / 128, n_tiles: outputs / 16, bits: 4, groups: 1, ..Matrix::default() }
    }

    /// Each block's k-blocks, and each tile's blocks, by walking the kernel's loop.
    fn walk(schedule: &Schedule) -> (Vec<usize>, Vec<Vec<usize>>) {
        let &Schedule { blocks, whole_tiles, streamed_k_blocks, k_blocks, .. } = schedule;
        let mut work = vec![0; blocks];
        let mut owners = vec![Vec::new(); whole_tiles + streamed_k_blocks / k_blocks];
        for (block, work) in work.iter_mut().enumerate() {
            for tile in (block..whole_tiles).step_by(blocks) {
                *work += k_blocks;
                owners[tile].push(block);
            }
            for k_block in block * streamed_k_blocks / blocks..(block + 1) * streamed_k_blocks / blocks {
                *work += 1;
                owners[whole_tiles + k_block / k_blocks].push(block);
            }
        }
        owners.iter_mut().for_each(Vec::dedup);
        (work, owners)
    }

    /// The balance for 16 to 2,048 rows on the SMs of an A100, an RTX 4090 and an H100, from the least up.
    fn balances(shapes: [[u32; 2]; 4]) -> Vec<f64> {
        let mut found = Vec::new();
        for (matrix, multiprocessors) in shapes.map(int4).into_iter().flat_map(|m| [(m, 108), (m, 128), (m, 132)]) {
            for rows in (16..=2048).step_by(16) {
                let (work, _) =
                    walk(&Schedule::choose(&matrix, rows, &Tile::all(&matrix, 90), multiprocessors).unwrap());
                found.push(work.iter().sum::<usize>() as f64 / (multiprocessors * work.iter().max().unwrap()) as f64);
            }
        }
        found.sort_by(f64::total_cmp);
        found
    }

    #[test]
    fn at_a_7b_models_shapes_every_height_loads_the_sms_evenly() {
        let least = balances(QWEN_7B)[0];
        println!("at least {least:.3}");
        assert!(least >= 0.9, "{least}");
    }

    #[test]
    fn at_a_half_b_models_shapes_most_heights_do() {
        let found = balances(QWEN_HALF_B);
        let balanced = found.iter().filter(|&&balance| balance >= 0.9).count() as f64 / found.len() as f64;
        println!("{balanced:.3} are balanced; the mean is {:.3}", found.iter().sum::<f64>() / found.len() as f64);
        assert!(balanced >= 0.9, "{balanced}");
    }

    #[test]
    fn any_schedule_gives_each_block_work_and_each_tile_no_more_parts_than_its_join_takes() {
        let mut random = Random::new(3);
        for _ in 0..2000 {
            let matrix = int4([128 * (1 + random.below(60)), 16 * (1 + random.below(400))].map(|size| size as u32));
            let rows = 1 + random.below(600);
            let multiprocessors = 1 + random.below(150);
            let tile = Tile::all(&matrix, 80)[random.below(4)];
            let whole = Schedule::whole(&matrix, rows, tile, multiprocessors);
            for schedule in [whole, whole.streamed(multiprocessors)] {
                let (work, owners) = walk(&schedule);
                assert_eq!(owners.len(), rows.div_ceil(tile.rows) * schedule.tiles_across);
                assert!(work.len() <= multiprocessors && !work.contains(&0), "{schedule:?}");
                assert!(owners.iter().all(|blocks| (1..=tile.max_parts).contains(&blocks.len())), "{schedule:?}");
            }
        }
    }
}
