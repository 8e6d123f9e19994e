//! `cargo xtask gpu-check`: the folder that checks and times a real card, and its rehearsal without one.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::cuda::Simulation;
use crate::lavapipe;
use crate::shell::{Checked, build_release, command, conda};

const MAX_BYTES: u64 = 40_000_000;
/// The checkpoints that there is no room for. The script asks the first two nothing, and the others ask nothing of a
/// kernel that those which remain do not.
const LEFT_OUT: &str = "qwen2-agent qwen3-embedding internlm2-awq internvl3 internvl3-hf qwen1-bf16 qwen2-bin \
                        qwen2-gptq-int4 qwen2-gptq-int8 qwen2-vl qwen2-yarn-f32";

/// Gathers all that a first run on a real card needs, for a machine with no network and no Rust.
pub fn build() -> Result<()> {
    let folder = gather(&build_release("halfbyte-cli")?.join("halfbyte"))?;
    let bytes: u64 = command("du", "-sb").arg(&folder).read()?.split_whitespace().next().unwrap_or_default().parse()?;
    ensure!(bytes <= MAX_BYTES, "{} has {bytes} bytes, over the limit of {MAX_BYTES}", folder.display());
    println!(
        "{} ({} MB) is ready. Copy it to the card's machine and run `python3 gpu_check.py`.",
        folder.display(),
        bytes / 1_000_000
    );
    Ok(())
}

/// Runs the same folder, with the tests' binary, on a simulated card that has dependent launch.
pub fn rehearse() -> Result<()> {
    let python = conda("pytorch", "pytorch-cpu=2.9.1 nomkl")?.join("bin/python");
    let simulation = Simulation::build()?;
    let folder = gather(&simulation.binary)?;
    let mut script = command(python, "gpu_check.py --simulated");
    for (name, mut value) in lavapipe::environment()? {
        if name == "LD_LIBRARY_PATH" {
            value = std::env::join_paths([simulation.drivers.as_os_str(), &value])?;
        }
        script.env(name, value);
    }
    script.env("HALFBYTE_SIM_SM", "90").current_dir(&folder).run()?;
    println!("The report is {}.", folder.join("report.md").display());
    Ok(())
}

/// Makes the folder, beside the binary.
fn gather(binary: &Path) -> Result<PathBuf> {
    let folder = binary.with_file_name("gpu-check");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    command("strip", "-o").arg(folder.join("halfbyte")).arg(binary).run()?;
    command("cp", "-r tests/checkpoints xtask/python/gpu_check.py xtask/python/card").arg(&folder).run()?;
    for name in LEFT_OUT.split_whitespace() {
        fs::remove_dir_all(folder.join("checkpoints").join(name))?;
    }
    // The binary and the checkpoints fit under `MAX_BYTES` only when packed. The script unpacks them.
    command("tar", "--create --xz --remove-files --file payload.tar.xz halfbyte checkpoints")
        .current_dir(&folder)
        .run()?;
    Ok(folder)
}
