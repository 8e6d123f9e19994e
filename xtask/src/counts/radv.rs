//! Mesa's RADV, whose compiler prints a kernel's RDNA2 code with no GPU present.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use halfbyte_shaders::wgsl::Shader;

use super::rdna::Kernel;
use crate::mesa::Mesa;
use crate::shell::command;

pub struct Radv {
    /// The `halfbyte-radv` program.
    program: PathBuf,
    manifest: PathBuf,
}

impl Radv {
    /// `binary` is any of the workspace's built programs.
    pub fn install(binary: &Path) -> Result<Self> {
        Ok(Self { program: binary.with_file_name("halfbyte-radv"), manifest: Mesa::install()?.radv })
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
