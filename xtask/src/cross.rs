//! What an x86-64 Linux machine can prove about other systems: `cargo xtask arm` and `cargo xtask cross-check`.

use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::{Checked, add_target, command};

const ARM_LINUX: &str = "aarch64-unknown-linux-gnu";
const OTHER_SYSTEMS: [&str; 2] = ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"];
const ARM_LINKER: &str = "aarch64-linux-gnu-gcc";
const ARM_PACKAGES: &str = "qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross";

/// Runs the CPU backend's tests on emulated processors with and without dot products.
pub fn test_arm() -> Result<()> {
    for program in ["qemu-aarch64", ARM_LINKER] {
        let advice = || format!("{program} is needed; on Debian or Ubuntu, run `apt-get install {ARM_PACKAGES}`");
        command(program, "--version").read().with_context(advice)?;
    }
    for (processor, kernels, tests) in
        [("neoverse-n1", "neon", "--lib --test choice"), ("cortex-a72", "portable", "--test choice")]
    {
        cargo(&format!("test --package halfbyte-cpu {tests}"), ARM_LINUX)?
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", ARM_LINKER)
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_RUNNER", "qemu-aarch64 -L /usr/aarch64-linux-gnu")
            .env("QEMU_CPU", processor)
            .env("HALFBYTE_EXPECTED_KERNELS", kernels)
            .run()?;
    }
    Ok(())
}

/// Type-checks and lints the whole binary and the wheel's library for macOS and Windows.
pub fn check_other_systems() -> Result<()> {
    let ring = ring_library()?;
    for target in OTHER_SYSTEMS {
        // Nothing is linked, so overriding ring's build script spares a C compiler and an SDK for each system.
        cargo("clippy --package halfbyte-cli --package halfbyte-python", target)?
            .arg(format!("--config=target.{target}.{ring}.rustc-link-lib=[]"))
            .args(["--", "--deny", "warnings"])
            .run()?;
    }
    Ok(())
}

/// The name under which ring links its C code, which changes with its version.
fn ring_library() -> Result<String> {
    let metadata: serde_json::Value =
        serde_json::from_str(&command("cargo", "metadata --locked --format-version 1").read()?)?;
    let ring = metadata["packages"].as_array().into_iter().flatten().find(|package| package["name"] == "ring");
    Ok(ring.and_then(|ring| ring["links"].as_str()).context("ring is no longer a dependency")?.to_owned())
}

/// A cargo command for `target`, whose standard library is installed if need be.
fn cargo(words: &str, target: &str) -> Result<Command> {
    add_target(target)?;
    Ok(command("cargo", &format!("{words} --locked --target {target}")))
}
