//! The specification: every op in plain scalar code with f64 sums. Upstream's numbers test it; it tests every kernel.

mod delta_net;
mod experts;
mod matrix;
mod ops;

use std::collections::HashMap;

use crate::backend::{
    Backend, Device, Executor, Footprint, Limits, Precision, Program, ProgramId, Registry, Ticket, unallocated,
};
use crate::communicator::Communicator;
use crate::graph::Graph;
use crate::step::{Output, RecentTokens, Step};
use crate::weights::{Slab, WeightId, WeightSpec};
use crate::{Pending, Result, ready};
use matrix::Matrix;

/// A graph, and what it keeps between steps.
struct Compiled {
    graph: Graph,
    limits: Limits,
    communicator: Option<Communicator>,
    memory: ops::Memory,
    recent_tokens: RecentTokens,
}

/// The slow, obviously right backend.
pub struct Reference {
    device: Device,
    weights: HashMap<WeightId, Matrix>,
    programs: Registry<Compiled>,
    outputs: Registry<Output>,
}

impl Default for Reference {
    fn default() -> Self {
        let description = "scalar code on one thread, for checking other backends".into();
        Self {
            device: Device::on_host("reference", description, Precision::F32),
            weights: HashMap::new(),
            programs: Registry::default(),
            outputs: Registry::default(),
        }
    }
}

impl Backend for Reference {
    fn device(&self) -> &Device {
        &self.device
    }

    fn footprint(&self, spec: &WeightSpec) -> Footprint {
        let bytes = spec.outputs as u64 * spec.inputs as u64 * size_of::<f32>() as u64;
        Footprint { resident: bytes, read_per_token: bytes }
    }

    fn allocate(&mut self, id: WeightId, spec: &WeightSpec) -> Result<()> {
        self.weights.insert(id, Matrix { spec: *spec, numbers: vec![0.0; spec.outputs * spec.inputs] });
        Ok(())
    }

    fn embeds_levels(&self) -> bool {
        true
    }

    fn upload(&mut self, id: WeightId, slab: Slab) -> Pending<'_, ()> {
        let Some(matrix) = self.weights.get_mut(&id) else {
            return ready(Err(unallocated(id)));
        };
        for (output, row) in slab.outputs.clone().zip(slab.to_f32().chunks(slab.inputs.len())) {
            matrix.numbers[output * matrix.spec.inputs..][slab.inputs.clone()].copy_from_slice(row);
        }
        ready(Ok(()))
    }

    fn release_weight(&mut self, id: WeightId) {
        self.weights.remove(&id);
    }

    fn compile(&mut self, graph: &Graph, limits: Limits, communicator: Option<Communicator>) -> Pending<'_, Program> {
        let compiled = Compiled {
            graph: graph.clone(),
            limits: limits.clone(),
            communicator,
            memory: ops::Memory::default(),
            recent_tokens: RecentTokens::default(),
        };
        let id = ProgramId(self.programs.insert(compiled));
        ready(Ok(Program { id, limits, kernels: vec!["scalar reference".into(); graph.ops.len()] }))
    }

    fn release_program(&mut self, id: ProgramId) {
        self.programs.remove(id.0).ok();
    }
}

impl Executor for Reference {
    fn submit(&mut self, program: ProgramId, step: &Step) -> Result<Ticket> {
        let Compiled { graph, limits, communicator, memory, recent_tokens } = self.programs.get_mut(program.0)?;
        limits.check(graph, step)?;
        let output = ops::run(graph, &self.weights, communicator.as_ref(), memory, &recent_tokens.resolve(step))?;
        recent_tokens.record(&output);
        Ok(Ticket(self.outputs.insert(output)))
    }

    fn read(&mut self, ticket: Ticket) -> Pending<'_, Output> {
        ready(self.outputs.remove(ticket.0))
    }
}
