//! The installed wheel: its size, its import, and a batch beside the Rust API's.

use std::fs::{self, File};
use std::path::absolute;
use std::process::Command;

use anyhow::Result;

use super::compare::alternate;
use super::report::{Row, median, speed_row, spread};
use crate::shell::{Checked, command, target_folder};
use crate::test::REAL_MODEL;
use crate::wheel::{self, Environment};

const PROMPTS: usize = 64;
const NEW_TOKENS: usize = 64;
const MIN_RATIO: f64 = 0.95;
const MAX_IMPORT_MS: f64 = 50.0;
const TIME_IMPORT: &str =
    "import time; start = time.perf_counter(); import halfbyte; print(1000 * (time.perf_counter() - start))";

pub fn measure(threads: usize, rounds: usize) -> Result<Vec<Row>> {
    let home = tempfile::tempdir()?;
    let wheel = wheel::build(home.path())?;
    let environment = Environment::new("python3", home.path().join("environment"))?;
    environment.install_alone(&wheel)?;
    // Naming the wheel's package too gives the dependencies the same features, so they are not built twice.
    command("cargo", "build --locked --release --package halfbyte --package halfbyte-python --example batch").run()?;

    let prompts = home.path().join("prompts.txt");
    let prompt = |number| format!("Write story number {number}, about a lighthouse keeper and {} gulls.\n", number + 2);
    fs::write(&prompts, String::from_iter((0..PROMPTS).map(prompt)))?;
    let script = absolute("xtask/python/wheel_bench.py")?;
    let example = target_folder()?.join("release/examples/batch");
    let in_python = || {
        let mut python = environment.python("");
        python.arg(&script);
        python
    };
    let in_rust = || Command::new(&example);
    let [python, rust] = alternate([&in_python as &dyn Fn() -> Command, &in_rust], rounds, |program| {
        let numbers = [threads, NEW_TOKENS].map(|number| number.to_string());
        printed_number(program().arg(absolute(REAL_MODEL)?).args(numbers).stdin(File::open(&prompts)?))
    })?;
    let measure = format!("SmolLM2-135M, real, {PROMPTS} prompts from Python, output");
    let batch = speed_row(measure, &python, ("Rust", &rust), MIN_RATIO);

    let imports = (0..rounds).map(|_| printed_number(environment.python("-c").arg(TIME_IMPORT)));
    let imports: Vec<f64> = imports.collect::<Result<_>>()?;
    let import_ms = median(&imports);
    let cells = [
        "`import halfbyte`".into(),
        format!("{import_ms:.0} ms ({})", spread(&imports, 0)),
        format!("limit {MAX_IMPORT_MS} ms"),
        format!("{:.0}% of it", 100.0 * import_ms / MAX_IMPORT_MS),
    ];
    println!("The wheel has {:.1} MB", fs::metadata(wheel)?.len() as f64 / 1e6);
    Ok(vec![batch, Row { cells, met: import_ms < MAX_IMPORT_MS }])
}

fn printed_number(program: &mut Command) -> Result<f64> {
    Ok(program.read()?.trim().parse()?)
}
