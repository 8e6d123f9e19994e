//! Mesa's RADV, whose compiler prints a kernel's RDNA2 code with no GPU present.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use halfbyte_shaders::wgsl::Shader;
use serde_json::json;

use super::rdna::Kernel;
use crate::shell::{Checked, cached, command};

const PACKAGE: &str = "mesa-vulkan-drivers";

pub struct Radv {
    /// The `halfbyte-radv` program.
    program: PathBuf,
    manifest: PathBuf,
}

impl Radv {
    /// `binary` is any of the workspace's built programs.
    pub fn install(binary: &Path) -> Result<Self> {
        let arch = std::env::consts::ARCH;
        let of_system = PathBuf::from(format!("/usr/share/vulkan/icd.d/radeon_icd.{arch}.json"));
        let manifest = if of_system.exists() { of_system } else { cached("radv", PACKAGE, unpack)?.join("radv.json") };
        Ok(Self { program: binary.with_file_name("halfbyte-radv"), manifest })
    }

    pub fn compile(&self, shader: &Shader, entry: &str) -> Result<Kernel> {
        let source = tempfile::NamedTempFile::new()?;
        fs::write(&source, shader.source())?;
        let output = command(&self.program, entry)
            .env("VK_DRIVER_FILES", &self.manifest)
            .env("RADV_FORCE_FAMILY", "navi21")
            .env("RADV_DEBUG", "shaders,shaderstats,nocache")
            .stdin(File::open(&source)?)
            .output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "RADV did not compile {entry}: {log}");
        Kernel::parse(&log)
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
    let driver = folder.join(format!("usr/lib/{}-linux-gnu/libvulkan_radeon.so", std::env::consts::ARCH));
    let manifest = json!({ "file_format_version": "1.0.0", "ICD": { "library_path": driver, "api_version": "1.3.0" } });
    Ok(fs::write(folder.join("radv.json"), manifest.to_string())?)
}
