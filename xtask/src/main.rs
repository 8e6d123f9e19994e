//! The project's chores. Each installs what it needs, outside the repository's tracked files.

mod bench;
mod shell;
mod test;

use clap::Parser;

/// The project's chores.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every linter and every test
    Test,
    /// Measure speed and memory beside llama.cpp; fails if a target is missed
    Bench(bench::Bench),
}

fn main() -> anyhow::Result<()> {
    let task = Task::parse();
    std::env::set_current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))?;
    match task {
        Task::Test => test::run_all(),
        Task::Bench(bench) => bench.run(),
    }
}
