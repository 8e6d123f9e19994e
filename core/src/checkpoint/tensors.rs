//! The table of contents of a folder's weight files. Only headers are read, and each is checked against its file.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use safetensors::Dtype;

use super::document::refuse_lfs_pointer;
use super::listing::{ListedTensor, damaged};
use super::weight_files::{is_beside, unnamed_weight_files};
use super::{Document, Source, read_documents};
use crate::weights::{Float, Floats};
use crate::{Error, Result};

/// Where each tensor of a folder is.
#[derive(Debug)]
pub struct Tensors {
    by_name: BTreeMap<String, Tensor>,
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
    /// Reads the headers of a single or sharded checkpoint, or gives `None` if the folder has neither. It starts from
    /// the first of `names` that exists, or else from the only weights that the folder lists.
    pub async fn open(source: &dyn Source, names: &[impl AsRef<str>]) -> Result<Option<Self>> {
        if let Some(tensors) = Self::first_of(source, names).await? {
            return Ok(Some(tensors));
        }
        let listing = source.list().await?;
        let mut all: Option<Self> = None;
        for file in unnamed_weight_files(&listing).map_err(|problem| Error::file(source.name(), problem))? {
            match (&mut all, Self::starting_from(source, file).await?) {
                (Some(all), Some(shard)) => {
                    all.by_name.extend(shard.by_name);
                    all.listing = source.name().into();
                }
                (_, first) => all = all.or(first),
            }
        }
        Ok(all)
    }

    /// Starts from the first of `names` that exists.
    pub(super) async fn first_of(source: &dyn Source, names: &[impl AsRef<str>]) -> Result<Option<Self>> {
        for file in names {
            if let Some(tensors) = Self::starting_from(source, file.as_ref()).await? {
                return Ok(Some(tensors));
            }
        }
        Ok(None)
    }

    async fn starting_from(source: &dyn Source, file: &str) -> Result<Option<Self>> {
        if file.to_lowercase().ends_with(".json") {
            let documents = read_documents(source, &[file]).await?;
            let Some(index) = documents.get(file) else { return Ok(None) };
            return Self::of_shards(source, file, index).await.map(Some);
        }
        let Some(size) = source.size(file).await? else { return Ok(None) };
        Self::of_file(source, file, size).await.map(Some)
    }

    async fn of_shards(source: &dyn Source, file: &str, index: &Document) -> Result<Self> {
        let Index { weight_map } = index.json()?;
        let mut by_name = BTreeMap::new();
        let mut seen = BTreeSet::new();
        for (name, shard) in &weight_map {
            if !seen.insert(shard) {
                continue;
            }
            if !is_beside(shard) {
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
        self.by_name.values().collect()
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.by_name.contains_key(name)
    }

    pub(crate) fn starting_with<'a>(&'a self, start: &'a str) -> impl Iterator<Item = &'a Tensor> {
        let from_start = self.by_name.range(start.to_owned()..).map(|(_, tensor)| tensor);
        from_start.take_while(move |tensor| tensor.name.starts_with(start))
    }

    /// The last part of each tensor's name.
    pub(super) fn suffixes(&self) -> BTreeSet<&str> {
        self.by_name.keys().filter_map(|name| name.rsplit('.').next()).collect()
    }

    /// The tensor that a model needs.
    pub fn get(&self, name: &str) -> Result<&Tensor> {
        let cause = "which config.json implies; check that both are of one model";
        self.by_name.get(name).ok_or_else(|| self.missing(name, cause))
    }

    pub(super) fn missing(&self, name: &str, cause: &str) -> Error {
        Error::file(self.shard_of.get(name).unwrap_or(&self.listing), format!("has no tensor `{name}`, {cause}"))
    }
}

/// A file's first bytes say what it is. Its name only decides how one that is neither is refused.
fn is_torch(file: &str, start: &[u8]) -> bool {
    let starts_as_safetensors = start.get(8) == Some(&b'{');
    start.starts_with(b"PK\x03\x04") || !(starts_as_safetensors || file.to_lowercase().ends_with(".safetensors"))
}

async fn read_contents(source: &dyn Source, file: &str, size: u64) -> Result<BTreeMap<String, Tensor>> {
    let path = source.path(file);
    let start = source.read(file, 0..size.min(64)).await?;
    refuse_lfs_pointer(&path, &start)?;
    let listed = match is_torch(file, &start) {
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

    /// The tensor, which must have the `stored` shape, in another with as many elements.
    pub fn reshaped(&self, stored: &[usize], shape: &[usize]) -> Result<Self> {
        self.expect_shape(stored)?;
        Ok(Self { shape: shape.into(), ..self.clone() })
    }

    /// A scalar or a vector as one column.
    pub(super) fn with_two_dimensions(mut self) -> Self {
        self.shape.resize(self.shape.len().max(2), 1);
        self
    }

    pub(super) fn expect_words(&self, shape: &[usize]) -> Result<()> {
        self.expect(Dtype::I32, shape)
    }

    pub(super) fn expect(&self, dtype: Dtype, shape: &[usize]) -> Result<()> {
        if self.dtype != dtype {
            return Err(self.error(format!("has type {}, but halfbyte reads its layout only as {dtype}", self.dtype)));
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

    /// A rectangle of words. Narrower ones are widened with zeros.
    pub(super) async fn read_words(
        &self,
        source: &dyn Source,
        rows: Range<usize>,
        columns: Range<usize>,
    ) -> Result<Vec<u32>> {
        let bytes = self.read(source, rows, columns).await?;
        Ok(match self.dtype {
            Dtype::I8 => bytes.into_iter().map(u32::from).collect(),
            Dtype::I16 => bytes.as_chunks().0.iter().map(|&pair| u16::from_le_bytes(pair).into()).collect(),
            _ => bytemuck::pod_collect_to_vec(&bytes),
        })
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
