//! What the processor can do at best: loops that only read memory, or only multiply bytes. Yardsticks for benchmarks.

use std::hint::black_box;
use std::time::Instant;

use halfbyte_core::Result;
use halfbyte_core::backend::Peaks;
use halfbyte_core::random::Random;

use crate::isa::Isa;
use crate::memory::Arena;
use crate::pool::Pool;

/// Far more than any cache holds.
const READ_BYTES: usize = 1 << 30;
const PIECE_BYTES: usize = 1 << 20;
const PREFETCH_BYTES: usize = 2048;
/// Independent sums, enough to hide a multiplication's latency.
const CHAINS: usize = 12;
const RUNS_IN_PIECE: usize = 1 << 12;
const TRIES: usize = 5;

/// Each is the best of several tries, over all threads.
pub fn measure<I: Isa>(isa: I, pool: &mut Pool) -> Result<Peaks> {
    // A host may share pages that are alike, so they must differ.
    let (mut memory, mut random) = (Arena::default().allocate(READ_BYTES)?, Random::new(0));
    bytemuck::cast_slice_mut::<u8, u64>(&mut memory).fill_with(|| random.bits());
    let (pieces, memory) = (READ_BYTES / PIECE_BYTES, &memory[..]);
    let mut pieces_per_second = |work: &(dyn Fn(usize) + Sync)| {
        let once = |_| {
            let start = Instant::now();
            pool.run(pieces, 1, |pieces| pieces.for_each(work));
            pieces as f64 / start.elapsed().as_secs_f64()
        };
        (0..TRIES).map(once).fold(0.0, f64::max)
    };
    let reads = pieces_per_second(&|piece| {
        isa.enter(
            #[inline(always)]
            || read(isa, &memory[piece * PIECE_BYTES..][..PIECE_BYTES]),
        )
    });
    let multiplies = pieces_per_second(&|_| {
        isa.enter(
            #[inline(always)]
            || multiply(isa),
        )
    });
    let in_piece = RUNS_IN_PIECE * 8 * CHAINS * 4 * I::LANES;
    Ok(Peaks { bytes_per_second: reads * PIECE_BYTES as f64, multiplies_per_second: multiplies * in_piece as f64 })
}

#[inline(always)]
fn read<I: Isa>(isa: I, bytes: &[u8]) {
    let mut sum = isa.splat_int(0);
    for line in bytes.as_chunks::<64>().0 {
        isa.prefetch(line.as_ptr().wrapping_add(PREFETCH_BYTES));
        // SAFETY: no vector is longer than a line.
        sum = isa.add_ints(sum, unsafe { isa.load_ints(line.as_ptr().cast()) });
    }
    black_box(sum);
}

#[inline(always)]
fn multiply<I: Isa>(isa: I) {
    // As in a tile, pairs of chains share their activations. Loading those keeps the products from being hoisted.
    let (levels, inputs) = (black_box([isa.splat_int(1); 2]), [1; 8 * CHAINS / 2]);
    let mut totals = black_box([isa.splat_int(0); CHAINS]);
    for _ in 0..RUNS_IN_PIECE {
        let (mut runs, inputs) = (totals, black_box(&inputs));
        for chain in 0..CHAINS {
            runs[chain] = isa.begin_run(totals[chain]);
        }
        for word in 0..8 {
            for chain in 0..CHAINS {
                let four = isa.splat_int(inputs[word * CHAINS / 2 + chain / 2]);
                runs[chain] = isa.dot_nibbles(runs[chain], levels[chain % 2], four);
            }
        }
        for chain in 0..CHAINS {
            totals[chain] = isa.end_run(totals[chain], runs[chain]);
        }
    }
    black_box(totals);
}
