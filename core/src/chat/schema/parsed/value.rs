//! JSON values as schemas see them: `1.0` is the integer 1, and 0.3 is a multiple of 0.1.

use std::cmp::Ordering;
use std::ops::{BitAnd, BitOr, Not};

use serde_json::{Number, Value};

/// A set of JSON's types.
#[derive(Clone, Copy, PartialEq)]
pub struct Types(u8);

impl Types {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    /// The numbers that are no integers.
    pub const FRACTION: Self = Self(8);
    pub const NUMBER: Self = Self(Self::INTEGER.0 | Self::FRACTION.0);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);

    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "null" => Self::NULL,
            "boolean" => Self::BOOLEAN,
            "integer" => Self::INTEGER,
            "number" => Self::NUMBER,
            "string" => Self::STRING,
            "array" => Self::ARRAY,
            "object" => Self::OBJECT,
            _ => return None,
        })
    }

    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if float(number).fract() == 0.0 => Self::INTEGER,
            Value::Number(_) => Self::FRACTION,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    pub fn overlaps(self, other: Self) -> bool {
        self & other != Self::NONE
    }
}

impl BitAnd for Types {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for Types {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Not for Types {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0) & Self::ALL
    }
}

/// Gives each number one spelling, so that `==` and hashes agree with a schema's equality.
pub fn canonical(value: Value) -> Value {
    match value {
        Value::Number(number) if number.is_f64() && float(&number).fract() == 0.0 => {
            Number::from_i128(float(&number) as i128).unwrap_or(number).into()
        }
        Value::Array(items) => items.into_iter().map(canonical).collect(),
        Value::Object(members) => members.into_iter().map(|(name, value)| (name, canonical(value))).collect(),
        other => other,
    }
}

/// The steps that hashing or copying `value` takes.
pub fn weight(value: &Value) -> usize {
    1 + match value {
        Value::String(text) => text.len() / 16,
        Value::Array(items) => items.iter().map(weight).sum(),
        Value::Object(members) => members.iter().map(|(name, value)| 1 + name.len() / 16 + weight(value)).sum(),
        _ => 0,
    }
}

pub fn float(number: &Number) -> f64 {
    number.as_f64().unwrap_or_default()
}

/// Exact for 64-bit integers, which a double is not.
pub fn compare(left: &Number, right: &Number) -> Ordering {
    match (left.as_i128(), right.as_i128()) {
        (Some(left), Some(right)) => left.cmp(&right),
        _ => float(left).total_cmp(&float(right)),
    }
}

/// The magnitude of a number as it is written: `digits` × 10^`exponent`.
#[derive(Clone, Copy)]
pub struct Decimal {
    pub digits: u128,
    pub exponent: i32,
}

impl Decimal {
    pub fn new(number: &Number) -> Self {
        if let Some(integer) = number.as_i128() {
            return Self { digits: integer.unsigned_abs(), exponent: 0 };
        }
        let shortest = format!("{:e}", float(number).abs());
        let (mantissa, exponent) = shortest.split_once('e').unwrap_or_default();
        let digits = mantissa.replace('.', "");
        let places = digits.len() as i32 - 1;
        Self { digits: digits.parse().unwrap_or(0), exponent: exponent.parse().unwrap_or(0) - places }
    }

    pub fn is_multiple_of(self, step: Self) -> bool {
        let shift = self.exponent - step.exponent;
        if shift < 0 {
            let divisor = 10_u128.saturating_pow(shift.unsigned_abs()).saturating_mul(step.digits);
            return self.digits.is_multiple_of(divisor);
        }
        (0..shift).fold(self.digits % step.digits, |remainder, _| remainder * 10 % step.digits) == 0
    }
}
