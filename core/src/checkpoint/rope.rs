//! Rope settings, and the frequencies that each kind of scaling gives.

use std::f64::consts::TAU;

use super::fields::Fields;
use crate::Result;
use crate::graph::Rotary;

/// Positions become f32 for rope, which counts exactly up to here.
pub(crate) const MAX_POSITIONS: usize = 1 << 24;

/// A model's rotary position encoding.
#[derive(Clone, Debug, PartialEq)]
pub struct RopeConfig {
    theta: f64,
    positions: usize,
    scaling: Scaling,
    /// Whether queries grow with the logarithm of their position, past `positions`.
    log_n: bool,
}

#[derive(Clone, Debug, PartialEq)]
enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    Dynamic {
        factor: f64,
    },
    /// Dynamic, in steps at each doubling of the length.
    Doubling,
    Llama3 {
        factor: f64,
        original: f64,
        low_turns: f64,
        high_turns: f64,
    },
    Yarn {
        factor: f64,
        original: f64,
        low_turns: f64,
        high_turns: f64,
        truncate: bool,
        gain: f64,
    },
    /// Each pair has a factor for sessions of up to `original` tokens, and one for longer ones.
    LongRope {
        original: usize,
        short_factors: Vec<f64>,
        long_factors: Vec<f64>,
        gain: f64,
    },
}

impl RopeConfig {
    pub(crate) fn parse(config: &Fields, usual_positions: usize) -> Result<Self> {
        let positions = config.count("max_position_embeddings", MAX_POSITIONS)?.unwrap_or(usual_positions);
        let mut theta = 10_000.0;
        let mut scaling = Scaling::None;
        for (index, fields) in places(config)?.iter().enumerate() {
            let is_nested = index > 0;
            theta = fields.positive("rope_theta")?.unwrap_or(theta);
            let legacy_kind = if is_nested { fields.word("type")? } else { None };
            match fields.word("rope_type")?.or(legacy_kind) {
                Some(kind) if kind == "longrope" => scaling = Scaling::long_rope(config, fields, positions)?,
                Some(kind) => scaling = Scaling::parse(&kind, fields, positions as f64)?,
                None if is_nested && fields.mentions("factor") => return Err(fields.missing("rope_type")),
                None => {}
            }
        }
        Ok(Self { theta, positions, scaling, log_n: false })
    }

    /// The share of a head that turns.
    pub(crate) fn rotated_share(config: &Fields) -> Result<f64> {
        places(config)?
            .iter()
            .try_fold(1.0, |share, fields| Ok(fields.positive("partial_rotary_factor")?.unwrap_or(share)))
    }

    /// How many pairs M-RoPE gives to time, rows and columns.
    pub(crate) fn mrope_sections(config: &Fields, usual: [usize; 3]) -> Result<[usize; 3]> {
        places(config)?.iter().try_fold(usual, |known, fields| Ok(fields.optional("mrope_section")?.unwrap_or(known)))
    }

    /// Refuses factors that are not one for each pair of `rotated` numbers.
    pub(crate) fn check_width(&self, config: &Fields, rotated: usize) -> Result<()> {
        let Scaling::LongRope { short_factors, long_factors, .. } = &self.scaling else { return Ok(()) };
        for (name, factors) in [("short_factor", short_factors), ("long_factor", long_factors)] {
            if factors.len() != rotated / 2 || factors.iter().any(|&factor| factor <= 0.0) {
                return Err(
                    config.error(format!("`{name}` must have {} numbers above 0, one for each pair", rotated / 2))
                );
            }
        }
        Ok(())
    }

    /// Qwen 1's rope, which passes the `positions` that it was trained on by dynamic NTK, log-n attention or both.
    pub(crate) fn stretching(theta: f64, positions: usize, ntk: bool, log_n: bool) -> Self {
        Self { theta, positions, scaling: if ntk { Scaling::Doubling } else { Scaling::None }, log_n }
    }

    /// Replaces any scaling with dynamic NTK, which stretches to whatever context is asked for.
    pub fn scale_dynamically(&mut self, factor: f64) {
        self.scaling = Scaling::Dynamic { factor };
    }

    /// The context that the model was made for.
    pub fn own_context(&self) -> usize {
        match self.scaling {
            // Makers publish YaRN as a snippet to paste in, which leaves `max_position_embeddings` as it was.
            Scaling::Yarn { factor, original, .. } => {
                ((factor * original) as usize).clamp(self.positions, MAX_POSITIONS)
            }
            Scaling::LongRope { original, .. } => original.min(self.positions),
            _ => self.positions,
        }
    }

    /// The longest context that the encoding is defined for.
    pub fn longest_context(&self) -> usize {
        match self.scaling {
            Scaling::Dynamic { .. } | Scaling::Doubling => MAX_POSITIONS,
            Scaling::Linear { factor } => {
                ((factor * self.positions as f64) as usize).clamp(self.positions, MAX_POSITIONS)
            }
            Scaling::LongRope { .. } => self.positions,
            _ => self.own_context(),
        }
    }

    /// The encoding of `rotated` numbers, for sessions of `context` tokens. Dynamic scaling and LongRoPE follow this fixed
    /// length, not each prompt's, so that chunking and caching cannot change an answer.
    pub fn rotary(&self, rotated: usize, context: usize) -> Rotary {
        let dim = rotated as f64;
        let theta = match self.scaling {
            Scaling::Dynamic { factor } if context > self.positions => {
                self.theta * (factor * context as f64 / self.positions as f64 - factor + 1.0).powf(dim / (dim - 2.0))
            }
            Scaling::Doubling => {
                let alpha = 2 * context.div_ceil(self.positions).next_power_of_two() - 1;
                self.theta * (alpha as f64).powf(dim / (dim - 2.0))
            }
            _ => self.theta,
        };
        let frequencies = (0..rotated / 2).map(|pair| {
            let frequency = theta.powf(-2.0 * pair as f64 / dim);
            let interpolate = |factor: f64, share: f64| frequency * (1.0 - share) + frequency / factor * share;
            match self.scaling {
                Scaling::None | Scaling::Dynamic { .. } | Scaling::Doubling => frequency,
                Scaling::Linear { factor } => frequency / factor,
                Scaling::LongRope { original, ref short_factors, ref long_factors, .. } => {
                    frequency / if context > original { long_factors[pair] } else { short_factors[pair] }
                }
                Scaling::Llama3 { factor, original, low_turns, high_turns } => {
                    interpolate(factor, 1.0 - ramp(original * frequency / TAU, low_turns, high_turns))
                }
                Scaling::Yarn { factor, original, low_turns, high_turns, truncate, .. } => {
                    // The pair that makes this many rotations over the original context.
                    let correction_dim = |rotations: f64| dim / 2.0 * (original / (rotations * TAU)).log(theta);
                    let mut first = correction_dim(high_turns);
                    let mut last = correction_dim(low_turns);
                    if truncate {
                        first = first.floor();
                        last = last.ceil();
                    }
                    interpolate(factor, ramp(pair as f64, first.max(0.0), last.min(dim - 1.0)))
                }
            }
        });
        let gain =
            if let Scaling::Yarn { gain, .. } | Scaling::LongRope { gain, .. } = self.scaling { gain } else { 1.0 };
        let log_gain = if self.log_n { (self.positions.max(2) as f32).log2().recip() } else { 0.0 };
        let frequencies = frequencies.map(|frequency| frequency as f32).collect();
        Rotary { frequencies, axes: Vec::new(), gain: gain as f32, log_gain }
    }
}

/// The objects that hold rope's settings. `rope_scaling` comes last because users add it by hand to a config that has the
/// others.
fn places<'a>(config: &Fields<'a>) -> Result<Vec<Fields<'a>>> {
    let objects = [Some(config.clone()), config.child("rope_parameters")?, config.child("rope_scaling")?];
    Ok(objects.into_iter().flatten().collect())
}

impl Scaling {
    fn long_rope(config: &Fields, fields: &Fields, positions: usize) -> Result<Self> {
        let original_in = |fields: &Fields| fields.count("original_max_position_embeddings", MAX_POSITIONS);
        let original = original_in(config)?.or(original_in(fields)?).unwrap_or(positions);
        let factors = |name| fields.optional(name)?.ok_or_else(|| fields.missing(name));
        let stretch = fields.positive("factor")?.unwrap_or(positions as f64 / original as f64);
        let usual_gain = (1.0 + stretch.max(1.0).log(original.max(2) as f64)).sqrt();
        Ok(Self::LongRope {
            original,
            short_factors: factors("short_factor")?,
            long_factors: factors("long_factor")?,
            gain: fields.positive("attention_factor")?.unwrap_or(usual_gain),
        })
    }

    fn parse(kind: &str, fields: &Fields, positions: f64) -> Result<Self> {
        let required = |name| fields.positive(name)?.ok_or_else(|| fields.missing(name));
        let original = fields.positive("original_max_position_embeddings")?.unwrap_or(positions);
        Ok(match kind {
            "default" | "mrope" => Self::None,
            "linear" => Self::Linear { factor: required("factor")? },
            "dynamic" => Self::Dynamic { factor: required("factor")? },
            "llama3" => Self::Llama3 {
                factor: required("factor")?,
                original,
                low_turns: required("low_freq_factor")?,
                high_turns: required("high_freq_factor")?,
            },
            "yarn" => {
                let factor = fields.positive("factor")?.unwrap_or(positions / original);
                let nonzero = |name| Ok(fields.optional::<f64>(name)?.filter(|&number| number != 0.0));
                let mscale = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
                let usual_gain = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
                    (Some(numerator), Some(denominator)) => mscale(numerator) / mscale(denominator),
                    _ => mscale(1.0),
                };
                Self::Yarn {
                    factor,
                    original,
                    low_turns: nonzero("beta_slow")?.unwrap_or(1.0),
                    high_turns: nonzero("beta_fast")?.unwrap_or(32.0),
                    truncate: fields.optional("truncate")?.unwrap_or(true),
                    gain: fields.positive("attention_factor")?.unwrap_or(usual_gain),
                }
            }
            _ => {
                return Err(fields
                    .unsupported(format_args!("rope type `{kind}`"), "linear, dynamic, llama3, yarn and longrope"));
            }
        })
    }
}

/// 0 up to `start`, 1 from `end`, and a straight line between.
fn ramp(at: f64, start: f64, end: f64) -> f64 {
    let length = if start == end { 0.001 } else { end - start };
    ((at - start) / length).clamp(0.0, 1.0)
}
