//! From a folder and the package's options to a model, or only to what that would take.

use halfbyte_core::backend::Backend;
use halfbyte_core::chat::Prompter;
use halfbyte_core::checkpoint::{EmbeddingConfig, read_documents, unless_unreachable};
use halfbyte_core::load::{Compiled, Estimate, Host, LoadPlan, Weights, Workload, no_weights};
use halfbyte_core::models::Checkpoint;
use halfbyte_core::weights::Bits;
use halfbyte_core::{Result, text};
use serde::Deserialize;
use serde_json::json;
use wasm_bindgen::prelude::*;

use crate::boundary::parse;
use crate::devices::{DeviceOptions, public_name};
use crate::files::{Files, Folder};

/// What is left of wasm's 4 GiB beside the tokenizer.
const CPU_FREE_BYTES: u64 = 4_000_000_000;
/// A wasm instance reserves its whole KV cache at once, and a phone refuses a large one. On WebGPU the cache grows as it
/// is used, and an estimate counts this much of it.
const USUAL_CONTEXT: usize = 4096;
/// A step cannot be interrupted, so even on one slow thread it is kept to a fraction of a second.
const CPU_ROWS: usize = 32;
const CPU_OUTPUT_ROWS: usize = 16;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct LoadOptions {
    context_length: Option<usize>,
    quantize: Option<String>,
    quantize_vision: Option<String>,
    max_pixels: Option<usize>,
    embedding: Option<String>,
}

/// A backend that is ready for a model.
struct Setup {
    backend: Box<dyn Backend>,
    options: LoadOptions,
    workload: Workload,
    host: Host,
}

impl Setup {
    /// It comes before any file, so that a load that moves on to the CPU has read nothing twice.
    async fn new(options: &str) -> Result<Self> {
        let (backend, reasons) = parse::<DeviceOptions>(options)?.open().await?;
        let options: LoadOptions = parse(options)?;
        let mut host =
            Host { context: options.context_length, max_pixels: options.max_pixels, reasons, ..Host::default() };
        let mut workload = Workload::default();
        if backend.device().backend == "cpu" {
            host.free_bytes = Some(CPU_FREE_BYTES);
            host.usual_context = Some(USUAL_CONTEXT);
            workload.rows = Some(CPU_ROWS);
            workload.output_rows = Some(CPU_OUTPUT_ROWS);
        }
        Ok(Self { backend, options, workload, host })
    }

    async fn plan<'a>(&self, files: &'a Files, checkpoint: &'a Checkpoint) -> Result<LoadPlan<'a>> {
        let mut plan = LoadPlan::new(files, checkpoint, Weights::Stored).await?.ok_or_else(|| no_weights(files))?;
        if let Some(format) = &self.options.quantize {
            plan.round_to(if format == "int4" { Bits::Four } else { Bits::Eight })?;
        }
        if self.options.quantize_vision.is_some() {
            plan.round_tower();
        }
        if self.options.embedding.is_some() {
            plan.round_embedding(&*self.backend);
        }
        Ok(plan)
    }
}

async fn read_settings(files: &Files) -> Result<Checkpoint> {
    let mut checkpoint = Checkpoint::open(files).await?;
    // The first release's caches lack these files. One that is damaged matters only to a caller who embeds.
    let embedding = unless_unreachable(files, EmbeddingConfig::open(files, checkpoint.config.hidden).await);
    checkpoint.config.embedding = match embedding {
        Err(error) if files.has_failed() => return Err(error),
        found => found.map(Option::flatten),
    };
    Ok(checkpoint)
}

pub async fn load(files: &Files, options: &str) -> Result<(Compiled, Prompter)> {
    let setup = Setup::new(options).await?;
    let checkpoint = read_settings(files).await?;
    let plan = setup.plan(files, &checkpoint).await?;
    // The tokenizer is read first, so that one which cannot be used is refused before the weights are downloaded.
    let mut prompter = Prompter::new(read_documents(files, text::FILES).await?, &checkpoint, None)?;
    files.expect(&plan);
    let compiled = plan.compile(setup.backend, setup.workload, setup.host).await?;
    prompter.follow(&compiled.summary);
    Ok((compiled, prompter))
}

/// Announces a load's reads to the folder, and makes none of them. It gives `Estimate` in `src/worker/inspection.ts`.
#[wasm_bindgen]
pub async fn estimate(folder: Folder, options: String) -> Result<String, JsValue> {
    let files = Files::new(folder);
    let find = async {
        let mut setup = Setup::new(&options).await?;
        setup.host.usual_context = Some(USUAL_CONTEXT);
        let checkpoint = read_settings(&files).await?;
        let mut plan = setup.plan(&files, &checkpoint).await?;
        files.expect(&plan);
        let Setup { backend, workload, host, .. } = setup;
        let Estimate { bytes, context, is_addressable } = plan.estimate(&*backend, &workload, &host)?;
        let device = backend.device();
        Ok(json!({
            "backend": public_name(device.backend),
            "device": Vec::from_iter([device.description.clone()].into_iter().chain(host.reasons)).join("; "),
            "memoryBytes": bytes,
            "contextLength": context,
            "isAddressable": is_addressable && host.free_bytes.is_none_or(|free_bytes| bytes <= free_bytes),
        }))
    };
    find.await.map(|estimate| estimate.to_string()).map_err(|error| files.thrown(error))
}
