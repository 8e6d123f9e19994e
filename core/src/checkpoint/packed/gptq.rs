//! GPTQ's layout: `qweight` i32 `[in / per word, out]`, `qzeros` i32 `[groups, out / per word]`, `scales`
//! `[groups, out]`, and each input's group in `g_idx`. The first number of a word is in its lowest bits.

use std::ops::Range;

use super::layer::{Groups, Packed, words_of};
use super::method::Method;
use super::module::Module;
use crate::Result;
use crate::checkpoint::Source;
use crate::weights::{Bits, Grouping};

/// Whether `qweight` packs inputs. AWQ's tensors have the same names, but pack outputs.
pub(super) fn matches(module: &Module) -> bool {
    module
        .get("qweight")
        .is_ok_and(|levels| levels.shape.get(1) == Some(&module.outputs) && levels.shape[0] < module.inputs)
}

pub(super) fn find(module: &Module) -> Result<Packed> {
    let Module { outputs, inputs, .. } = *module;
    let levels = module.get("qweight")?;
    let zeros = module.get("qzeros")?;
    let scales = module.get("scales")?;
    let Some(bits) = [Bits::Four, Bits::Eight].into_iter().find(|bits| levels.shape[0] * bits.per_word() == inputs)
    else {
        return Err(levels
            .error(format!("has shape {:?}, which is neither 4- nor 8-bit GPTQ of {inputs} inputs", levels.shape)));
    };
    levels.expect_words(&[inputs / bits.per_word(), outputs])?;
    let groups = module.groups(&scales, 0)?;
    scales.expect_shape(&[groups, outputs])?;
    zeros.expect_words(&[groups, outputs.div_ceil(bits.per_word())]).map_err(|error| match module.has("g_idx") {
        true => error,
        false => levels.error("is packed as GPTQ, but its `qzeros` are not; download the model again"),
    })?;
    let grouping = Grouping { bits, group: inputs / groups };
    let g_idx = module.g_idx("g_idx")?;
    Ok(Packed { method: Method::Gptq, grouping, levels, scales, zeros: Some(zeros), zero_offset: 1, g_idx })
}

pub(super) async fn read_groups(
    layer: &Packed,
    source: &dyn Source,
    outputs: Range<usize>,
    groups: Range<usize>,
) -> Result<Groups> {
    let bits = layer.grouping.bits;
    let columns = words_of(layer.grouping.bits, outputs.clone());
    let scales = layer.read_scales(source, groups.clone(), outputs.clone()).await?;
    let words = layer.read_zeros(source, groups, columns.clone()).await?;
    let zero = |row: &[u32], output: usize| {
        (bits.level_in(row[output / bits.per_word()], output) + layer.zero_offset) & bits.max_level()
    };
    let zeros =
        words.chunks(columns.len()).flat_map(|row| (0..outputs.len()).map(move |output| zero(row, output) as u8));
    Ok((scales, zeros.collect()))
}
