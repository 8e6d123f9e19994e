//! The one rule of loading: the settings and the tensors must tell one story. What the settings declare must be there.
//! Where the two differ and the tensors decide, they are followed, with a notice. Where nothing decides, it is an error.

use std::collections::{BTreeMap, BTreeSet};

use super::act_order::read_g_idx;
use super::declared::Scheme;
use super::packed::{Layout, Module, Packed, ZeroFormat, find_packed};
use super::zero_points::{self, Witness, ZeroFormats};
use super::{Method, QuantizationConfig, Recipe, Source, Tensors};
use crate::Result;

/// Holds a folder's quantized layers against its settings, and against each other.
pub(super) struct Agreement<'a> {
    declared: Option<&'a QuantizationConfig>,
    tensors: &'a Tensors,
    source: &'a dyn Source,
    suffixes: BTreeSet<&'a str>,
    witnesses: Vec<Witness>,
    /// The layout of the first `qweight`.
    qweight_layout: Option<Layout>,
    /// The group sizes that only shapes gave.
    inferred_groups: Vec<usize>,
    /// The modules that differ, by what the settings say and what the tensors do.
    differences: BTreeMap<(String, String), Vec<String>>,
}

impl<'a> Agreement<'a> {
    pub fn new(declared: Option<&'a QuantizationConfig>, tensors: &'a Tensors, source: &'a dyn Source) -> Self {
        Self {
            declared,
            tensors,
            source,
            suffixes: tensors.suffixes(),
            witnesses: Vec::new(),
            qweight_layout: None,
            inferred_groups: Vec::new(),
            differences: BTreeMap::new(),
        }
    }

    /// A module's layer with any act-order `g_idx`, or `None` if it is dense. Its zero format is not final until
    /// [`Self::finish`].
    pub async fn find(&mut self, recipe: &Recipe, module: Module<'_>) -> Result<Option<(Packed, Option<Vec<u32>>)>> {
        let declared_layout = self.declared.and_then(|declared| declared.layout);
        let said = self.declared.and_then(|declared| declared.scheme_of(module.name, recipe.is_table));
        // A module that is stored both ways is read as transformers would read it.
        if self.declared.is_none() && module.get("weight").is_ok_and(|weight| weight.float().is_ok()) {
            return Ok(None);
        }
        let likely = self.qweight_layout.or(declared_layout).unwrap_or(Layout::AwqGemm);
        let found = find_packed(&module, likely, self.source).await?;
        // Tools differ on whether they list heads, tables and towers among the dense modules.
        if let Some(layout) = declared_layout.filter(|_| !recipe.stays_dense && said.is_some() != found.is_some()) {
            let kind = |is_quantized| if is_quantized { layout.to_string() } else { "dense".into() };
            self.differ(module.name, kind(said.is_some()), kind(found.is_some()));
        }
        let Some(mut layer) = found else { return Ok(None) };

        let scheme = said.or(self.declared.map(|declared| declared.usual)).unwrap_or_default();
        self.expect_one_qweight_layout(&layer)?;
        self.expect_declared_tensors(&module, &layer, scheme)?;
        let g_idx = read_g_idx(&layer, self.source).await?;
        layer.grouping.group = self.group_size(&layer, g_idx.as_deref(), scheme)?;
        if scheme.is_symmetric == Some(true) {
            layer.zero_format = ZeroFormat::Middle;
        }
        self.witnesses.push(Witness::new(&layer, g_idx.as_deref()));
        let g_idx = g_idx.filter(|g_idx| !g_idx.is_sorted());
        self.compare(module.name, &layer, g_idx.is_some(), scheme);
        Ok(Some((layer, g_idx)))
    }

    /// Says how to read the zero points, and where the tensors were followed.
    pub async fn finish(self, notices: &mut Vec<String>) -> Result<ZeroFormats> {
        self.expect_certain_groups()?;
        let formats = zero_points::decide(&self.witnesses, self.declared, self.source, notices).await?;
        if self.witnesses.is_empty() {
            return Ok(formats);
        }
        let conflicts = self.declared.iter().flat_map(|declared| &declared.conflicts);
        notices.extend(conflicts.map(|conflict| format!("{conflict}; following the tensors")));
        notices.extend(self.differences.into_iter().map(|((said, found), modules)| {
            let others = if modules.len() > 1 { format!(" and {} more", modules.len() - 1) } else { String::new() };
            format!("the settings say {said}, but the tensors of `{}`{others} say {found}; following them", modules[0])
        }));
        Ok(formats)
    }

    fn differ(&mut self, module: &str, said: String, found: String) {
        self.differences.entry((said, found)).or_default().push(module.into());
    }

    fn compare(&mut self, module: &str, layer: &Packed, has_act_order: bool, scheme: Scheme) {
        let is_both_compressed =
            |said: &Layout| [said, &layer.layout].map(|layout| layout.method()) == [Method::CompressedTensors; 2];
        let layout = self.declared.and_then(|declared| declared.layout);
        if let Some(said) = layout.filter(|said| *said != layer.layout && !is_both_compressed(said)) {
            self.differ(module, said.to_string(), layer.layout.to_string());
        }
        if let Some(said) = scheme.bits.filter(|&said| said != layer.grouping.bits) {
            let [said, found] = [said, layer.grouping.bits].map(|bits| format!("{} bits", bits.count()));
            self.differ(module, said, found);
        }
        if let Some(said) = scheme.group.filter(|&said| said.min(layer.inputs) != layer.grouping.group) {
            let said = if said == Scheme::WHOLE_ROW { "no groups".into() } else { format!("groups of {said}") };
            self.differ(module, said, format!("groups of {}", layer.grouping.group));
        }
        if scheme.has_act_order == Some(!has_act_order) && layer.groups > 1 {
            let order = |has_act_order| if has_act_order { "act-order" } else { "no act-order" }.into();
            self.differ(module, order(!has_act_order), order(has_act_order));
        }
    }

    /// AWQ's and GPTQ's scales and zero points have the same shapes, so a misshapen `qweight` can pass for the other's.
    fn expect_one_qweight_layout(&mut self, layer: &Packed) -> Result<()> {
        if layer.layout.method() == Method::CompressedTensors {
            return Ok(());
        }
        let first = *self.qweight_layout.get_or_insert(layer.layout);
        if first == layer.layout {
            return Ok(());
        }
        let other = self.witnesses.iter().find(|witness| witness.layer.layout == first).map(|witness| &witness.layer);
        let other = other.map_or("", |other| &other.levels.name);
        Err(layer
            .error(format!("has the shape of {}, but `{other}` that of {first}; no tool mixes them", layer.layout)))
    }

    /// Where the settings are silent, a tensor that other layers have is expected of this one too.
    fn expect_declared_tensors(&self, module: &Module, layer: &Packed, scheme: Scheme) -> Result<()> {
        let method = layer.layout.method();
        let [zeros, g_idx] = layer.layout.optional_tensors();
        let others_have = |suffix: &str| self.suffixes.contains(suffix);
        let (symmetry_setting, order_setting) = match method {
            Method::Awq => ("zero_point", "desc_act"),
            Method::Gptq => ("sym", "desc_act"),
            Method::CompressedTensors => ("symmetric", "actorder"),
        };
        let needs_zeros = || match scheme.is_symmetric {
            Some(is_symmetric) => !is_symmetric,
            None => method != Method::CompressedTensors || others_have(zeros),
        };
        let needs_g_idx =
            || method != Method::Awq && layer.groups > 1 && scheme.has_act_order.unwrap_or_else(|| others_have(g_idx));
        let (suffix, setting) = match (&layer.zeros, &layer.g_idx) {
            (None, _) if needs_zeros() => (zeros, symmetry_setting),
            (_, None) if needs_g_idx() => (g_idx, order_setting),
            _ => return Ok(()),
        };
        let cause = format!("which `{setting}` or the other layers imply; quantize the model again, or correct that");
        Err(self.tensors.missing(&format!("{}.{suffix}", module.name), &cause))
    }

    /// The number of groups leaves their size open, since the last may be short.
    fn group_size(&mut self, layer: &Packed, g_idx: Option<&[u32]>, scheme: Scheme) -> Result<usize> {
        if layer.groups == 1 {
            return Ok(layer.inputs);
        }
        if let Some(g_idx) = g_idx {
            return Ok(g_idx.iter().filter(|&&group| group == 0).count());
        }
        if let Some(size) = scheme.group.filter(|&size| layer.allows_group(size)) {
            return Ok(size);
        }
        let least = layer.grouping.group;
        let even = Some(least).filter(|&size| size * layer.groups == layer.inputs);
        let power_of_two = Some(least.next_power_of_two()).filter(|&size| layer.allows_group(size));
        let size = match (even, power_of_two) {
            (Some(even), Some(power_of_two)) if even != power_of_two => None,
            _ => even.or(power_of_two),
        };
        let size = size.ok_or_else(|| uncertain_groups(layer))?;
        if !self.inferred_groups.contains(&size) {
            self.inferred_groups.push(size);
        }
        Ok(size)
    }

    /// A size that one layer shows casts doubt on every other that it would fit too.
    fn expect_certain_groups(&self) -> Result<()> {
        let is_doubtful = |witness: &&Witness| {
            let layer = &witness.layer;
            let is_rival = |&size: &usize| size != layer.grouping.group && layer.allows_group(size);
            layer.groups > 1 && !witness.has_g_idx && self.inferred_groups.iter().any(is_rival)
        };
        self.witnesses.iter().find(is_doubtful).map_or(Ok(()), |witness| Err(uncertain_groups(&witness.layer)))
    }
}

fn uncertain_groups(layer: &Packed) -> crate::Error {
    layer.scales.error(format!(
        "has {} groups for {} inputs, and nothing decides their size; give the right `group_size` or `q_group_size`",
        layer.groups, layer.inputs
    ))
}
