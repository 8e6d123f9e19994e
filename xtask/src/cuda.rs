//! Chores for the CUDA backend: its PTX, its simulator, and the folder to take to a real card.

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode};

use anyhow::{Result, ensure};

use crate::shell::{Checked, build_release, command, python_tools, target_folder};

const MAX_GPU_CHECK_BYTES: u64 = 40_000_000;

/// `mode` is `write` or `check`.
pub fn ptx(mode: &str) -> Result<()> {
    command(python_tools()?.join("python"), "xtask/python/ptx.py").arg(mode).run()
}

/// The binary, and a folder where the stand-in driver goes by the real one's name.
pub struct Simulation {
    pub binary: PathBuf,
    pub drivers: PathBuf,
}

impl Simulation {
    /// Builds all that the tests do, so that both share one build.
    pub fn build() -> Result<Self> {
        command("cargo", "build --locked --workspace --all-targets").run()?;
        let built = target_folder()?.join("debug");
        let library = built.join("libhalfbyte_stand_in_driver.so");
        let drivers = built.join("stand-in-driver");
        fs::create_dir_all(&drivers)?;
        // By way of a rename, so that a process which has the old one loaded is not disturbed.
        fs::copy(library, drivers.join("new"))?;
        fs::rename(drivers.join("new"), drivers.join("libcuda.so"))?;
        // One file, so that both names load one library, with one set of devices.
        command("ln", "-sf libcuda.so").arg(drivers.join("libnccl.so.2")).read()?;
        Ok(Self { binary: built.join("halfbyte"), drivers })
    }

    /// Runs `tests/cuda`, with any more arguments for the test harness.
    pub fn tests(&self, arguments: &str) -> Command {
        let mut tests = command("cargo", &format!("test --locked --workspace --test cuda -- {arguments}"));
        tests.env("LD_LIBRARY_PATH", &self.drivers);
        tests
    }

    /// Runs the binary in `folder`, and passes on its exit code.
    pub fn run(&self, folder: &Path, arguments: &[OsString]) -> Result<ExitCode> {
        let status = Command::new(&self.binary)
            .args(arguments)
            .current_dir(folder)
            .env("LD_LIBRARY_PATH", &self.drivers)
            .status()?;
        Ok(status.code().map_or(ExitCode::FAILURE, |code| ExitCode::from(code as u8)))
    }
}

/// Gathers all that a first run on a real card needs, for a machine with no network and no Rust.
pub fn gpu_check() -> Result<()> {
    let release = build_release("halfbyte-cli")?;
    let folder = release.with_file_name("gpu-check");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    command("strip", "-o").arg(folder.join("halfbyte")).arg(release.join("halfbyte")).run()?;
    command("cp", "-r tests/checkpoints xtask/python/gpu_check.py").arg(&folder).run()?;
    let bytes: u64 = command("du", "-sb").arg(&folder).read()?.split_whitespace().next().unwrap_or_default().parse()?;
    ensure!(
        bytes <= MAX_GPU_CHECK_BYTES,
        "{} has {bytes} bytes, over the limit of {MAX_GPU_CHECK_BYTES}",
        folder.display()
    );
    println!(
        "{} ({} MB) is ready. Copy it to the card's machine and run `python3 gpu_check.py`.",
        folder.display(),
        bytes / 1_000_000
    );
    Ok(())
}
