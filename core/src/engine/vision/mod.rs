//! Runs the vision tower on the tiles that sequences wait for, a share of the work between two steps of the language
//! model, and caches the latest results.

mod job;
mod stages;

use std::collections::VecDeque;
use std::sync::Arc;

use crate::Result;
use crate::backend::{Executor, Limits, Program};
use crate::image::{Tile, Tiling};
use crate::models::Tower;
use crate::step::PAGE_TOKENS;
use crate::weights::WeightId;
use job::{Feeder, Job};
use stages::Planner;

/// A tower's step has so many rows for each of the language model's, within these bounds.
const ROWS_PER_TOKEN: usize = 4;
const MAX_ROWS: usize = 8192;

/// A tile's rows for each of the language model's ports: its embeddings, and then deepstack's.
pub type Features = Arc<[Vec<f32>]>;

/// A compiled vision tower.
pub struct VisionEncoder {
    program: Program,
    feeder: Feeder,
    planner: Planner,
    /// The tile that is part of the way through the tower.
    job: Option<Job>,
    /// Encoded tiles by digest, the most recently used last.
    cache: VecDeque<([u8; 32], Features)>,
    /// How many tiles have gone through the tower.
    pub encoded: u64,
}

impl VisionEncoder {
    /// The most that the cache of encoded tiles takes, unless it holds only one.
    pub const MEMORY_BYTES: usize = 128 << 20;

    /// The steps of `tower` for any tile that `tiling` cuts, beside a language model with these limits.
    pub fn limits(tower: &Tower, tiling: &Tiling, language: &Limits) -> Limits {
        let tile_rows = tiling.max_patches() + usize::from(tower.order.has_class_token);
        let usual_rows = (ROWS_PER_TOKEN * language.rows).next_power_of_two().min(MAX_ROWS);
        // A second chunk for a few rows more would read every weight again.
        let rows = if tile_rows < 2 * usual_rows { tile_rows } else { usual_rows.max(tower.order.least_rows()) };
        Limits {
            rows,
            output_rows: (rows / tower.order.merge.pow(2)).min(tiling.tokens),
            pages: vec![tile_rows.div_ceil(PAGE_TOKENS)],
            slots: 0,
            steps_in_flight: language.steps_in_flight,
        }
    }

    /// `tables` are for the tower's ports from 1 on. Between two steps of the language model it does about `turn_work`
    /// multiply-adds, of which a row takes `size_of` a matrix.
    pub fn new(
        program: Program,
        tower: Tower,
        tiling: Tiling,
        tables: Vec<Vec<f32>>,
        turn_work: u64,
        size_of: &dyn Fn(WeightId) -> u64,
    ) -> Self {
        let planner = Planner::new(&tower, &program.limits, turn_work, size_of);
        let feeder = Feeder { tower, tiling, tables };
        Self { program, feeder, planner, job: None, cache: VecDeque::new(), encoded: 0 }
    }

    /// The multiply-adds of one turn.
    pub(super) fn turn_work(&self) -> u64 {
        self.planner.turn_work
    }

    /// The tile to work on: the one that it has begun, or else the first. One that is no longer `awaited` is dropped.
    pub(super) fn next_tile<'a>(&mut self, mut awaited: impl Iterator<Item = &'a Tile> + Clone) -> Option<Tile> {
        self.job.take_if(|job| awaited.clone().all(|tile| tile.digest != job.tile.digest));
        self.job.as_ref().map(|job| job.tile.clone()).or_else(|| awaited.next().cloned())
    }

    /// A tile's features, if the cache has them.
    pub(super) fn cached(&mut self, tile: &Tile) -> Option<Features> {
        let place = self.cache.iter().position(|(digest, _)| *digest == tile.digest)?;
        let entry = self.cache.remove(place)?;
        Some(Arc::clone(&self.cache.push_back_mut(entry).1))
    }

    /// Works on a tile, in place of any other, until it is done or `work_left` is used up.
    pub async fn advance(
        &mut self,
        backend: &mut dyn Executor,
        tile: &Tile,
        work_left: &mut u64,
    ) -> Result<Option<Features>> {
        let begun = self.job.take().filter(|job| job.tile.digest == tile.digest);
        let mut job = begun.unwrap_or_else(|| Job::new(tile.clone(), &self.feeder, &self.planner));
        let mut in_flight = VecDeque::new();
        loop {
            let may_submit = *work_left > 0 && in_flight.len() < self.program.limits.steps_in_flight;
            if let Some(task) = job.tasks.pop_front_if(|_| may_submit) {
                *work_left = work_left.saturating_sub(task.work);
                in_flight.push_back((backend.submit(self.program.id, &job.step(&task, &self.feeder))?, task));
            } else if let Some((ticket, task)) = in_flight.pop_front() {
                job.keep(&task, &self.feeder, backend.read(ticket).await?.taps);
            } else {
                break;
            }
        }
        if !job.tasks.is_empty() {
            self.job = Some(job);
            return Ok(None);
        }
        self.encoded += 1;
        Ok(Some(self.remember(tile, job.into_features())))
    }

    fn remember(&mut self, tile: &Tile, features: Features) -> Features {
        let bytes_of = |features: &Features| features.iter().map(|rows| size_of_val(&rows[..])).sum::<usize>();
        let mut bytes = bytes_of(&features) + self.cache.iter().map(|(_, cached)| bytes_of(cached)).sum::<usize>();
        while let Some((_, oldest)) = self.cache.pop_front_if(|_| bytes > Self::MEMORY_BYTES) {
            bytes -= bytes_of(&oldest);
        }
        self.cache.push_back((tile.digest, Arc::clone(&features)));
        features
    }
}
