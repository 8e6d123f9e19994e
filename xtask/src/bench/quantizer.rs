//! `halfbyte quantize`: its quality beside AutoAWQ's and through upstream's readers, and its memory at large shapes.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;

use super::report::Row;
use crate::shell::{Checked, cached, command, python_tools};

const UPSTREAM: &str = "torch==2.6.0 transformers==4.51.3 accelerate==1.16.0 datasets==5.0.1 compressed-tensors==0.9.4";
/// AutoAWQ asks for versions of the other packages that it does not need here.
const AUTOAWQ: &str = "--no-deps autoawq==0.2.9";

pub fn quality(binary: &Path) -> Result<Vec<Row>> {
    let upstream = cached("upstream", &format!("{UPSTREAM} {AUTOAWQ}"), |folder| {
        command("python3", "-m venv").arg(folder).run()?;
        for packages in [UPSTREAM, AUTOAWQ] {
            command(folder.join("bin/pip"), &format!("install --quiet {packages}")).run()?;
        }
        Ok(())
    })?;
    rows(script("quality", binary)?.arg(upstream.join("bin/python")))
}

pub fn memory(binary: &Path) -> Result<Vec<Row>> {
    rows(&mut script("memory", binary)?)
}

fn script(part: &str, binary: &Path) -> Result<Command> {
    let mut script = command(python_tools()?.join("python"), &format!("xtask/python/quantizer_bench.py {part}"));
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
