//! `cargo xtask counts`: what can be known of the GPU kernels' speed without a card. None of it is a timing.

mod assembler;
mod inspect;
mod library;
mod occupancy;
mod radv;
mod rdna;
mod sass;
mod shapes;
mod table;
mod targets;
mod trace;

use std::path::Path;

use anyhow::Result;

pub use targets::check;

use crate::cuda::Simulation;
use assembler::{Assembler, ptx_file};
use occupancy::{CARDS, Card};

#[derive(clap::Args)]
pub struct Counts {
    /// Inspect one module, such as gemv_int4_g128, or one PTX file [default: check every target]
    module: Option<String>,
    /// Check only the WGSL kernels' targets
    #[arg(long, conflicts_with = "module")]
    wgsl: bool,
    /// Only this kernel of the module
    kernel: Option<String>,
    /// Only this card: 80, 89 or 90
    #[arg(long, requires = "module", value_parser = Card::parse)]
    sm: Option<Card>,
    /// The launch's dynamic shared memory, for the occupancy
    #[arg(long, requires = "module", value_name = "BYTES", default_value = "0")]
    shared: u64,
    /// Print the machine code too, with the scoreboards that each instruction sets and waits for
    #[arg(long, requires = "module")]
    listing: bool,
}

impl Counts {
    pub fn run(&self, callers_folder: &Path) -> Result<()> {
        if self.wgsl {
            return targets::check_wgsl(&Simulation::build()?);
        }
        let Some(module) = &self.module else { return check(&Simulation::build()?) };
        let assembler = Assembler::install()?;
        for card in self.sm.map_or(CARDS.to_vec(), |card| vec![card]) {
            let file = if module.ends_with(".ptx") { callers_folder.join(module) } else { ptx_file(module, card)? };
            for kernel in assembler.assemble(&file, self.kernel.as_deref(), card)? {
                inspect::print_counts(&kernel, card, self.shared);
                if self.listing {
                    inspect::print_listing(&kernel.code);
                }
            }
        }
        Ok(())
    }
}
