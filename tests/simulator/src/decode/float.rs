//! f32 and f64 arithmetic. The `.approx` functions are computed as accurately as the host can.

use super::reader::Reader;
use crate::error::Result;
use crate::lanes::Compute;
use crate::rounding::{BINARY32, Rounding, flush, saturate};

/// `min` or `max`: -0 is below +0, and a NaN loses unless `keep_nan`.
#[inline(always)]
pub fn min_or_max(a: f32, b: f32, max: bool, keep_nan: bool) -> f32 {
    let a_wins = b.is_nan() | if a == b { a.is_sign_positive() == max } else { !a.is_nan() & ((a > b) == max) };
    let winner = if a_wins { a } else { b };
    if keep_nan & (a.is_nan() | b.is_nan()) { f32::NAN } else { winner }
}

pub fn single(r: &mut Reader) -> Result<Compute> {
    let ftz = r.has("ftz");
    let f = move |x: f32| flush(x, ftz);
    match r.name {
        "add" | "sub" | "mul" | "fma" | "mad" => arithmetic(r, ftz),
        "neg" => r.map(move |a: f32| -f(a)),
        "abs" => r.map(move |a: f32| f(a).abs()),
        "copysign" => r.map(|sign: f32, magnitude: f32| magnitude.copysign(sign)),
        "min" | "max" => {
            let max = r.name == "max";
            let keep_nan = r.has_from("NaN", 80)?;
            r.map(move |a: f32, b: f32| min_or_max(f(a), f(b), max, keep_nan))
        }
        "testp" => match r.one_of(&["finite", "infinite", "number", "notanumber"]) {
            Some("finite") => r.map(f32::is_finite),
            Some("infinite") => r.map(f32::is_infinite),
            Some(test) => r.map(move |a: f32| a.is_nan() == (test == "notanumber")),
            None => Err(r.unknown()),
        },
        name => match (name, r.one_of(&["approx", "full", "rn"])) {
            // The fast division multiplies by a reciprocal, which is zero for divisors above 2^126.
            ("div", Some("approx")) => r.map(move |a: f32, b: f32| f(f(a) * flush(1.0 / f(b), true))),
            ("div", Some(_)) => r.map(move |a: f32, b: f32| f(f(a) / f(b))),
            ("rcp", Some("approx" | "rn")) => r.map(move |a: f32| f(1.0 / f(a))),
            ("sqrt", Some("approx" | "rn")) => r.map(move |a: f32| f(a).sqrt()),
            ("rsqrt", Some("approx")) => r.map(move |a: f32| 1.0 / f(a).sqrt()),
            (_, Some("approx")) => {
                let function = match name {
                    "ex2" => f32::exp2,
                    "lg2" => f32::log2,
                    "sin" => f32::sin,
                    "cos" => f32::cos,
                    "tanh" => r.needs(75).map(|()| f32::tanh)?,
                    _ => return Err(r.unknown()),
                };
                r.map(move |a: f32| f(function(f(a))))
            }
            _ => Err(r.unknown()),
        },
    }
}

fn arithmetic(r: &mut Reader, ftz: bool) -> Result<Compute> {
    let rounding = r.rounding().unwrap_or(Rounding::Nearest);
    let sat = r.has("sat");
    if rounding == Rounding::Nearest && !ftz && !sat {
        return match r.name {
            "add" => r.map(|a: f32, b: f32| a + b),
            "sub" => r.map(|a: f32, b: f32| a - b),
            "mul" => r.map(|a: f32, b: f32| a * b),
            _ => r.map(f32::mul_add),
        };
    }
    // A product of two f32s is exact in f64.
    let wide = move |x: f32| f64::from(flush(x, ftz));
    let finish = move |x: f32| saturate(flush(x, ftz), sat);
    match r.name {
        "add" => r.map(move |a: f32, b: f32| finish(rounding.sum(wide(a), wide(b)))),
        "sub" => r.map(move |a: f32, b: f32| finish(rounding.sum(wide(a), -wide(b)))),
        "mul" => r.map(move |a: f32, b: f32| finish(rounding.to_format(wide(a) * wide(b), BINARY32) as f32)),
        _ => r.map(move |a: f32, b: f32, c: f32| finish(rounding.sum(wide(a) * wide(b), wide(c)))),
    }
}

pub fn double(r: &mut Reader) -> Result<Compute> {
    if r.one_of(&["rn", "approx"]) == Some("approx") {
        r.has("ftz");
    }
    match r.name {
        "add" => r.map(|a: f64, b: f64| a + b),
        "sub" => r.map(|a: f64, b: f64| a - b),
        "mul" => r.map(|a: f64, b: f64| a * b),
        "div" => r.map(|a: f64, b: f64| a / b),
        "fma" | "mad" => r.map(f64::mul_add),
        "neg" => r.map(|a: f64| -a),
        "abs" => r.map(f64::abs),
        "min" => r.map(f64::min),
        "max" => r.map(f64::max),
        "copysign" => r.map(|sign: f64, magnitude: f64| magnitude.copysign(sign)),
        "rcp" => r.map(f64::recip),
        "sqrt" => r.map(f64::sqrt),
        "rsqrt" => r.map(|a: f64| a.sqrt().recip()),
        _ => Err(r.unknown()),
    }
}
