//! The layout of a step's buffer: fixed tables, and then the lists that they point into.

use crate::graph::PoolId;

/// Declares structs of numbers for kernels. `Pod` refuses hidden padding, so they have the layout that C gives them.
#[macro_export]
macro_rules! plain_structs {
    ($($visibility:vis $name:ident { $($($field:ident),+: $type:ty);+ })*) => {$(
        #[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        $visibility struct $name { $($(pub $field: $type,)+)+ }
    )*};
}

// Field for field as `shaders` declares and explains them.
plain_structs! {
    pub SamplingRow {
        key: u64;
        temperature, top_p, log_min_p: f32;
        shortlist, mask, mask_words: u32;
        repetition, presence, frequency: f32;
        penalties, penalty_count, pending, pending_count, token_slot: u32
    }
    pub Place { token, position, output_source: u32 }
    pub RowLease { first_row, read_slot, write_slot, adapter: u32 }
    pub SpanRows { first_row, rows: u32 }
    pub Task {
        first_row, rows, first_position, last_position, first_query, end_query: u32;
        page_table, first_page, end_page, part, parts: u32
    }
    pub Split { row, first_part, parts: u32 }
}

/// No page, slot, adapter, part, mask or token.
pub const NONE: u32 = u32::MAX;
/// Marks a [`Place::token`] that is a slot among the sampled tokens.
pub const PENDING: u32 = 1 << 31;

/// All that a step's launches depend on. Steps of equal shape can share a CUDA graph.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Shape {
    /// Tokens.
    pub rows: usize,
    /// Rows that sample a token.
    pub output_rows: usize,
    /// The graph's pools. Each has a table with every row's page.
    pub pools: usize,
    /// The graph's distinct masks. Each has its own tables of attention.
    pub plans: usize,
    /// Whether the graph has states or adapters, and so a table of [`RowLease`]: for each row, the first row and the read
    /// slot of its span, the slot that takes the state after it, and its adapter.
    pub has_leases: bool,
    /// Entries for the spans that DeltaNet takes a token at a time. Those with no rows are padding.
    pub recurrent_spans: usize,
    /// The spans that it takes in chunks. Their entries follow.
    pub chunked_spans: usize,
    /// Whether any row has an adapter.
    pub is_adapted: bool,
    /// WebGPU's pieces of attention for each KV head, in each plan.
    pub tasks: usize,
    /// WebGPU's rows whose attention is split along the keys, in each plan.
    pub splits: usize,
    /// CUDA's blocks of decode attention for each KV head, in each plan.
    pub decode_tasks: usize,
    /// The same of prefill.
    pub prefill_tasks: usize,
    /// Whether a shortlist decides every output row, so that the head can be screened.
    pub shortlisted: bool,
}

const fn words<T>() -> usize {
    size_of::<T>() / size_of::<u32>()
}

/// Where each table starts, in words. Sampling's is at 0, because it alone needs 8-byte alignment.
impl Shape {
    /// Each row's token and position, and each output row's source.
    pub fn places_offset(&self) -> usize {
        self.output_rows * words::<SamplingRow>()
    }

    /// The page that each row writes in a pool.
    pub fn pages_offset(&self, pool: PoolId) -> usize {
        self.places_offset() + self.rows.max(self.output_rows) * words::<Place>() + pool.0 * self.rows
    }

    /// Each row's [`RowLease`].
    pub fn leases_offset(&self) -> usize {
        self.pages_offset(PoolId(self.pools))
    }

    /// The [`SpanRows`] of the recurrent spans, and then of the chunked ones.
    pub fn spans_offset(&self) -> usize {
        self.leases_offset() + usize::from(self.has_leases) * self.rows * words::<RowLease>()
    }

    /// One plan's tasks. Attention's tables come last.
    pub fn tasks_offset(&self, plan: usize) -> usize {
        self.spans_offset()
            + (self.recurrent_spans + self.chunked_spans) * words::<SpanRows>()
            + plan * self.tasks * words::<Task>()
    }

    /// One plan's splits.
    pub fn splits_offset(&self, plan: usize) -> usize {
        self.tasks_offset(self.plans) + plan * self.splits * words::<Split>()
    }
}
