//! auto-round's own label. Its tensors are GPTQ's or AWQ's, and `packing_format` says which.

use super::scheme::{Modules, Rule};
use super::settings::Settings;
use super::{QuantizationConfig, SUPPORTED, Scheme};
use crate::Result;
use crate::checkpoint::Fields;
use crate::checkpoint::packed::Layout;

/// auto-round calls numbers of this many bits unquantized.
const DENSE_BITS: f64 = 16.0;

/// A layout, and for GPTQ's whether its zero points are stored less one.
type Packing = (Layout, Option<bool>);

pub fn parse(settings: &mut Settings) -> Result<QuantizationConfig> {
    expect_weight_only_integers(settings.main())?;
    // Early versions call the packing `backend`, which later ones use for a kernel. GPTQModel has its own spelling.
    let spelling =
        ["packing_format", "checkpoint_format", "backend"].into_iter().find(|name| settings.first(&[name]).is_some());
    let packing = match spelling {
        Some(name) => settings.agreed(&[name], packing)?,
        None => Some((Layout::Gptq, Some(true))),
    };
    let (layout, has_zeros_less_one) = packing.unwrap_or((Layout::Gptq, None));
    let usual = Scheme::parse(settings)?;
    let rules = settings.main().child("extra_config")?.map(|extra| rules(&extra, usual)).transpose()?;
    Ok(QuantizationConfig {
        layout: Some(layout),
        has_zeros_less_one,
        usual,
        rules: rules.unwrap_or_default(),
        ..QuantizationConfig::default()
    })
}

fn packing(fields: &Fields, name: &str) -> Result<Option<Packing>> {
    let word = fields.word(name)?.unwrap_or_default();
    let parts = Vec::from_iter(word.split(':'));
    let has_any = |names: &[&str]| parts.iter().any(|part| names.contains(part));
    if has_any(&["awq", "auto_awq"]) {
        Ok(Some((Layout::AwqGemm, None)))
    } else if has_any(&["gptq", "auto_gptq", "auto"]) {
        Ok(Some((Layout::Gptq, Some(true))))
    } else if word == "auto_round" || has_any(&["gptqmodel", "gptq_v2", "exllamav2", "triton", "tritonv2"]) {
        Ok(Some((Layout::Gptq, Some(false))))
    } else {
        Err(fields.unsupported(fields.quote(name), "the `quant_method` auto-round in GPTQ's and AWQ's layouts"))
    }
}

fn expect_weight_only_integers(fields: &Fields) -> Result<()> {
    fields.expect_word("data_type", &["int", "int_sym", "int_asym"], "the `data_type`")?;
    if fields.optional::<f64>("act_bits")?.is_some_and(|bits| bits < DENSE_BITS) {
        return Err(fields.unsupported(fields.quote("act_bits"), SUPPORTED));
    }
    Ok(())
}

/// The overrides of `extra_config`. A key is a module's name, which comes first, or a pattern to search for.
fn rules(extra: &Fields, usual: Scheme) -> Result<Vec<Rule>> {
    let is_name = |key: &str| key.chars().all(|letter| letter.is_alphanumeric() || "._".contains(letter));
    let mut keys = Vec::from_iter(extra.names());
    keys.sort_by_key(|key| !is_name(key));
    let mut rules = Vec::new();
    for key in keys {
        let Some(overrides) = extra.child(key)? else { continue };
        let mut scheme = None;
        if overrides.optional::<f64>("bits")?.is_none_or(|bits| bits < DENSE_BITS) {
            expect_weight_only_integers(&overrides)?;
            scheme = Some(usual.with(&overrides)?);
        }
        let modules =
            if is_name(key) { Modules::Named(key.into()) } else { Modules::matching(extra, &format!(".*?(?:{key})"))? };
        rules.push(Rule { modules, scheme });
    }
    Ok(rules)
}
