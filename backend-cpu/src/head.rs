//! The `Sample` op: takes each output row through the [screen](halfbyte_core::screen), the full head, or both.

use halfbyte_core::Result;
use halfbyte_core::graph::Sample;
use halfbyte_core::sampling::Candidate;
use halfbyte_core::screen::{self, HeadCounts, Ledger, Outcome};
use halfbyte_core::step::{OutputRow, RowOutput};

use crate::isa::Isa;
use crate::kernels::activations::grown;
use crate::kernels::dense::Dense;
use crate::kernels::matmul::Epilogue;
use crate::kernels::screen::Screen;
use crate::pool::Pool;
use crate::run::{Run, misused, pick};
use crate::weight::Weight;

/// The tokens that a thread rescores at a time: several microseconds of reading.
const RESCORE_GRAIN: usize = 64;

/// What one program's head keeps from step to step.
#[derive(Default)]
pub struct Head {
    logits: Vec<f32>,
    ledger: Ledger,
}

impl Head {
    pub fn sample<I: Isa>(
        &mut self,
        run: &mut Run<I>,
        op: &Sample,
        hidden: &[&[f32]],
        rows: &[OutputRow],
    ) -> Result<Vec<RowOutput>> {
        let mut outcomes = vec![None; rows.len()];
        let vocabulary = match run.weights.get(op.head)? {
            Weight::Dense(dense, Some(screen)) => {
                let chosen = self.ledger.choose(rows);
                run.normalize(&pick(hidden, &chosen), Some(op.norm), dense.spec.inputs)?;
                let chosen_rows = Vec::from_iter(chosen.iter().map(|&index| &rows[index]));
                for (&index, outcome) in chosen.iter().zip(self.search(run, dense, screen, &chosen_rows)) {
                    outcomes[index] = Some(outcome);
                }
                dense.spec.outputs
            }
            Weight::Dense(dense, None) => dense.spec.outputs,
            Weight::Quantized(panels) => panels.spec.outputs,
            Weight::Vector(_) | Weight::Shorts(_) => return Err(misused(op.head)),
        };
        self.ledger.record(vocabulary, rows, &outcomes);

        let screened = |outcome: &Option<Outcome>| RowOutput { token: outcome.and_then(|it| it.token), logits: None };
        let mut outputs = Vec::from_iter(outcomes.iter().map(screened));
        let left = Vec::from_iter((0..rows.len()).filter(|&index| outputs[index].token.is_none()));
        let logits = grown(&mut self.logits, left.len() * vocabulary);
        run.matmul(&pick(hidden, &left), Some(op.norm), op.head, Epilogue::store(logits))?;
        let sampled = run.pool.map_chunks(logits, vocabulary, |row, logits| {
            let OutputRow { sampling, wants_logits, .. } = &rows[left[row]];
            let copy = wants_logits.then(|| logits.to_vec());
            RowOutput { token: sampling.sample(logits), logits: copy }
        });
        for (&index, output) in left.iter().zip(sampled) {
            outputs[index] = output;
        }
        Ok(outputs)
    }

    pub fn take_counts(&mut self) -> HeadCounts {
        self.ledger.take_counts()
    }

    /// Screens the normalised rows in `run.floats`.
    fn search<I: Isa>(&mut self, run: &mut Run<I>, head: &Dense, screen: &Screen, rows: &[&OutputRow]) -> Vec<Outcome> {
        let isa = run.isa;
        let hidden = &*run.floats;
        let queries = Vec::from_iter((0..rows.len()).map(|row| screen.query(hidden.row(row))));
        let scores = grown(&mut self.logits, rows.len() * head.spec.outputs);
        screen.score(isa, run.pool, run.bytes, &queries, scores);

        let search = |row: usize, scores: &mut [f32], pool: Option<&mut Pool>| {
            screen.raise(isa, &queries[row], scores);
            screen::sample(&rows[row].sampling, scores, Rescorer { isa, head, hidden: hidden.row(row), pool })
        };
        match rows.len() {
            1 => vec![search(0, scores, Some(run.pool))],
            _ => run.pool.map_chunks(scores, head.spec.outputs, |row, scores| search(row, scores, None)),
        }
    }
}

struct Rescorer<'a, I> {
    isa: I,
    head: &'a Dense,
    hidden: &'a [f32],
    /// A lone row shares its rescoring among the threads. Several rows get a thread each.
    pool: Option<&'a mut Pool>,
}

impl<I: Isa> screen::Rescorer for Rescorer<'_, I> {
    fn rescore(&mut self, candidates: &mut [Candidate]) {
        let rescore = |candidates: &mut [Candidate]| self.head.rescore(self.isa, self.hidden, candidates);
        match &mut self.pool {
            Some(pool) => pool.run_slices(candidates, RESCORE_GRAIN, rescore),
            None => rescore(candidates),
        }
    }

    #[inline(always)]
    fn vectorized<R>(&self, pass: impl FnOnce() -> R) -> R {
        self.isa.enter(pass)
    }
}
