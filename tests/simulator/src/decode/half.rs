//! f16 and bf16 arithmetic. A scalar is computed as a pair, since its register ignores the upper half.
//!
//! f32 has over twice the bits of either, so rounding a sum or product twice is the same as rounding it once.

use super::float::min_or_max;
use super::reader::{Reader, Type};
use crate::error::Result;
use crate::lanes::{Body, Compute, Mask, Row, compile, write};
use crate::rounding::{from_bf16, from_f16, narrow_to_odd, saturate, to_bf16, to_f16};

pub fn decode<const BF16: bool>(r: &mut Reader, kind: Type) -> Result<Compute> {
    match r.name {
        "add" | "sub" | "mul" | "ex2" | "tanh" if BF16 => r.needs(90)?,
        "min" | "max" => r.needs(80)?,
        "ex2" | "tanh" => r.needs(75)?,
        _ if BF16 => r.needs(80)?,
        _ => {}
    }
    r.one_of(&["rn", "approx"]);
    let sat = !BF16 && r.has("sat");
    let signs = if kind.bits() == 32 { 0x8000_8000 } else { 0x8000 };
    match r.name {
        "neg" => r.map(move |a: u32| a ^ signs),
        "abs" => r.map(move |a: u32| a & !signs),
        "add" => pairs::<BF16>(r, 2, move |a, b, _| saturate(a + b, sat)),
        "sub" => pairs::<BF16>(r, 2, move |a, b, _| saturate(a - b, sat)),
        "mul" => pairs::<BF16>(r, 2, move |a, b, _| saturate(a * b, sat)),
        "fma" => {
            pairs::<BF16>(r, 3, move |a, b, c| saturate(narrow_to_odd(f64::from(a) * f64::from(b) + f64::from(c)), sat))
        }
        "min" | "max" => {
            let max = r.name == "max";
            let keep_nan = r.has("NaN");
            pairs::<BF16>(r, 2, move |a, b, _| min_or_max(a, b, max, keep_nan))
        }
        "ex2" => pairs::<BF16>(r, 1, |a, _, _| a.exp2()),
        "tanh" => pairs::<BF16>(r, 1, |a, _, _| a.tanh()),
        _ => Err(r.unknown()),
    }
}

fn pairs<const BF16: bool>(
    r: &mut Reader,
    arity: usize,
    function: impl Fn(f32, f32, f32) -> f32 + Send + Sync + 'static,
) -> Result<Compute> {
    let mut row = |index: usize| r.input(index.min(arity), false).map(|register| register.row);
    let from = [row(1)?, row(2)?, row(3)?];
    Ok(compile(Pairs::<_, BF16> { function, to: r.output(false)?.row, from }))
}

struct Pairs<F, const BF16: bool> {
    function: F,
    to: usize,
    from: [usize; 3],
}

impl<F: Fn(f32, f32, f32) -> f32 + Send + Sync + 'static, const BF16: bool> Body for Pairs<F, BF16> {
    #[inline(always)]
    fn run(&self, rows: &mut [Row], mask: Mask) {
        let a = &rows[self.from[0]];
        let b = &rows[self.from[1]];
        let c = &rows[self.from[2]];
        let mut results = [0; 32];
        for shift in [0, 16] {
            for (lane, result) in results.iter_mut().enumerate() {
                let a = a[lane] >> shift;
                let b = b[lane] >> shift;
                let c = c[lane] >> shift;
                *result |= if BF16 {
                    to_bf16((self.function)(from_bf16(a), from_bf16(b), from_bf16(c)))
                } else {
                    to_f16((self.function)(from_f16(a), from_f16(b), from_f16(c)))
                } << shift;
            }
        }
        write(&mut rows[self.to], results, mask);
    }
}
