//! Runs a grid: blocks one after another, and the warps of a block in turns, both in random order.

mod access;
mod collective;
mod warp;

use crate::counters::{Counters, Tally};
use crate::device::{Device, Launch};
use crate::error::{Error, Fault, Result};
use crate::global::Memory;
use crate::lanes::{ALL, Value, each};
use crate::program::{Kernel, Operation, Preset};
use crate::random::Random;
use crate::shared::Shared;
use warp::{Pause, Warp};

/// The most loop iterations in one turn. Turns let a warp wait for another in a loop.
const LONGEST_TURN: usize = 64;

/// What the warps of a block have in common.
struct Block<'a> {
    kernel: &'a Kernel,
    launch: &'a Launch,
    memory: &'a mut Memory,
    shared: Shared,
    tally: Tally,
    position: [u32; 3],
    instructions_left: i64,
}

pub fn grid(device: &mut Device, kernel: &Kernel, launch: &Launch) -> Result<Counters> {
    let threads = launch.block.iter().product::<u32>() as usize;
    let mut warps: Vec<Warp> = (0..threads.div_ceil(32)).map(|index| Warp::new(index, kernel.rows)).collect();
    let mut block = Block {
        kernel,
        launch,
        memory: &mut device.memory,
        shared: Shared::new(kernel.static_shared + launch.shared, warps.len()),
        tally: Tally::new(kernel, device.count),
        position: [0; 3],
        instructions_left: 0,
    };
    warps.iter_mut().for_each(|warp| block.fill_presets(warp, |_| true));
    for index in device.random.permutation(launch.grid.iter().map(|&size| size as usize).product()) {
        block.position = coordinates(index, launch.grid);
        block.instructions_left = device.instruction_limit.try_into().unwrap_or(i64::MAX);
        block.shared.start_block();
        for warp in &mut warps {
            warp.start(ALL >> (32 * warp.index + 32).saturating_sub(threads));
            block.fill_presets(warp, |preset| matches!(preset, Preset::Block(_)));
        }
        block.run(&mut warps, &mut device.random)?;
    }
    Ok(block.tally.finish(kernel))
}

fn coordinates(index: usize, sizes: [u32; 3]) -> [u32; 3] {
    let [x, y, _] = sizes.map(|size| size as usize);
    [index % x, index / x % y, index / x / y].map(|coordinate| coordinate as u32)
}

impl Block<'_> {
    fn fill_presets(&self, warp: &mut Warp, wanted: impl Fn(Preset) -> bool) {
        for &(row, preset) in self.kernel.presets.iter().filter(|entry| wanted(entry.1)) {
            let values = each(|lane| match preset {
                Preset::Literal(bits) => bits,
                Preset::DynamicShared => self.kernel.static_shared as u64,
                Preset::Thread(axis) => coordinates(32 * warp.index + lane, self.launch.block)[axis].into(),
                Preset::BlockSize(axis) => self.launch.block[axis].into(),
                Preset::Block(axis) => self.position[axis].into(),
                Preset::GridSize(axis) => self.launch.grid[axis].into(),
                Preset::Lane => lane as u64,
                Preset::LowerLanes => (1 << lane) - 1,
                Preset::Warp => warp.index as u64,
            });
            u64::write(&mut warp.rows, row, values, ALL);
        }
    }

    fn run(&mut self, warps: &mut [Warp], random: &mut Random) -> Result<()> {
        let mut ready = Vec::new();
        loop {
            ready.extend(0..warps.len());
            let mut waiting = None;
            while !ready.is_empty() {
                let turn = random.below(ready.len());
                let warp = &mut warps[ready[turn]];
                match warp.run(self, 1 + random.below(LONGEST_TURN)).map_err(|error| self.blame(warp, error))? {
                    Pause::TurnOver => continue,
                    Pause::Barrier => waiting = Some(warp.index),
                    Pause::Exited => {}
                }
                ready.swap_remove(turn);
            }
            let Some(waiting) = waiting else { return Ok(()) };
            self.release(warps, waiting)?;
        }
    }

    /// Hardware releases a barrier that exited threads never reach, but CUDA C++ leaves that undefined.
    fn release(&mut self, warps: &mut [Warp], waiting: usize) -> Result<()> {
        let pc = warps[waiting].pc;
        if let Some(other) = warps.iter().find(|warp| warp.live != warp.launched || warp.pc != pc) {
            let reason = match other.launched & !other.live {
                0 => format!("waits at line {} instead", self.kernel.instructions[other.pc].line),
                exited => format!("has exited (lanes {exited:#x})"),
            };
            let error = Error::new(Fault::Divergence, format!("divergent barrier: warp {} {reason}", other.index));
            return Err(self.blame(&warps[waiting], error));
        }
        if let Operation::Barrier(Some(reduction)) = &self.kernel.instructions[pc].operation {
            let yes = warps.iter().map(|warp| (warp.holds(reduction.of) & warp.live).count_ones()).sum();
            let result = (reduction.result)(yes, self.launch.block.iter().product());
            warps.iter_mut().for_each(|warp| warp.rows[reduction.to] = [result; 32]);
        }
        warps.iter_mut().for_each(|warp| warp.pc += 1);
        self.shared.sync_block();
        Ok(())
    }

    fn blame(&self, warp: &Warp, error: Error) -> Error {
        let lane = warp.culprit.unwrap_or(warp.active.trailing_zeros() as usize % 32);
        let thread = coordinates(32 * warp.index + lane, self.launch.block);
        let line = self.kernel.instructions[warp.pc].line;
        error.at(format_args!("{}, PTX line {line}, block {:?}, thread {thread:?}", self.kernel.name, self.position))
    }
}
