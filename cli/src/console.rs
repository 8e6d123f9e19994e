//! Everything that the user sees. Unlike `println!`, nothing here panics when a stream is closed.

use std::cell::OnceCell;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::OnceLock;

use anyhow::{Context, Result};
use halfbyte::Report;
use halfbyte::internal::{Summary, readable_bytes};
use halfbyte_core::chat::Problem;
use halfbyte_server::{Entry, RequestEntry, timestamp};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde::Serialize;
use serde_json::{Value, json};

/// How standard error is written, if not as plain lines.
#[derive(PartialEq, Eq)]
pub enum Style {
    /// Only errors, and what the user asked for.
    Quiet,
    /// Each line is an object, with its time and level.
    Json,
}

/// What would go to standard error, for a program that shows it in its own way.
#[derive(Clone, Copy)]
pub enum Output<'a> {
    /// A line on how the model runs.
    Log(&'a str),
    /// A line on a choice made on the user's behalf.
    Notice(&'a str),
    /// The task of this name has done so much, of so much.
    Progress(&'a str, u64, u64),
}

type Listener = Box<dyn Fn(Output<'_>)>;

static STYLE: OnceLock<Style> = OnceLock::new();

thread_local! {
    static LISTENER: OnceCell<Listener> = const { OnceCell::new() };
}

/// From now on, this thread's log, notices and progress go to `listener`, and are not written.
pub fn divert(listener: impl Fn(Output<'_>) + 'static) {
    LISTENER.with(|place| place.set(Box::new(listener)).ok());
}

/// Gives `output` to this thread's listener, and returns whether there is one.
pub fn offer(output: Output<'_>) -> bool {
    LISTENER.with(|place| place.get().map(|listener| listener(output)).is_some())
}

/// A command calls this once, before it writes anything.
pub fn set_style(style: Style) {
    STYLE.set(style).ok();
}

/// Writes part of a result at once.
pub fn emit(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}").and_then(|()| stdout.flush()).context("cannot write the output")
}

pub fn emit_json(object: &Value) -> Result<()> {
    emit(format_args!("{object}\n"))
}

/// Writes a result as aligned names and values.
pub fn emit_table(rows: &[(&str, String)]) -> Result<()> {
    let width = rows.iter().map(|(name, _)| name.len()).max().unwrap_or(0);
    for (name, value) in rows {
        emit(format_args!("{name:width$}  {value}\n"))?;
    }
    Ok(())
}

/// Writes a line that the user asked for, and so also under `--quiet`. It is one write, so lines never mix.
pub fn tell(line: impl Display) {
    io::stderr().write_all(format!("{line}\n").as_bytes()).ok();
}

pub fn log(line: impl Display) {
    let line = line.to_string();
    if !offer(Output::Log(&line)) {
        write_message("info", "", line);
    }
}

pub fn notice(line: impl Display) {
    let line = line.to_string();
    if !offer(Output::Notice(&line)) {
        write_message("warning", "note: ", line);
    }
}

/// Writes an error with its causes.
pub fn error(error: impl Display) {
    write_message("error", "error: ", format_args!("{error:#}"));
}

pub fn server_log(entry: Entry<'_>) {
    match entry {
        Entry::Info(line) => log(line),
        Entry::Warning(line) => notice(line),
        Entry::Request(request) if STYLE.get() == Some(&Style::Json) => {
            write_object(request.level(), "request", Some(request));
        }
        Entry::Request(request) => log(request),
    }
}

fn write_message(level: &str, prefix: &str, message: impl Display) {
    match STYLE.get() {
        Some(Style::Json) => write_object(level, &message.to_string(), None),
        Some(Style::Quiet) if level != "error" => {}
        _ => tell(format_args!("{prefix}{message}")),
    }
}

/// A line of the log in JSON.
#[derive(Serialize)]
struct LogObject<'a> {
    time: String,
    level: &'a str,
    message: &'a str,
    #[serde(flatten)]
    request: Option<&'a RequestEntry<'a>>,
}

fn write_object(level: &str, message: &str, request: Option<&RequestEntry<'_>>) {
    tell(json!(LogObject { time: timestamp().to_string(), level, message, request }));
}

/// A problem in the words of the command line.
pub fn explain(problem: Problem) -> halfbyte::Error {
    problem.into_error(halfbyte_server::advise)
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|cause| cause.kind() == io::ErrorKind::BrokenPipe)
}

/// Says what runs the model, and why.
pub fn describe(summary: &Summary) {
    log(format_args!("backend: {}, {}", summary.backend, summary.device));
    let speculation = (summary.speculation_budget > 1)
        .then(|| format!("; prompt lookup of up to {} tokens", summary.speculation_budget - 1));
    log(format_args!("kernels: {}{}", summary.kernels.join("; "), speculation.unwrap_or_default()));
    if !summary.adapters.is_empty() {
        log(format_args!("LoRA:    {}", summary.adapters.join(", ")));
    }
    if let Some(drafter) = &summary.drafter {
        log(format_args!("drafter: {drafter}"));
    }
    let weights = readable_bytes(summary.resident_bytes);
    let cache = readable_bytes(summary.kv_budget_bytes);
    let format = summary.kv_format.name();
    let states = match summary.limits.slots {
        0 => String::new(),
        slots => format!("up to {slots} recurrent states of {}; ", readable_bytes(summary.slot_bytes)),
    };
    let context = summary.context;
    log(format_args!("memory:  {weights} of weights; {format} KV cache up to {cache}; {states}context {context}"));
}

/// Shows downloads and notices: a bar on a terminal, a line for each file elsewhere.
pub fn reporter() -> impl FnMut(Report<'_>) {
    let mut current: Option<(String, ProgressBar)> = None;
    move |report| match report {
        Report::Progress { file, done, total } if offer(Output::Progress(file, done, total)) => {}
        Report::Progress { file, done, total } => {
            current.take_if(|(name, _)| name != file);
            let (_, bar) = current.get_or_insert_with(|| (file.to_owned(), download_bar(file, done, total)));
            bar.set_position(done);
            if done == total {
                bar.finish_and_clear();
            }
        }
        Report::Notice(line) => match &current {
            Some((_, bar)) => bar.suspend(|| notice(line)),
            None => notice(line),
        },
        _ => {}
    }
}

fn download_bar(file: &str, done: u64, total: u64) -> ProgressBar {
    let bar =
        progress_bar(total, "{msg} {wide_bar} {decimal_bytes}/{decimal_total_bytes} {decimal_bytes_per_sec} {eta}");
    if bar.is_hidden() {
        log(format_args!("downloading {file} ({})", readable_bytes(total)));
    }
    bar.with_message(file.to_owned()).with_position(done)
}

/// A bar that shows only on a terminal, and leaves nothing behind.
pub fn progress_bar(total: u64, template: &str) -> ProgressBar {
    if STYLE.get().is_some() {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear)
}
