//! How far a batch is: a bar on a terminal, and a line now and then elsewhere.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar};

use crate::console;

const LOG_INTERVAL: Duration = Duration::from_secs(10);

pub struct Progress {
    bar: ProgressBar,
    total: usize,
    tokens: u64,
    started: Instant,
    logged: Instant,
}

impl Progress {
    pub fn new(done: usize, total: usize) -> Self {
        let bar = console::progress_bar(total as u64, "{wide_bar} {pos}/{len}, {msg}, {eta} left");
        bar.set_length(total as u64);
        bar.set_position(done as u64);
        bar.reset_eta();
        Self { bar, total, tokens: 0, started: Instant::now(), logged: Instant::now() }
    }

    /// Counts a line that is done, with the tokens of its answer.
    pub fn count(&mut self, tokens: u64) {
        self.tokens += tokens;
        self.bar.set_message(self.speed());
        self.bar.inc(1);
        if self.bar.is_hidden() && self.logged.elapsed() > LOG_INTERVAL {
            let left = HumanDuration(self.bar.eta());
            console::log(format_args!("{} of {} done, {}, {left} left", self.bar.position(), self.total, self.speed()));
            self.logged = Instant::now();
        }
    }

    pub fn finish(self) {
        self.bar.finish_and_clear();
        let seconds = self.started.elapsed().as_secs_f64();
        console::log(format_args!("generated {} tokens in {seconds:.1} s, {}", self.tokens, self.speed()));
    }

    fn speed(&self) -> String {
        format!("{:.1} tokens/s", self.tokens as f64 / self.started.elapsed().as_secs_f64())
    }
}
