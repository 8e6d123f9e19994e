//! Runs `tests/clients`, in a Python environment of its own: the clients' needs are many, and change often.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::shell::{Checked, cached, command};

const REQUIREMENTS: &str = "tests/clients/requirements.txt";
/// Releases from 0.18 on have no `APIClient`.
const LMDEPLOY: &str = "lmdeploy==0.10.2";
/// It installs in seconds what takes pip minutes.
const UV: &str = "uv==0.14.0";

/// The environment's folder.
pub struct Clients(PathBuf);

impl Clients {
    pub fn install() -> Result<Self> {
        let recipe = fs::read_to_string(REQUIREMENTS)? + LMDEPLOY;
        let folder = cached("clients", &recipe, |folder| {
            command("python3", "-m venv").arg(folder).run()?;
            command(folder.join("bin/pip"), "install --quiet --disable-pip-version-check").arg(UV).run()?;
            // The list is complete, and leaves out the gigabytes that lmdeploy's engines need.
            let install =
                format!("pip install --quiet --no-cache --system-certs --no-deps {LMDEPLOY} -r {REQUIREMENTS}");
            command(folder.join("bin/uv"), &install).arg("--python").arg(folder).run()
        })?;
        Ok(Self(folder))
    }

    /// Runs the tests whose marks fit pytest's expression `marks`, against `binary`.
    pub fn test(&self, binary: &Path, marks: &str) -> Result<()> {
        command(self.0.join("bin/pytest"), "tests/clients -m").arg(marks).env("HALFBYTE_BINARY", binary).run()
    }
}
