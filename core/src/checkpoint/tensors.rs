//! The table of contents of a folder's safetensors files. Only headers are read, and each is checked against its file.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;

use super::document::refuse_lfs_pointer;
use super::{Source, read_documents};
use crate::weights::{Float, Floats};
use crate::{Error, Result};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX_FILE: &str = "model.safetensors.index.json";
/// The limit that the format itself sets.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const DOWNLOAD_AGAIN: &str = "download it again";

/// Where each tensor of a folder is.
#[derive(Debug)]
pub struct Tensors {
    by_name: HashMap<String, Tensor>,
    /// The file that should list every tensor, for errors.
    listing: String,
    /// The shard that the index gives each tensor, for errors.
    shard_of: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub(super) struct Tensor {
    name: String,
    file: Arc<str>,
    path: Arc<str>,
    start: u64,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
}

#[derive(serde::Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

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

impl Tensors {
    /// Reads the headers of a single or sharded checkpoint, or gives `None` if the folder has neither.
    pub async fn open(source: &dyn Source) -> Result<Option<Self>> {
        if let Some(size) = source.size(SINGLE_FILE).await? {
            let by_name = read_header(source, SINGLE_FILE, size).await?;
            return Ok(Some(Self { by_name, listing: source.path(SINGLE_FILE), shard_of: BTreeMap::new() }));
        }
        let documents = read_documents(source, &[INDEX_FILE]).await?;
        let Some(index) = documents.get(INDEX_FILE) else { return Ok(None) };
        let Index { weight_map } = index.json()?;
        let (mut by_name, mut seen) = (HashMap::new(), BTreeSet::new());
        for (name, shard) in weight_map.iter().filter(|(_, shard)| seen.insert(*shard)) {
            if shard.contains(['/', '\\', ':']) {
                return Err(index.error(format!("puts `{name}` in `{shard}`; shards must lie beside the index")));
            }
            let size = source.size(shard).await?.ok_or_else(|| {
                Error::file(source.path(shard), format!("is missing, and holds `{name}`; {DOWNLOAD_AGAIN}"))
            })?;
            let mut tensors = read_header(source, shard, size).await?;
            tensors.retain(|name, _| weight_map.get(name).is_none_or(|listed| listed == shard));
            by_name.extend(tensors);
        }
        let shard_of = weight_map.into_iter().map(|(name, shard)| (name, source.path(&shard))).collect();
        Ok(Some(Self { by_name, listing: source.path(INDEX_FILE), shard_of }))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub(super) fn get(&self, name: &str) -> Result<&Tensor> {
        self.by_name.get(name).ok_or_else(|| {
            let problem =
                format!("has no tensor `{name}`, which config.json implies; check that both are of one model");
            Error::file(self.shard_of.get(name).unwrap_or(&self.listing), problem)
        })
    }
}

async fn read_header(source: &dyn Source, file: &str, size: u64) -> Result<HashMap<String, Tensor>> {
    let path = source.path(file);
    let start = source.read(file, 0..size.min(64)).await?;
    refuse_lfs_pointer(&path, &start)?;
    let damaged = |problem: String| Error::file(&path, format!("{problem}; {DOWNLOAD_AGAIN}"));
    let length = match start.first_chunk().map(|&bytes| u64::from_le_bytes(bytes)) {
        Some(length) if length > MAX_HEADER_BYTES => return Err(damaged("is not a safetensors file".into())),
        Some(length) if 8 + length <= size => length,
        _ => return Err(damaged(format!("is cut short at {size} bytes, inside its header"))),
    };
    let header: Header = serde_json::from_slice(&source.read(file, 8..8 + length).await?)
        .map_err(|cause| damaged(format!("has a damaged safetensors header: {cause}")))?;

    let mut listed: Vec<_> = header.tensors.into_iter().collect();
    listed.sort_by_key(|(_, info)| info.data_offsets);
    let (shared_file, shared_path) = (Arc::from(file), Arc::from(path.as_str()));
    let mut offset = 0;
    let tensors = listed.into_iter().map(|(name, info)| {
        let (start, end) = info.data_offsets;
        if !info.is_sound_at(std::mem::replace(&mut offset, end)) {
            return Err(damaged(format!("has a damaged safetensors header: tensor `{name}` has wrong offsets")));
        }
        if end > size - 8 - length {
            return Err(damaged(format!("is cut short at {size} bytes, inside tensor `{name}`")));
        }
        let (file, path, start) = (Arc::clone(&shared_file), Arc::clone(&shared_path), 8 + length + start);
        Ok((name.clone(), Tensor { name, file, path, start, dtype: info.dtype, shape: info.shape }))
    });
    tensors.collect()
}

impl Tensor {
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::file(&self.path, format!("tensor `{}` {problem}", self.name))
    }

    pub fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        if self.shape == shape {
            return Ok(());
        }
        let found = &self.shape;
        Err(self
            .error(format!("has shape {found:?} but config.json implies {shape:?}; check that both are of one model")))
    }

    pub fn float(&self) -> Result<Float> {
        match self.dtype {
            Dtype::F32 => Ok(Float::F32),
            Dtype::F16 => Ok(Float::F16),
            Dtype::BF16 => Ok(Float::Bf16),
            other => Err(self.error(format!("has type {other}, which is not supported; it must be F32, F16 or BF16"))),
        }
    }

    fn row_bytes(&self) -> u64 {
        (self.shape[1..].iter().product::<usize>() * self.dtype.bitsize() / 8) as u64
    }

    /// Its file, and its place there.
    pub fn extent(&self) -> (&str, Range<u64>) {
        (&self.file, self.start..self.start + self.shape[0] as u64 * self.row_bytes())
    }

    /// The bytes of a range along the first dimension.
    pub async fn read_rows(&self, source: &dyn Source, rows: Range<usize>) -> Result<Vec<u8>> {
        let row_bytes = self.row_bytes();
        source
            .read(&self.file, self.start + rows.start as u64 * row_bytes..self.start + rows.end as u64 * row_bytes)
            .await
    }

    /// Like [`Self::read_rows`], for floats, which must be finite.
    pub async fn read_floats(&self, source: &dyn Source, rows: Range<usize>) -> Result<Floats> {
        let floats = Floats { float: self.float()?, bytes: self.read_rows(source, rows).await? };
        if floats.all_finite() { Ok(floats) } else { Err(self.not_finite()) }
    }

    pub fn not_finite(&self) -> Error {
        self.error("holds NaN or infinity; download or quantize the model again")
    }
}
