//! Matches a model's recipes to a folder's tensors, then reads the weights a slab at a time.

use std::ops::Range;

use super::act_order::ActOrder;
use super::packed::Packed;
use super::slice::{OutputRun, SortedInputs, Stored, TensorSlice, bounding_range};
use super::{Method, Part, QuantizationConfig, Recipe, Source, Tensor, Tensors};
use crate::graph::{Function, Graph, Map, Op, Sample};
use crate::weights::{Bits, Float, Floats, Format, Grouping, Role, Slab, SlabData, WeightId, WeightSpec};
use crate::{Error, Result};

/// Every weight of a model, found and checked but not yet read.
#[derive(Debug, Default)]
pub struct WeightPlan {
    weights: Vec<Weight>,
    method: Option<Method>,
    /// Fused weights that are widened to dense because their parts are stored differently.
    widened: usize,
    /// Fused weights that are several times as wide because their parts' inputs are sorted differently.
    mixed_orders: usize,
}

#[derive(Debug)]
struct Weight {
    spec: WeightSpec,
    slices: Vec<TensorSlice>,
    stays_dense: bool,
    /// The act-order permutation. For a matrix, the activation that each input takes. For a vector, the stored number
    /// at each position; a vector with no slices holds these indices themselves.
    order: Option<Vec<usize>>,
}

impl WeightPlan {
    /// Finds each recipe's tensors. Whether a layer is quantized is read from them; the settings only confirm it.
    pub async fn new(
        recipes: &[Recipe],
        declared: Option<&QuantizationConfig>,
        tensors: &Tensors,
        source: &dyn Source,
    ) -> Result<Self> {
        let mut plan = Self::default();
        for recipe in recipes {
            let mut slices = slices_of(recipe, |part| find_stored(recipe, part, tensors))?;
            for slice in &mut slices {
                let Stored::Packed(layer) = &mut slice.stored else { continue };
                if let Some(declared) = declared {
                    declared.confirm(layer, recipe.stored_inputs)?;
                    if declared.has_exact_zeros {
                        layer.zero_offset = 0;
                    }
                }
                let order = ActOrder::read(layer, source, recipe.stored_inputs, &recipe.inputs).await?;
                slice.sorted = order.map(|order| SortedInputs { order, first_input: 0 });
                plan.method = Some(layer.method);
            }
            plan.add(recipe, slices)?;
        }
        Ok(plan)
    }

    /// Makes up weights of the shapes and formats that the settings describe, for benchmarks.
    pub fn random(recipes: &[Recipe], declared: Option<&QuantizationConfig>, float: Float) -> Result<Self> {
        let mut plan = Self::default();
        let mut seed = 0;
        for recipe in recipes {
            let slices = slices_of(recipe, |Part { name, .. }| {
                seed += 1;
                let is_dense = |declared: &QuantizationConfig| {
                    recipe.stays_dense || declared.dense_modules.iter().any(|module| name.contains(module))
                };
                let Some(declared) = declared.filter(|declared| !is_dense(declared)) else {
                    return Ok(Stored::Random(Format::Dense(float), seed));
                };
                let inputs = recipe.stored_inputs;
                let group = declared.group.unwrap_or(recipe.stored_inputs);
                if !inputs.is_multiple_of(group) {
                    let problem = format!("groups of {group} do not divide the {inputs} inputs of `{name}`");
                    return Err(Error::file("config.json", problem));
                }
                plan.method = Some(declared.method);
                Ok(Stored::Random(Format::Quantized(Grouping { bits: declared.bits, group }), seed))
            })?;
            plan.add(recipe, slices)?;
        }
        Ok(plan)
    }

    fn add(&mut self, recipe: &Recipe, mut slices: Vec<TensorSlice>) -> Result<()> {
        let order = self.join_orders(recipe, &mut slices)?;
        let format = match &Vec::from_iter(slices.iter().map(TensorSlice::format))[..] {
            [first, rest @ ..] if rest.iter().all(|format| format == first) => *first,
            _ => {
                self.widened += usize::from(recipe.role.is_projection());
                Format::Dense(Float::F32)
            }
        };
        let inputs = order.as_ref().map_or(recipe.inputs.len(), Vec::len);
        let spec = WeightSpec { role: recipe.role, format, outputs: recipe.outputs(), inputs };
        self.weights.push(Weight { spec, slices, stays_dense: recipe.stays_dense, order });
        Ok(())
    }

    /// The activation that each of a fused weight's inputs takes, if they are sorted.
    ///
    /// Tools sort the parts of a fused weight alike, since they share their input. Where they did not, each order gets
    /// inputs of its own, at which the other parts' weights are zero. A norm over such copies gives what it would over
    /// one.
    fn join_orders(&mut self, recipe: &Recipe, slices: &mut [TensorSlice]) -> Result<Option<Vec<usize>>> {
        let mut distinct: Vec<SortedInputs> = Vec::new();
        let mut permutation = Vec::new();
        for sorted in slices.iter_mut().filter_map(|slice| slice.sorted.as_mut()) {
            if let Some(known) = distinct.iter().find(|known| known.order == sorted.order) {
                sorted.first_input = known.first_input;
            } else {
                sorted.first_input = permutation.len();
                permutation.extend(sorted.order.permutation(recipe.inputs.start));
                distinct.push(sorted.clone());
            }
        }
        if distinct.is_empty() {
            return Ok(None);
        }
        if let Some(unsorted) = slices.iter().find(|slice| slice.sorted.is_none())
            && let Some(tensor) = unsorted.tensors().last()
        {
            return Err(
                tensor.error("has its inputs in order, but its neighbours use act-order, which is not supported")
            );
        }
        self.mixed_orders += usize::from(distinct.len() > 1);
        Ok(Some(permutation))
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
                self.weights.push(Weight { spec, slices: Vec::new(), stays_dense: true, order: Some(order) });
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

    /// How the quantized layers are stored, if there are any.
    pub fn method(&self) -> Option<Method> {
        self.method
    }

    /// What makes this model slower than its format should be.
    pub fn notices(&self) -> impl Iterator<Item = String> {
        let causes = [
            (self.widened, "of different formats, so they run slowly, in f32"),
            (self.mixed_orders, "in different act-orders, so they take up to three times the memory and time"),
        ];
        causes
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, cause)| format!("{count} fused layers join tensors {cause}"))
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
        self.weights.iter().flat_map(|weight| &weight.slices).flat_map(TensorSlice::tensors).map(Tensor::extent)
    }

    /// Reads one weight, a slab at a time. What no slab covers is zero.
    pub async fn read(
        &self,
        id: WeightId,
        source: &dyn Source,
        mut on_slab: impl AsyncFnMut(Slab) -> Result<()>,
    ) -> Result<()> {
        let Weight { spec, slices, order, .. } = &self.weights[id.0];
        if let Some(order) = order
            && spec.role == Role::Vector
        {
            let stored = self.read_numbers(id, source).await?;
            let numbers =
                Vec::from_iter(order.iter().map(|&index| if slices.is_empty() { index as f32 } else { stored[index] }));
            let data = SlabData::Dense(Floats::from_f32(Float::F32, &numbers));
            return on_slab(Slab { outputs: 0..order.len(), inputs: 0..1, data }).await;
        }
        for slice in slices {
            slice.stream(source, async |slab| on_slab(slab.convert(spec.format)).await).await?;
        }
        Ok(())
    }

    /// Reads one dense weight whole, as `[output][input]`.
    pub async fn read_numbers(&self, id: WeightId, source: &dyn Source) -> Result<Vec<f32>> {
        let Weight { spec: WeightSpec { outputs, inputs, .. }, slices, .. } = &self.weights[id.0];
        let mut numbers = vec![0.0; outputs * inputs];
        for slice in slices {
            let copy = async |slab: Slab| {
                numbers[slab.outputs.start * inputs..slab.outputs.end * inputs].copy_from_slice(&slab.to_f32());
                Ok(())
            };
            slice.stream(source, copy).await?;
        }
        Ok(numbers)
    }
}

/// The slices that make up a weight. `find` says how each tensor is stored.
fn slices_of(recipe: &Recipe, mut find: impl FnMut(&Part) -> Result<Stored>) -> Result<Vec<TensorSlice>> {
    let mut slices = Vec::new();
    let mut next_output = 0;
    for parts in recipe.parts.chunk_by(|one, next| one.name == next.name) {
        let stored = find(&parts[0])?;
        let stored_outputs = parts[0].stored_outputs;
        let first_output = next_output;
        let mut runs = Vec::new();
        for part in parts {
            runs.push(OutputRun { stored: part.outputs.clone(), first_output: next_output });
            next_output += part.outputs.len();
        }
        // Parts with nothing between them are read together.
        let is_contiguous = bounding_range(parts.iter().map(|part| &part.outputs)).len() == next_output - first_output;
        slices.extend(runs.chunks(if is_contiguous { runs.len() } else { 1 }).map(|runs| TensorSlice {
            stored: stored.clone(),
            stored_outputs,
            runs: runs.to_vec(),
            inputs: recipe.inputs.clone(),
            sorted: None,
        }));
    }
    Ok(slices)
}

fn find_stored(recipe: &Recipe, part: &Part, tensors: &Tensors) -> Result<Stored> {
    let name = &part.name;
    let outputs = part.stored_outputs;
    let inputs = recipe.stored_inputs;
    let may_be_packed = !matches!(recipe.role, Role::Vector | Role::Table) && !tensors.has(name);
    if may_be_packed
        && let Some(module) = name.strip_suffix(".weight")
        && let Some(layer) = Packed::find(tensors, module, outputs, inputs)?
    {
        return Ok(Stored::Packed(Box::new(layer)));
    }
    let tensor = tensors.get(name)?.as_matrix();
    let float = tensor.float()?;
    match (recipe.role, recipe.is_transposed) {
        (Role::Vector, _) => tensor.expect_shape(&[outputs]).map(|()| Stored::Dense(tensor, float)),
        (_, false) => tensor.expect_shape(&[outputs, inputs]).map(|()| Stored::Dense(tensor, float)),
        (_, true) => tensor.expect_shape(&[inputs, outputs]).map(|()| Stored::Transposed(tensor, float)),
    }
}
