//! Runs the vision tower on tiles as the language model reaches them, and caches the latest results.

use std::collections::VecDeque;
use std::ops::Range;

use crate::backend::{Executor, Limits, ProgramId};
use crate::image::{Tile, Tiling};
use crate::models::Tower;
use crate::step::{Feed, OutputRow, Span, Step};
use crate::{Error, Result, TokenId};

/// Some of a tile's rows, and where in a step they go.
#[derive(Clone, Debug)]
pub struct ImageSlice {
    pub tile: Tile,
    pub rows: Range<usize>,
    pub first_row: usize,
}

/// A compiled vision tower.
pub struct VisionEncoder {
    program: ProgramId,
    tiling: Tiling,
    patches: Vec<Option<usize>>,
    /// The tower's step, which is the same for every tile but for its first feed.
    step: Step,
    /// Encoded tiles by digest, the most recently used last.
    cache: VecDeque<([u8; 32], Vec<f32>)>,
    /// How many tiles have gone through the tower.
    pub encoded: u64,
}

impl VisionEncoder {
    /// The most that the cache of encoded tiles takes.
    pub const MEMORY_BYTES: usize = 128 << 20;

    /// The one step that `tower` takes.
    pub fn limits(tower: &Tower) -> Limits {
        Limits::alone(tower.patches.len(), tower.output_rows.len(), tower.patches.len())
    }

    /// `fixed_rows` go to the tower's ports from 1 on.
    pub fn new(program: ProgramId, tower: Tower, tiling: Tiling, fixed_rows: Vec<Vec<f32>>) -> Self {
        let rows = tower.patches.len();
        let feeds = [Vec::new()].into_iter().chain(fixed_rows).enumerate();
        let step = Step {
            tokens: vec![TokenId(0); rows],
            spans: vec![Span::alone(0..rows)],
            output_rows: tower.output_rows.iter().copied().map(OutputRow::greedy).collect(),
            feeds: feeds.map(|(port, numbers)| Feed { port, first_row: 0, numbers }).collect(),
            ..Step::default()
        };
        Self { program, tiling, patches: tower.patches, step, cache: VecDeque::new(), encoded: 0 }
    }

    pub(super) async fn feed(
        &mut self,
        backend: &mut dyn Executor,
        ImageSlice { tile, rows, first_row }: ImageSlice,
    ) -> Result<Feed> {
        let numbers = self.rows(backend, &tile).await?;
        let width = numbers.len() / tile.tokens;
        Ok(Feed { port: 0, first_row, numbers: numbers[rows.start * width..rows.end * width].to_vec() })
    }

    /// The language model's input for a tile.
    pub async fn rows(&mut self, backend: &mut dyn Executor, tile: &Tile) -> Result<&[f32]> {
        let known = self.cache.iter().position(|(digest, _)| *digest == tile.digest);
        let entry = match known.and_then(|place| self.cache.remove(place)) {
            Some(entry) => entry,
            None => (tile.digest, self.encode(backend, tile).await?),
        };
        let room = (Self::MEMORY_BYTES / size_of_val(&entry.1[..])).saturating_sub(1);
        self.cache.drain(..self.cache.len().saturating_sub(room));
        Ok(&self.cache.push_back_mut(entry).1)
    }

    async fn encode(&mut self, backend: &mut dyn Executor, tile: &Tile) -> Result<Vec<f32>> {
        let width = 3 * self.tiling.patch.pow(2);
        let numbers = &mut self.step.feeds[0].numbers;
        numbers.clear();
        for (row, patch) in self.patches.iter().enumerate() {
            numbers.extend(patch.iter().flat_map(|&patch| self.tiling.patch(tile, patch)));
            numbers.resize((row + 1) * width, 0.0);
        }
        self.encoded += 1;
        let ticket = backend.submit(self.program, &self.step)?;
        backend.read(ticket).await?.taps.pop().ok_or_else(|| Error::Backend("the vision tower gave nothing".into()))
    }
}
