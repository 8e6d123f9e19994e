//! Matches a model's recipes to a folder's tensors, then reads the weights a slab at a time.

use std::ops::Range;

use super::agreement::Agreement;
use super::lookup::{by_tensor, find_stored, slices_of};
use super::slice::{DEQUANTIZED, SortedInputs, Stored, TensorSlice};
use super::{Affine, Method, QuantizationConfig, Recipe, Source, Tensor, Tensors};
use crate::graph::{Function, Graph, Map, Op, Sample, Value};
use crate::weights::{Bits, Float, Floats, Format, Grouping, Role, Slab, SlabData, WeightId, WeightSpec};
use crate::{Error, Result};

/// The group size of settings that give none.
const USUAL_GROUP: usize = 128;
/// The group size of a tower that is rounded as it loads.
const TOWER_GROUP: usize = 32;

/// Every weight of a model, found and checked but not yet read.
#[derive(Debug, Default)]
pub struct WeightPlan {
    weights: Vec<Weight>,
    method: Option<Method>,
    /// Fused weights that are widened to dense because their parts are stored differently.
    widened: usize,
    /// Fused weights that are several times as wide because their parts' inputs are sorted differently.
    mixed_orders: usize,
    notices: Vec<String>,
}

#[derive(Debug)]
struct Weight {
    spec: WeightSpec,
    slices: Vec<TensorSlice>,
    stays_dense: bool,
    is_table: bool,
    /// The act-order permutation. For a matrix, the activation that each input takes. For a vector, the stored number
    /// at each position; a vector with no slices holds these indices themselves.
    order: Option<Vec<usize>>,
    affine: Option<Affine>,
}

impl WeightPlan {
    /// Finds each recipe's tensors, and holds them against what is `declared`.
    pub async fn new(
        recipes: &[Recipe],
        declared: Option<&QuantizationConfig>,
        tensors: &Tensors,
        source: &dyn Source,
    ) -> Result<Self> {
        let mut plan = Self::default();
        let mut agreement = Agreement::new(declared, tensors, source);
        for recipe in recipes {
            let mut found = Vec::new();
            for parts in by_tensor(recipe) {
                found.push(find_stored(recipe, &parts[0], tensors, &mut agreement).await?);
            }
            plan.add(recipe, slices_of(recipe, found));
        }
        let zero_formats = agreement.finish(&mut plan.notices).await?;
        let slices = plan.weights.iter_mut().flat_map(|weight| &mut weight.slices);
        for layer in slices.filter_map(|slice| slice.stored.layer_mut()) {
            layer.zero_format = zero_formats.of(layer);
            plan.method = Some(layer.layout.method());
        }
        Ok(plan)
    }

    /// Makes up weights of the shapes and formats that the settings describe, for benchmarks.
    pub fn random(recipes: &[Recipe], declared: Option<&QuantizationConfig>, float: Float) -> Result<Self> {
        if declared.is_some_and(|declared| declared.method().is_none()) {
            return Err(Error::file("config.json", "names no `quant_method`, and there are no tensors to show one"));
        }
        let mut plan = Self::default();
        let mut seed = 0;
        for recipe in recipes {
            let found = Vec::from_iter(by_tensor(recipe).map(|parts| {
                seed += 1;
                let module = parts[0].name.trim_end_matches(".weight");
                let scheme =
                    declared.filter(|_| !recipe.stays_dense).and_then(|declared| declared.scheme_of(module, false));
                let format = scheme.map_or(Format::Dense(float), |scheme| {
                    plan.method = declared.and_then(QuantizationConfig::method);
                    let group = scheme.group.unwrap_or(USUAL_GROUP).min(recipe.stored_inputs);
                    Format::Quantized(Grouping { bits: scheme.bits.unwrap_or(Bits::Four), group })
                });
                (Stored::Random(format, seed), None)
            }));
            plan.add(recipe, slices_of(recipe, found));
        }
        Ok(plan)
    }

    fn add(&mut self, recipe: &Recipe, mut slices: Vec<TensorSlice>) {
        let order = self.join_orders(recipe, &mut slices);
        let format = match &Vec::from_iter(slices.iter().map(TensorSlice::format))[..] {
            _ if recipe.affine.is_some() => Format::Dense(Float::F32),
            [] => Format::Dense(Float::F16),
            [first, rest @ ..] if rest.iter().all(|format| format == first) => *first,
            _ => {
                self.widened += usize::from(recipe.role.is_projection());
                Format::Dense(Float::F32)
            }
        };
        let inputs = order.as_ref().map_or(recipe.inputs.len(), Vec::len);
        let spec = WeightSpec { role: recipe.role, format, outputs: recipe.outputs(), inputs };
        let &Recipe { stays_dense, is_table, affine, .. } = recipe;
        self.weights.push(Weight { spec, slices, stays_dense, is_table, order, affine });
    }

    /// The activation that each of a fused weight's inputs takes, if they are sorted.
    ///
    /// Tools sort the parts of a fused weight alike, since they share their input. Where they did not, each order gets
    /// inputs of its own, at which the other parts' weights are zero. A norm over such copies gives what it would over
    /// one.
    fn join_orders(&mut self, recipe: &Recipe, slices: &mut [TensorSlice]) -> Option<Vec<usize>> {
        if slices.iter().all(|slice| slice.sorted.is_none()) {
            return None;
        }
        let mut distinct: Vec<SortedInputs> = Vec::new();
        let has_unsorted = slices.iter().any(|slice| slice.sorted.is_none());
        // Parts that are not sorted keep their place at the start.
        let mut permutation = Vec::from_iter(0..if has_unsorted { recipe.inputs.len() } else { 0 });
        for sorted in slices.iter_mut().filter_map(|slice| slice.sorted.as_mut()) {
            if let Some(known) = distinct.iter().find(|known| known.order == sorted.order) {
                sorted.first_input = known.first_input;
            } else {
                sorted.first_input = permutation.len();
                permutation.extend(sorted.order.permutation(recipe.inputs.start));
                distinct.push(sorted.clone());
            }
        }
        self.mixed_orders += usize::from(distinct.len() + usize::from(has_unsorted) > 1);
        Some(permutation)
    }

    /// Puts a `Permute` before each op whose weight has its inputs sorted, and sorts that op's norm too.
    pub fn adapt(&mut self, graph: &mut Graph) {
        let mut sorted_values = std::collections::HashMap::new();
        for mut op in std::mem::take(&mut graph.ops) {
            let operands = match &mut op {
                Op::Linear(op) => Some((&mut op.input, op.norm, op.weight)),
                Op::Sample(op) => Some((&mut op.input, Some(op.norm), op.head)),
                _ => None,
            };
            if let Some((input, norm, weight)) = operands
                && let Some(order) = self.weights[weight.0].order.clone()
            {
                let spec = WeightSpec {
                    role: Role::Vector,
                    format: Format::Dense(Float::F32),
                    outputs: order.len(),
                    inputs: 1,
                };
                if let Some(gains) = norm.map(|norm| &mut self.weights[norm.gains.0]) {
                    gains.spec = spec;
                    gains.order = Some(order.clone());
                }
                let rows = graph.values[input.0].rows;
                let output = *sorted_values
                    .entry((rows, order.len(), norm.is_some()))
                    .or_insert_with(|| graph.value(rows, order.len()));
                let function = Function::Permute { order: WeightId(self.weights.len()) };
                self.weights.push(Weight {
                    spec,
                    slices: Vec::new(),
                    stays_dense: true,
                    is_table: false,
                    order: Some(order),
                    affine: None,
                });
                graph.ops.push(Op::Map(Map { input: std::mem::replace(input, output), function, output }));
            }
            graph.ops.push(op);
        }
    }

    /// Rounds every dense projection to `bits` as it loads. Embeddings, the head and vision towers keep their
    /// precision.
    pub fn round_to(&mut self, bits: Bits) -> Result<()> {
        if let Some(method) = self.method {
            return Err(Error::Request(format!("the model is already {method}; load it without --quantize")));
        }
        // Plain int4 loses too much in groups of 128. int8 is chosen for accuracy, and most of its error comes from
        // rounding activations, whose blocks follow the groups.
        let groups: &[usize] = if bits == Bits::Four { &[64, 32, 16, 8] } else { &[32, 16, 8] };
        for Weight { spec, .. } in self.weights.iter_mut().filter(|weight| !weight.stays_dense) {
            let group = groups.iter().copied().find(|&group| spec.inputs.is_multiple_of(group));
            spec.format = Format::Quantized(Grouping { bits, group: group.unwrap_or(spec.inputs) });
        }
        self.widened = 0;
        Ok(())
    }

    /// Rounds the dense matrices of a tower's `graph` to int8 as they load, but for the first, which takes pixels. False if
    /// it has none. One whose inputs are no whole groups gets more, of zeros, and its rows are copied into a wider value.
    pub fn round_tower(&mut self, graph: &mut Graph) -> bool {
        let mut is_rounded = false;
        let mut takes_pixels = true;
        let mut padded_values = std::collections::HashMap::new();
        for mut op in std::mem::take(&mut graph.ops) {
            if let Op::Linear(linear) = &mut op
                && !std::mem::take(&mut takes_pixels)
                && let spec @ WeightSpec { format: Format::Dense(_), .. } = &mut self.weights[linear.weight.0].spec
            {
                let Value { rows, width } = graph.values[linear.input.0];
                spec.format = Format::Quantized(Grouping { bits: Bits::Eight, group: TOWER_GROUP });
                spec.inputs = width.next_multiple_of(TOWER_GROUP);
                is_rounded = true;
                if spec.inputs > width {
                    let output = *padded_values.entry((rows, width)).or_insert_with(|| graph.value(rows, spec.inputs));
                    let input = std::mem::replace(&mut linear.input, output);
                    graph.ops.push(Op::Map(Map { input, function: Function::Copy { skip: 0, column: 0 }, output }));
                }
            }
            graph.ops.push(op);
        }
        is_rounded
    }

    /// Rounds the dense tables and heads of `graph` to int8 as they load. False if no group size divides their inputs.
    pub fn round_embedding(&mut self, graph: &Graph) -> bool {
        for op in &graph.ops {
            let (Op::Embed { table: id, .. } | Op::Sample(Sample { head: id, .. })) = op else { continue };
            let spec = &mut self.weights[id.0].spec;
            let Some(group) = [128, 64, 32].into_iter().find(|&group| spec.inputs.is_multiple_of(group)) else {
                return false;
            };
            if matches!(spec.format, Format::Dense(_)) {
                spec.format = Format::Quantized(Grouping { bits: Bits::Eight, group });
            }
        }
        true
    }

    /// Has quantized tables expanded as they load, for a backend that embeds only from dense ones.
    pub fn dequantize_tables(&mut self) {
        for Weight { spec, .. } in self.weights.iter_mut().filter(|weight| weight.is_table) {
            if let Format::Quantized(_) = spec.format {
                self.notices
                    .push(format!("the embedding is stored as {}, and is expanded to {DEQUANTIZED}", spec.format));
                spec.format = Format::Dense(DEQUANTIZED);
            }
        }
    }

    /// How the quantized layers are stored, if there are any.
    pub fn method(&self) -> Option<Method> {
        self.method
    }

    /// Where the tensors overrule the settings, and what makes this model slower than its format should be.
    pub fn notices(&self) -> impl Iterator<Item = String> {
        let causes = [
            (self.widened, "of different formats, so they run slowly, in f32"),
            (self.mixed_orders, "in different act-orders, so they take up to three times the memory and time"),
        ];
        let slowdowns = causes.into_iter().filter(|(count, _)| *count > 0);
        let slowdowns = slowdowns.map(|(count, cause)| format!("{count} fused layers join tensors {cause}"));
        self.notices.iter().cloned().chain(slowdowns)
    }

    /// The weights as a backend will get them.
    pub fn specs(&self) -> impl Iterator<Item = &WeightSpec> {
        self.weights.iter().map(|weight| &weight.spec)
    }

    /// One weight as a backend will get it.
    pub fn spec(&self, id: WeightId) -> WeightSpec {
        self.weights[id.0].spec
    }

    /// The tensors that the weights are read from, by file, in the order of the weights.
    pub fn extents(&self) -> impl Iterator<Item = (&str, Range<u64>)> {
        (0..self.weights.len()).flat_map(|index| self.extents_of(WeightId(index)))
    }

    /// Those of one weight.
    pub fn extents_of(&self, id: WeightId) -> impl Iterator<Item = (&str, Range<u64>)> {
        self.weights[id.0].slices.iter().flat_map(TensorSlice::tensors).map(Tensor::extent)
    }

    /// Reads one weight, a slab at a time. What no slab covers is zero.
    pub async fn read(
        &self,
        id: WeightId,
        source: &dyn Source,
        mut on_slab: impl AsyncFnMut(Slab) -> Result<()>,
    ) -> Result<()> {
        let Weight { spec, slices, order, affine, .. } = &self.weights[id.0];
        if spec.role == Role::Vector && (order.is_some() || affine.is_some()) {
            let stored = self.read_numbers(id, source).await?;
            let number_at = |&index: &usize| if slices.is_empty() { index as f32 } else { stored[index] };
            let numbers = order.as_ref().map_or_else(|| stored.clone(), |order| order.iter().map(number_at).collect());
            let data = SlabData::Dense(Floats::from_f32(Float::F32, &numbers));
            return on_slab(Slab { outputs: 0..numbers.len(), inputs: 0..1, data }).await;
        }
        for slice in slices {
            let fit =
                |slab: Slab| if matches!(spec.format, Format::Quantized(_)) { slab.padded(spec.inputs) } else { slab };
            slice.stream(source, async |slab| on_slab(fit(slab).convert(spec.format)).await).await?;
        }
        Ok(())
    }

    /// Reads one dense weight whole, as `[output][input]`.
    pub async fn read_numbers(&self, id: WeightId, source: &dyn Source) -> Result<Vec<f32>> {
        let Weight { spec: WeightSpec { outputs, inputs, .. }, slices, affine, .. } = &self.weights[id.0];
        let mut numbers = vec![0.0; outputs * inputs];
        for slice in slices {
            let copy = async |slab: Slab| {
                numbers[slab.outputs.start * inputs..slab.outputs.end * inputs].copy_from_slice(&slab.to_f32());
                Ok(())
            };
            slice.stream(source, copy).await?;
        }
        if let Some(Affine { offset, scale }) = affine {
            numbers.iter_mut().for_each(|number| *number = (*number + offset) * scale);
        }
        Ok(numbers)
    }
}
