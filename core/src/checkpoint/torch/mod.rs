//! `pytorch_model.bin`: a zip archive of a pickle and the tensors' bytes. The pickle is read as data, and never run.

mod pickle;
#[cfg(test)]
mod tests;
mod zip;

use std::collections::HashMap;

use super::Source;
use super::tensors::{Listed, damaged};
use crate::{Error, Result};
use zip::Archive;

/// Real ones take about 150 bytes a tensor.
const MAX_PICKLE_BYTES: u64 = 8 << 20;

/// `start` is the file's first bytes.
pub(super) async fn list(source: &dyn Source, file: &str, size: u64, start: &[u8]) -> Result<Vec<Listed>> {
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

    let (mut listed, mut storages) = (Vec::new(), HashMap::new());
    let pickle = source.read(file, pickle).await?;
    for (name, view) in pickle::read(&pickle).map_err(|problem| refuse(&problem))? {
        if !storages.contains_key(view.storage) {
            storages.insert(view.storage, archive.find(&format!("data/{}", view.storage)).await?);
        }
        let (storage, element) = (&storages[view.storage], view.dtype.bitsize() as u64 / 8);
        let count =
            view.count().ok_or_else(|| refuse(&format!("has tensor `{name}` as a view that is not contiguous")))?;
        if count.saturating_add(view.offset).saturating_mul(element) > storage.end - storage.start {
            return Err(damaged(source, file, format_args!("has too few bytes for tensor `{name}`")));
        }
        let shape = view.shape.iter().map(|&size| usize::try_from(size).unwrap_or(usize::MAX)).collect();
        listed.push(Listed {
            name: name.into(),
            start: storage.start + view.offset * element,
            dtype: view.dtype,
            shape,
        });
    }
    Ok(listed)
}

fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}
