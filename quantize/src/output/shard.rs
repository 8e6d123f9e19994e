//! Reads and writes safetensors as a stream. The library's own writer wants each tensor whole in memory.

use std::cmp::Reverse;

use halfbyte::internal::Files;
use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Source, Tensor, Tensors};
use halfbyte_core::weights::{Float, Floats};
use pollster::block_on;
use safetensors::Dtype;
use serde_json::json;

use crate::workdir::{PartialFile, Workdir};

/// How much of a tensor is in memory while it is copied.
const COPY_CHUNK_BYTES: u64 = 4 << 20;

/// The header of a file with these tensors, in this order.
pub fn header<'a>(tensors: impl IntoIterator<Item = (&'a str, Dtype, &'a [usize])>) -> Vec<u8> {
    let mut fields = json!({ "__metadata__": { "format": "pt" } });
    let mut start = 0;
    for (name, dtype, shape) in tensors {
        let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
        fields[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
        start = end;
    }
    let mut text = fields.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

/// The order of a file's tensors, which aligns every one.
pub(crate) fn widest_first(dtype: Dtype) -> Reverse<usize> {
    Reverse(dtype.bitsize())
}

/// The table of contents of a file that the conversion wrote.
pub(crate) fn read(files: &Files, name: &str) -> Result<Tensors> {
    let size = block_on(files.size(name))?.ok_or_else(|| Workdir::damaged(files.path(name).as_ref(), "it is gone"))?;
    block_on(Tensors::of_file(files, name, size))
}

/// A tensor's bytes, a piece at a time.
pub(crate) fn chunks(tensor: &Tensor, source: &dyn Source) -> impl Iterator<Item = Result<Vec<u8>>> {
    let (file, extent) = tensor.extent();
    let starts = extent.clone().step_by(COPY_CHUNK_BYTES as usize);
    starts.map(move |start| block_on(source.read(file, start..extent.end.min(start + COPY_CHUNK_BYTES))))
}

type Writer<'a> = Box<dyn FnOnce(&mut PartialFile) -> Result<()> + 'a>;

/// A tensor whose bytes are made only as it is written.
pub(crate) struct Entry<'a> {
    name: String,
    dtype: Dtype,
    shape: Vec<usize>,
    write: Writer<'a>,
}

impl<'a> Entry<'a> {
    pub fn new(
        name: String,
        dtype: Dtype,
        shape: &[usize],
        write: impl FnOnce(&mut PartialFile) -> Result<()> + 'a,
    ) -> Self {
        Self { name, dtype, shape: shape.into(), write: Box::new(write) }
    }

    /// A copy of a stored tensor. Floats are checked, and converted to `float` if that is given.
    pub fn copy(tensor: &'a Tensor, source: &'a dyn Source, float: Option<Float>) -> Self {
        let conversion = tensor.float().ok().map(|from| (from, float.unwrap_or(from)));
        let written_dtype = conversion.map_or(tensor.dtype, |(_, to)| dtype(to));
        Self::new(tensor.name.clone(), written_dtype, &tensor.shape, move |file| {
            for bytes in chunks(tensor, source) {
                let mut bytes = bytes?;
                if let Some((from, to)) = conversion {
                    let stored = Floats { float: from, bytes };
                    if !stored.all_finite() {
                        return Err(tensor.not_finite());
                    }
                    bytes = if from == to { stored.bytes } else { narrow(&stored.to_f32(), to, tensor)? };
                }
                file.write(&bytes)?;
            }
            Ok(())
        })
    }
}

/// The bytes of `numbers` as `float`. If one overflows, the error names `origin`.
pub(crate) fn narrow(numbers: &[f32], float: Float, origin: &Tensor) -> Result<Vec<u8>> {
    let floats = Floats::from_f32(float, numbers);
    if !floats.all_finite() {
        return Err(origin.error(format!("has numbers beyond the range of {float}; use --w-bits 8")));
    }
    Ok(floats.bytes)
}

pub(crate) fn dtype(float: Float) -> Dtype {
    match float {
        Float::F32 => Dtype::F32,
        Float::F16 => Dtype::F16,
        Float::Bf16 => Dtype::BF16,
    }
}

/// Writes a file. Tensors of equal width keep their order.
pub(crate) fn write(mut entries: Vec<Entry>, file: &mut PartialFile) -> Result<()> {
    entries.sort_by_key(|entry| widest_first(entry.dtype));
    file.write(&header(entries.iter().map(|entry| (entry.name.as_str(), entry.dtype, &entry.shape[..]))))?;
    for entry in entries {
        (entry.write)(file)?;
    }
    Ok(())
}
