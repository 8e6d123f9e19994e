//! Which model is loaded, and where it runs.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{Args, ValueEnum};
use halfbyte::internal::{Fetch, Folder, Summary, Weights, WgpuKernels, Workload, compile, download_drafter};
use halfbyte::{Backend, KvCache, LoadOptions, Quantize};
use halfbyte_core::engine::Engine;
use halfbyte_core::image::MAX_SETTABLE_PIXELS;
use halfbyte_cpu::Kernels;

use super::{Usage, adapters, count, speculation};
use crate::console;

#[derive(Clone, Copy, ValueEnum)]
enum BackendName {
    #[value(aliases = ["turbomind", "pytorch"])]
    Auto,
    Cuda,
    Wgpu,
    Cpu,
    Reference,
}

#[derive(Clone, Copy, ValueEnum)]
enum Rounding {
    Int4,
    Int8,
}

#[derive(Clone, Copy, ValueEnum)]
enum KvCacheName {
    F16,
    Int8,
}

#[derive(Args)]
pub struct BackendFlags {
    /// Where the model runs
    #[arg(long, default_value = "auto", ignore_case = true)]
    backend: BackendName,
    /// CPU threads [default: the cores that this process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

impl BackendFlags {
    pub fn options(&self) -> LoadOptions {
        let mut options = LoadOptions::default();
        options.backend = match self.backend {
            BackendName::Auto => Backend::Auto,
            BackendName::Cpu => Backend::Cpu,
            BackendName::Reference => Backend::Reference,
            BackendName::Cuda => Backend::Cuda,
            BackendName::Wgpu => Backend::Wgpu,
        };
        options.threads = self.threads;
        options
    }
}

#[derive(Args)]
#[command(next_help_heading = "Loading")]
pub struct LoadFlags {
    /// A Hugging Face folder, or a hub id: owner/name[@revision]
    #[arg(help_heading = None)]
    pub model: PathBuf,
    #[command(flatten)]
    backend: BackendFlags,
    /// Run on this WebGPU adapter: its number in `halfbyte doctor`, or part of its name
    #[arg(long, value_name = "ADAPTER")]
    device: Option<String>,
    /// Devices to split the model over
    #[arg(long, value_name = "N", default_value = "1")]
    tp: NonZeroUsize,
    /// The most tokens in a prompt and its answer [default: the model's own]
    #[arg(long, value_name = "N")]
    session_len: Option<NonZeroUsize>,
    /// Round a dense model as it loads
    #[arg(long, value_name = "TO", ignore_case = true)]
    quantize: Option<Rounding>,
    /// Round a dense vision tower as it loads, to halve its memory
    #[arg(long, value_name = "TO", value_parser = ["int8"], ignore_case = true)]
    quantize_vision: Option<String>,
    /// Scale larger images down to this many pixels [default: the model's own limit]
    #[arg(long, value_name = "N", value_parser = count(MAX_SETTABLE_PIXELS as u64))]
    max_pixels: Option<usize>,
    /// On WebGPU, round the embedding and the head as they load, to save memory
    #[arg(long, value_name = "TO", value_parser = ["int8"], ignore_case = true)]
    embedding: Option<String>,
    /// How keys and values are kept; int8 fits nearly twice the tokens [default: f16]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    kv_cache: Option<KvCacheName>,
    /// lmdeploy's spelling of --kv-cache: the bits, or 0 for f16
    #[arg(long, value_name = "BITS", hide = true)]
    quant_policy: Option<String>,
    /// LoRA adapters, in the folders that PEFT saved them in; a request's `model` chooses one
    #[arg(long, value_name = "NAME=FOLDER", num_args = 1..)]
    adapters: Vec<String>,
    /// A smaller model that drafts tokens where that pays, or `mtp` for Qwen3.5's own head; answers stay the same
    #[arg(long, value_name = "MODEL")]
    draft_model: Option<PathBuf>,
    /// Never draft tokens, even where an answer repeats earlier text; this changes only the speed
    #[arg(long)]
    no_speculation: bool,
    /// Fail unless the tensors have this format; it is detected either way
    #[arg(long, value_name = "FORMAT", value_parser = ["hf", "awq", "gptq", "compressed-tensors"], ignore_case = true, hide = true)]
    model_format: Option<String>,
    /// Run on the CPU, with these kernels [default: the fastest that it can run]
    #[arg(long, value_name = "FAMILY", value_parser = one_of(Kernels::ALL, Kernels::name))]
    cpu_kernels: Option<Kernels>,
    /// Run on WebGPU, with these kernels and its default limits [default: the fastest that it can run]
    #[arg(long, value_name = "VARIANT", value_parser = one_of(WgpuKernels::ALL, WgpuKernels::name), conflicts_with = "cpu_kernels")]
    wgpu_kernels: Option<WgpuKernels>,
}

fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    all: [T; N],
    name_of: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    PossibleValuesParser::new(all.map(name_of))
        .try_map(move |name| all.into_iter().find(|&each| name_of(each) == name).ok_or("unknown name"))
}

impl LoadFlags {
    pub fn options(&self) -> Result<LoadOptions> {
        let mut options = self.backend.options();
        options.tensor_parallel = Some(self.tp);
        options.session_len = self.session_len;
        options.quantize = self.quantize.map(|rounding| match rounding {
            Rounding::Int4 => Quantize::Int4,
            Rounding::Int8 => Quantize::Int8,
        });
        options.int8_vision = self.quantize_vision.is_some();
        options.max_pixels = self.max_pixels.and_then(NonZeroUsize::new);
        options.int8_embedding = self.embedding.is_some();
        options.kv_cache = self.kv_cache()?;
        options.model_format.clone_from(&self.model_format);
        options.adapters = adapters::parse(&self.adapters)?;
        options.drafter = self.draft_model.clone().map(speculation::drafter);
        options.no_speculation = self.no_speculation;
        options.cpu_kernels = self.cpu_kernels;
        options.wgpu_kernels = self.wgpu_kernels;
        // lmdeploy's `--device` is a kind of hardware.
        match self.device.as_deref() {
            Some("cuda") if matches!(options.backend, Backend::Auto | Backend::Cuda) => options.backend = Backend::Cuda,
            Some(kind @ ("ascend" | "npu" | "maca" | "camb")) => {
                bail!(Usage(format!("--device {kind} is not supported: models run on CUDA, WebGPU or the CPU")));
            }
            _ => options.device.clone_from(&self.device),
        }
        Ok(options)
    }

    fn kv_cache(&self) -> Result<KvCache> {
        let named = self.kv_cache.map(|name| match name {
            KvCacheName::F16 => KvCache::F16,
            KvCacheName::Int8 => KvCache::Int8,
        });
        let Some(policy) = &self.quant_policy else { return Ok(named.unwrap_or_default()) };
        let by_policy = match policy.as_str() {
            "0" | "none" => KvCache::F16,
            "8" | "int8" => KvCache::Int8,
            _ => bail!(Usage(format!("--quant-policy {policy} is not supported: the KV cache is f16 (0) or int8 (8)"))),
        };
        let contradiction = format!("--quant-policy {policy} contradicts --kv-cache; give only one of them");
        ensure!(named.is_none_or(|named| named == by_policy), Usage(contradiction));
        Ok(by_policy)
    }
}

/// Finds or downloads as much of a model as `weights` need.
pub fn open_folder(model: &Path, weights: Weights) -> Result<Folder> {
    Ok(Folder::open(model, Fetch::of(weights), &mut console::reporter())?)
}

/// Loads an engine for this thread to drive, and says how it runs.
pub fn load_engine(folder: &Folder, options: &LoadOptions, workload: Workload) -> Result<(Engine, Summary)> {
    let options = download_drafter(options, None, Fetch::of(workload.weights), &mut console::reporter())?;
    let (engine, summary) = compile(folder, &options, workload)?.into_engine();
    for notice in &summary.notices {
        console::notice(notice);
    }
    console::describe(&summary);
    Ok((engine, summary))
}
