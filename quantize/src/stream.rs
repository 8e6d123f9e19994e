//! Residual streams on disk: one f32 row for each token, the calibration windows first and the held-out ones after.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use halfbyte_core::Result;
use pollster::block_on;

use crate::conversion::Job;
use crate::output::workdir::Workdir;
use crate::text::Corpus;

pub struct Stream {
    file: File,
    path: PathBuf,
    pub width: usize,
}

impl Stream {
    /// Those of the dense model's input to a layer, and of the rounded model's. Embeddings are not rounded.
    pub fn names(layer: usize) -> [String; 2] {
        ["dense", if layer == 0 { "dense" } else { "rounded" }].map(|model| format!("{model}.{layer}"))
    }

    pub fn pair(workdir: &Workdir, layer: usize, width: usize) -> Result<[Self; 2]> {
        let [dense, rounded] = Self::names(layer);
        Ok([Self::open(workdir, &dense, width)?, Self::open(workdir, &rounded, width)?])
    }

    /// What this leaves behind goes with the rest of the unfinished state.
    pub fn discard(workdir: &Workdir, layer: usize) {
        for name in Self::names(layer) {
            fs::remove_file(workdir.state(&name)).ok();
        }
    }

    pub fn open(workdir: &Workdir, name: &str, width: usize) -> Result<Self> {
        let path = workdir.state(name);
        Ok(Self { file: File::open(&path).map_err(|cause| Workdir::damaged(&path, cause))?, path, width })
    }

    pub fn read(&self, rows: &Range<usize>) -> Result<Vec<f32>> {
        let (mut numbers, mut file) = (vec![0.0; rows.len() * self.width], &self.file);
        file.seek(SeekFrom::Start((rows.start * self.width * size_of::<f32>()) as u64))
            .and_then(|_| file.read_exact(bytemuck::cast_slice_mut(&mut numbers)))
            .map_err(|cause| Workdir::damaged(&self.path, cause))?;
        Ok(numbers)
    }
}

/// Where each window's rows are.
pub struct Windows {
    pub calibration: Vec<Range<usize>>,
    pub held_out: Vec<Range<usize>>,
}

impl Windows {
    pub fn of(corpus: &Corpus) -> Self {
        let mut end = 0;
        let [calibration, held_out] = [&corpus.calibration, &corpus.held_out].map(|windows| {
            Vec::from_iter(windows.iter().map(|window| {
                end += window.len();
                end - window.len()..end
            }))
        });
        Self { calibration, held_out }
    }

    pub fn all(&self) -> Vec<Range<usize>> {
        [&self.calibration[..], &self.held_out].concat()
    }

    pub fn longest(&self) -> usize {
        self.all().iter().map(Range::len).max().unwrap_or(0)
    }

    pub fn rows(windows: &[Range<usize>]) -> usize {
        windows.iter().map(Range::len).sum()
    }
}

/// Starts the streams. Rows come straight from the file, because a table can be larger than any layer.
pub fn embed(job: &Job, workdir: &Workdir, corpus: &Corpus) -> Result<()> {
    let recipe = job.embedding()?;
    let (table, mut draft) = (job.tensors.get(&recipe.parts[0].name)?, workdir.draft()?);
    for token in corpus.calibration.iter().chain(&corpus.held_out).flatten().map(|token| token.index()) {
        if token >= recipe.outputs() {
            return Err(
                table.error(format!("has no row for the tokenizer's token {token}; check that both are of one model"))
            );
        }
        draft.write(
            &block_on(table.read_floats(job.folder.source(), token..token + 1, recipe.inputs.clone()))?.to_f32(),
        )?;
    }
    workdir.keep(draft, &Stream::names(0)[0])
}
