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

/// One stored tensor. Its rows are along its first dimension, and its columns are all the others.
#[derive(Clone, Debug)]
pub struct Tensor {
    /// Its name in the checkpoint.
    pub name: String,
    file: Arc<str>,
    path: Arc<str>,
    start: u64,
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its dimensions.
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
            return Self::of_file(source, SINGLE_FILE, size).await.map(Some);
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

    /// Reads the header of one file.
    pub async fn of_file(source: &dyn Source, file: &str, size: u64) -> Result<Self> {
        let by_name = read_header(source, file, size).await?;
        Ok(Self { by_name, listing: source.path(file), shard_of: BTreeMap::new() })
    }

    /// Every tensor, by name.
    pub fn sorted(&self) -> Vec<&Tensor> {
        let mut all = Vec::from_iter(self.by_name.values());
        all.sort_by_key(|tensor| &tensor.name);
        all
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    /// The tensor that a model needs.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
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
    /// An error that names it and its file.
    pub fn error(&self, problem: impl std::fmt::Display) -> Error {
        Error::file(&self.path, format!("tensor `{}` {problem}", self.name))
    }

    pub(super) fn expect_shape(&self, shape: &[usize]) -> Result<()> {
        if self.shape == shape {
            return Ok(());
        }
        let found = &self.shape;
        Err(self
            .error(format!("has shape {found:?} but config.json implies {shape:?}; check that both are of one model")))
    }

    pub(super) fn expect_words(&self, shape: &[usize]) -> Result<()> {
        if self.dtype != Dtype::I32 {
            return Err(self.error(format!("has type {}, but packed weights must be I32", self.dtype)));
        }
        self.expect_shape(shape)
    }

    /// Its type, which must be a float's.
    pub fn float(&self) -> Result<Float> {
        match self.dtype {
            Dtype::F32 => Ok(Float::F32),
            Dtype::F16 => Ok(Float::F16),
            Dtype::BF16 => Ok(Float::Bf16),
            other => Err(self.error(format!("has type {other}, which is not supported; it must be F32, F16 or BF16"))),
        }
    }

    /// Its file, and its place there.
    pub fn extent(&self) -> (&str, Range<u64>) {
        let elements: u64 = self.shape.iter().map(|&size| size as u64).product();
        (&self.file, self.start..self.start + elements * self.dtype.bitsize() as u64 / 8)
    }

    /// The bytes of a rectangle.
    pub(super) async fn read(&self, source: &dyn Source, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<u8>> {
        let (size, width) = (self.dtype.bitsize() as u64 / 8, self.shape[1..].iter().product::<usize>());
        let at = |row: usize, column: usize| self.start + (row as u64 * width as u64 + column as u64) * size;
        if columns.len() == width {
            return source.read(&self.file, at(rows.start, 0)..at(rows.end, 0)).await;
        }
        let first = at(rows.start, columns.start)..at(rows.start, columns.end);
        source.read_strided(&self.file, first, width as u64 * size, rows.len() as u64).await
    }

    /// A rectangle of 32-bit words.
    pub(super) async fn read_words(
        &self,
        source: &dyn Source,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<Vec<u32>> {
        Ok(bytemuck::pod_collect_to_vec(&self.read(source, rows, columns).await?))
    }

    /// A rectangle of floats, which must be finite.
    pub async fn read_floats(&self, source: &dyn Source, rows: Range<usize>, columns: Range<usize>) -> Result<Floats> {
        let floats = Floats { float: self.float()?, bytes: self.read(source, rows, columns).await? };
        if floats.all_finite() { Ok(floats) } else { Err(self.not_finite()) }
    }

    /// The error for numbers that are not finite.
    pub fn not_finite(&self) -> Error {
        self.error("holds NaN or infinity; download or quantize the model again")
    }
}
