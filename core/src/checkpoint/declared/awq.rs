//! AWQ's settings, as AutoAWQ, transformers, GPTQModel and auto-round write them.

use super::settings::Settings;
use super::{QuantizationConfig, SUPPORTED, Scheme};
use crate::Result;
use crate::checkpoint::packed::Layout;

pub fn parse(settings: &mut Settings) -> Result<QuantizationConfig> {
    if settings.first_word(&["backend"])?.as_deref() == Some("llm-awq") {
        return Err(settings.unsupported(&["backend"], SUPPORTED));
    }
    let layout = settings.agreed(&["version", "format", "checkpoint_format"], |fields, name| {
        match fields.word(name)?.as_deref() {
            // ExLlama and IPEX are kernels that load the GEMM layout.
            Some("gemm" | "exllama" | "ipex") => Ok(Some(Layout::AwqGemm)),
            Some("gemv") => Ok(Some(Layout::AwqGemv)),
            _ => Err(fields.unsupported(fields.quote(name), "the `quant_method` awq in gemm and gemv")),
        }
    })?;
    let mut declared = QuantizationConfig {
        layout: layout.or(Some(Layout::AwqGemm)),
        usual: Scheme::parse(settings)?,
        ..QuantizationConfig::default()
    };
    declared.leave_dense(settings.first_value(&["modules_to_not_convert"])?.unwrap_or_default());
    Ok(declared)
}
