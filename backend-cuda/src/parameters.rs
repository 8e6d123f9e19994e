//! The structs that several kernels take, field for field as `shaders/cuda` declares and explains them. An address is a `u64`.

/// Inputs in a block. Rows and matrices are padded to whole blocks.
pub const K_BLOCK: usize = 128;
/// Outputs in an n-tile.
pub const N_TILE: usize = 16;
/// In a block of `pack.cu`.
pub const PACK_THREADS: usize = 128;

halfbyte_core::plain_structs! {
    pub Rows { data: u64; width, is_half: u32 }
    pub Norm { gains: u64; epsilon: f32; unused: u32 }
    pub Matrix { data: u64; width, gated, k_blocks, bits, groups, n_tiles: u32 }
}

impl Rows {
    pub fn padded(&self) -> usize {
        (self.width as usize).next_multiple_of(K_BLOCK)
    }
}

impl Matrix {
    /// Of one n-tile.
    pub fn k_block_bytes(&self) -> usize {
        N_TILE * (K_BLOCK * self.bits as usize / 8 + 4 * self.groups as usize)
    }

    pub fn bytes(&self) -> usize {
        self.n_tiles as usize * self.k_blocks as usize * self.k_block_bytes()
    }

    /// Such as "int4 g128".
    pub fn format(&self) -> String {
        (K_BLOCK as u32).checked_div(self.groups).map_or("f16".into(), |group| format!("int{} g{group}", self.bits))
    }
}

/// A row of a value in f32, padded to whole k-blocks.
pub fn f32_row_bytes(width: usize) -> usize {
    width.next_multiple_of(K_BLOCK) * size_of::<f32>()
}

/// A vector of f32, padded so that kernels may read a k-block, or an n-tile, past its last number.
pub fn vector_bytes(length: usize) -> usize {
    (length + N_TILE).next_multiple_of(K_BLOCK) * size_of::<f32>()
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
