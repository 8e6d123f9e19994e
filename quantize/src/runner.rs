//! Runs small graphs over spilled rows, and counts those rows as progress.

use std::ops::Range;

use halfbyte_core::backend::{Backend, Limits, ProgramId};
use halfbyte_core::graph::Graph;
use halfbyte_core::sampling::all_finite;
use halfbyte_core::step::{Feed, PAGE_TOKENS, PageId, Span, Step};
use halfbyte_core::{Error, Result, TokenId};
use pollster::block_on;

use crate::settings::{Listener, Progress};
use crate::stream::Stream;

/// Rows in a step. The same on every backend, so that sums are joined in one order.
pub const STEP_ROWS: usize = 256;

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
        let limits = Limits { rows: STEP_ROWS, output_rows: 1, pages: longest_window.div_ceil(PAGE_TOKENS) };
        Self { backend, limits, listener, task: "", done: 0, total: 0 }
    }

    pub fn backend(&mut self) -> &mut dyn Backend {
        &mut *self.backend
    }

    pub fn notice(&mut self, line: &str) {
        (self.listener)(Progress::Notice(line));
    }

    /// Starts a task of `total` rows.
    pub fn begin(&mut self, task: &'static str, done: usize, total: usize) {
        (self.task, self.done, self.total) = (task, done, total);
        self.count(0);
    }

    fn count(&mut self, rows: usize) {
        self.done += rows;
        (self.listener)(Progress::Step { task: self.task, done: self.done, total: self.total });
    }

    /// Feeds each window to `graph` from an empty cache. `take` gets each step's rows, its input and its taps.
    pub fn sweep<const TAPS: usize>(
        &mut self,
        graph: &Graph,
        input: &Stream,
        windows: &[Range<usize>],
        mut take: impl FnMut(Range<usize>, Vec<f32>, [Vec<f32>; TAPS]) -> Result<()>,
    ) -> Result<()> {
        let program = block_on(self.backend.compile(graph, self.limits))?.id;
        for window in windows {
            for start in window.clone().step_by(STEP_ROWS) {
                let rows = start..window.end.min(start + STEP_ROWS);
                let (numbers, taps) =
                    self.step(program, rows.start - window.start..rows.end - window.start, input.read(&rows)?)?;
                take(rows.clone(), numbers, taps)?;
                self.count(rows.len());
            }
        }
        self.backend.release_program(program);
        Ok(())
    }

    fn step<const TAPS: usize>(
        &mut self,
        program: ProgramId,
        positions: Range<usize>,
        numbers: Vec<f32>,
    ) -> Result<(Vec<f32>, [Vec<f32>; TAPS])> {
        let pages = (0..positions.end.div_ceil(PAGE_TOKENS) as u32).map(PageId).collect();
        let mut step = Step {
            tokens: vec![TokenId(0); positions.len()],
            spans: vec![Span { positions, pages }],
            output_rows: Vec::new(),
            feeds: vec![Feed { port: 0, first_row: 0, numbers }],
        };
        let ticket = self.backend.submit(program, &step)?;
        let taps = block_on(self.backend.read(ticket))?.taps;
        let sound = <[_; TAPS]>::try_from(taps).ok().filter(|taps| taps.iter().all(|tap| all_finite(tap)));
        let problem = "the model produced NaN or infinite numbers; its weights are damaged or overflow";
        Ok((step.feeds.remove(0).numbers, sound.ok_or_else(|| Error::Backend(problem.into()))?))
    }
}
