//! `halfbyte quantize`: a dense model to AWQ or int8, under the flag names of lmdeploy and TensorRT-LLM.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::PossibleValuesParser;
use clap::builder::TypedValueParser;
use halfbyte::internal::{check_built_in, expand_home};
use halfbyte_quantize::{Calibration, LICENCE_FILES, Progress, Report, Scheme, Settings, TextSource, quantize};
use indicatif::{HumanDuration, ProgressBar};

use crate::console::{self, Output};
use crate::flags::{BackendFlags, HubFlags, Usage, count};
use crate::foreign::{ForQuantize, ForeignFlags};

/// How often a log that is not a terminal hears of progress.
const LOG_INTERVAL: Duration = Duration::from_secs(20);
const MAX_TOKENS: usize = 1 << 24;

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").required(true).args(["model", "model_dir"]))]
pub struct Quantize {
    /// A dense Hugging Face folder, or a hub id: owner/name[@revision]
    model: Option<PathBuf>,
    #[arg(long, hide = true)]
    model_dir: Option<PathBuf>,
    /// The folder to write. An unfinished conversion in it is resumed
    #[arg(long, short = 'o', value_name = "FOLDER", default_value = "./work_dir", aliases = ["output-dir", "output_dir"])]
    work_dir: PathBuf,
    /// 4 is AWQ; 8 is int8 with no calibration [default: 4]
    #[arg(long, value_name = "BITS", value_parser = number_of(&["4", "8"]))]
    w_bits: Option<usize>,
    #[arg(long, hide = true)]
    use_weight_only: bool,
    #[arg(long, hide = true, ignore_case = true, value_parser = ["int8", "int4", "int4_awq"])]
    weight_only_precision: Option<String>,
    /// Inputs that share a scale [default: the most that divides every layer]
    #[arg(long, value_name = "N", value_parser = number_of(&["32", "64", "128"]), aliases = ["group-size", "group_size"])]
    w_group_size: Option<usize>,
    /// Fix every zero point at 8
    #[arg(long)]
    w_sym: bool,
    /// A text or JSONL file, or a hub data set such as wikitext2 or c4 [default: text that the model writes]
    #[arg(long, value_name = "FILE")]
    calib_dataset: Option<PathBuf>,
    /// Windows of text to calibrate on; 0 is plain rounding [default: 64]
    #[arg(long, value_name = "N", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(..=65_536))]
    calib_samples: Option<usize>,
    /// Tokens in each [default: 512]
    #[arg(long, value_name = "N", value_parser = count(32_768))]
    calib_seqlen: Option<usize>,
    /// The same seed gives the same bytes
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// Refuse to start unless it fits in this, such as 4GiB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_memory: Option<u64>,
    /// The most that a shard holds, unless one layer is more [default: 5GB]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    max_shard_size: Option<u64>,
    /// Print the report as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    hub: HubFlags,
    #[command(flatten)]
    backend: BackendFlags,
    #[command(flatten)]
    foreign: ForeignFlags<ForQuantize>,
}

impl Quantize {
    pub fn execute(self) -> Result<()> {
        let report = self.convert()?;
        console::log(format_args!("wrote {}", self.work_dir.display()));
        if self.json {
            console::emit_json(&serde_json::to_value(report)?)
        } else {
            console::emit_table(&report.summary())
        }
    }

    pub fn convert(&self) -> Result<Report> {
        self.foreign.check()?;
        let output = expand_home(&self.work_dir);
        let scheme = self.scheme()?;
        let settings = Settings {
            output,
            scheme,
            seed: self.seed,
            max_memory: self.max_memory,
            max_shard_size: self.max_shard_size,
            load: self.backend.options(),
        };
        check_built_in(&settings.load)?;
        let model = self.model.clone().or_else(|| self.model_dir.clone()).unwrap_or_default();
        let is_hub_id = !expand_home(&model).is_dir();
        let folder = self.hub.open(model)?;
        if is_hub_id && let Err(error) = folder.fetch_also(LICENCE_FILES, &mut console::reporter()) {
            console::notice(format_args!("{error}; the result may lack the model's licence"));
        }
        Ok(quantize(&folder, settings, &mut listener())?)
    }

    fn scheme(&self) -> Result<Scheme> {
        let precision = self.weight_only_precision.as_ref().map(|name| if name.ends_with('8') { 8 } else { 4 });
        let bits = precision.or(self.w_bits).or(self.use_weight_only.then_some(8)).unwrap_or(4);
        ensure!(
            self.w_bits.is_none_or(|asked| asked == bits),
            Usage("--w-bits and --weight-only-precision disagree; give one".into())
        );
        let sets_text = self.calib_dataset.is_some() || self.calib_seqlen.is_some();
        if bits == 8 {
            if sets_text || self.calib_samples.is_some() || self.w_group_size.is_some() {
                console::notice(
                    "int8 has one scale for each output and no calibration, so flags for those change nothing",
                );
            }
            return Ok(Scheme::Int8);
        }
        let samples = self.calib_samples.unwrap_or(64);
        let length = self.calib_seqlen.unwrap_or(512);
        ensure!(
            samples * length <= MAX_TOKENS,
            Usage(format!("--calib-samples times --calib-seqlen is over the limit of {MAX_TOKENS}"))
        );
        let source =
            self.calib_dataset.as_deref().map_or(Ok(TextSource::Model), |name| TextSource::find(expand_home(name)))?;
        let calibration = (samples > 0).then_some(Calibration { source, samples, length });
        Ok(Scheme::Awq { group: self.w_group_size, symmetric: self.w_sym, calibration })
    }
}

/// A bar for each task on a terminal, and a line now and then elsewhere.
fn listener() -> impl FnMut(Progress<'_>) {
    let mut bar = ProgressBar::hidden();
    let mut logged = Instant::now();
    move |progress| match progress {
        Progress::Notice(line) => bar.suspend(|| console::notice(line)),
        Progress::Step { task, done, total } if console::offer(Output::Progress(task, done as u64, total as u64)) => {}
        Progress::Step { task, done, total } => {
            if bar.message() != task {
                bar.finish_and_clear();
                bar = console::progress_bar(total as u64, "{msg} {wide_bar} {percent}%, {eta} left").with_message(task);
                bar.set_position(done as u64);
                bar.reset_eta();
            }
            bar.set_position(done as u64);
            if bar.is_hidden() && logged.elapsed() > LOG_INTERVAL {
                console::log(format_args!("{task}: {}%, {} left", 100 * done / total, HumanDuration(bar.eta())));
                logged = Instant::now();
            }
        }
    }
}

fn number_of(allowed: &'static [&'static str]) -> impl TypedValueParser<Value = usize> {
    PossibleValuesParser::new(allowed).try_map(|number| number.parse::<usize>())
}

/// Parses a size in bytes. A bare letter is a power of 1,024, as in Docker and systemd.
fn size(text: &str) -> Result<u64, &'static str> {
    let (number, unit) = text.split_at(text.find(|c: char| c.is_ascii_alphabetic()).unwrap_or(text.len()));
    let unit = unit.to_ascii_lowercase();
    let (prefix, suffix) = unit.split_at(usize::from(unit.starts_with(['k', 'm', 'g', 't'])));
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == prefix).unwrap_or(0) as i32;
    match (number.trim().parse::<f64>(), suffix) {
        (Ok(number), "" | "i" | "ib") if number > 0.0 => Ok((number * 1024f64.powi(power)) as u64),
        (Ok(number), "b") if number > 0.0 => Ok((number * 1000f64.powi(power)) as u64),
        _ => Err("it must be a size such as 4GiB or 900MB"),
    }
}

#[test]
fn sizes_are_read_in_every_usual_spelling() {
    let cases = [("1GiB", 1 << 30), ("1g", 1 << 30), ("512Mi", 512 << 20), ("1.5 GB", 1_500_000_000), ("900", 900)];
    for (text, bytes) in cases {
        assert_eq!(size(text), Ok(bytes), "{text}");
    }
    assert!(["", "-1G", "GB", "1 parsec", "0"].iter().all(|text| size(text).is_err()));
}
