//! `halfbyte eval`: how well a model predicts a text, how close it is to another, or its raw logits.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{BufWriter, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use halfbyte::internal::{Folder, Weights, Workload, check_built_in};
use halfbyte::{KvCache, LoadOptions};
use halfbyte_core::TokenId;
use halfbyte_core::engine::{Engine, Event, Request, RequestId};
use halfbyte_core::graph::AdapterId;
use halfbyte_core::sampling::best;
use halfbyte_core::text::with_plain_newlines;
use halfbyte_quantize::safetensors_header;
use safetensors::Dtype;
use serde_json::json;

use crate::flags::{LoadFlags, load_engine, open_folder};
use crate::{console, input};

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("input").required(true).args(["text", "ids"]))]
pub struct Eval {
    /// Measure perplexity on this text
    #[arg(long, value_name = "FILE")]
    text: Option<PathBuf>,
    /// Tokens in a window; each is scored from an empty cache
    #[arg(long, value_name = "N", default_value_t = 512, value_parser = clap::value_parser!(u32).range(2..), conflicts_with = "ids")]
    window: u32,
    /// Score only the first N windows
    #[arg(long, value_name = "N", conflicts_with = "ids")]
    windows: Option<NonZeroUsize>,
    /// Also compare with this model, which --quantize and --kv-cache leave alone
    #[arg(long, value_name = "MODEL", conflicts_with = "ids")]
    against: Option<PathBuf>,
    /// Run these token ids as one sequence
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', requires = "save_logits")]
    ids: Vec<u32>,
    /// Write their logits as safetensors: `logits`, f32 [ids, vocabulary]
    #[arg(long, value_name = "FILE", conflicts_with = "text")]
    save_logits: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadFlags,
}

impl Eval {
    pub fn execute(self) -> Result<()> {
        check_built_in(&self.load.options()?)?;
        match (&self.text, &self.save_logits) {
            (Some(text), _) => self.score(text),
            (None, Some(file)) => self.save(file),
            (None, None) => unreachable!("the parser requires --text or --ids"),
        }
    }

    fn score(&self, file: &Path) -> Result<()> {
        let name = file.display().to_string();
        let mut options = self.load.options()?;
        let text = input::read_text(&name, File::open(file).with_context(|| format!("{name}: cannot be opened"))?)?;
        let text = with_plain_newlines(&text);
        let folder = open_folder(&self.load.model, Weights::Stored)?;
        let tokens = folder.tokenizer()?.encode(&text)?;
        ensure!(tokens.len() >= 2, "{name}: has {} tokens, and scoring needs at least 2", tokens.len());
        // A short last window would have less context than the rest, so it counts only if it is the whole text.
        let window = tokens.len().min(self.window as usize);
        let windows = tokens.chunks_exact(window).take(self.windows.map_or(usize::MAX, usize::from));

        let mut model = Scorer::load(&folder, &options, window)?;
        let mut other = None;
        if let Some(against) = &self.against {
            let folder = open_folder(against, Weights::Stored)?;
            let comparable =
                folder.checkpoint.config.vocabulary == model.vocabulary && folder.tokenizer()?.encode(&text)? == tokens;
            ensure!(comparable, "{}: has another vocabulary; compare two versions of one model", against.display());
            options.quantize = None;
            options.int8_embedding = false;
            options.kv_cache = KvCache::F16;
            options.model_format = None;
            options.adapters.clear();
            other = Some(Scorer::load(&folder, &options, window)?);
        }

        let mut scored = 0usize;
        let mut loss = 0.0;
        let mut divergence = 0.0;
        let mut agreed = 0usize;
        let bar = console::progress_bar(windows.len() as u64, "windows {wide_bar} {pos}/{len} {eta}");
        for window in bar.wrap_iter(windows) {
            for scorer in other.iter_mut().chain([&mut model]) {
                scorer.start(window)?;
            }
            for target in &window[1..] {
                let ours = log_softmax(model.next_logits()?);
                scored += 1;
                loss -= f64::from(ours[target.index()]);
                if let Some(other) = &mut other {
                    let theirs = log_softmax(other.next_logits()?);
                    divergence += kl_divergence(&theirs, &ours);
                    agreed += usize::from(best(&ours, 1)[0].token == best(&theirs, 1)[0].token);
                }
            }
        }
        drop(bar);

        let perplexity = (loss / scored as f64).exp();
        let kl = divergence / scored as f64;
        let top1 = agreed as f64 / scored as f64;
        let mut object = json!({ "perplexity": perplexity, "tokens": scored });
        let mut table = vec![("perplexity", format!("{perplexity:.3}")), ("tokens scored", scored.to_string())];
        if other.is_some() {
            object["kl"] = kl.into();
            object["top1"] = top1.into();
            table.extend([("KL divergence", format!("{kl:.4}")), ("same best token", format!("{:.1}%", top1 * 100.0))]);
        }
        if self.json { console::emit_json(&object) } else { console::emit_table(&table) }
    }

    fn save(&self, file: &Path) -> Result<()> {
        let cannot_write = || format!("{}: cannot be written", file.display());
        // The file is written beside its place and then renamed, so that a failure leaves nothing half-written.
        let folder = file.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let partial =
            tempfile::Builder::new().make_in(folder, |path| File::create_new(path)).with_context(cannot_write)?;

        let options = self.load.options()?;
        let tokens = Vec::from_iter(self.ids.iter().copied().map(TokenId));
        let mut model = Scorer::load(&open_folder(&self.load.model, Weights::Stored)?, &options, tokens.len())?;
        model.start(&tokens)?;
        let shape = [tokens.len(), model.vocabulary];
        let mut writer = BufWriter::new(partial);
        writer.write_all(&safetensors_header([("logits", Dtype::F32, &shape[..])])).with_context(cannot_write)?;
        for _ in &tokens {
            writer.write_all(bytemuck::cast_slice(&model.next_logits()?)).with_context(cannot_write)?;
        }
        writer
            .into_inner()
            .map_err(|cause| cause.into_error())
            .and_then(|partial| Ok(partial.persist(file)?))
            .with_context(cannot_write)?;
        match self.json {
            true => console::emit_json(&json!({ "tokens": shape[0], "vocabulary": shape[1] })),
            false => console::emit(format_args!("wrote {} × {} logits to {}\n", shape[0], shape[1], file.display())),
        }
    }
}

fn log_softmax(mut logits: Vec<f32>) -> Vec<f32> {
    let max_logit = logits.iter().copied().fold(f32::MIN, f32::max);
    let log_sum = logits.iter().map(|logit| f64::from((logit - max_logit).exp())).sum::<f64>().ln() as f32;
    for logit in &mut logits {
        *logit = *logit - max_logit - log_sum;
    }
    logits
}

/// KL(P ‖ Q), from the logprobs of each.
fn kl_divergence(log_p: &[f32], log_q: &[f32]) -> f64 {
    log_p.iter().zip(log_q).map(|(p, q)| f64::from(p.exp() * (p - q))).sum()
}

/// Gives a sequence's logits position by position, holding only one step's at a time.
struct Scorer {
    engine: Engine,
    vocabulary: usize,
    adapter: Option<AdapterId>,
    ready: VecDeque<Vec<f32>>,
}

impl Scorer {
    fn load(folder: &Folder, options: &LoadOptions, tokens: usize) -> Result<Self> {
        let (engine, summary) = load_engine(
            &folder.clone().with_head(),
            options,
            Workload { kv_tokens: Some(tokens), no_speculation: true, ..Workload::default() },
        )?;
        let context = summary.context;
        ensure!(
            tokens <= context,
            "{tokens} tokens do not fit the context of {context}; use fewer or raise --session-len"
        );
        Ok(Self { engine, vocabulary: summary.vocabulary, adapter: summary.first_adapter(), ready: VecDeque::new() })
    }

    fn start(&mut self, tokens: &[TokenId]) -> Result<()> {
        self.engine.cancel(RequestId(0));
        self.ready.clear();
        let request =
            Request { prompt: tokens.to_vec(), logits_from: Some(0), adapter: self.adapter, ..Request::default() };
        Ok(self.engine.add(RequestId(0), request)?)
    }

    fn next_logits(&mut self) -> Result<Vec<f32>> {
        while self.ready.is_empty() && self.engine.stats().requests > 0 {
            for (_, event) in pollster::block_on(self.engine.step())? {
                match event {
                    Event::Logits(logits) => self.ready.push_back(logits),
                    Event::Failed(error) => bail!(error),
                    Event::Reused(_)
                    | Event::Logprobs(_)
                    | Event::Token(_)
                    | Event::Embedding(_)
                    | Event::Finished(_) => {}
                }
            }
        }
        self.ready.pop_front().context("the sequence has no more positions")
    }
}
