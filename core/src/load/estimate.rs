//! What a model would take on a backend, found with no weight read and nothing allocated.

use super::memory::{FreeMemory, KvBudget, WantedPool};
use super::{Host, LoadPlan, Workload};
use crate::Result;
use crate::backend::Backend;

/// The memory of a model that has one sequence.
pub struct Estimate {
    /// The weights, the working space, and the KV cache of `context` tokens.
    pub bytes: u64,
    /// The context that the host asked for, or else its usual one.
    pub context: usize,
    /// Whether the backend can address a KV cache of that size.
    pub is_addressable: bool,
}

impl LoadPlan<'_> {
    /// It does not depend on the memory that is free, except that a vision tower takes smaller images in less.
    pub fn estimate(&mut self, backend: &dyn Backend, workload: &Workload, host: &Host) -> Result<Estimate> {
        self.prepare(backend)?;
        let resident_bytes = self.resident_bytes(backend);
        self.limit_pixels(backend, host, resident_bytes)?;
        let limits = self.step_limits(backend, workload, host, resident_bytes)?;
        let needs = self.memory_needs(backend, workload, &limits)?;
        let pools = Vec::from_iter(WantedPool::of(&self.blueprint.graph.pools, usize::MAX));
        let mut budget = KvBudget::new(FreeMemory::Host(None), 0, &needs, &pools, limits.output_rows, None)?;
        let slot_needs = backend.slot_needs(&self.blueprint.graph);
        let speculation_budget = workload.speculation_budget(backend.device(), &limits);
        let slots = self.slots(slot_needs, &mut budget, workload, host, limits.output_rows, speculation_budget)?;
        // The first slot is part of the working space.
        let slot_bytes = slots.saturating_sub(1) as u64 * slot_needs.bytes;
        let context = self.wanted_context(host);
        let kv_bytes = budget.bytes_of_pages(&budget.pages(context, 0));
        let bytes = resident_bytes + needs.working_bytes + slot_bytes + kv_bytes;
        Ok(Estimate { bytes, context, is_addressable: context <= budget.max_context() })
    }
}
