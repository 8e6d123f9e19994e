//! `halfbyte quantize`: its quality beside AutoAWQ's and as transformers reads it, its speed beside the release's,
//! and its memory at large shapes.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;

use super::report::Row;
use super::{release, upstream};
use crate::shell::{Checked, command, python_tools};

/// What transformers needs to load AWQ and compressed-tensors.
const READERS: &str = "gptqmodel==7.6.0 compressed-tensors==0.21.0 accelerate==1.16.0 torch==2.13.0";

pub fn quality(binary: &Path) -> Result<Vec<Row>> {
    rows(script("quantizer_quality.py", binary)?.arg(upstream::python_with("readers", READERS)?))
}

pub fn speed(binary: &Path) -> Result<Vec<Row>> {
    rows(script("quantizer_costs.py speed", binary)?.arg(release::binary()?))
}

pub fn memory(binary: &Path) -> Result<Vec<Row>> {
    rows(&mut script("quantizer_costs.py memory", binary)?)
}

fn script(words: &str, binary: &Path) -> Result<Command> {
    let mut script = command(python_tools()?.join("python"), &format!("xtask/python/{words}"));
    script.arg(binary).arg("../shared").stderr(Stdio::inherit());
    Ok(script)
}

fn rows(script: &mut Command) -> Result<Vec<Row>> {
    let row = |line| {
        let mut row: serde_json::Value = serde_json::from_str(line)?;
        Ok(Row { cells: serde_json::from_value(row["cells"].take())?, met: row["met"] == true })
    };
    script.read()?.lines().map(row).collect()
}
