//! Registers as rows of 32 lanes, and loops over them that the compiler can vectorize.
//!
//! A 64-bit register is two rows, low half first. A narrower one ignores its upper bits. A predicate is all zeros or
//! all ones. Literals have rows too, so that an operand is always a row.

pub type Row = [u32; 32];
/// One bit for each lane.
pub type Mask = u32;
pub const ALL: Mask = !0;

/// An instruction that touches only registers.
pub type Compute = Box<dyn Fn(&mut [Row], Mask) + Send + Sync>;

#[derive(Clone, Copy)]
pub struct Register {
    pub row: usize,
    pub wide: bool,
}

const LANE_BITS: Row = {
    let mut bits = [0; 32];
    let mut lane = 0;
    while lane < 32 {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

/// The lanes in `mask`, lowest first.
#[inline(always)]
pub fn lanes(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = mask.trailing_zeros() as usize;
        mask &= mask.wrapping_sub(1);
        (lane < 32).then_some(lane)
    })
}

/// `array::from_fn`, but sure to be inlined into a caller that has wider SIMD enabled.
#[inline(always)]
pub fn each<T: Copy + Default>(mut value: impl FnMut(usize) -> T) -> [T; 32] {
    let mut values = [T::default(); 32];
    for (lane, slot) in values.iter_mut().enumerate() {
        *slot = value(lane);
    }
    values
}

#[inline(always)]
pub fn true_lanes(predicate: &Row) -> Mask {
    predicate.iter().zip(LANE_BITS).fold(0, |mask, (value, bit)| mask | (value & bit))
}

#[inline(always)]
pub fn write(row: &mut Row, values: Row, mask: Mask) {
    *row = if mask == ALL {
        values
    } else {
        each(|lane| if mask & LANE_BITS[lane] != 0 { values[lane] } else { row[lane] })
    };
}

/// A type that a register can be read or written as.
pub trait Value: Copy + Default + 'static {
    const WIDE: bool;
    fn from_halves(low: u32, high: u32) -> Self;
    fn bits(self) -> u64;

    #[inline(always)]
    fn read(rows: &[Row], row: usize) -> [Self; 32] {
        let low = &rows[row];
        let high = &rows[row + usize::from(Self::WIDE)];
        each(|lane| Self::from_halves(low[lane], high[lane]))
    }

    #[inline(always)]
    fn write(rows: &mut [Row], row: usize, values: [Self; 32], mask: Mask) {
        write(&mut rows[row], each(|lane| values[lane].bits() as u32), mask);
        if Self::WIDE {
            write(&mut rows[row + 1], each(|lane| (values[lane].bits() >> 32) as u32), mask);
        }
    }
}

macro_rules! values {
    ($($type:ty: $from:expr, $to:expr;)*) => {$(
        impl Value for $type {
            const WIDE: bool = size_of::<$type>() == 8;
            #[inline(always)]
            fn from_halves(low: u32, high: u32) -> Self {
                $from(u64::from(low) | u64::from(high) << 32)
            }
            #[inline(always)]
            fn bits(self) -> u64 {
                $to(self)
            }
        }
    )*};
}

values! {
    bool: |bits| bits as u32 != 0, |value| u64::from(value).wrapping_neg();
    u16: |bits| bits as u16, u64::from;
    i16: |bits| bits as i16, |value| value as u64;
    u32: |bits| bits as u32, u64::from;
    i32: |bits| bits as i32, |value| value as u64;
    u64: |bits| bits, |value| value;
    i64: |bits| bits as i64, |value| value as u64;
    f32: |bits| f32::from_bits(bits as u32), |value: f32| u64::from(value.to_bits());
    f64: f64::from_bits, f64::to_bits;
}

/// The body of a [`Compute`]. A trait rather than a closure, so that `run` can be forced inline.
pub trait Body: Send + Sync + 'static {
    fn run(&self, rows: &mut [Row], mask: Mask);
}

/// Compiles `body` for the widest SIMD that this processor has.
pub fn compile(body: impl Body) -> Compute {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
        #[target_feature(enable = "avx2,fma")]
        fn with_avx2(body: impl Body) -> Compute {
            Box::new(move |rows, mask| body.run(rows, mask))
        }
        #[expect(unsafe_code, reason = "SIMD chosen at run time")]
        // SAFETY: both features were just detected.
        return unsafe { with_avx2(body) };
    }
    Box::new(move |rows, mask| body.run(rows, mask))
}

pub fn sequence(steps: Vec<Compute>) -> Compute {
    Box::new(move |rows, mask| {
        for step in &steps {
            step(rows, mask);
        }
    })
}

/// A function of one lane's values, whose signature says how to read and write the registers.
pub trait PerLane<Signature> {
    /// Whether the result, and then each argument, has 64 bits.
    const WIDTHS: &[bool];
    /// `rows` holds the result's row, and then each argument's.
    fn over(self, rows: &[usize]) -> Compute;
}

struct Mapped<F, Signature> {
    function: F,
    rows: [usize; 5],
    signature: std::marker::PhantomData<fn(Signature)>,
}

macro_rules! per_lane {
    ($($type:ident $name:ident $index:literal),*) => {
        impl<F, R: Value, $($type: Value),*> PerLane<(R, $($type),*)> for F
        where
            F: Fn($($type),*) -> R + Send + Sync + 'static,
        {
            const WIDTHS: &[bool] = &[R::WIDE, $($type::WIDE),*];
            fn over(self, given: &[usize]) -> Compute {
                let mut rows = [0; 5];
                rows[..given.len()].copy_from_slice(given);
                compile(Mapped::<F, (R, $($type),*)> { function: self, rows, signature: std::marker::PhantomData })
            }
        }

        impl<F, R: Value, $($type: Value),*> Body for Mapped<F, (R, $($type),*)>
        where
            F: Fn($($type),*) -> R + Send + Sync + 'static,
        {
            #[inline(always)]
            fn run(&self, rows: &mut [Row], mask: Mask) {
                $(let $name = $type::read(rows, self.rows[$index]);)*
                let mut results = [R::default(); 32];
                for (lane, result) in results.iter_mut().enumerate() {
                    *result = (self.function)($($name[lane]),*);
                }
                R::write(rows, self.rows[0], results, mask);
            }
        }
    };
}

per_lane!(A a 1);
per_lane!(A a 1, B b 2);
per_lane!(A a 1, B b 2, C c 3);
per_lane!(A a 1, B b 2, C c 3, D d 4);
