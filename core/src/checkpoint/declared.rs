//! The quantization that a folder's settings claim, wherever its maker's tool wrote it.

use serde_json::{Map, Value};

use super::fields::Fields;
use super::packed::Packed;
use super::{Documents, Method};
use crate::Result;
use crate::weights::Bits;

const SUPPORTED: &str = "4-bit AWQ in the GEMM layout, int4 and int8 in GPTQ and weight-only compressed-tensors, and dense f16, bf16 and f32";

/// A claim that the model is in a format that halfbyte runs. Any other claim is refused.
#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    /// The format.
    pub method: Method,
    /// The width of a level.
    pub bits: Bits,
    /// Inputs per group, or `None` for one group to each output.
    pub group: Option<usize>,
    /// Whether some layers have other widths or groups.
    pub is_mixed: bool,
    /// Whether GPTQ's zero points are stored as they are, and not less one.
    pub has_exact_zeros: bool,
    /// Parts of the names of modules that stay dense.
    pub dense_modules: Vec<String>,
}

impl Declared {
    pub(crate) fn find(config: &Fields, documents: &Documents) -> Result<Option<Self>> {
        for fields in config.with_nested()? {
            if let Some(claim) = fields.child("quantization_config")? {
                return Self::parse(&claim).map(Some);
            }
        }
        let beside = Fields::of(documents, "quant_config.json")?.or(Fields::of(documents, "quantize_config.json")?);
        beside.as_ref().map(Self::parse).transpose()
    }

    /// Refuses a layer whose tensors contradict the claim.
    pub(super) fn confirm(&self, layer: &Packed, inputs: usize) -> Result<()> {
        let (found, claimed) = (layer.grouping.group, self.group.unwrap_or(inputs));
        if layer.method != self.method {
            Err(layer.error(format!("is packed as {}, but the settings say {}", layer.method, self.method)))
        } else if found != claimed && !self.is_mixed {
            Err(layer.error(format!("has groups of {found}, but the settings say {claimed}")))
        } else {
            Ok(())
        }
    }

    fn parse(claim: &Fields) -> Result<Self> {
        // Files from before `quant_method` existed are told apart by the option that only GPTQ has.
        let implied = if claim.mentions("desc_act") { "gptq" } else { "awq" };
        match claim.word("quant_method")?.as_deref().unwrap_or(implied) {
            "awq" => Self::awq(claim),
            "gptq" => Self::gptq(claim),
            "compressed-tensors" => Self::compressed(claim),
            method => Err(claim.unsupported(format_args!("quantization method `{method}`"), SUPPORTED)),
        }
    }

    fn awq(claim: &Fields) -> Result<Self> {
        if let Some(bits) = claim.optional::<u32>("bits")?.or(claim.optional("w_bit")?).filter(|&bits| bits != 4) {
            return Err(claim.unsupported(format_args!("{bits}-bit AWQ"), SUPPORTED));
        }
        for name in ["version", "format"] {
            claim.expect_word(name, &["gemm"], "the AWQ layout")?;
        }
        if claim.word("backend")?.as_deref() == Some("llm-awq") {
            return Err(claim.unsupported("the AWQ layout of `llm-awq`", SUPPORTED));
        }
        if claim.optional("zero_point")? == Some(false) {
            return Err(claim.unsupported("AWQ with `zero_point` false", SUPPORTED));
        }
        Ok(Self {
            method: Method::Awq,
            bits: Bits::Four,
            group: group(claim.optional("group_size")?.or(claim.optional("q_group_size")?).or(Some(128))),
            is_mixed: false,
            has_exact_zeros: true,
            dense_modules: claim.optional("modules_to_not_convert")?.unwrap_or_default(),
        })
    }

    fn gptq(claim: &Fields) -> Result<Self> {
        claim.expect("is_marlin_format", false.into())?;
        claim.expect_word("checkpoint_format", &["gptq", "gptq_v2"], "the GPTQ layout")?;
        Ok(Self {
            method: Method::Gptq,
            bits: bits(claim, "bits", Method::Gptq)?,
            group: group(claim.optional("group_size")?),
            is_mixed: claim.optional::<Value>("dynamic")?.is_some(),
            has_exact_zeros: claim.word("checkpoint_format")?.as_deref() == Some("gptq_v2"),
            dense_modules: Vec::new(),
        })
    }

    fn compressed(claim: &Fields) -> Result<Self> {
        claim.expect_word("format", &["pack-quantized"], "the compressed-tensors format")?;
        expect_unused(claim, &["kv_cache_scheme", "transform_config"])?;
        if let Some(sparsity) = claim.child("sparsity_config")? {
            sparsity.expect_word("format", &["dense"], "the sparse format")?;
        }
        let (all, mut schemes) =
            (claim.child("config_groups")?.ok_or_else(|| claim.missing("config_groups"))?, Vec::new());
        for scheme in all.children()? {
            expect_unused(&scheme, &["input_activations", "output_activations"])?;
            let weights = scheme.child("weights")?.ok_or_else(|| scheme.missing("weights"))?;
            weights.expect_word("type", &["int"], "the weight type")?;
            weights.expect_word("strategy", &["channel", "group"], "the quantization strategy")?;
            schemes
                .push((bits(&weights, "num_bits", Method::CompressedTensors)?, group(weights.optional("group_size")?)));
        }
        let &(bits, group) = schemes.first().ok_or_else(|| claim.missing("config_groups"))?;
        let dense_modules = claim.optional("ignore")?.unwrap_or_default();
        Ok(Self {
            method: Method::CompressedTensors,
            bits,
            group,
            is_mixed: schemes.len() > 1,
            has_exact_zeros: true,
            dense_modules,
        })
    }
}

fn bits(claim: &Fields, name: &str, method: Method) -> Result<Bits> {
    match claim.optional::<u32>(name)?.ok_or_else(|| claim.missing(name))? {
        4 => Ok(Bits::Four),
        8 => Ok(Bits::Eight),
        bits => Err(claim.unsupported(format_args!("{bits}-bit {method}"), SUPPORTED)),
    }
}

/// Tools write -1 for one group to each output.
fn group(size: Option<i64>) -> Option<usize> {
    usize::try_from(size?).ok().filter(|&size| size > 0)
}

fn expect_unused(claim: &Fields, names: &[&str]) -> Result<()> {
    for name in names {
        if claim.optional::<Map<String, Value>>(name)?.is_some_and(|settings| !settings.is_empty()) {
            return Err(claim.unsupported(format_args!("quantization with `{name}`"), SUPPORTED));
        }
    }
    Ok(())
}
