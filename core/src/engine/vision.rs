//! Runs the vision tower on tiles as the language model reaches them, and remembers the latest results.

use std::collections::VecDeque;
use std::ops::Range;

use crate::backend::{Executor, Limits, ProgramId};
use crate::image::{Tile, Tiling};
use crate::models::Tower;
use crate::sampling::RowSampling;
use crate::step::{Feed, OutputRow, PAGE_TOKENS, PageId, Span, Step};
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
    /// The same for every tile, but for its first feed.
    step: Step,
    /// By digest, the most recently used last.
    remembered: VecDeque<([u8; 32], Vec<f32>)>,
    /// How many tiles have gone through the tower.
    pub encoded: u64,
}

impl VisionEncoder {
    /// The most that remembered rows take.
    pub const MEMORY_BYTES: usize = 128 << 20;

    /// The one step that `tower` takes.
    pub fn limits(tower: &Tower) -> Limits {
        Limits {
            rows: tower.patches.len(),
            output_rows: tower.output_rows.len(),
            pages: tower.patches.len().div_ceil(PAGE_TOKENS),
        }
    }

    /// `fixed_rows` go to the tower's ports from 1 on.
    pub fn new(program: ProgramId, tower: Tower, tiling: Tiling, fixed_rows: Vec<Vec<f32>>) -> Self {
        let Limits { rows, pages, .. } = Self::limits(&tower);
        let feeds = [Vec::new()].into_iter().chain(fixed_rows).enumerate();
        let step = Step {
            tokens: vec![TokenId(0); rows],
            spans: vec![Span { positions: 0..rows, pages: (0..pages as u32).map(PageId).collect() }],
            output_rows: tower
                .output_rows
                .iter()
                .map(|&row| OutputRow { row, sampling: RowSampling::default(), wants_logits: false })
                .collect(),
            feeds: feeds.map(|(port, numbers)| Feed { port, first_row: 0, numbers }).collect(),
        };
        Self { program, tiling, patches: tower.patches, step, remembered: VecDeque::new(), encoded: 0 }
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
        let known = self.remembered.iter().position(|(digest, _)| *digest == tile.digest);
        let entry = match known.and_then(|place| self.remembered.remove(place)) {
            Some(entry) => entry,
            None => (tile.digest, self.encode(backend, tile).await?),
        };
        let room = (Self::MEMORY_BYTES / size_of_val(&entry.1[..])).saturating_sub(1);
        self.remembered.drain(..self.remembered.len().saturating_sub(room));
        Ok(&self.remembered.push_back_mut(entry).1)
    }

    async fn encode(&mut self, backend: &mut dyn Executor, tile: &Tile) -> Result<Vec<f32>> {
        let (width, numbers) = (3 * self.tiling.patch.pow(2), &mut self.step.feeds[0].numbers);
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
