//! Writes safetensors as a stream. The library's own writer wants each tensor whole in memory.

use halfbyte_core::Result;
use halfbyte_core::checkpoint::{Source, Tensor};
use halfbyte_core::weights::{Float, Floats};
use pollster::block_on;
use safetensors::Dtype;
use serde_json::json;

use super::workdir::PartialFile;

const COPIED_BYTES: u64 = 4 << 20;

/// The start of a file with these tensors, in this order.
pub fn header<'a>(tensors: impl IntoIterator<Item = (&'a str, Dtype, &'a [usize])>) -> Vec<u8> {
    let (mut fields, mut start) = (json!({ "__metadata__": { "format": "pt" } }), 0);
    for (name, dtype, shape) in tensors {
        let end = start + shape.iter().product::<usize>() * dtype.bitsize() / 8;
        fields[name] = json!({ "dtype": dtype, "shape": shape, "data_offsets": [start, end] });
        start = end;
    }
    let mut text = fields.to_string().into_bytes();
    text.resize(text.len().next_multiple_of(8), b' ');
    [&(text.len() as u64).to_le_bytes()[..], &text].concat()
}

type Writer<'a> = Box<dyn FnOnce(&mut PartialFile) -> Result<()> + 'a>;

/// A tensor whose bytes are made when its turn comes.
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

    /// A stored tensor. If it is of floats they are checked, and made `float` if that is given.
    pub fn copy(tensor: &'a Tensor, source: &'a dyn Source, float: Option<Float>) -> Self {
        let floats = tensor.float().ok().map(|stored| (stored, float.unwrap_or(stored)));
        Self::new(
            tensor.name.clone(),
            floats.map_or(tensor.dtype, |(_, wanted)| dtype(wanted)),
            &tensor.shape,
            move |draft| {
                let (file, all) = tensor.extent();
                for start in all.clone().step_by(COPIED_BYTES as usize) {
                    let mut bytes = block_on(source.read(file, start..all.end.min(start + COPIED_BYTES)))?;
                    if let Some((float, wanted)) = floats {
                        let stored = Some(Floats { float, bytes })
                            .filter(Floats::all_finite)
                            .ok_or_else(|| tensor.not_finite())?;
                        bytes =
                            if float == wanted { stored.bytes } else { narrowed(&stored.to_f32(), wanted, tensor)? };
                    }
                    draft.write(&bytes)?;
                }
                Ok(())
            },
        )
    }
}

/// The bytes of `numbers` as `float`. They stand for `origin`, which errors name.
pub(crate) fn narrowed(numbers: &[f32], float: Float, origin: &Tensor) -> Result<Vec<u8>> {
    let floats = Some(Floats::from_f32(float, numbers)).filter(Floats::all_finite);
    Ok(floats.ok_or_else(|| origin.error(format!("has numbers beyond the range of {float}; use --w-bits 8")))?.bytes)
}

pub(crate) fn dtype(float: Float) -> Dtype {
    match float {
        Float::F32 => Dtype::F32,
        Float::F16 => Dtype::F16,
        Float::Bf16 => Dtype::BF16,
    }
}

/// Wider types go first, which aligns every tensor. Equal ones keep their order.
pub(crate) fn write(mut entries: Vec<Entry>, mut draft: PartialFile) -> Result<PartialFile> {
    entries.sort_by_key(|entry| std::cmp::Reverse(entry.dtype.bitsize()));
    draft.write(&header(entries.iter().map(|entry| (entry.name.as_str(), entry.dtype, &entry.shape[..]))))?;
    entries.into_iter().try_for_each(|entry| (entry.write)(&mut draft))?;
    Ok(draft)
}
