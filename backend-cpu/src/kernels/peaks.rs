//! The processor's roofline, for benchmarks: a loop that only reads memory, and one that only multiplies bytes.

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
/// Independent accumulators, enough to hide a multiplication's latency.
const CHAINS: usize = 12;
const RUNS_IN_PIECE: usize = 1 << 12;
const TRIES: usize = 5;

/// Measures each peak as the best of several tries, on all threads.
pub fn measure<I: Isa>(isa: I, pool: &mut Pool) -> Result<Peaks> {
    // The memory is filled at random, because a host may deduplicate pages that are alike.
    let mut memory = Arena::default().allocate(READ_BYTES)?;
    let mut random = Random::new(0);
    bytemuck::cast_slice_mut::<u8, u64>(&mut memory).fill_with(|| random.bits());
    let pieces = READ_BYTES / PIECE_BYTES;
    let memory = &memory[..];
    let mut pieces_per_second = |work: &(dyn Fn(usize) + Sync)| {
        let mut best = 0.0;
        for _ in 0..TRIES {
            let start = Instant::now();
            pool.run(pieces, 1, |pieces| pieces.for_each(work));
            best = f64::max(best, pieces as f64 / start.elapsed().as_secs_f64());
        }
        best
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
    let multiplies_in_piece = RUNS_IN_PIECE * 8 * CHAINS * 4 * I::LANES;
    Ok(Peaks {
        bytes_per_second: reads * PIECE_BYTES as f64,
        multiplies_per_second: multiplies * multiplies_in_piece as f64,
    })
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
    let levels = black_box([isa.splat_int(1); 2]);
    let inputs = [1; 8 * CHAINS / 2];
    let mut acc = black_box([isa.splat_int(0); CHAINS]);
    for _ in 0..RUNS_IN_PIECE {
        let mut runs = acc;
        let inputs = black_box(&inputs);
        for chain in 0..CHAINS {
            runs[chain] = isa.begin_run(acc[chain]);
        }
        for word in 0..8 {
            for (row, runs) in runs.as_chunks_mut().0.iter_mut().enumerate() {
                *runs = isa.dot_nibbles(*runs, levels, isa.splat_int(inputs[word * CHAINS / 2 + row]));
            }
        }
        for chain in 0..CHAINS {
            acc[chain] = isa.end_run(acc[chain], runs[chain]);
        }
    }
    black_box(acc);
}
