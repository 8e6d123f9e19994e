//! The header of a safetensors file.

use std::collections::HashMap;

use safetensors::Dtype;

use super::Source;
use super::tensors::{Listed, damaged};
use crate::Result;

/// The limit that the format itself sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The safetensors crate keeps offsets in a `usize`, so in wasm it cannot read a shard of over 4 GiB.
#[derive(serde::Deserialize)]
struct Header {
    #[serde(rename = "__metadata__")]
    _notes: Option<serde::de::IgnoredAny>,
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
    /// Whether it starts at `offset`, and is as long as its shape says.
    fn is_sound_at(&self, offset: u64) -> bool {
        let bits = self.shape.iter().try_fold(self.dtype.bitsize() as u64, |bits, &size| bits.checked_mul(size as u64));
        let end = bits.filter(|bits| bits % 8 == 0).and_then(|bits| offset.checked_add(bits / 8));
        end.is_some_and(|end| self.data_offsets == (offset, end))
    }
}

/// `start` is the file's first bytes.
pub(super) async fn list(source: &dyn Source, file: &str, size: u64, start: &[u8]) -> Result<Vec<Listed>> {
    let damaged = |problem: String| damaged(source, file, problem);
    let length = match start.first_chunk().map(|&bytes| u64::from_le_bytes(bytes)) {
        Some(length) if length > MAX_HEADER_BYTES => return Err(damaged("is not a safetensors file".into())),
        Some(length) if 8 + length <= size => length,
        _ => return Err(damaged(format!("is cut short at {size} bytes, inside its header"))),
    };
    let header: Header = serde_json::from_slice(&source.read(file, 8..8 + length).await?)
        .map_err(|cause| damaged(format!("has a damaged safetensors header: {cause}")))?;

    let mut listed: Vec<_> = header.tensors.into_iter().collect();
    listed.sort_by_key(|(_, info)| info.data_offsets);
    let mut offset = 0;
    let tensors = listed.into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        if !info.is_sound_at(std::mem::replace(&mut offset, end)) {
            return Err(damaged(format!("has a damaged safetensors header: tensor `{name}` has wrong offsets")));
        }
        if end > size - 8 - length {
            return Err(damaged(format!("is cut short at {size} bytes, inside tensor `{name}`")));
        }
        Ok(Listed { name, start: 8 + length + start, dtype: info.dtype, shape: info.shape })
    });
    tensors.collect()
}
