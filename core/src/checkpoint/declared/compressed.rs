//! The settings of compressed-tensors, as llm-compressor writes them.

use serde::Deserialize;
use serde_json::Value;

use super::scheme::{self, Modules, Rule};
use super::{QuantizationConfig, SUPPORTED, Scheme};
use crate::Result;
use crate::checkpoint::Fields;
use crate::checkpoint::packed::Layout;
use crate::weights::Bits;

/// `mixed-precision` leaves the format to each group.
const FORMATS: [&str; 5] = ["pack-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense"];

#[derive(Deserialize)]
struct Transform {
    location: String,
}

/// `None` for a model that is only pruned or rotated.
pub fn parse(fields: &Fields) -> Result<Option<QuantizationConfig>> {
    fields.expect_word("format", &FORMATS, "the compressed-tensors `format`")?;
    fields.expect_unused("kv_cache_scheme", SUPPORTED)?;
    if let Some(sparsity) = fields.child("sparsity_config")? {
        sparsity.expect_word("format", &["dense"], "the sparse `format`")?;
    }
    if let Some(transforms) = fields.child("transform_config")? {
        expect_offline(&transforms)?;
    }
    let groups = fields.child("config_groups")?.map(|groups| groups.children()).transpose()?.unwrap_or_default();
    let mut usual = None;
    let mut rules = Vec::new();
    for group in &groups {
        let scheme = group_scheme(group, fields)?;
        for target in group.optional::<Vec<String>>("targets")?.unwrap_or_else(|| vec!["Linear".into()]) {
            match target.as_str() {
                "Linear" => usual = usual.or(Some(scheme)),
                _ => rules.push(Rule { modules: modules(group, target)?, scheme: Some(scheme) }),
            }
        }
    }
    let Some(fallback) = usual.or(rules.first().and_then(|rule| rule.scheme)) else { return Ok(None) };
    // A name outranks a pattern, and that outranks a class.
    rules.sort_by_key(|rule| (matches!(rule.modules, Modules::Tables), matches!(rule.modules, Modules::Matching(_))));
    rules.push(Rule { modules: Modules::All, scheme: usual });
    let ignored = fields.optional::<Vec<String>>("ignore")?.unwrap_or_default();
    let dense = ignored.into_iter().map(|target| Ok(Rule { modules: modules(fields, target)?, scheme: None }));
    Ok(Some(QuantizationConfig {
        layout: Some(Layout::PackQuantized),
        usual: fallback,
        rules: dense.chain(rules.into_iter().map(Ok)).collect::<Result<_>>()?,
        ..QuantizationConfig::default()
    }))
}

fn modules(fields: &Fields, target: String) -> Result<Modules> {
    match target.strip_prefix("re:") {
        Some(pattern) => Modules::matching(fields, pattern),
        None if target == "Embedding" => Ok(Modules::Tables),
        None => Ok(Modules::Named(target)),
    }
}

/// The scheme of one of the `config_groups` of `all`.
fn group_scheme(group: &Fields, all: &Fields) -> Result<Scheme> {
    group.expect_word("format", &FORMATS, "the compressed-tensors `format`")?;
    group.expect_unused("input_activations", SUPPORTED)?;
    group.expect_unused("output_activations", SUPPORTED)?;
    let weights = group.child("weights")?.ok_or_else(|| group.missing("weights"))?;
    weights.expect_word("type", &["int"], "the weights' `type`")?;
    weights.expect_word("strategy", &["channel", "group", "tensor"], "the `strategy`")?;
    let format = group.word("format")?.or(all.word("format")?);
    let is_unpacked = matches!(format.as_deref(), Some("int-quantized" | "naive-quantized"));
    let has_groups = weights.word("strategy")?.is_none_or(|strategy| strategy == "group");
    // `weight` and `static` sort the inputs only while calibrating.
    let order = weights.optional::<Value>("actorder")?.unwrap_or_default();
    let is_scattered =
        order == true || order.as_str().is_some_and(|order| matches!(&*order.to_lowercase(), "group" | "dynamic"));
    Ok(Scheme {
        // An unpacked level takes a byte, whatever its range.
        bits: if is_unpacked { Some(Bits::Eight) } else { scheme::bits(&weights, "num_bits")? },
        group: if has_groups { scheme::group(&weights, "group_size")? } else { Some(Scheme::WHOLE_ROW) },
        is_symmetric: weights.optional("symmetric")?,
        has_act_order: weights.mentions("actorder").then_some(is_scattered),
    })
}

/// A transform of the weights is already in them. One of the activations would have to run.
fn expect_offline(transforms: &Fields) -> Result<()> {
    let Some(groups) = transforms.child("config_groups")? else { return Ok(()) };
    for group in groups.children()? {
        let applied = group.optional::<Vec<Transform>>("apply")?.unwrap_or_default();
        let is_online = |transform: &&Transform| !["weight_input", "weight_output"].contains(&&*transform.location);
        if let Some(Transform { location }) = applied.iter().find(is_online) {
            let what = format_args!("a `transform_config` at the `location` `{location}`");
            return Err(group.unsupported(what, "transforms that are fused into the weights"));
        }
    }
    Ok(())
}
