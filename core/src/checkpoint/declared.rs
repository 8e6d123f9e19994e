//! The quantization that a folder's settings declare, wherever its maker's tool wrote it.

use serde_json::{Map, Value};

use super::fields::Fields;
use super::packed::Packed;
use super::{Documents, Method};
use crate::Result;
use crate::weights::Bits;

const SUPPORTED: &str = "4-bit AWQ in the GEMM layout, int4 and int8 in GPTQ and weight-only compressed-tensors, and dense f16, bf16 and f32";

/// A `quantization_config` in a format that halfbyte runs. Any other is refused.
#[derive(Clone, Debug, PartialEq)]
pub struct QuantizationConfig {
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

impl QuantizationConfig {
    pub(crate) fn find(config: &Fields, documents: &Documents) -> Result<Option<Self>> {
        for config in config.with_nested()? {
            if let Some(fields) = config.child("quantization_config")? {
                return Self::parse(&fields).map(Some);
            }
        }
        let own_file = Fields::of(documents, "quant_config.json")?.or(Fields::of(documents, "quantize_config.json")?);
        own_file.as_ref().map(Self::parse).transpose()
    }

    /// Refuses a layer whose tensors contradict the settings.
    pub(super) fn confirm(&self, layer: &Packed, inputs: usize) -> Result<()> {
        let found = layer.grouping.group;
        let declared = self.group.unwrap_or(inputs);
        if layer.method != self.method {
            Err(layer.error(format!("is packed as {}, but the settings say {}", layer.method, self.method)))
        } else if found != declared && !self.is_mixed {
            Err(layer.error(format!("has groups of {found}, but the settings say {declared}")))
        } else {
            Ok(())
        }
    }

    fn parse(fields: &Fields) -> Result<Self> {
        // Files from before `quant_method` existed are told apart by the option that only GPTQ has.
        let implied = if fields.mentions("desc_act") { "gptq" } else { "awq" };
        match fields.word("quant_method")?.as_deref().unwrap_or(implied) {
            "awq" => Self::awq(fields),
            "gptq" => Self::gptq(fields),
            "compressed-tensors" => Self::compressed(fields),
            method => Err(fields.unsupported(format_args!("quantization method `{method}`"), SUPPORTED)),
        }
    }

    fn awq(fields: &Fields) -> Result<Self> {
        if let Some(bits) = fields.optional::<u32>("bits")?.or(fields.optional("w_bit")?).filter(|&bits| bits != 4) {
            return Err(fields.unsupported(format_args!("{bits}-bit AWQ"), SUPPORTED));
        }
        for name in ["version", "format"] {
            fields.expect_word(name, &["gemm"], "the AWQ layout")?;
        }
        if fields.word("backend")?.as_deref() == Some("llm-awq") {
            return Err(fields.unsupported("the AWQ layout of `llm-awq`", SUPPORTED));
        }
        if fields.optional("zero_point")? == Some(false) {
            return Err(fields.unsupported("AWQ with `zero_point` false", SUPPORTED));
        }
        Ok(Self {
            method: Method::Awq,
            bits: Bits::Four,
            group: group_size(fields.optional("group_size")?.or(fields.optional("q_group_size")?).or(Some(128))),
            is_mixed: false,
            has_exact_zeros: true,
            dense_modules: fields.optional("modules_to_not_convert")?.unwrap_or_default(),
        })
    }

    fn gptq(fields: &Fields) -> Result<Self> {
        fields.expect("is_marlin_format", false.into())?;
        fields.expect_word("checkpoint_format", &["gptq", "gptq_v2"], "the GPTQ layout")?;
        Ok(Self {
            method: Method::Gptq,
            bits: bits(fields, "bits", Method::Gptq)?,
            group: group_size(fields.optional("group_size")?),
            is_mixed: fields.optional::<Value>("dynamic")?.is_some(),
            has_exact_zeros: fields.word("checkpoint_format")?.as_deref() == Some("gptq_v2"),
            dense_modules: Vec::new(),
        })
    }

    fn compressed(fields: &Fields) -> Result<Self> {
        fields.expect_word("format", &["pack-quantized"], "the compressed-tensors format")?;
        expect_unused(fields, &["kv_cache_scheme", "transform_config"])?;
        if let Some(sparsity) = fields.child("sparsity_config")? {
            sparsity.expect_word("format", &["dense"], "the sparse format")?;
        }
        let config_groups = fields.child("config_groups")?.ok_or_else(|| fields.missing("config_groups"))?;
        let mut schemes = Vec::new();
        for scheme in config_groups.children()? {
            expect_unused(&scheme, &["input_activations", "output_activations"])?;
            let weights = scheme.child("weights")?.ok_or_else(|| scheme.missing("weights"))?;
            weights.expect_word("type", &["int"], "the weight type")?;
            weights.expect_word("strategy", &["channel", "group"], "the quantization strategy")?;
            let bits = bits(&weights, "num_bits", Method::CompressedTensors)?;
            schemes.push((bits, group_size(weights.optional("group_size")?)));
        }
        let &(bits, group) = schemes.first().ok_or_else(|| fields.missing("config_groups"))?;
        let dense_modules = fields.optional("ignore")?.unwrap_or_default();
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

fn bits(fields: &Fields, name: &str, method: Method) -> Result<Bits> {
    match fields.optional::<u32>(name)?.ok_or_else(|| fields.missing(name))? {
        4 => Ok(Bits::Four),
        8 => Ok(Bits::Eight),
        bits => Err(fields.unsupported(format_args!("{bits}-bit {method}"), SUPPORTED)),
    }
}

/// Inputs per group, or `None` for one group to each output, which tools write as -1.
fn group_size(size: Option<i64>) -> Option<usize> {
    usize::try_from(size?).ok().filter(|&size| size > 0)
}

fn expect_unused(fields: &Fields, names: &[&str]) -> Result<()> {
    for name in names {
        if fields.optional::<Map<String, Value>>(name)?.is_some_and(|settings| !settings.is_empty()) {
            return Err(fields.unsupported(format_args!("quantization with `{name}`"), SUPPORTED));
        }
    }
    Ok(())
}
