//! Merges parts into shards, with no more than one part twice on the disk.
//!
//! A shard starts among the state as a header and a hole, and its checksum is saved before anything is moved. Each part
//! is then copied to its place, flushed and removed. So after a kill the parts that are left are what is still to do,
//! and the checksum tells if anything was lost meanwhile.

use std::fs::{self, File};
use std::io::{Seek, SeekFrom, Write};

use halfbyte::internal::Files;
use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Tensor, Tensors};
use ring::digest::{Context, SHA256};

use super::layout::{Shard, part_name, shards};
use super::shard;
use crate::checksum::{Checksums, hex};
use crate::job::Job;
use crate::settings::{Listener, Progress};
use crate::workdir::{CHECKSUMS, Workdir};

/// Makes each shard that is not yet `written`. All of its parts must be.
pub fn merge(job: &Job, workdir: &Workdir, written: &mut Checksums, listener: Listener) -> Result<()> {
    for shard in shards(job) {
        if !written.contains_key(&shard.name) {
            begin(job, workdir, &shard, written)?;
            complete(job, workdir, &shard, listener)?;
        }
    }
    Ok(())
}

/// Completes a shard that an earlier run began. The caller must check it, as it would any that is `written`.
pub fn resume(job: &Job, workdir: &Workdir, written: &Checksums, listener: Listener) -> Result<()> {
    let state = Files::new(&workdir.state_path(""));
    for shard in shards(job) {
        if written.contains_key(&shard.name) && shard::read(&state, &shard.name).is_ok() {
            listener(Progress::Notice(&format!("resuming the merge into {}", shard.name)));
            complete(job, workdir, &shard, listener)?;
        }
    }
    Ok(())
}

fn begin(job: &Job, workdir: &Workdir, shard: &Shard, written: &mut Checksums) -> Result<()> {
    let files = Files::new(workdir.folder());
    let names = Vec::from_iter(shard.parts.clone().map(|part| part_name(job, part)));
    let parts = names.iter().map(|name| shard::read(&files, name)).collect::<Result<Vec<_>>>()?;
    let mut tensors: Vec<&Tensor> = parts.iter().flat_map(Tensors::sorted).collect();
    tensors.sort_by_key(|tensor| shard::widest_first(tensor.dtype));
    let header = shard::header(tensors.iter().map(|tensor| (tensor.name.as_str(), tensor.dtype, &tensor.shape[..])));

    let mut hash = Context::new(&SHA256);
    hash.update(&header);
    let mut length = header.len() as u64;
    for chunk in tensors.iter().flat_map(|tensor| shard::chunks(tensor, &files)) {
        let chunk = chunk?;
        hash.update(&chunk);
        length += chunk.len() as u64;
    }
    let mut file = workdir.create_partial()?;
    file.write(&header)?;
    file.set_len(length)?;
    workdir.keep_as_state(file, &shard.name)?;

    written.retain(|name, _| !names.contains(name));
    written.insert(shard.name.clone(), hex(hash.finish()));
    workdir.save_state(CHECKSUMS, written)
}

fn complete(job: &Job, workdir: &Workdir, shard: &Shard, listener: Listener) -> Result<()> {
    let files = Files::new(workdir.folder());
    let places = shard::read(&Files::new(&workdir.state_path("")), &shard.name)?;
    let path = workdir.state_path(&shard.name);
    let unwritable = |cause| workdir.unwritable(cause);
    let mut file = File::options().write(true).open(&path).map_err(unwritable)?;
    for part in shard.parts.clone() {
        listener(Progress::Step { task: "merging", done: part, total: job.config().layers.len() + 1 });
        let name = part_name(job, part);
        // A part that does not open has been moved already, or else the shard will fail its checksum.
        for tensor in shard::read(&files, &name).iter().flat_map(Tensors::sorted) {
            let (_, place) = places.get(&tensor.name)?.extent();
            file.seek(SeekFrom::Start(place.start)).map_err(unwritable)?;
            for chunk in shard::chunks(tensor, &files) {
                file.write_all(&chunk?).map_err(unwritable)?;
            }
        }
        file.sync_all().map_err(unwritable)?;
        workdir.remove(&name)?;
    }
    drop(file);
    fs::rename(path, workdir.folder().join(&shard.name)).map_err(unwritable)
}
