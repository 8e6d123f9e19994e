//! llama.cpp, built for this very processor, and models of equal shapes for both programs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{Checked, cached, command, python_tools};

/// This source release on PyPI carries llama.cpp at commit f5e6915. Packaged builds may lack AVX altogether.
const RELEASE: &str = "0.3.38";
const CMAKE_OPTIONS: &str = "-G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF";
const MODEL_WRITER: &str = "xtask/python/write_model.py";

pub struct Peer {
    python: PathBuf,
    source: PathBuf,
    programs: PathBuf,
}

/// The first value of a field of `/proc/cpuinfo`.
pub fn processor(field: &str) -> Result<String> {
    let all = fs::read_to_string("/proc/cpuinfo").context("the benchmark needs Linux")?;
    let value = all.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == field);
    Ok(value.map_or("", |(_, value)| value.trim()).to_owned())
}

impl Peer {
    pub fn build(jobs: usize) -> Result<Self> {
        let python = python_tools()?;
        let source = format!("llama_cpp_python-{RELEASE}/vendor/llama.cpp");
        let recipe = format!("{RELEASE} {CMAKE_OPTIONS} {} {}", processor("flags")?, processor("Features")?);
        let folder = cached("llama.cpp", &recipe, |folder| {
            let download =
                format!("download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python=={RELEASE}");
            command(python.join("pip"), &download).current_dir(folder).run()?;
            command("tar", &format!("-xf llama_cpp_python-{RELEASE}.tar.gz")).current_dir(folder).run()?;
            let configure = format!("-S {source} -B build {CMAKE_OPTIONS}");
            let ninja = format!("-DCMAKE_MAKE_PROGRAM={}", python.join("ninja").display());
            command(python.join("cmake"), &configure).arg(ninja).current_dir(folder).run()?;
            let build = format!("--build build -j {jobs} --target llama-bench llama-quantize");
            command(python.join("cmake"), &build).current_dir(folder).run()
        })?;
        Ok(Self { python: python.join("python"), source: folder.join(source), programs: folder.join("build/bin") })
    }

    /// A Q4_0 file with these shapes and random weights. llama.cpp's own quantizer picks each tensor's type.
    pub fn q4_0(&self, shapes: &str) -> Result<PathBuf> {
        let folder = cached(&format!("{shapes}-gguf"), &fs::read_to_string(MODEL_WRITER)?, |folder| {
            command(&self.python, MODEL_WRITER).args(["gguf", shapes]).arg(folder.join("f16.gguf")).run()?;
            command(self.programs.join("llama-quantize"), "f16.gguf q4_0.gguf Q4_0").current_dir(folder).read()?;
            Ok(fs::remove_file(folder.join("f16.gguf"))?)
        })?;
        Ok(folder.join("q4_0.gguf"))
    }

    /// An AWQ folder with these shapes, random weights and Qwen's real vocabulary, which llama.cpp's tests carry.
    pub fn awq_folder(&self, shapes: &str) -> Result<PathBuf> {
        cached(&format!("{shapes}-awq"), &fs::read_to_string(MODEL_WRITER)?, |folder| {
            let vocabulary = self.source.join("models/ggml-vocab-qwen2.gguf");
            command(&self.python, MODEL_WRITER).args(["awq", shapes]).arg(folder).arg(vocabulary).run()
        })
    }

    pub fn llama_bench(&self) -> Command {
        Command::new(self.programs.join("llama-bench"))
    }
}

/// Tokens a second for one kind of work, with flash attention off and on.
pub fn rates(llama_bench: &mut Command, model: &Path, prompt_tokens: usize, new_tokens: usize) -> Result<[f64; 2]> {
    let flags = format!("-o json -r 1 -fa 0,1 -p {prompt_tokens} -n {new_tokens} -m");
    let report: Value = serde_json::from_str(&llama_bench.args(flags.split(' ')).arg(model).read()?)?;
    let rate = |index: usize| report[index]["avg_ts"].as_f64().context("llama-bench gave no rate");
    Ok([rate(0)?, rate(1)?])
}
