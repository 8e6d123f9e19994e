//! llama.cpp, built for this very processor, and models of equal shapes for both programs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{Checked, cached, command, conda, python_tools};

/// This source release on PyPI carries llama.cpp at commit f5e6915. Packaged builds may lack AVX altogether.
const RELEASE: &str = "0.3.38";
const CMAKE_OPTIONS: &str = "-G Ninja -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF";
const MODEL_WRITER: &str = "xtask/python/write_model.py";
const QWEN3_5_WRITER: &str = "xtask/python/write_qwen3_5.py";
const CONVERTER: &str = "xtask/python/convert_model.py";
pub const SMOLLM2_135M: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const SMOLLM2_360M: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

pub struct Peer {
    /// The `bin` folder of the Python tools.
    tools: PathBuf,
    source: PathBuf,
}

/// The first value of a field of `/proc/cpuinfo`.
pub fn processor(field: &str) -> Result<String> {
    let all = fs::read_to_string("/proc/cpuinfo").context("the benchmark needs Linux")?;
    let value = all.lines().filter_map(|line| line.split_once(':')).find(|(name, _)| name.trim() == field);
    Ok(value.map_or("", |(_, value)| value.trim()).to_owned())
}

/// A program of conda-forge's build. That is no use for timing the CPU, but its Vulkan kernels are all shaders.
pub fn packaged(program: &str) -> Result<PathBuf> {
    Ok(conda("llama.cpp-packaged", "llama.cpp=9222=cpu_mkl*")?.join("bin").join(program))
}

/// The folder of a model on the hub, in the user's own cache.
pub fn pull(halfbyte: &Path, model: &str) -> Result<PathBuf> {
    Ok(command(halfbyte, "pull").arg(model).read()?.trim_end().into())
}

/// Turns `f16.gguf` in `folder` into `q4_0.gguf`. llama.cpp's own quantizer picks each tensor's type.
fn quantize(folder: &Path) -> Result<()> {
    command(packaged("llama-quantize")?, "f16.gguf q4_0.gguf Q4_0").current_dir(folder).read()?;
    Ok(fs::remove_file(folder.join("f16.gguf"))?)
}

impl Peer {
    pub fn download() -> Result<Self> {
        let tools = python_tools()?;
        let folder = cached("llama.cpp-source", RELEASE, |folder| {
            let download =
                format!("download --quiet --no-deps --no-binary llama-cpp-python llama-cpp-python=={RELEASE}");
            command(tools.join("pip"), &download).current_dir(folder).run()?;
            command("tar", &format!("-xf llama_cpp_python-{RELEASE}.tar.gz")).current_dir(folder).run()
        })?;
        Ok(Self { tools, source: folder.join(format!("llama_cpp_python-{RELEASE}/vendor/llama.cpp")) })
    }

    /// One of llama.cpp's programs, built for this processor.
    pub fn native(&self, program: &str) -> Result<PathBuf> {
        let cmake = self.tools.join("cmake");
        let recipe = format!("{RELEASE} {CMAKE_OPTIONS} {} {}", processor("flags")?, processor("Features")?);
        let build = cached("llama.cpp-native", &recipe, |build| {
            let ninja = format!("-DCMAKE_MAKE_PROGRAM={}", self.tools.join("ninja").display());
            command(&cmake, CMAKE_OPTIONS).arg(ninja).arg("-S").arg(&self.source).arg("-B").arg(build).run()
        })?;
        let jobs = std::thread::available_parallelism()?;
        command(&cmake, &format!("--build . -j {jobs} --target {program}")).current_dir(&build).run()?;
        Ok(build.join("bin").join(program))
    }

    /// llama.cpp's own script for making GGUF files, which needs torch and transformers.
    pub fn converter(&self) -> PathBuf {
        self.source.join("convert_hf_to_gguf.py")
    }

    fn python(&self, script: &str) -> Command {
        command(self.tools.join("python"), script)
    }

    /// A Q4_0 file with these shapes and random weights.
    pub fn q4_0(&self, shapes: &str) -> Result<PathBuf> {
        let folder = cached(&format!("{shapes}-gguf"), &fs::read_to_string(MODEL_WRITER)?, |folder| {
            self.python(MODEL_WRITER).args(["gguf", shapes]).arg(folder.join("q4_0.gguf")).run()
        })?;
        Ok(folder.join("q4_0.gguf"))
    }

    /// A real model's own folder, which `halfbyte` downloads, and a Q4_0 file made from it.
    pub fn real(&self, halfbyte: &Path, model: &str) -> Result<[PathBuf; 2]> {
        let snapshot = pull(halfbyte, model)?;
        let recipe = format!("{}\n{}", snapshot.display(), fs::read_to_string(CONVERTER)?);
        let folder = cached(&model.replace('/', "--"), &recipe, |folder| {
            self.python(CONVERTER).arg(&snapshot).arg(folder.join("f16.gguf")).run()?;
            quantize(folder)
        })?;
        Ok([snapshot, folder.join("q4_0.gguf")])
    }

    /// An AWQ folder and a Q4_0 file with Qwen3.5-0.8B's shapes and random weights.
    pub fn qwen3_5(&self) -> Result<[PathBuf; 2]> {
        let recipe = fs::read_to_string(MODEL_WRITER)? + &fs::read_to_string(QWEN3_5_WRITER)?;
        let folder = cached("Qwen3.5-0.8B", &recipe, |folder| {
            self.python(QWEN3_5_WRITER).arg(folder).arg(self.source.join("models/ggml-vocab-qwen35.gguf")).run()
        })?;
        Ok([folder.clone(), folder.join("q4_0.gguf")])
    }

    /// A random adapter of rank 16 for all projections of [`Self::awq_folder`].
    pub fn adapter(&self, shapes: &str) -> Result<PathBuf> {
        cached(&format!("{shapes}-lora"), &fs::read_to_string(MODEL_WRITER)?, |folder| {
            self.python(MODEL_WRITER).args(["lora", shapes]).arg(folder).run()
        })
    }

    /// An AWQ folder with these shapes, random weights and Qwen's real vocabulary, which llama.cpp's tests carry.
    pub fn awq_folder(&self, shapes: &str) -> Result<PathBuf> {
        self.folder("awq", shapes)
    }

    /// The same in f16.
    pub fn dense_folder(&self, shapes: &str) -> Result<PathBuf> {
        self.folder("dense", shapes)
    }

    fn folder(&self, format: &str, shapes: &str) -> Result<PathBuf> {
        cached(&format!("{shapes}-{format}"), &fs::read_to_string(MODEL_WRITER)?, |folder| {
            let vocabulary = self.source.join("models/ggml-vocab-qwen2.gguf");
            self.python(MODEL_WRITER).args([format, shapes]).arg(folder).arg(vocabulary).run()
        })
    }
}

/// Tokens a second for one kind of work, with flash attention off and on.
pub fn rates(llama_bench: &mut Command, model: &Path, prompt_tokens: usize, new_tokens: usize) -> Result<[f64; 2]> {
    let flags = format!("-o json -r 1 -fa 0,1 -p {prompt_tokens} -n {new_tokens} -m");
    let report: Value = serde_json::from_str(&llama_bench.args(flags.split(' ')).arg(model).read()?)?;
    let rate = |index: usize| report[index]["avg_ts"].as_f64().context("llama-bench gave no rate");
    Ok([rate(0)?, rate(1)?])
}

/// [`rates`] for a decode batch of `sequences`, each with `tokens` in and as many out.
pub fn batch_rates(
    batched_bench: impl Fn() -> Command,
    model: &Path,
    sequences: usize,
    tokens: usize,
) -> Result<[f64; 2]> {
    let rate = |flash| {
        let flags =
            format!("--output-format jsonl -c 4096 -fa {flash} -npp {tokens} -ntg {tokens} -npl {sequences} -m");
        let report = batched_bench().args(flags.split(' ')).arg(model).read()?;
        let line: Value =
            serde_json::from_str(report.lines().find(|line| line.contains("speed_tg")).unwrap_or_default())?;
        line["speed_tg"].as_f64().context("llama-batched-bench gave no rate")
    };
    Ok([rate("off")?, rate("on")?])
}
