//! LoRA adapters over a base model. They stay apart from its weights, since merging into int4 would round them away.

use std::collections::{BTreeMap, HashMap};

use super::config::Config;
use super::decoder::Blueprint;
use super::recipes::declare;
use crate::checkpoint::{Factors, Part, Recipe, Source, Tensor, find_factors};
use crate::graph::{Function, Linear, Lora, LowRank, Map, Norm, Op};
use crate::weights::{Float, Floats, Role, Slab, SlabData, WeightId};
use crate::{Error, Result};

/// Parts of the names of a vision tower's modules.
const IN_TOWERS: [&str; 3] = ["vision_tower.", "multi_modal_projector.", "visual."];

/// An adapter that is found, and fits its base. None of its numbers has been read.
pub struct Adapter<'a> {
    source: &'a dyn Source,
    /// By the name of the base's tensor.
    factors: BTreeMap<String, Factors>,
}

impl<'a> Adapter<'a> {
    /// Opens a PEFT folder, for the model that `config` describes as its tensors have it ([`super::Saved`]).
    pub async fn open(source: &'a dyn Source, config: &Config) -> Result<Self> {
        let recipes = Blueprint::new(config, 1).recipes;
        let projections = recipes.iter().filter(|recipe| recipe.role.is_projection() && !recipe.is_stack);
        let shapes = projections.flat_map(|recipe| {
            recipe.parts.iter().map(|part| (part.name.as_str(), [part.stored_outputs, recipe.stored_inputs]))
        });
        let shapes = HashMap::<_, _>::from_iter(shapes);

        let mut factors = BTreeMap::new();
        for (module, found) in find_factors(source).await? {
            if config.vision.is_none() && IN_TOWERS.iter().any(|part| module.contains(part)) {
                continue;
            }
            let name = config.names.own_module(&module).map(|module| module + ".weight");
            let Some((name, &shape)) = name.and_then(|name| shapes.get_key_value(name.as_str())) else {
                return Err(found.a.error(
                    "adapts no projection in the base model's layers. Check that it was trained on this model; \
                     embeddings, heads, towers and routed experts cannot be adapted",
                ));
            };
            let own_shape = [found.b.shape[0], found.a.shape[1]];
            if own_shape != shape {
                return Err(found.a.error(format!(
                    "adapts a matrix of shape {own_shape:?}, but the base model's is {shape:?}; \
                     give the model that the adapter was trained on"
                )));
            }
            factors.insert((*name).to_owned(), found);
        }
        if factors.is_empty() {
            return Err(Error::file(source.name(), "adapts only a vision tower, which does not run; leave it out"));
        }
        Ok(Self { source, factors })
    }
}

/// The tables of a graph's `Lora` ops, which its weight plan allocates and leaves blank.
#[derive(Default)]
pub struct AdapterTables<'a> {
    entries: Vec<Entry<'a>>,
}

/// One update's rows in its op's two tables.
struct Entry<'a> {
    source: &'a dyn Source,
    factors: Factors,
    /// Of the base's matmul: the inputs, and the module's outputs, that it takes.
    inputs: std::ops::Range<usize>,
    parts: Vec<Part>,
    update: LowRank,
    a: WeightId,
    b: WeightId,
    b_width: usize,
}

impl<'a> AdapterTables<'a> {
    /// Puts a `Lora` after each matmul that an adapter updates. An adapter's place in the list is its
    /// [`crate::graph::AdapterId`]. This changes recipes, so it comes before the weight plan is made.
    pub fn attach(model: &mut Blueprint, adapters: &[Adapter<'a>]) -> Self {
        let mut tables = Self::default();
        let mut ungated_values = HashMap::new();
        for op in std::mem::take(&mut model.graph.ops) {
            let Some((mut linear, mut lora)) = tables.lora_of(&op, &mut model.recipes, adapters) else {
                model.graph.ops.push(op);
                continue;
            };
            // An update goes in before the activation, which the matmul therefore cannot apply.
            let recipe = &mut model.recipes[linear.weight.0];
            let glu = (recipe.role == Role::Gated).then(|| {
                recipe.role = Role::Projection;
                let shape = (model.graph.values[linear.output.0].rows, recipe.outputs());
                lora.output = *ungated_values.entry(shape).or_insert_with(|| model.graph.value(shape.0, shape.1));
                let output = std::mem::replace(&mut linear.output, lora.output);
                Op::Map(Map { input: lora.output, function: Function::Glu(linear.glu), output })
            });
            model.graph.ops.extend([Op::Linear(linear), Op::Lora(lora)].into_iter().chain(glu));
        }
        tables
    }

    /// `None` unless `op` is a matmul that some adapter updates.
    fn lora_of(&mut self, op: &Op, recipes: &mut Vec<Recipe>, adapters: &[Adapter<'a>]) -> Option<(Linear, Lora)> {
        let Op::Linear(linear) = op else { return None };
        let base = recipes[linear.weight.0].clone();
        let mut modules = Vec::new();
        let mut width = 0;
        for parts in base.parts.chunk_by(|one, next| one.name == next.name) {
            let first_column = width;
            width += parts.iter().map(|part| part.outputs.len()).sum::<usize>();
            if adapters.iter().any(|adapter| adapter.factors.contains_key(&parts[0].name)) {
                modules.push((parts, first_column..width));
            }
        }
        let b_width = modules.iter().map(|(_, columns)| columns.len()).max()?;
        let [a, b] =
            [base.inputs.len(), b_width].map(|width| declare(recipes, Recipe::new(Role::Table, width, Vec::new())));

        let mut updates = vec![Vec::new(); adapters.len()];
        let mut ranks = 0..0;
        for (&Adapter { source, ref factors }, own) in adapters.iter().zip(&mut updates) {
            for (parts, columns) in &modules {
                let Some(factors) = factors.get(&parts[0].name).cloned() else { continue };
                ranks = ranks.end..ranks.end + factors.rank();
                let update = LowRank { ranks: ranks.clone(), columns: columns.clone(), scale: factors.scale };
                own.push(update.clone());
                let inputs = base.inputs.clone();
                self.entries.push(Entry { source, factors, inputs, parts: parts.to_vec(), update, a, b, b_width });
            }
        }
        for table in [a, b] {
            recipes[table.0].blank_outputs = ranks.end;
        }
        // Act-order may sort the gains of the matmul's own norm.
        let norm = linear.norm.map(|norm| {
            let gains = recipes[norm.gains.0].clone();
            Norm { gains: declare(recipes, gains), ..norm }
        });
        Some((linear.clone(), Lora { input: linear.input, norm, a, b, updates, output: linear.output }))
    }

    /// Reads every table, an update at a time.
    pub async fn read(&self, mut on_slab: impl AsyncFnMut(WeightId, Slab) -> Result<()>) -> Result<()> {
        for entry in &self.entries {
            let Factors { a, b, .. } = &entry.factors;
            let rank = entry.factors.rank();
            let rows_of_a = a.read_floats(entry.source, 0..rank, entry.inputs.clone()).await?.to_f32();
            on_slab(entry.a, entry.slab(a, &rows_of_a)?).await?;

            let stored = b.read_floats(entry.source, 0..b.shape[0], 0..rank).await?.to_f32();
            let mut columns_of_b = vec![0.0; rank * entry.b_width];
            for (at, output) in entry.parts.iter().flat_map(|part| part.outputs.clone()).enumerate() {
                for (column, &number) in columns_of_b.chunks_mut(entry.b_width).zip(&stored[output * rank..]) {
                    column[at] = number;
                }
            }
            on_slab(entry.b, entry.slab(b, &columns_of_b)?).await?;
        }
        Ok(())
    }
}

impl Entry<'_> {
    fn slab(&self, tensor: &Tensor, rows: &[f32]) -> Result<Slab> {
        let floats = Floats::from_f32(Float::F16, rows);
        if !floats.all_finite() {
            return Err(
                tensor.error("holds numbers beyond f16, which no sound training gives; train the adapter again")
            );
        }
        let outputs = self.update.ranks.clone();
        Ok(Slab { inputs: 0..rows.len() / outputs.len(), outputs, data: SlabData::Dense(floats) })
    }
}
