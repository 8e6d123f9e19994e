//! The header of a safetensors file.

use std::collections::HashMap;

use safetensors::Dtype;

use super::Source;
use super::listing::{ListedTensor, damaged, is_countable};
use crate::{Error, Result};

/// The limit that the format itself sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// Parsed here because the safetensors crate keeps offsets in a `usize`,
/// and so in wasm cannot read a shard of over 4 GiB.
#[derive(serde::Deserialize)]
struct Header {
    #[serde(rename = "__metadata__")]
    _metadata: Option<serde::de::IgnoredAny>,
    #[serde(flatten)]
    tensors: HashMap<String, Entry>,
}

#[derive(serde::Deserialize)]
struct Entry {
    dtype: Dtype,
    shape: Vec<usize>,
    data_offsets: (u64, u64),
}

impl Entry {
    /// Whether the tensor starts at `offset`, and is as long as its shape says.
    fn is_valid_at(&self, offset: u64) -> bool {
        let bits = self.shape.iter().try_fold(self.dtype.bitsize() as u64, |bits, &size| bits.checked_mul(size as u64));
        let end = bits.filter(|bits| bits % 8 == 0).and_then(|bits| offset.checked_add(bits / 8));
        end.is_some_and(|end| self.data_offsets == (offset, end))
    }
}

/// Lists the file's tensors. `start` is its first bytes.
pub(super) async fn list(source: &dyn Source, file: &str, size: u64, start: &[u8]) -> Result<Vec<ListedTensor>> {
    let damaged = |problem: String| damaged(source, file, problem);
    let length = match start.first_chunk().map(|&bytes| u64::from_le_bytes(bytes)) {
        Some(length) if length > MAX_HEADER_BYTES => return Err(damaged("is not a safetensors file".into())),
        Some(length) if 8 + length <= size => length,
        _ => return Err(damaged(format!("is cut short at {size} bytes, inside its header"))),
    };
    let header: Header = serde_json::from_slice(&source.read(file, 8..8 + length).await?).map_err(|cause| {
        // The only enum in a header is a tensor's type, and the format keeps gaining those.
        match cause.to_string().strip_prefix("unknown variant ").and_then(|rest| rest.split(',').next()) {
            Some(dtype) => Error::file(
                source.path(file),
                format!("has a tensor of type {dtype}, which is not supported; use another copy of the model"),
            ),
            None => damaged(format!("has a damaged safetensors header: {cause}")),
        }
    })?;

    let mut entries: Vec<_> = header.tensors.into_iter().collect();
    entries.sort_by_key(|(_, entry)| entry.data_offsets);
    let data_start = 8 + length;
    let mut tensors = Vec::new();
    let mut offset = 0;
    for (name, entry) in entries {
        let (start, end) = entry.data_offsets;
        if !entry.is_valid_at(offset) {
            return Err(damaged(format!("has a damaged safetensors header: tensor `{name}` has wrong offsets")));
        }
        if !is_countable(entry.shape.iter().map(|&size| size as u64)) {
            return Err(damaged(format!("has a damaged safetensors header: tensor `{name}` has an impossible shape")));
        }
        if end > size - data_start {
            return Err(damaged(format!("is cut short at {size} bytes, inside tensor `{name}`")));
        }
        tensors.push(ListedTensor { name, start: data_start + start, dtype: entry.dtype, shape: entry.shape });
        offset = end;
    }
    Ok(tensors)
}
