//! The table of contents of a folder's weight files. Only headers are read, and each is checked against its file.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;

use super::document::refuse_lfs_pointer;
use super::listing::{ListedTensor, damaged};
use super::{Document, Source, read_documents};
use crate::weights::{Float, Floats};
use crate::{Error, Result};

/// The files that a folder's weights start from, best first. One that ends in `.json` is an index of shards.
pub const WEIGHT_FILES: [&str; 4] =
    ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"];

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

impl Tensors {
    /// Reads the headers of a single or sharded checkpoint, or gives `None` if the folder has neither.
    pub async fn open(source: &dyn Source) -> Result<Option<Self>> {
        for file in WEIGHT_FILES {
            if file.ends_with(".json") {
                if let Some(index) = read_documents(source, &[file]).await?.get(file) {
                    return Self::of_shards(source, file, index).await.map(Some);
                }
            } else if let Some(size) = source.size(file).await? {
                return Self::of_file(source, file, size).await.map(Some);
            }
        }
        Ok(None)
    }

    async fn of_shards(source: &dyn Source, file: &str, index: &Document) -> Result<Self> {
        let Index { weight_map } = index.json()?;
        let mut by_name = HashMap::new();
        let mut seen = BTreeSet::new();
        for (name, shard) in &weight_map {
            if !seen.insert(shard) {
                continue;
            }
            if shard.contains(['/', '\\', ':']) {
                return Err(index.error(format!("puts `{name}` in `{shard}`; shards must lie beside the index")));
            }
            let missing = || damaged(source, shard, format_args!("is missing, and holds `{name}`"));
            let mut tensors = read_contents(source, shard, source.size(shard).await?.ok_or_else(missing)?).await?;
            tensors.retain(|name, _| weight_map.get(name).is_none_or(|listed| listed == shard));
            by_name.extend(tensors);
        }
        let shard_of = weight_map.into_iter().map(|(name, shard)| (name, source.path(&shard))).collect();
        Ok(Self { by_name, listing: source.path(file), shard_of })
    }

    /// Reads the header of one file.
    pub async fn of_file(source: &dyn Source, file: &str, size: u64) -> Result<Self> {
        let by_name = read_contents(source, file, size).await?;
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

async fn read_contents(source: &dyn Source, file: &str, size: u64) -> Result<HashMap<String, Tensor>> {
    let path = source.path(file);
    let start = source.read(file, 0..size.min(64)).await?;
    refuse_lfs_pointer(&path, &start)?;
    let listed = match file.ends_with(".bin") {
        true => super::torch::list(source, file, size, &start).await?,
        false => super::safetensors::list(source, file, size, &start).await?,
    };
    let file: Arc<str> = file.into();
    let path: Arc<str> = path.into();
    let tensors = listed.into_iter().map(|ListedTensor { name, start, dtype, shape }| {
        (name.clone(), Tensor { name, file: Arc::clone(&file), path: Arc::clone(&path), start, dtype, shape })
    });
    Ok(tensors.collect())
}

impl Tensor {
    /// An error that names the tensor and its file.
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

    /// The tensor with two dimensions: leading ones of size 1 are dropped, and those after the first are flattened.
    pub(super) fn as_matrix(&self) -> Self {
        let leading_ones =
            self.shape.iter().take(self.shape.len().saturating_sub(2)).take_while(|&&size| size == 1).count();
        match &self.shape[leading_ones..] {
            [rows, rest @ ..] if !rest.is_empty() => {
                let columns = rest.iter().fold(1usize, |columns, &size| columns.saturating_mul(size));
                Self { shape: vec![*rows, columns], ..self.clone() }
            }
            _ => self.clone(),
        }
    }

    pub(super) fn expect_words(&self, shape: &[usize]) -> Result<()> {
        if self.dtype != Dtype::I32 {
            return Err(self.error(format!("has type {}, but packed weights must be I32", self.dtype)));
        }
        self.expect_shape(shape)
    }

    /// The tensor's type, which must be a float's.
    pub fn float(&self) -> Result<Float> {
        match self.dtype {
            Dtype::F32 => Ok(Float::F32),
            Dtype::F16 => Ok(Float::F16),
            Dtype::BF16 => Ok(Float::Bf16),
            other => Err(self.error(format!("has type {other}, which is not supported; it must be F32, F16 or BF16"))),
        }
    }

    /// The tensor's file, and its bytes there.
    pub fn extent(&self) -> (&str, Range<u64>) {
        let elements: u64 = self.shape.iter().map(|&size| size as u64).product();
        (&self.file, self.start..self.start + elements * self.dtype.bitsize() as u64 / 8)
    }

    /// The bytes of a rectangle.
    pub(super) async fn read(&self, source: &dyn Source, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<u8>> {
        let element_bytes = self.dtype.bitsize() as u64 / 8;
        let width = self.shape[1..].iter().product::<usize>();
        let at = |row: usize, column: usize| self.start + (row as u64 * width as u64 + column as u64) * element_bytes;
        if columns.len() == width {
            return source.read(&self.file, at(rows.start, 0)..at(rows.end, 0)).await;
        }
        let first = at(rows.start, columns.start)..at(rows.start, columns.end);
        source.read_strided(&self.file, first, width as u64 * element_bytes, rows.len() as u64).await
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
