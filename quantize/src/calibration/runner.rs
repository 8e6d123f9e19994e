//! Runs small graphs over a residual stream, and counts its rows as progress.

use std::ops::Range;

use halfbyte_core::backend::{Backend, Limits, ProgramId};
use halfbyte_core::graph::Graph;
use halfbyte_core::sampling::all_finite;
use halfbyte_core::step::{Feed, Span, Step};
use halfbyte_core::{Error, Result, TokenId};
use pollster::block_on;

use super::stream::ResidualStream;
use crate::settings::{Listener, Progress, STEP_ROWS};

pub struct Runner<'a> {
    backend: Box<dyn Backend>,
    limits: Limits,
    listener: Listener<'a>,
    task: &'static str,
    done: usize,
    total: usize,
}

impl<'a> Runner<'a> {
    pub fn new(backend: Box<dyn Backend>, longest_window: usize, listener: Listener<'a>) -> Self {
        let limits = Limits::alone(STEP_ROWS, 1, longest_window);
        Self { backend, limits, listener, task: "", done: 0, total: 0 }
    }

    pub fn backend(&mut self) -> &mut dyn Backend {
        &mut *self.backend
    }

    pub fn notice(&mut self, line: &str) {
        (self.listener)(Progress::Notice(line));
    }

    /// Starts a task of `total` rows.
    pub fn begin_task(&mut self, task: &'static str, done: usize, total: usize) {
        self.task = task;
        self.done = done;
        self.total = total;
        self.add_progress(0);
    }

    fn add_progress(&mut self, rows: usize) {
        self.done += rows;
        (self.listener)(Progress::Step { task: self.task, done: self.done, total: self.total });
    }

    /// Feeds each window to `graph` from an empty KV cache. `on_step` gets each step's rows, input and taps.
    pub fn run_windows<const TAPS: usize>(
        &mut self,
        graph: &Graph,
        input: &ResidualStream,
        windows: &[Range<usize>],
        mut on_step: impl FnMut(Range<usize>, Vec<f32>, [Vec<f32>; TAPS]) -> Result<()>,
    ) -> Result<()> {
        let program = block_on(self.backend.compile(graph, self.limits.clone(), None))?.id;
        for window in windows {
            for start in window.clone().step_by(STEP_ROWS) {
                let rows = start..window.end.min(start + STEP_ROWS);
                let positions = rows.start - window.start..rows.end - window.start;
                let (activations, taps) = self.step(program, positions, input.read(&rows)?)?;
                on_step(rows.clone(), activations, taps)?;
                self.add_progress(rows.len());
            }
        }
        self.backend.release_program(program);
        Ok(())
    }

    /// Returns the input `numbers` again, which saves a copy, and the taps.
    fn step<const TAPS: usize>(
        &mut self,
        program: ProgramId,
        positions: Range<usize>,
        numbers: Vec<f32>,
    ) -> Result<(Vec<f32>, [Vec<f32>; TAPS])> {
        let mut step = Step {
            tokens: vec![TokenId(0); positions.len()],
            spans: vec![Span::alone(positions)],
            feeds: vec![Feed { port: 0, first_row: 0, numbers }],
            ..Step::default()
        };
        let ticket = self.backend.submit(program, &step)?;
        let taps = block_on(self.backend.read(ticket))?.taps;
        match <[_; TAPS]>::try_from(taps) {
            Ok(taps) if taps.iter().all(|tap| all_finite(tap)) => Ok((step.feeds.remove(0).numbers, taps)),
            _ => Err(Error::Backend(
                "the model produced NaN or infinite numbers; its weights are damaged or overflow".into(),
            )),
        }
    }
}
