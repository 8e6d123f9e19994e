//! The images of one sequence: which of their tiles it waits for, their rows in its steps, and where rope places them.

use std::ops::Range;

use super::vision::Features;
use crate::graph::RopePosition;
use crate::image::Tile;
use crate::step::Feed;

/// Each tile, after the position of its first row. They are in order.
type Tiles = [(usize, Tile)];

/// The features that a sequence has been given and has not passed, and those that it lacks.
#[derive(Default)]
pub struct EncodedTiles {
    /// By digest.
    held: Vec<([u8; 32], Features)>,
    /// What its next chunk lacks, in order.
    awaited: Vec<Tile>,
}

impl EncodedTiles {
    pub fn awaited(&self) -> &[Tile] {
        &self.awaited
    }

    /// Takes a tile's features, if it waits for them.
    pub fn supply(&mut self, tile: &Tile, features: &Features) {
        if self.awaited.extract_if(.., |awaited| awaited.digest == tile.digest).count() > 0 {
            self.held.push((tile.digest, features.clone()));
        }
    }

    /// The feeds for a chunk that starts at `first_row` of its step. If any is lacking, it waits for those tiles.
    pub fn feeds(&mut self, tiles: &Tiles, positions: Range<usize>, first_row: usize) -> Option<Vec<Feed>> {
        let ahead = &tiles[tiles.partition_point(|(first, tile)| first + tile.tokens <= positions.start)..];
        let own = &ahead[..ahead.partition_point(|(first, _)| *first < positions.end)];
        let features_of =
            |tile: &Tile| self.held.iter().find(|(digest, _)| *digest == tile.digest).map(|(_, held)| held);
        self.awaited = own.iter().map(|(_, tile)| tile).filter(|tile| features_of(tile).is_none()).cloned().collect();
        if !self.awaited.is_empty() {
            return None;
        }
        let mut feeds = Vec::new();
        for (first, tile) in own {
            let shared = positions.start.max(*first)..positions.end.min(first + tile.tokens);
            for (port, rows) in features_of(tile)?.iter().enumerate() {
                let width = rows.len() / tile.tokens;
                let numbers = rows[(shared.start - first) * width..][..shared.len() * width].to_vec();
                feeds.push(Feed { port, first_row: first_row + shared.start - positions.start, numbers });
            }
        }
        let is_ahead = |(first, tile): &&(usize, Tile)| first + tile.tokens > positions.end;
        self.held.retain(|(digest, _)| ahead.iter().filter(is_ahead).any(|(_, tile)| tile.digest == *digest));
        Some(feeds)
    }
}

/// M-RoPE's positions, or none if they are the sequence's own. An image that starts at `p` has `(p, p + row, p + column)`,
/// and text resumes after the longer of its sides.
pub fn rope_positions(tiles: &Tiles, positions: Range<usize>) -> Vec<RopePosition> {
    if tiles.first().is_none_or(|(_, tile)| tile.token_columns.is_none()) {
        return Vec::new();
    }
    let place = |position: usize| {
        let mut lag = 0;
        for (first, tile) in tiles.iter().take_while(|(first, _)| *first <= position) {
            let columns = tile.token_columns.unwrap_or(1);
            let index = position - first;
            if index < tile.tokens {
                return [0, index / columns, index % columns].map(|offset| (first - lag + offset) as u32);
            }
            lag += tile.tokens - columns.max(tile.tokens / columns);
        }
        [(position - lag) as u32; 3]
    };
    positions.map(place).collect()
}
