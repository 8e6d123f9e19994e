//! `pytorch_model.bin`: a zip archive of a pickle and the tensors' bytes. The pickle is read as data, and never run.

mod endian;
mod opcode;
mod pickle;
#[cfg(test)]
mod tests;
mod zip;

use std::collections::HashMap;

use super::Source;
use super::listing::{ListedTensor, damaged, is_countable};
use crate::{Error, Result};
use zip::Archive;

/// Real pickles take about 150 bytes a tensor.
const MAX_PICKLE_BYTES: u64 = 8 << 20;

/// Lists the file's tensors. `start` is its first bytes.
pub(super) async fn list(source: &dyn Source, file: &str, size: u64, start: &[u8]) -> Result<Vec<ListedTensor>> {
    let refuse = |problem: &str| Error::file(source.path(file), format!("{problem}; use the model's safetensors"));
    if !start.starts_with(b"PK") {
        return Err(refuse("is not in the zip format that PyTorch has saved since 1.6"));
    }
    let archive = Archive::open(source, file, size).await?;
    let pickle = archive.find("data.pkl").await?;
    if pickle.end - pickle.start > MAX_PICKLE_BYTES {
        return Err(refuse(&format!("has a pickle of over {MAX_PICKLE_BYTES} bytes")));
    }
    if let Ok(order) = archive.find("byteorder").await
        && order.end - order.start == "big".len() as u64
    {
        return Err(refuse("was saved on a big-endian machine"));
    }

    let mut listed = Vec::new();
    let mut storages = HashMap::new();
    let pickle = source.read(file, pickle).await?;
    for (name, view) in pickle::read(&pickle).map_err(|problem| refuse(&problem))? {
        if !storages.contains_key(view.storage) {
            storages.insert(view.storage, archive.find(&format!("data/{}", view.storage)).await?);
        }
        let storage = &storages[view.storage];
        let element_bytes = view.dtype.bitsize() as u64 / 8;
        if !is_countable(view.shape.iter().copied()) {
            return Err(damaged(source, file, format_args!("has an impossible shape for tensor `{name}`")));
        }
        let count = view
            .contiguous_elements()
            .ok_or_else(|| refuse(&format!("has tensor `{name}` as a view that is not contiguous")))?;
        if count.saturating_add(view.offset).saturating_mul(element_bytes) > storage.end - storage.start {
            return Err(damaged(source, file, format_args!("has too few bytes for tensor `{name}`")));
        }
        let shape = view.shape.iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect();
        listed.push(ListedTensor {
            name: name.into(),
            start: storage.start + view.offset * element_bytes,
            dtype: view.dtype,
            shape,
        });
    }
    Ok(listed)
}
