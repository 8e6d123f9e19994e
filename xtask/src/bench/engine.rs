//! The host's work for a decode step, on a backend that does nothing. The measurement is `core/benches/engine.rs`.

use anyhow::Result;
use serde_json::Value;

use super::report::{Row, median, number, spread};
use crate::shell::{Checked, command};

const MAX_MICROSECONDS_ALONE: f64 = 20.0;
const MAX_MICROSECONDS_PER_SEQUENCE: f64 = 3.0;

pub fn measure(rounds: usize) -> Result<Vec<Row>> {
    // Naming the binary's package too gives the dependencies the same features, so they are not built twice.
    let bench = "bench --quiet --locked --package halfbyte-core --package halfbyte-cli --bench engine";
    let run = |_| Ok(serde_json::from_str(&command("cargo", bench).read()?)?);
    let runs: Vec<Vec<Value>> = (0..rounds).map(run).collect::<Result<_>>()?;

    let rows = runs[0].iter().enumerate().map(|(index, case)| {
        let batch = number(case, "batch")?;
        let per_sequence = runs.iter().map(|run| Ok(number(&run[index], "step_us")? / batch));
        let per_sequence: Vec<f64> = per_sequence.collect::<Result<_>>()?;
        let limit = if batch == 1.0 { MAX_MICROSECONDS_ALONE } else { MAX_MICROSECONDS_PER_SEQUENCE };
        let found = median(&per_sequence);
        let cells = [
            format!("Engine, batch {batch}, {}", case["sampling"].as_str().unwrap_or_default()),
            format!("{found:.2} µs a sequence ({})", spread(&per_sequence, 2)),
            format!("limit {limit} µs"),
            format!("{:.0}% of it", 100.0 * found / limit),
        ];
        Ok(Row { cells, met: found < limit })
    });
    rows.collect()
}
