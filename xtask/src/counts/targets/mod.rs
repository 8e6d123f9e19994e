//! The targets that CI holds, at Qwen2.5's shapes. A row with three counts has one for each of sm_80, sm_89 and sm_90,
//! unless it says otherwise. Launch sizes are those of an H100.

mod attention;
mod gemm;
mod gemv;
mod launches;
mod sample;
mod wgsl;

use std::rc::Rc;

use anyhow::{Context, Result};

use super::assembler::{Assembler, Kernel};
use super::library::Library;
use super::occupancy::{CARDS, Card};
use super::radv::Radv;
use super::sass::{MainLoop, RoundTrips};
use super::shapes::{Format, INT4, Model, QWEN_0_5B, QWEN_7B};
use super::table::{Table, Target};
use super::trace::{Launch, Run, Step};
use crate::cuda::Simulation;

const H100: Card = CARDS[2];
const H100_MULTIPROCESSORS: u64 = 132;

pub fn check(simulation: &Simulation) -> Result<()> {
    let mut lab = Lab { simulation, library: Library::new(Assembler::install()?)? };
    let small = lab.trace(Run { new_tokens: 2, ..one_token(QWEN_0_5B.cut_to(2), INT4) })?;
    // The last step has none behind it.
    let small = small.steady()?;
    let large = lab.trace(one_token(QWEN_7B.cut_to(1), INT4))?.last()?;
    // Only the second has the real vocabulary, which the two models share.
    let long = [attention::long_context(&lab, QWEN_0_5B.cut_to(1))?, attention::long_context(&lab, QWEN_7B)?];

    let mut table = Table::default();
    let decodes = [&small, &large, &long[0].decode, &long[1].decode];
    table.section("A decoded token: 0.5B, 7B, and both at 1,024 tokens", |table| {
        launches::count(&mut lab, table, decodes)
    });
    table.section("`gemv`", |table| gemv::count(&mut lab, table, &small, &large));
    table.section("`sample_token`", |table| sample::count(&mut lab, table, &long[1].decode));
    for long in &long {
        let heads = format!("heads of {}", long.decode.run.model.head_dim);
        table
            .section(&format!("`attention_decode`, {heads}"), |table| attention::decode(&mut lab, table, &long.decode));
        table.section(&format!("`attention_prefill`, {heads}"), |table| {
            attention::prefill(&mut lab, table, &long.prefill)
        });
    }
    gemm::count(&mut lab, &mut table);
    wgsl::count(&Radv::install(&simulation.binary)?, &mut table);
    table.finish()
}

/// Only WGSL's targets.
pub fn check_wgsl(simulation: &Simulation) -> Result<()> {
    let mut table = Table::default();
    wgsl::count(&Radv::install(&simulation.binary)?, &mut table);
    table.finish()
}

/// A prompt of one token is a step like any decoded token's, and the cheapest run that has one.
fn one_token(model: Model, format: Format) -> Run {
    Run { model, format, multiprocessors: H100_MULTIPROCESSORS, batch: 1, prompt_tokens: 1, new_tokens: 0 }
}

/// Where the counts come from.
struct Lab<'a> {
    simulation: &'a Simulation,
    library: Library,
}

/// The steps of a run, in order.
struct Trace {
    run: Run,
    steps: Vec<Step>,
}

/// One step of a run.
struct Traced {
    run: Run,
    step: Step,
}

impl Trace {
    /// Takes the last step that is left.
    fn pop(&mut self) -> Result<Traced> {
        Ok(Traced { run: self.run, step: self.steps.pop().context("the run has too few steps")? })
    }

    fn last(mut self) -> Result<Traced> {
        self.pop()
    }

    fn steady(mut self) -> Result<Traced> {
        self.pop()?;
        self.pop()
    }
}

/// A kernel with a main loop, on one card.
struct Looped {
    kernel: Rc<Kernel>,
    main: MainLoop,
}

impl Looped {
    fn round_trips(&self) -> RoundTrips<'_> {
        RoundTrips(&self.kernel.code)
    }
}

impl Lab<'_> {
    fn trace(&self, run: Run) -> Result<Trace> {
        Ok(Trace { run, steps: run.steps(self.simulation)? })
    }

    fn looped(&mut self, launch: &Launch, card: Card) -> Result<Looped> {
        let kernel = self.library.kernel(launch, card)?;
        let main = MainLoop::all(&kernel.code).into_iter().next();
        Ok(Looped { main: main.with_context(|| format!("{} has no loop with an mma", launch.kernel))?, kernel })
    }

    fn looped_on_each_card(&mut self, launch: &Launch) -> Result<Vec<Looped>> {
        CARDS.into_iter().map(|card| self.looped(launch, card)).collect()
    }

    /// Shows the registers, and the warps that an SM has room for with the launch's shared memory.
    fn show_occupancy(&mut self, table: &mut Table, launch: &Launch) -> Result<()> {
        let blocks = CARDS.into_iter().map(|card| self.library.block(launch, card)).collect::<Result<Vec<_>>>()?;
        let warps = CARDS.iter().zip(&blocks).map(|(card, &block)| card.blocks_per_sm(block) * block.warps());
        table.row("Registers", blocks.iter().map(|block| block.registers as f64), Target::None);
        table.row("Warps that an SM has room for", warps.map(|warps| warps as f64), Target::None);
        Ok(())
    }
}
