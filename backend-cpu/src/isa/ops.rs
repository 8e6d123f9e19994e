//! The vector operations that kernels are written in.

/// The most lanes that any instruction set has.
pub const MAX_LANES: usize = 16;

/// An instruction set. Holding a value proves that the processor has it, so arithmetic is safe to call.
///
/// Methods only become single instructions inside [`Isa::enter`], so everything between the two is `inline(always)`
/// and uses loops, not closures.
pub trait Isa: Copy + Send + Sync + 'static {
    const NAME: &str;
    /// 32-bit lanes in a vector. Divides 16.
    const LANES: usize;
    /// Rows in a tile of a quantized matmul: as many as the registers hold.
    const QUANTIZED_ROWS: usize;
    /// Rows in a tile of a dense matmul.
    const DENSE_ROWS: usize;
    /// Queries in a tile of attention.
    const ATTENTION_ROWS: usize = if Self::LANES == MAX_LANES { 12 } else { 6 };
    /// What [`Isa::dot_bytes`] subtracts from each level.
    const BYTE_BIAS: i32;
    /// The power for which [`Isa::ldexp`] gives zero.
    const ZERO_POWER: f32 = -127.0;
    /// Whether int16 multiplies faster than f32. Only then are [`Isa::dot_shorts`] and the methods after it called.
    const MULTIPLIES_SHORTS: bool = false;
    /// Whether [`Isa::dot_bytes`] is twice as fast again, and has no bias. Only then is [`Isa::join_bytes`] called.
    const HAS_VNNI: bool = false;
    /// Whether [`Isa::nibbles`] is worth doing only once for many rows. It needs [`Isa::store_ints`].
    const UNPACKS_PANELS: bool = false;

    /// Lanes of f32.
    type Floats: Copy;
    /// Lanes of i32, or of four bytes each.
    type Ints: Copy;

    /// Runs `kernel`, compiled with this instruction set enabled.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Starts loading a cache line. Any address is fine.
    fn prefetch(self, address: *const u8);

    /// # Safety
    /// Each load and store needs `LANES` valid elements at its pointer, at any alignment.
    unsafe fn load(self, from: *const f32) -> Self::Floats;
    unsafe fn load_f16(self, from: *const u16) -> Self::Floats;
    unsafe fn load_bf16(self, from: *const u16) -> Self::Floats;
    unsafe fn load_i8(self, from: *const i8) -> Self::Floats;
    unsafe fn load_ints(self, from: *const i32) -> Self::Ints;
    /// Zero-extends one byte into each lane.
    unsafe fn load_bytes(self, from: *const u8) -> Self::Ints;
    unsafe fn store(self, to: *mut f32, values: Self::Floats);
    /// Narrows each lane, which must fit an i8, to one byte.
    unsafe fn store_bytes(self, to: *mut i8, values: Self::Ints);

    fn splat(self, value: f32) -> Self::Floats;
    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The greater of each pair of lanes, or `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The lesser of each pair of lanes, or `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The lanes' sum, in a fixed order.
    fn reduce_sum(self, values: Self::Floats) -> f32;
    /// The greatest lane.
    fn reduce_max(self, values: Self::Floats) -> f32;

    /// Rounds to the nearest integer, ties to even.
    fn round(self, values: Self::Floats) -> Self::Ints;
    fn to_floats(self, values: Self::Ints) -> Self::Floats;
    /// 2 to each power from -126 to 127, and 0 for -127.
    fn exp2(self, powers: Self::Ints) -> Self::Floats;

    /// [`Isa::round`], as floats.
    #[inline(always)]
    fn nearest(self, values: Self::Floats) -> Self::Floats {
        self.to_floats(self.round(values))
    }

    /// `values` times 2 to each of some whole `powers`, from [`Isa::ZERO_POWER`] to 0.
    #[inline(always)]
    fn ldexp(self, values: Self::Floats, powers: Self::Floats) -> Self::Floats {
        self.mul(values, self.exp2(self.round(powers)))
    }

    fn splat_int(self, value: i32) -> Self::Ints;
    fn add_ints(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// Multiplies the lanes' low halves as i16. The high halves of `b` must be zero.
    fn mul_shorts(self, a: Self::Ints, b: Self::Ints) -> Self::Ints;
    /// The low nibble and the high nibble of every byte.
    fn nibbles(self, bytes: Self::Ints) -> [Self::Ints; 2];

    /// Starts a run of at most eight [`Isa::dot_nibbles`], which may accumulate in 16-bit lanes.
    fn begin_run(self, acc: Self::Ints) -> Self::Ints;
    /// Adds, in each lane of both halves of a panel, the products of four levels below 16 and four signed bytes.
    fn dot_nibbles(self, runs: [Self::Ints; 2], levels: [Self::Ints; 2], inputs: Self::Ints) -> [Self::Ints; 2];
    /// `acc`, as given to [`Isa::begin_run`], plus the run's products.
    fn end_run(self, acc: Self::Ints, run: Self::Ints) -> Self::Ints;
    /// Adds, in each lane, the products of four unsigned levels, less the bias, and four signed bytes above -128.
    fn dot_bytes(self, acc: Self::Ints, levels: Self::Ints, inputs: Self::Ints) -> Self::Ints;

    /// Adds, in each lane of both halves of a panel, the products of two pairs of i16.
    fn dot_shorts(self, _acc: [Self::Ints; 2], _a: [Self::Ints; 2], _b: Self::Ints) -> [Self::Ints; 2] {
        unreachable!()
    }

    /// Rounds each lane to the nearest f16.
    fn through_f16(self, _values: Self::Floats) -> Self::Floats {
        unreachable!()
    }

    /// Narrows two lanes, which must each fit an i16, to the halves of one.
    fn join_shorts(self, _low: Self::Ints, _high: Self::Ints) -> Self::Ints {
        unreachable!()
    }

    /// Narrows two of each 16-bit half to its two bytes.
    fn join_bytes(self, _low: Self::Ints, _high: Self::Ints) -> Self::Ints {
        unreachable!()
    }

    /// # Safety
    /// As for [`Isa::store`].
    unsafe fn store_ints(self, _to: *mut i32, _values: Self::Ints) {
        unreachable!()
    }
}

/// Implements [`Isa`] methods that are each one expression of intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($($($word:ident)+ ($($argument:ident: $type:ty),*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        $($word)+ (self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the instructions exist. Callers of the `unsafe` methods vouch for pointers.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(super) use intrinsics;
