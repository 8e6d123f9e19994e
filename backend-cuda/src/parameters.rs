//! The structs that kernels take, field for field as `shaders/cuda` declares and explains them. An address is a `u64`.

/// Inputs in a block. Rows and matrices are padded to whole blocks.
pub const BLOCK: usize = 128;
pub const NONE: u32 = u32::MAX;

/// `Pod` refuses hidden padding, so these have the layout that C gives them.
macro_rules! plain_structs {
    ($($name:ident { $($($field:ident),+: $type:ty);+ })*) => {$(
        #[derive(Clone, Copy, Debug, Default, bytemuck::Pod, bytemuck::Zeroable)]
        #[repr(C)]
        pub struct $name { $($(pub $field: $type,)+)+ }
    )*};
}

plain_structs! {
    Rows { data: u64; width, is_half: u32 }
    Norm { gains: u64; epsilon: f32; unused: u32 }
    Matrix { data: u64; width, gated, blocks, bits, groups, strips: u32 }
    Cache { data: u64; kv_heads, head_dim: u32 }

    Place { token, position, page, picked_row: u32 }
    Choice { key: u64; temperature, top_p, log_min_p: f32; shortlist, penalties, penalty_count, mask, mask_words: u32 }
    Task { first_row, first_position, first_query, end_query, page_table, first_page, end_page, part: u32 }
    Split { row, first_part, parts: u32 }

    Slab { matrix: Matrix; numbers, scales, zeros: u64; first_output, outputs, first_input, inputs, kind_or_group, unused: u32 }
    Screening { head, copy: Matrix; steps: u64 }
    Embed { table: Matrix; output: Rows; places: u64; kind, is_head: u32 }
    Move { input, output: Rows; norm: Norm; places: u64 }
    Linear { matrix: Matrix; input, output: Rows; norm: Norm; bias, partial_sums, arrivals: u64; rows, residual: u32 }
    Rope { qkv, queries: Rows; query_norm, key_norm: Norm; cache: Cache; places, frequencies: u64; gain: f32; padded_dim: u32 }
    Attention { queries, output: Rows; cache: Cache; step, tasks, splits, first_heads, parts: u64; task_count, group: u32 }
    Select { logits, input: Rows; norm: Norm; head: Matrix; steps, step, choices, lists, tokens: u64 }
}

impl Rows {
    pub fn padded(&self) -> usize {
        (self.width as usize).next_multiple_of(BLOCK)
    }
}

/// How kernels name a float type.
pub fn float_kind(float: halfbyte_core::weights::Float) -> u32 {
    use halfbyte_core::weights::Float;
    match float {
        Float::F32 => 0,
        Float::F16 => 1,
        Float::Bf16 => 2,
    }
}
