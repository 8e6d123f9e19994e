//! Python environments with transformers, for peers and for reading what we write.

use std::path::PathBuf;

use anyhow::Result;

use crate::shell::{Checked, cached, command, install_conda};

/// PyPI's torch would bring gigabytes of CUDA.
const TORCH: &str = "python=3.11 pip pytorch-cpu=2.13.0 torchvision=0.28.0=cpu*";
/// llama.cpp's converter imports the second.
const TRANSFORMERS: &str = "transformers==5.27.1 sentencepiece==0.2.3";

/// A Python with transformers.
pub fn python() -> Result<PathBuf> {
    let folder = cached("transformers", &format!("{TORCH} {TRANSFORMERS}"), |folder| {
        install_conda(TORCH, &folder.join("prefix"))?;
        command(folder.join("prefix/bin/pip"), &format!("install --quiet {TRANSFORMERS}")).run()
    })?;
    Ok(folder.join("prefix/bin/python"))
}

/// The same with more `packages`, in an environment of their own.
pub fn python_with(name: &str, packages: &str) -> Result<PathBuf> {
    let base = python()?;
    let folder = cached(name, &format!("{TORCH} {TRANSFORMERS} {packages}"), |folder| {
        command(base, "-m venv --system-site-packages").arg(folder).run()?;
        command(folder.join("bin/pip"), &format!("install --quiet {TRANSFORMERS} {packages}")).run()
    })?;
    Ok(folder.join("bin/python"))
}
