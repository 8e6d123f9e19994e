//! The project's chores. Each installs what it needs, outside the repository's tracked files.

mod bench;
mod browsers;
mod clients;
mod counts;
mod cross;
mod cuda;
mod dist;
mod fuzz;
mod gpu_check;
mod install;
mod lavapipe;
mod listening;
mod lm_eval;
mod mesa;
mod old_system;
mod package;
mod shell;
mod test;
mod web;
mod wheel;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

/// The project's chores.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every linter and every test
    Test {
        /// Run only rustfmt, clippy and the plain Rust tests, which need no GPU, browser, Python or download
        #[arg(long)]
        quick: bool,
    },
    /// Measure speed and memory beside peers; fails if a target is missed
    Bench(bench::Bench),
    /// Fuzz the parsers of weight and tokenizer files; fails on a panic, a hang or a large allocation
    Fuzz(fuzz::Fuzz),
    /// Compile shaders/cuda to shaders/ptx, and assemble what changed for every card
    Ptx,
    /// Count what a card would run, from machine code and the simulator; fails if a target is missed
    Counts(counts::Counts),
    /// Run the binary with the CUDA simulator as its driver
    Simulate {
        /// The binary's arguments
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// Build the folder that checks and times a real GPU
    GpuCheck {
        /// Rehearse it here instead, at toy shapes, on the simulator, lavapipe and PyTorch for the CPU
        #[arg(long)]
        simulate: bool,
    },
    /// Score the real SmolLM2 in every WebGPU variant on lavapipe, beside the reference
    WebgpuVariants,
    /// Score a small task with lm-eval through the server, and compare with `halfbyte eval`
    LmEval,
    /// Build the npm package in web/dist, the demo site in web/site, and the server's page
    Web,
    /// Test the Arm kernels under qemu
    Arm,
    /// Type-check and lint the binary for macOS and Windows
    CrossCheck,
    /// Build the Python wheel, install it outside the checkout, and test it there
    Wheel,
    /// Build the Linux archive, the Python wheel and the npm tarball in target/dist
    Dist,
    /// Install from that archive and from git, outside the checkout, then run and serve a model
    InstallCheck,
    /// Build the demo site and serve it on this machine
    Demo {
        #[arg(long, default_value = "8080")]
        port: u16,
    },
}

fn main() -> anyhow::Result<ExitCode> {
    let task = Task::parse();
    let callers_folder = std::env::current_dir()?;
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    match task {
        Task::Test { quick: true } => test::run_quick()?,
        Task::Test { quick: false } => test::run_all()?,
        Task::Bench(bench) => bench.run()?,
        Task::Fuzz(fuzz) => fuzz.run()?,
        Task::Ptx => cuda::ptx("write")?,
        Task::Counts(counts) => counts.run(&callers_folder)?,
        Task::Simulate { arguments } => return cuda::Simulation::build()?.run(&callers_folder, &arguments),
        Task::GpuCheck { simulate: false } => gpu_check::build()?,
        Task::GpuCheck { simulate: true } => gpu_check::rehearse()?,
        Task::WebgpuVariants => test::run_webgpu_variants()?,
        Task::LmEval => lm_eval::check()?,
        Task::Web => web::build_all()?,
        Task::Arm => cross::test_arm()?,
        Task::CrossCheck => cross::check_other_systems()?,
        Task::Wheel => wheel::test(test::has_real_models())?,
        Task::Dist => dist::build()?,
        Task::InstallCheck => install::check()?,
        Task::Demo { port } => web::demo(port)?,
    }
    Ok(ExitCode::SUCCESS)
}
