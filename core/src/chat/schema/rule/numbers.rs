//! Writes a shape's numbers for llguidance, whose bounds and steps have a limited range.

use std::cmp::Ordering;

use serde_json::{Number, Value, json};

use super::shape::Shape;
use crate::chat::schema::parsed::graph::{Bound, Keyword};
use crate::chat::schema::parsed::value::{Decimal, Types, float};

/// The largest double that is an `i64`.
const LARGEST: f64 = 9_223_372_036_854_774_784.0;
/// A bound from here on is not that of a 64-bit integer. A grammar that stopped short of it would lose too much.
const ASTRONOMICAL: f64 = 1e20;
/// llguidance can count on from a number of up to 18 digits.
const LARGEST_OPEN_START: f64 = 1e17;
/// Each decimal place of a bound nests llguidance's pattern one deeper.
const SMALLEST: f64 = 1e-20;
/// llguidance's remainders overflow with more.
const MAX_STEP_PLACES: i32 = 8;
/// Its lexer has a state for each remainder. A million take half a gigabyte.
const MAX_STEP_DIGITS: u128 = 100_000;

pub fn write(shape: &Shape) -> Value {
    let mut schema = json!({ "type": if shape.types.overlaps(Types::FRACTION) { "number" } else { "integer" } });
    for side in [Ordering::Greater, Ordering::Less] {
        let is_open = shape.bound(side.reverse()).is_none_or(|other| float(&other.limit).abs() >= ASTRONOMICAL);
        if let Some(bound) = shape.bound(side).and_then(|bound| writable(bound, is_open)) {
            schema[bound.keyword()] = bound.limit.clone().into();
        }
    }
    let mut steps = shape.each().filter_map(|keyword| match keyword {
        Keyword::MultipleOf(step) => writable_step(step),
        _ => None,
    });
    if let Some(step) = steps.next() {
        schema["multipleOf"] = step.into();
    }
    schema
}

/// `is_open` says that the range has no other end.
fn writable(bound: &Bound, is_open: bool) -> Option<Bound> {
    // This mirrors a maximum, so that `least` is always a minimum.
    let sign = f64::from(bound.side as i8);
    let least = float(&bound.limit) * sign;
    let (least, exclusive) = match least {
        _ if least <= -ASTRONOMICAL => return None,
        _ if least < -LARGEST => (-LARGEST, false),
        _ if least > LARGEST_OPEN_START && is_open => (LARGEST_OPEN_START, false),
        _ if least > LARGEST => (LARGEST, false),
        _ if least < 0.0 && least > -SMALLEST => (-SMALLEST, false),
        _ if least > 0.0 && least < SMALLEST => (0.0, true),
        _ => return Some(bound.clone()),
    };
    // Adding zero takes the sign off a zero.
    Some(Bound { limit: Number::from_f64(least * sign + 0.0)?, side: bound.side, exclusive })
}

/// `step`, or else its last decimal place: 0.01 for 0.07, which llguidance scales to 7.000000000000001.
fn writable_step(step: &Number) -> Option<f64> {
    let Decimal { digits, exponent } = Decimal::new(step);
    let scales_to = |step: f64, digits: u128| (exponent..0).fold(step, |scaled, _| scaled * 10.0) == digits as f64;
    let last_place = 1.0 / 10_f64.powi(-exponent);
    match exponent {
        _ if !(-MAX_STEP_PLACES..=0).contains(&exponent) => None,
        _ if digits <= MAX_STEP_DIGITS && scales_to(float(step), digits) => Some(float(step)),
        _ => scales_to(last_place, 1).then_some(last_place),
    }
}
