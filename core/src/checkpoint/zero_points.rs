//! Decides what a folder's stored zero points mean, from samples of a few layers.
//!
//! GPTQ stores them as they are or less one, and tools have labelled each as the other. Read the wrong way, every
//! weight is a level off, which at 4 bits is nonsense.

use super::packed::{Layout, Packed, ZeroFormat};
use super::source::unless_unreachable;
use super::{QuantizationConfig, Source, Tensor};
use crate::Result;
use crate::weights::Bits;

/// The layers that are sampled, among the symmetric ones and among the others.
const SAMPLED_LAYERS: usize = 3;
/// The inputs whose levels are read, of each.
const SAMPLED_INPUTS: usize = 128;
/// How far from zero the mean of a layer's weights may lie, in levels. SmolLM2's 210 layers are all within 0.09.
const MAX_MEAN_LEVELS: f64 = 0.25;
/// Levels follow fitted zero points with a slope of 0.7 or more, and made-up ones not at all.
const MIN_SLOPE: f64 = 0.5;

/// A layer that may be sampled. Its zero format is [`ZeroFormat::Middle`] if it is said to be symmetric.
pub(super) struct Witness {
    pub layer: Packed,
    pub has_g_idx: bool,
    /// The group of each sampled input.
    groups: Vec<usize>,
}

/// What one layer's zero points show.
struct Sample<'a> {
    zeros: &'a Tensor,
    is_gptq: bool,
    /// Whether the settings say so.
    is_symmetric: bool,
    is_uniform: bool,
    is_less_one: Option<bool>,
}

/// How each layer's zero points are read.
pub(super) struct ZeroFormats {
    /// Whether layers that are said to be symmetric are held to that.
    trusts_symmetry: bool,
    of_gptq: ZeroFormat,
}

impl ZeroFormats {
    pub fn of(&self, layer: &Packed) -> ZeroFormat {
        match (layer.zero_format, layer.layout) {
            (ZeroFormat::Middle, _) if self.trusts_symmetry => ZeroFormat::Middle,
            (_, Layout::Gptq) => self.of_gptq,
            _ => ZeroFormat::Exact,
        }
    }
}

impl Witness {
    pub fn new(layer: &Packed, g_idx: Option<&[u32]>) -> Self {
        let group_of = |input: usize| g_idx.map_or(input / layer.grouping.group, |g_idx| g_idx[input] as usize);
        let groups = (0..layer.inputs.min(SAMPLED_INPUTS)).map(group_of).collect();
        Self { layer: layer.clone(), has_g_idx: g_idx.is_some(), groups }
    }

    fn is_symmetric(&self) -> bool {
        self.layer.zero_format == ZeroFormat::Middle
    }

    async fn sample<'a>(&self, tensor: &'a Tensor, source: &dyn Source) -> Result<Sample<'a>> {
        let layer = Packed { zero_format: ZeroFormat::Exact, ..self.layer.clone() };
        let bits = layer.grouping.bits;
        let zeros = layer.read_zeros(source, 0..layer.outputs, 0..layer.groups).await?;
        let is_uniform = zeros.iter().all(|&zero| zero == zeros[0]);
        let is_gptq = layer.layout == Layout::Gptq;
        let is_less_one = if !is_gptq {
            None
        } else if is_uniform {
            as_less_one(f64::from(bits.middle_level()) - f64::from(zeros[0]))
        } else if bits == Bits::Four {
            let words = layer.read_levels(source, 0..layer.outputs, 0..self.groups.len()).await?;
            let pairs = self.groups.iter().enumerate().flat_map(|(input, group)| {
                let levels = words[input / bits.per_word() * layer.outputs..].iter();
                let zeros = &zeros[group * layer.outputs..][..layer.outputs];
                levels.zip(zeros).map(move |(&word, &zero)| (f64::from(bits.level_in(word, input)), f64::from(zero)))
            });
            mean_offset(pairs).and_then(as_less_one)
        } else {
            // One level in 256 is less than a layer's own mean may be.
            None
        };
        Ok(Sample { zeros: tensor, is_gptq, is_symmetric: self.is_symmetric(), is_uniform, is_less_one })
    }
}

/// How far the levels lie above their stored zero points, if those were fitted to them. Trained weights average zero.
fn mean_offset(pairs: impl Iterator<Item = (f64, f64)>) -> Option<f64> {
    let mut sums = [0.0; 5];
    for (level, zero) in pairs {
        for (sum, term) in sums.iter_mut().zip([1.0, level, zero, level * zero, zero * zero]) {
            *sum += term;
        }
    }
    let [_, level, zero, product, square] = sums.map(|sum| sum / sums[0]);
    let slope = (product - level * zero) / (square - zero * zero);
    (slope.is_finite() && slope > MIN_SLOPE).then_some(level - zero)
}

/// Whether true zero points that lie `offset` above the stored ones are stored less one.
fn as_less_one(offset: f64) -> Option<bool> {
    [false, true].into_iter().find(|&is_less_one| (offset - f64::from(u8::from(is_less_one))).abs() < MAX_MEAN_LEVELS)
}

/// Samples the first, the middle and the last of the symmetric layers, and of GPTQ's others.
async fn sample<'a>(witnesses: &'a [Witness], source: &dyn Source) -> Result<Vec<Sample<'a>>> {
    let with_zeros = witnesses.iter().filter(|witness| witness.layer.only_group.is_none());
    let with_zeros = with_zeros.filter_map(|witness| Some((witness, witness.layer.zeros.as_ref()?)));
    let (symmetric, mut others): (Vec<_>, Vec<_>) = with_zeros.partition(|(witness, _)| witness.is_symmetric());
    others.retain(|(witness, _)| witness.layer.layout == Layout::Gptq);
    let mut samples = Vec::new();
    for kind in [symmetric, others] {
        let count = kind.len().min(SAMPLED_LAYERS);
        for (witness, zeros) in (0..count).map(|index| kind[index * (kind.len() - 1) / (count - 1).max(1)]) {
            samples.push(witness.sample(zeros, source).await?);
        }
    }
    Ok(samples)
}

pub(super) async fn decide(
    witnesses: &[Witness],
    declared: Option<&QuantizationConfig>,
    source: &dyn Source,
    notices: &mut Vec<String>,
) -> Result<ZeroFormats> {
    let samples = unless_unreachable(source, sample(witnesses, source).await)?.unwrap_or_default();
    let trusts_symmetry = samples.iter().any(|sample| sample.is_symmetric && sample.is_uniform);
    if let Some(Sample { zeros, .. }) = samples.iter().find(|sample| sample.is_symmetric && !trusts_symmetry) {
        notices.push(format!("the settings say symmetric, but `{}` holds zero points; following it", zeros.name));
    }
    let is_less_one = is_less_one(&samples, trusts_symmetry, declared, notices)?;
    let of_gptq = match (is_less_one, declared.is_some_and(|declared| declared.has_borrowing_zeros)) {
        (false, _) => ZeroFormat::Exact,
        (true, false) => ZeroFormat::LessOne,
        (true, true) => ZeroFormat::LessOneWithBorrow,
    };
    Ok(ZeroFormats { trusts_symmetry, of_gptq })
}

/// Whether GPTQ's zero points are stored less one: as the samples show, or else as the settings say.
fn is_less_one(
    samples: &[Sample],
    trusts_symmetry: bool,
    declared: Option<&QuantizationConfig>,
    notices: &mut Vec<String>,
) -> Result<bool> {
    let said = declared.and_then(|declared| declared.has_zeros_less_one);
    let votes = Vec::from_iter(samples.iter().filter_map(|sample| Some((sample.zeros, sample.is_less_one?))));
    if let Some(&(zeros, shown)) = votes.first().filter(|(_, first)| votes.iter().all(|(_, vote)| vote == first)) {
        if said == Some(!shown) {
            let [said, shown] = [!shown, shown].map(|is_less_one| if is_less_one { "less one" } else { "as they are" });
            let name = &zeros.name;
            notices.push(format!(
                "the settings say that zero points are stored {said}, but `{name}` has them {shown}; following it"
            ));
        }
        return Ok(shown);
    }
    let depends_on_it = |sample: &&Sample| sample.is_gptq && !(trusts_symmetry && sample.is_symmetric);
    let Some(dependent) = samples.iter().find(depends_on_it) else { return Ok(said.unwrap_or(true)) };
    match (said, declared.filter(|declared| declared.layout.is_some())) {
        (Some(said), _) if votes.is_empty() => Ok(said),
        (_, None) if votes.is_empty() => {
            notices
                .push("no settings give the `checkpoint_format`; reading zero points as AutoGPTQ writes them".into());
            Ok(true)
        }
        (_, labelled) => {
            let conflicts = String::from_iter(
                labelled.iter().flat_map(|declared| &declared.conflicts).map(|conflict| format!("{conflict}; ")),
            );
            Err(dependent.zeros.error(format!(
                "may hold its zero points as they are or less one, and nothing decides; {conflicts}give the right \
                 `quant_method` and `checkpoint_format` in all the settings"
            )))
        }
    }
}
