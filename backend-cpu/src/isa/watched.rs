//! For tests: an instruction set that records what the kernels read.

use std::cell::RefCell;

use super::ops::Isa;
use super::portable::Portable;

const INNER: Portable<16> = Portable;
type Floats = [f32; 16];
type Ints = [i32; 16];

thread_local! {
    static READS: RefCell<Vec<Read>> = RefCell::default();
}

/// A load, or a prefetch, which loads no bytes.
pub struct Read {
    pub address: usize,
    pub loaded_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct Watched;

impl Watched {
    /// This thread's reads since the last call.
    pub fn take_reads() -> Vec<Read> {
        READS.take()
    }
}

#[inline(never)]
fn record(address: usize, loaded_bytes: usize) {
    READS.with_borrow_mut(|reads| reads.push(Read { address, loaded_bytes }));
}

macro_rules! recorded {
    ($($name:ident($element:ty) -> $result:ty;)*) => {$(
        unsafe fn $name(self, from: *const $element) -> $result {
            record(from.addr(), Self::LANES * size_of::<$element>());
            // SAFETY: the caller vouches for the elements.
            unsafe { INNER.$name(from) }
        }
    )*};
}

macro_rules! forwarded {
    ($([$($name:ident),+] $signature:tt -> $result:ty;)*) => {
        $($(forwarded!(@one $name $signature -> $result);)+)*
    };
    (@one $name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {
        #[inline(never)]
        fn $name(self, $($argument: $type),*) -> $result {
            INNER.$name($($argument),*)
        }
    };
}

impl Isa for Watched {
    const NAME: &str = "watched";
    const LANES: usize = 16;
    const QUANTIZED_ROWS: usize = 1;
    const DENSE_ROWS: usize = 1;
    const BYTE_BIAS: i32 = Portable::<16>::BYTE_BIAS;

    type Floats = Floats;
    type Ints = Ints;

    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    fn prefetch(self, address: *const u8) {
        record(address.addr(), 0);
    }

    recorded! {
        load(f32) -> Floats;
        load_f16(u16) -> Floats;
        load_bf16(u16) -> Floats;
        load_i8(i8) -> Floats;
        load_ints(i32) -> Ints;
        load_bytes(u8) -> Ints;
    }

    unsafe fn store(self, to: *mut f32, values: Floats) {
        // SAFETY: the caller vouches for the elements.
        unsafe { INNER.store(to, values) }
    }

    unsafe fn store_bytes(self, to: *mut i8, values: Ints) {
        // SAFETY: the caller vouches for the elements.
        unsafe { INNER.store_bytes(to, values) }
    }

    forwarded! {
        [splat] (value: f32) -> Floats;
        [add, mul, div, max, min] (a: Floats, b: Floats) -> Floats;
        [mul_add] (a: Floats, b: Floats, c: Floats) -> Floats;
        [reduce_sum, reduce_max] (values: Floats) -> f32;
        [round] (values: Floats) -> Ints;
        [to_floats, exp2] (values: Ints) -> Floats;
        [splat_int] (value: i32) -> Ints;
        [add_ints, mul_shorts, end_run] (a: Ints, b: Ints) -> Ints;
        [nibbles] (bytes: Ints) -> [Ints; 2];
        [begin_run] (acc: Ints) -> Ints;
        [dot_nibbles] (runs: [Ints; 2], levels: [Ints; 2], inputs: Ints) -> [Ints; 2];
        [dot_bytes] (acc: Ints, levels: Ints, inputs: Ints) -> Ints;
    }
}
