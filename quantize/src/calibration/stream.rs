//! Residual streams on disk, with one f32 row for each token of the corpus.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::panic::resume_unwind;
use std::path::PathBuf;
use std::sync::mpsc::sync_channel;
use std::thread;

use halfbyte_core::{Error, Result};
use pollster::block_on;

use crate::job::Job;
use crate::text::Corpus;
use crate::workdir::Workdir;

/// Streams that are done with, for the next ones to be written over. All have the same length.
const SPARES: [&str; 2] = ["spare.0", "spare.1"];
const SCRATCH: &str = "middle";

/// Takes a stream's next rows.
type SendRows<'a> = &'a mut dyn FnMut(Vec<f32>) -> Result<()>;

pub struct ResidualStream {
    file: File,
    path: PathBuf,
    pub width: usize,
}

impl ResidualStream {
    pub fn open(workdir: &Workdir, name: &str, width: usize) -> Result<Self> {
        let path = workdir.state_path(name);
        Ok(Self { file: File::open(&path).map_err(|cause| Workdir::damaged(&path, cause))?, path, width })
    }

    /// Makes the stream called `name` from the rows that `fill` sends, and saves it for a resume.
    pub fn write(
        workdir: &Workdir,
        name: &str,
        width: usize,
        fill: impl FnOnce(SendRows) -> Result<()>,
    ) -> Result<Self> {
        let mut file = workdir.create_partial_over(&SPARES)?;
        write_behind(workdir, fill, |rows| file.write(&rows).and_then(|()| file.save_if_due()))?;
        workdir.keep_as_state(file, name)?;
        Self::open(workdir, name, width)
    }

    /// Makes a stream that a resume does not need, over the last such one. It need never reach the disk.
    pub fn write_scratch(workdir: &Workdir, width: usize, fill: impl FnOnce(SendRows) -> Result<()>) -> Result<Self> {
        let mut file = workdir.create_partial_over(&[SCRATCH])?;
        write_behind(workdir, fill, |rows| file.write(&rows))?;
        workdir.keep_as_scratch(file, SCRATCH)?;
        Self::open(workdir, SCRATCH, width)
    }

    pub fn read(&self, rows: &Range<usize>) -> Result<Vec<f32>> {
        let mut activations = vec![0.0; rows.len() * self.width];
        let mut file = &self.file;
        file.seek(SeekFrom::Start((rows.start * self.width * size_of::<f32>()) as u64))
            .and_then(|_| file.read_exact(bytemuck::cast_slice_mut(&mut activations)))
            .map_err(|cause| Workdir::damaged(&self.path, cause))?;
        Ok(activations)
    }
}

/// Runs `write` on a thread of its own, so that `fill` need not wait for the disk.
fn write_behind(
    workdir: &Workdir,
    fill: impl FnOnce(SendRows) -> Result<()>,
    write: impl FnMut(Vec<f32>) -> Result<()> + Send,
) -> Result<()> {
    let (sender, receiver) = sync_channel(2);
    thread::scope(|scope| {
        let writer = thread::Builder::new().spawn_scoped(scope, || receiver.into_iter().try_for_each(write));
        let writer = writer.map_err(|cause| workdir.unwritable(cause))?;
        let mut send = move |rows| sender.send(rows).map_err(|cause| Error::Backend(cause.to_string()));
        let filled = fill(&mut send);
        drop(send);
        // A failure to write is why sending failed, so it comes first.
        writer.join().unwrap_or_else(|panic| resume_unwind(panic)).and(filled)
    })
}

/// The input to one layer, in the dense model and in the quantized one.
pub struct Streams {
    pub dense: ResidualStream,
    pub quantized: ResidualStream,
}

impl Streams {
    pub fn dense_name(layer: usize) -> String {
        format!("dense.{layer}")
    }

    /// Embeddings are not quantized, so the first layer has one input in both models.
    pub fn quantized_name(layer: usize) -> String {
        if layer == 0 { Self::dense_name(layer) } else { format!("rounded.{layer}") }
    }

    pub fn open(workdir: &Workdir, layer: usize, width: usize) -> Result<Self> {
        Ok(Self {
            dense: ResidualStream::open(workdir, &Self::dense_name(layer), width)?,
            quantized: ResidualStream::open(workdir, &Self::quantized_name(layer), width)?,
        })
    }

    /// Makes spares of a layer's inputs. A file that cannot be renamed goes with the rest of the state at the end.
    pub fn discard(workdir: &Workdir, layer: usize) {
        for (name, spare) in [Self::dense_name(layer), Self::quantized_name(layer)].iter().zip(SPARES) {
            fs::rename(workdir.state_path(name), workdir.state_path(spare)).ok();
        }
    }

    /// Frees the room that only converting a layer needs.
    pub fn remove_spares(workdir: &Workdir) {
        for name in SPARES.into_iter().chain([SCRATCH]) {
            fs::remove_file(workdir.state_path(name)).ok();
        }
    }

    /// Writes the first layer's input. Rows come straight from the file, because a table can be larger than any layer.
    pub fn embed(job: &Job, workdir: &Workdir, corpus: &Corpus) -> Result<()> {
        let recipe = job.embedding()?;
        let table = job.tensors.get(&recipe.parts[0].name)?;
        let mut file = workdir.create_partial()?;
        for token in corpus.calibration.iter().chain(&corpus.held_out).flatten().map(|token| token.index()) {
            if token >= recipe.outputs() {
                let problem = format!("has no row for the tokenizer's token {token}; check that both are of one model");
                return Err(table.error(problem));
            }
            let row = block_on(table.read_floats(job.folder.source(), token..token + 1, recipe.inputs.clone()))?;
            file.write(&Vec::from_iter(row.to_f32().iter().map(|number| number * job.config().embedding_scale)))?;
        }
        workdir.keep_as_state(file, &Self::dense_name(0))
    }
}
