//! A drafter's part in a load. It has a plan of its own, and shares the model's backend and memory budget.

use super::found::Found;
use super::{LoadPlan, Weights, no_weights};
use crate::backend::{Backend, Device, Limits};
use crate::checkpoint::{Part, Recipe, Source};
use crate::engine::{DraftCosts, DrafterConfig, MtpNorms, SNAPSHOTS_PER_SEQUENCE};
use crate::graph::{Function, Graph, Norm, Op, Sample};
use crate::models::{Blueprint, Checkpoint, MtpHead};
use crate::weights::{Role, WeightId};
use crate::{Error, Result};

/// Catching up is rare, and longer steps would only take more memory.
const MAX_ROWS: usize = 1024;
/// A small model spends more of its time outside its matmuls, so it is slower than its bytes say.
const SMALL_MODEL_FACTOR: f32 = 1.1;
/// What a step costs the host, in decode steps.
const STEP_OVERHEAD: f32 = 0.02;
/// What a step with a device's whole speculation budget costs beyond a decode step.
const FULL_VERIFICATION: f32 = 0.6;
/// What a step with all the rows that keep a device busy costs, in decode steps.
const FULL_PREFILL: f32 = 36.0;

/// A drafter whose tensors are all found and checked. On the backend, its weights follow the model's.
pub(super) struct DraftPlan<'a> {
    /// What it is, in words.
    pub name: String,
    pub own: LoadPlan<'a>,
    /// Its ids for weights that the model has too, each with the model's.
    shared: Vec<(WeightId, WeightId)>,
    /// For an MTP head, the model's final norm and its own.
    mtp_norms: Option<[Norm; 2]>,
}

impl<'a> DraftPlan<'a> {
    /// Another model, to draft for one with `vocabulary` tokens.
    pub async fn of_model(
        source: &'a dyn Source,
        checkpoint: &'a Checkpoint,
        weights: Weights,
        vocabulary: usize,
    ) -> Result<Self> {
        let mut found = Found::new(source, checkpoint, weights).await?.ok_or_else(|| no_weights(source))?;
        let config = &mut found.saved.config;
        if !config.has_head {
            return Err(Error::file(source.name(), "is an embedding model with no head, so it cannot draft"));
        }
        config.vision = None;
        config.embedding = Ok(None);
        let mut blueprint = Blueprint::new(config, config.own_context());
        let by_token = blueprint.recipes.iter_mut().filter(|recipe| recipe.is_table || recipe.role == Role::Head);
        by_token.for_each(|recipe| resize(recipe, vocabulary));
        let own = found.model(blueprint).await?;
        Ok(Self { name: format!("the model {}", source.name()), own, shared: Vec::new(), mtp_norms: None })
    }

    /// The MTP head of the model whose graph is `base`. It shares the model's table and head, unless they are sharded.
    pub async fn of_mtp_head(found: &Found<'a>, base: &Graph) -> Result<Self> {
        let MtpHead { config, blueprint, base_norm, own_norm } =
            MtpHead::new(&found.saved.config, found.tensors.as_ref()).map_err(|reason| {
                let fix = "leave out --draft-model, or give it a smaller model";
                Error::file(found.source.name(), format!("has no MTP head to draft with: {reason}; {fix}"))
            })?;
        let shared =
            table_and_head(&blueprint.graph).zip(table_and_head(base)).filter(|_| !base.is_sharded()).collect();
        let own = found.part(config, blueprint).await?;
        Ok(Self { name: "the model's MTP head".into(), own, shared, mtp_norms: Some([base_norm, own_norm]) })
    }
}

fn table_and_head(graph: &Graph) -> impl Iterator<Item = WeightId> {
    graph.ops.iter().filter_map(|op| match op {
        Op::Embed { table: id, .. } | Op::Sample(Sample { head: id, .. }) => Some(*id),
        _ => None,
    })
}

/// Gives a table or a head a row for each of the base's tokens. The two models differ only in padding, so the last rows
/// are left out or repeated, and the engine need not know.
fn resize(recipe: &mut Recipe, vocabulary: usize) {
    let whole = recipe.parts.remove(0);
    let stored = whole.stored_outputs;
    recipe.parts = vec![Part { outputs: 0..stored.min(vocabulary), ..whole.clone() }];
    while recipe.outputs() < vocabulary {
        let missing = vocabulary - recipe.outputs();
        recipe.parts.push(Part { outputs: stored.saturating_sub(missing)..stored, ..whole.clone() });
    }
}

impl DraftPlan<'_> {
    /// Its steps beside a model's that verify up to `speculation_budget` rows, with no pages yet.
    pub fn limits(&self, base: &Limits, speculation_budget: usize) -> Limits {
        let has_state = !self.own.blueprint.graph.states.is_empty();
        Limits {
            rows: base.rows.min(MAX_ROWS),
            output_rows: (speculation_budget / 2).max(1),
            pages: Vec::new(),
            slots: if has_state { speculation_budget + SNAPSHOTS_PER_SEQUENCE } else { 0 },
            steps_in_flight: 1,
        }
    }

    /// The ids of the weights that it must load.
    pub fn weights(&self) -> impl Iterator<Item = WeightId> {
        (0..self.own.plan.specs().count()).map(WeightId).filter(|id| self.shared.iter().all(|(own, _)| own != id))
    }

    /// What the backend calls one of its weights, where the model has `base_weights`.
    pub fn on_backend(&self, id: WeightId, base_weights: usize) -> WeightId {
        let shared = self.shared.iter().find(|&&(own, _)| own == id);
        shared.map_or(WeightId(base_weights + id.0), |&(_, of_base)| of_base)
    }

    /// Its graph for sequences of `context` tokens, as the backend takes it.
    pub fn graph(&mut self, context: usize, base_weights: usize) -> Graph {
        self.own.blueprint.set_context(&self.own.config, context);
        let mut graph = self.own.blueprint.graph.clone();
        for id in graph.ops.iter_mut().flat_map(weights_of) {
            *id = self.on_backend(*id, base_weights);
        }
        graph
    }

    /// Streams its weights onto `backend`, where they are allocated, and compiles it. Returns its kernels too.
    pub async fn compile(
        &self,
        base: &LoadPlan<'_>,
        backend: &mut dyn Backend,
        graph: &Graph,
        limits: Limits,
        context: usize,
    ) -> Result<(DrafterConfig, Vec<String>)> {
        for id in self.weights() {
            let target = self.on_backend(id, base.plan.specs().count());
            self.own.plan.read(id, self.own.source, async |slab| backend.upload(target, slab).await).await?;
        }
        let mut mtp = None;
        if let Some([base, head]) = self.mtp_norms {
            mtp = Some(MtpNorms { base: self.own.read_norm(base).await?, head: self.own.read_norm(head).await? });
        }
        let costs = costs(backend.device(), Traffic::of(&self.own, backend), Traffic::of(base, backend));
        let program = backend.compile(graph, limits.clone(), None).await?;
        let pools = graph.pools.clone();
        Ok((DrafterConfig { program: program.id, limits, pools, context, costs, mtp }, program.kernels))
    }
}

/// The weight bytes that a model reads for a token.
struct Traffic {
    /// By a row that samples.
    all: f32,
    /// By any other.
    layers: f32,
}

impl Traffic {
    fn of(model: &LoadPlan<'_>, backend: &dyn Backend) -> Self {
        let bytes = |counts_head: bool| {
            model.blueprint.graph.bytes_per_token(|id| {
                let spec = model.plan.spec(id);
                if counts_head || spec.role != Role::Head { backend.footprint(&spec).read_per_token } else { 0 }
            })
        };
        Self { all: bytes(true) as f32, layers: bytes(false) as f32 }
    }
}

/// Decoding is bound by reading the weights, and a row's arithmetic is in proportion to them too.
fn costs(device: &Device, draft: Traffic, base: Traffic) -> DraftCosts {
    let prefill_row = FULL_PREFILL / device.step_rows as f32;
    DraftCosts {
        draft_step: SMALL_MODEL_FACTOR * draft.all / base.all + STEP_OVERHEAD,
        draft_row: SMALL_MODEL_FACTOR * draft.layers / base.layers * prefill_row,
        verified_row: FULL_VERIFICATION / device.speculation_budget as f32,
        prefill_row,
    }
}

/// Every weight that an op names.
fn weights_of(op: &mut Op) -> Vec<&mut WeightId> {
    fn with_norms<'a, const N: usize>(
        weights: impl IntoIterator<Item = &'a mut WeightId>,
        norms: [Option<&'a mut Norm>; N],
    ) -> Vec<&'a mut WeightId> {
        weights.into_iter().chain(norms.into_iter().flatten().map(|norm| &mut norm.gains)).collect()
    }
    match op {
        Op::Embed { table, .. } => vec![table],
        Op::Linear(op) => with_norms([&mut op.weight].into_iter().chain(&mut op.bias), [op.norm.as_mut()]),
        Op::Experts(op) => vec![&mut op.gate_up, &mut op.down, &mut op.norm.gains],
        Op::Lora(op) => with_norms([&mut op.a, &mut op.b], [op.norm.as_mut()]),
        Op::Rope(op) => with_norms([], [op.query_norm.as_mut(), op.key_norm.as_mut()]),
        Op::DeltaNet(op) => vec![&mut op.convolution, &mut op.a_log, &mut op.dt_bias, &mut op.norm.gains],
        Op::Sample(op) => vec![&mut op.head, &mut op.norm.gains],
        Op::Map(op) => match &mut op.function {
            Function::LayerNorm { gains, bias, .. } => vec![gains, bias],
            Function::Add { gains } => gains.iter_mut().collect(),
            Function::Permute { order } => vec![order],
            Function::AddNormed(norm) | Function::RmsNorm(norm) => vec![&mut norm.gains],
            Function::Gelu | Function::FastGelu(_) | Function::Copy { .. } | Function::Gate | Function::Glu(_) => {
                Vec::new()
            }
        },
        Op::Feed { .. } | Op::AddFeed { .. } | Op::Attention(_) | Op::Gather { .. } | Op::AllReduce(_) | Op::Tap(_) => {
            Vec::new()
        }
    }
}
