//! ONNX Runtime GenAI from PyPI, with int4 models from its own builder.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use super::upstream;
use crate::shell::{Checked, cached, command};

pub const NAME: &str = "ONNX Runtime";
const PACKAGES: &str = "onnxruntime-genai==0.18.0 onnxruntime==1.32.0 onnx==1.24.0 onnx-ir==1.2.0";
/// Activations in int8, and logits for a prompt's last token alone, as ours are.
const OPTIONS: &str = "--precision int4 --execution_provider cpu --extra_options accuracy_level=4 prune_lm_head=true";

pub struct Onnx {
    python: PathBuf,
    model: PathBuf,
    threads: usize,
}

impl Onnx {
    /// Quantizes the `dense` folder, head included, in groups of this size.
    pub fn build(name: &str, dense: &Path, group: usize, threads: usize) -> Result<Self> {
        let python = upstream::python_with("onnxruntime", PACKAGES)?;
        let words = format!("-m onnxruntime_genai.models.builder {OPTIONS} block_size={group}");
        let model = cached(&format!("{name}-onnx"), &format!("{PACKAGES} {words} {}", dense.display()), |folder| {
            // The runtime would load the system's libstdc++ first, which may be too old for torch.
            let libraries = upstream::python()?.with_file_name("../lib");
            command(&python, &words)
                .env("LD_LIBRARY_PATH", libraries)
                .args(["--output", "."])
                .arg("--input")
                .arg(dense)
                .current_dir(folder)
                .read()
                .map(drop)
        })?;
        Ok(Self { python, model, threads })
    }

    /// Tokens a second for the `work` that `onnx_bench.py` describes.
    pub fn rate(&self, work: &Value) -> Result<f64> {
        let mut script = command(&self.python, "xtask/python/onnx_bench.py");
        script.arg(&self.model).args([self.threads.to_string(), work.to_string()]);
        script.read()?.trim().parse().context("onnx_bench.py gave no rate")
    }
}
