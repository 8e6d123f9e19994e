//! Which rows of a residual stream belong to each window: the calibration windows first, and the held-out ones after.

use std::ops::Range;

use halfbyte_core::TokenId;

use crate::text::Corpus;

pub struct Windows {
    pub calibration: Vec<Range<usize>>,
    pub held_out: Vec<Range<usize>>,
}

impl Windows {
    pub fn of(corpus: &Corpus) -> Self {
        let calibration = consecutive_rows(&corpus.calibration, 0);
        let held_out = consecutive_rows(&corpus.held_out, total_rows(&calibration));
        Self { calibration, held_out }
    }

    pub fn all(&self) -> Vec<Range<usize>> {
        [&self.calibration[..], &self.held_out].concat()
    }

    pub fn longest(&self) -> usize {
        self.all().iter().map(Range::len).max().unwrap_or(0)
    }
}

pub fn total_rows(windows: &[Range<usize>]) -> usize {
    windows.iter().map(Range::len).sum()
}

fn consecutive_rows(windows: &[Vec<TokenId>], mut start: usize) -> Vec<Range<usize>> {
    let mut ranges = Vec::new();
    for window in windows {
        ranges.push(start..start + window.len());
        start += window.len();
    }
    ranges
}
