//! Mesa's Vulkan drivers and layers as a distribution builds them, with the window systems that conda-forge leaves out.

use std::env::consts::ARCH;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::json;

use crate::shell::{Checked, cached, command};

const PACKAGE: &str = "mesa-vulkan-drivers";

pub struct Mesa {
    /// The folder that has its `lib` and `share`.
    pub prefix: PathBuf,
    /// The manifest of RADV, its driver for AMD's GPUs.
    pub radv: PathBuf,
}

impl Mesa {
    /// The system's, or else Debian's.
    pub fn install() -> Result<Self> {
        let radv = PathBuf::from(format!("/usr/share/vulkan/icd.d/radeon_icd.{ARCH}.json"));
        if radv.exists() {
            return Ok(Self { prefix: "/usr".into(), radv });
        }
        let folder = cached("radv", PACKAGE, unpack)?;
        Ok(Self { prefix: folder.join("usr"), radv: folder.join("radv.json") })
    }
}

/// Debian's package is only unpacked. Installing it would give every program on the machine more Vulkan adapters.
fn unpack(folder: &Path) -> Result<()> {
    let advice = || format!("install Mesa's Vulkan drivers ({PACKAGE} on Debian), or run this once as root");
    command("apt-get", "update -qq").run().with_context(advice)?;
    command("apt-get", "download -qq").arg(PACKAGE).current_dir(folder).read()?;
    let package = fs::read_dir(folder)?.next().context("apt-get downloaded nothing")??.path();
    let libraries = command("dpkg-deb", "--field").arg(&package).arg("Depends").read()?;
    command("apt-get", "satisfy -qq --yes --no-install-recommends")
        .arg(libraries.trim())
        .read()
        .with_context(advice)?;
    command("dpkg-deb", "--extract").arg(&package).arg(folder).read()?;
    let driver = folder.join(format!("usr/lib/{ARCH}-linux-gnu/libvulkan_radeon.so"));
    let manifest = json!({ "file_format_version": "1.0.0", "ICD": { "library_path": driver, "api_version": "1.3.0" } });
    Ok(fs::write(folder.join("radv.json"), manifest.to_string())?)
}
