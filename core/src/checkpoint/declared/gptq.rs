//! GPTQ's settings, as AutoGPTQ, GPTQModel, transformers and auto-round write them.

use serde_json::Value;

use super::scheme::{Modules, Rule};
use super::settings::Settings;
use super::{QuantizationConfig, SUPPORTED, Scheme};
use crate::Result;
use crate::checkpoint::Fields;
use crate::checkpoint::packed::Layout;

const FORMAT: [&str; 2] = ["checkpoint_format", "format"];

pub fn parse(settings: &mut Settings) -> Result<QuantizationConfig> {
    if settings.first_value(&["is_marlin_format"])? == Some(true) {
        return Err(settings.unsupported(&["is_marlin_format"], SUPPORTED));
    }
    let usual = Scheme::parse(settings)?;
    let mut rules = Vec::new();
    if let Some((fields, name)) = settings.first(&["dynamic"]) {
        rules.extend(dynamic_rules(&fields.child(name)?.ok_or_else(|| fields.missing(name))?, usual)?);
    }
    if let Some(lists) = settings.first_value::<Vec<Vec<String>>>(&["modules_in_block_to_quantize"])? {
        let listed = lists.into_iter().flatten().map(Modules::Containing);
        rules.extend(listed.map(|modules| Rule { modules, scheme: Some(usual) }));
        rules.push(Rule { modules: Modules::All, scheme: None });
    }
    let has_zeros_less_one = match settings.first(&FORMAT) {
        Some(_) => settings.agreed(&FORMAT, is_first_format)?,
        None => Some(true),
    };
    let quantizer = settings.first_value::<Value>(&["meta"])?.map(|meta| meta["quantizer"].to_string());
    Ok(QuantizationConfig {
        layout: Some(Layout::Gptq),
        has_zeros_less_one,
        has_borrowing_zeros: quantizer.is_some_and(|quantizer| quantizer.to_lowercase().contains("gptqmodel")),
        usual,
        rules,
        conflicts: Vec::new(),
    })
}

fn is_first_format(fields: &Fields, name: &str) -> Result<Option<bool>> {
    match fields.word(name)?.as_deref() {
        Some("gptq" | "ipex") => Ok(Some(true)),
        Some("gptq_v2") => Ok(Some(false)),
        _ => Err(fields.unsupported(fields.quote(name), "the `quant_method` gptq in gptq and gptq_v2")),
    }
}

/// GPTQModel's overrides, by pattern. One that starts with `-:` leaves its modules dense.
fn dynamic_rules(dynamic: &Fields, usual: Scheme) -> Result<Vec<Rule>> {
    let rule = |key: &str| {
        if let Some(pattern) = key.strip_prefix("-:") {
            return Ok(Rule { modules: Modules::matching(dynamic, pattern)?, scheme: None });
        }
        let scheme = dynamic.child(key)?.map_or(Ok(usual), |overrides| usual.with(&overrides))?;
        Ok(Rule { modules: Modules::matching(dynamic, key.strip_prefix("+:").unwrap_or(key))?, scheme: Some(scheme) })
    };
    dynamic.names().map(rule).collect()
}
