//! How a vision tower's memory grows with an image.

use std::path::Path;

use anyhow::Result;

use super::report::Row;
use crate::shell::{Checked, command, python_tools};

/// The second has ten times the pixels. Both are whole cells of 28, so neither is resized.
const SIZES: [&str; 2] = ["448x448", "1792x1120"];
const MAX_RATIO: f64 = 10.0;

pub fn measure(binary: &Path, threads: usize) -> Result<Row> {
    let mut script = command(python_tools()?.join("python"), "xtask/python/tower_memory.py");
    let [small, large]: [f64; 2] =
        serde_json::from_str(&script.arg(binary).arg(threads.to_string()).args(SIZES).read()?)?;
    let cells = [
        "Qwen2.5-VL-3B's tower, memory for ten times the pixels".into(),
        format!("{:.0} MB at {}", large / 1e6, SIZES[1]),
        format!("{:.0} MB at {}", small / 1e6, SIZES[0]),
        format!("{:.1}×", large / small),
    ];
    Ok(Row { cells, met: large / small <= MAX_RATIO })
}
