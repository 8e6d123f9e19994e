//! f16 and bf16 arithmetic. A scalar is computed as a pair, since its register ignores the upper half.
//!
//! f32 has over twice the bits of either, so rounding a sum or product twice is the same as rounding it once.

use super::float::extreme;
use super::reader::{Reader, Type};
use crate::error::Result;
use crate::lanes::{Body, Compute, Mask, Row, compile, write};
use crate::rounding::{from_brain, from_half, narrow_to_odd, saturate, to_brain, to_half};

pub fn decode<const BRAIN: bool>(r: &mut Reader, kind: Type) -> Result<Compute> {
    match r.name {
        "add" | "sub" | "mul" | "ex2" | "tanh" if BRAIN => r.needs(90)?,
        "min" | "max" => r.needs(80)?,
        "ex2" | "tanh" => r.needs(75)?,
        _ if BRAIN => r.needs(80)?,
        _ => {}
    }
    r.one_of(&["rn", "approx"]);
    let sat = !BRAIN && r.has("sat");
    let signs = if kind.bits() == 32 { 0x8000_8000 } else { 0x8000 };
    match r.name {
        "neg" => r.map(move |a: u32| a ^ signs),
        "abs" => r.map(move |a: u32| a & !signs),
        "add" => pairs::<BRAIN>(r, 2, move |a, b, _| saturate(a + b, sat)),
        "sub" => pairs::<BRAIN>(r, 2, move |a, b, _| saturate(a - b, sat)),
        "mul" => pairs::<BRAIN>(r, 2, move |a, b, _| saturate(a * b, sat)),
        "fma" => pairs::<BRAIN>(r, 3, move |a, b, c| {
            saturate(narrow_to_odd(f64::from(a) * f64::from(b) + f64::from(c)), sat)
        }),
        "min" | "max" => {
            let (max, keep_nan) = (r.name == "max", r.has("NaN"));
            pairs::<BRAIN>(r, 2, move |a, b, _| extreme(a, b, max, keep_nan))
        }
        "ex2" => pairs::<BRAIN>(r, 1, |a, _, _| a.exp2()),
        "tanh" => pairs::<BRAIN>(r, 1, |a, _, _| a.tanh()),
        _ => Err(r.unknown()),
    }
}

fn pairs<const BRAIN: bool>(
    r: &mut Reader,
    arity: usize,
    function: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static,
) -> Result<Compute> {
    let mut row = |index: usize| r.input(index.min(arity), false).map(|register| register.row);
    let from = [row(1)?, row(2)?, row(3)?];
    Ok(compile(Pairs::<_, BRAIN> { function, to: r.output(false)?.row, from }))
}

struct Pairs<F, const BRAIN: bool> {
    function: F,
    to: usize,
    from: [usize; 3],
}

impl<F: Fn(f32, f32, f32) -> f32 + Send + Sync + 'static, const BRAIN: bool> Body for Pairs<F, BRAIN> {
    #[inline(always)]
    fn run(&self, rows: &mut [Row], mask: Mask) {
        let [a, b, c] = [&rows[self.from[0]], &rows[self.from[1]], &rows[self.from[2]]];
        let mut results = [0; 32];
        for shift in [0, 16] {
            for (lane, result) in results.iter_mut().enumerate() {
                let (a, b, c) = (a[lane] >> shift, b[lane] >> shift, c[lane] >> shift);
                *result |= if BRAIN {
                    to_brain((self.function)(from_brain(a), from_brain(b), from_brain(c)))
                } else {
                    to_half((self.function)(from_half(a), from_half(b), from_half(c)))
                } << shift;
            }
        }
        write(&mut rows[self.to], results, mask);
    }
}
