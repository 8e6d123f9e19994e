//! The quantization that a folder's settings claim, wherever its maker's tool wrote it.

use super::Documents;
use super::fields::Fields;
use crate::Result;

const SUPPORTED: &str = "4-bit AWQ in the GEMM layout, and dense f16, bf16 and f32";

/// A claim that the model is 4-bit AWQ in the GEMM layout. Any other claim is refused.
#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    /// Inputs per group, or `None` for one group to each output.
    pub group: Option<usize>,
    /// Parts of the names of modules that stay dense.
    pub dense_modules: Vec<String>,
}

impl Declared {
    pub(super) fn find(config: &Fields, documents: &Documents) -> Result<Option<Self>> {
        for fields in config.with_nested()? {
            if let Some(claim) = fields.child("quantization_config")? {
                return Self::parse(&claim).map(Some);
            }
        }
        let beside = Fields::of(documents, "quant_config.json")?.or(Fields::of(documents, "quantize_config.json")?);
        beside.as_ref().map(Self::parse).transpose()
    }

    fn parse(claim: &Fields) -> Result<Self> {
        // Files from before `quant_method` existed are told apart by the option that only GPTQ has.
        let implied = if claim.mentions("desc_act") { "gptq" } else { "awq" };
        let method = claim.word("quant_method")?.unwrap_or_else(|| implied.into());
        if method != "awq" {
            return Err(claim.unsupported(format_args!("quantization method `{method}`"), SUPPORTED));
        }
        if let Some(bits) = claim.optional::<u32>("bits")?.or(claim.optional("w_bit")?).filter(|&bits| bits != 4) {
            return Err(claim.unsupported(format_args!("{bits}-bit AWQ"), SUPPORTED));
        }
        for (name, supported) in [("version", "gemm"), ("format", "gemm")] {
            if let Some(layout) = claim.word(name)?.filter(|layout| layout != supported) {
                return Err(claim.unsupported(format_args!("the AWQ layout `{layout}`"), SUPPORTED));
            }
        }
        if claim.word("backend")?.as_deref() == Some("llm-awq") {
            return Err(claim.unsupported("the AWQ layout of `llm-awq`", SUPPORTED));
        }
        if claim.optional("zero_point")? == Some(false) {
            return Err(claim.unsupported("AWQ with `zero_point` false", SUPPORTED));
        }
        let group = claim.optional::<i64>("group_size")?.or(claim.optional("q_group_size")?).unwrap_or(128);
        Ok(Self {
            group: usize::try_from(group).ok().filter(|&group| group > 0),
            dense_modules: claim.optional("modules_to_not_convert")?.unwrap_or_default(),
        })
    }
}
