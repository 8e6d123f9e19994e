//! Which cases each suite has.

use super::attention::{self, Layer};
use super::case::Case;
use super::experts::{self, Mixture};
use super::matmul::{self, AWKWARD_ROWS, Fusion};
use super::rig::Rig;
use super::rows::{self, MapKind};
use super::{delta_net, lora, sample};
use crate::graph::{Rows, StateShape};
use crate::weights::{Bits, Float, Format, Grouping};

const F32: Format = Format::Dense(Float::F32);
const F16: Format = Format::Dense(Float::F16);
const BF16: Format = Format::Dense(Float::Bf16);
const REAL_ROWS: &[usize] = &[1, 7, 16, 17, 64, 200];

fn int4(group: usize) -> Format {
    Format::Quantized(Grouping { bits: Bits::Four, group })
}

fn int8(group: usize) -> Format {
    Format::Quantized(Grouping { bits: Bits::Eight, group })
}

/// Widths that no vector divides, odd head counts, and groups and windows of any size.
pub fn awkward(seed: u64) -> Vec<Case> {
    let dense = [(F32, 100), (F16, 588), (BF16, 160)];
    let in_int4 =
        [(128, 896), (64, 576), (32, 96), (320, 320), (48, 96), (12, 36)].map(|(group, inputs)| (int4(group), inputs));
    let in_int8 = [(128, 256), (32, 160), (576, 576), (20, 60)].map(|(group, inputs)| (int8(group), inputs));
    let fusions = [(Fusion::None, 128), (Fusion::BiasAndResidual, 107), (Fusion::NormAndSwiGlu, 150)];
    let layers = [
        Layer::causal(vec![0; 7], 64, false),
        Layer::causal(vec![0, 0, 1, 1], 128, true),
        Layer::causal(vec![0, 1, 2], 80, false),
        Layer::causal(vec![0, 1, 1, 1], 104, true),
        Layer::causal(vec![0; 18], 6, false),
        Layer::causal(vec![0, 1], 64, false).window(1),
        Layer::causal(vec![0, 1], 96, false).window(32),
        Layer { scale: 0.2, ..Layer::causal(vec![0; 5], 64, false).window(40) },
        Layer::causal(vec![0; 7], 64, false).fusable(),
        Layer::causal(vec![0, 1, 1, 1], 104, true).window(40).fusable(),
        Layer::causal(vec![0; 18], 6, false).fusable(),
    ];
    let heads = [(F32, 160), (F16, 576), (BF16, 256), (F16, 100), (int4(64), 128)];

    let rig = || Rig::new(seed);
    let mut cases =
        Vec::from([(F32, 1.0), (F16, 1.0), (BF16, 33.9)].map(|(format, scale)| rows::embed(rig(), format, scale)));
    cases.extend([false, true].map(|adds| rows::feed(rig(), adds)));
    cases.extend(MapKind::ALL.map(|kind| rows::map(rig(), kind)));
    for (format, inputs) in dense.into_iter().chain(in_int4).chain(in_int8) {
        cases.extend(
            fusions.map(|(fusion, outputs)| matmul::linear(rig(), format, [inputs, outputs], fusion, AWKWARD_ROWS)),
        );
    }
    cases.extend([int4(128), int8(32)].map(|format| matmul::rounded_linear(rig(), format)));
    // WebGPU keeps a matrix this narrow from its GEMM for all but the tallest steps.
    let tall = [(int4(64), Fusion::NormAndSwiGlu), (F16, Fusion::BiasAndResidual)];
    cases.extend(tall.map(|(format, fusion)| matmul::linear(rig(), format, [192, 70], fusion, &[197])));
    cases.push(matmul::linear(rig(), int4(64), [192, 70], Fusion::NormAndGeGlu, &[1, 5, 197]));
    cases.push(matmul::mlp_chain(rig()));
    cases.extend(layers.map(|layer| attention::ragged(rig(), layer)));
    cases.extend([attention::bidirectional(rig()), attention::in_stages(rig()), attention::hybrid(rig())]);
    cases.push(attention::with_axes(rig(), Layer::causal(vec![0, 0], 80, true).fusable()));
    cases.extend(heads.map(|(format, hidden)| sample::sample(rig(), format, hidden, 499)));
    cases.extend([0, 3].map(|top_k| sample::pending_tokens(rig(), top_k)));
    cases
}

/// A prefill chunk of over 128 rows, two decoded tokens, and a draft.
fn prefill_then_decode(rig: Rig, layer: Layer) -> Case {
    attention::chunked(rig, layer, [157, 1, 1, 4].into_iter())
}

pub fn int8_cache(seed: u64) -> Vec<Case> {
    let layers = [
        Layer::causal(vec![0; 7], 64, false),
        Layer::causal(vec![0, 0, 1, 1], 128, true).fusable(),
        Layer::causal(vec![0, 1, 2], 80, false).window(32),
        Layer::causal(vec![0, 1, 1, 1], 104, true),
        Layer::causal(vec![0, 0, 1, 1], 64, false).window(40).fusable(),
    ];

    let rig = || Rig::new(seed);
    let mut cases = Vec::from(layers.map(|layer| attention::ragged(rig(), layer.int8())));
    cases.extend([6, 64, 90].map(|head_dim| attention::certain_levels(rig(), head_dim)));
    cases.push(attention::after_a_nan(rig(), Layer::causal(vec![0, 0, 1], 64, false).int8()));
    cases.push(prefill_then_decode(rig(), Layer::seven_to_one(1, 128).int8().fusable()));
    cases.push(attention::far(rig(), 3100, Layer::causal(vec![0, 0, 1], 64, false).int8().fusable()));
    cases
}

pub fn wide_heads(seed: u64) -> Vec<Case> {
    let in_ragged_steps = [
        Layer::causal(vec![0, 0, 1], 160, true),
        Layer::causal(vec![0, 0], 192, false).window(40).fusable(),
        Layer::causal(vec![0, 1, 1], 256, true).fusable(),
    ];
    let in_a_long_chunk = Layer::causal(vec![0, 0], 256, false);

    let rig = || Rig::new(seed);
    let both_formats = |layer: Layer| [layer.clone(), layer.int8()];
    let layers = in_ragged_steps.into_iter().flat_map(both_formats);
    let mut cases = Vec::from_iter(layers.map(|layer| attention::ragged(rig(), layer)));
    cases.extend(both_formats(in_a_long_chunk).map(|layer| prefill_then_decode(rig(), layer)));
    cases.push(attention::with_axes(rig(), Layer::causal(vec![0], 256, false)));
    cases
}

pub fn experts(seed: u64) -> Vec<Case> {
    const ROWS: &[usize] = &[1, 2, 5, 23, 150];
    let granite = Mixture {
        hidden: 160,
        channels: 96,
        experts: 7,
        top_k: 3,
        renormalizes: true,
        has_shared: false,
        residual: true,
    };
    let with_shared = Mixture { hidden: 128, channels: 64, experts: 12, top_k: 2, has_shared: true, ..granite };
    let later_rank = Mixture { hidden: 256, channels: 128, renormalizes: false, residual: false, ..granite };
    let many = Mixture { hidden: 64, channels: 32, experts: 300, top_k: 10, ..with_shared };
    let cases = [
        (BF16, granite, ROWS),
        (int4(32), granite, &[1, 40]),
        (int4(64), with_shared, ROWS),
        (int4(128), later_rank, ROWS),
        (F16, later_rank, &[1, 5]),
        (int8(32), with_shared, &[1, 40]),
        (F16, many, &[1, 9]),
    ];
    cases.map(|(format, layer, heights)| experts::mixture(Rig::new(seed), format, layer, heights)).into()
}

pub fn delta_net(seed: u64) -> Vec<Case> {
    let shapes = [
        StateShape { key_heads: 1, value_heads: 2, key_dim: 128, value_dim: 128 },
        StateShape { key_heads: 3, value_heads: 3, key_dim: 64, value_dim: 32 },
        StateShape { key_heads: 2, value_heads: 6, key_dim: 32, value_dim: 64 },
    ];
    shapes.map(|shape| delta_net::recurrence(Rig::new(seed), shape)).into()
}

pub fn adapters(seed: u64) -> Vec<Case> {
    let cases = [(Rows::Tokens, true), (Rows::Tokens, false), (Rows::Outputs, true)];
    cases.map(|(rows, is_normed)| lora::adapters(Rig::new(seed), rows, is_normed)).into()
}

/// Qwen2.5-0.5B's and 7B's.
pub fn real_shapes(seed: u64) -> Vec<Case> {
    let linears = [
        (int4(128), [896, 2 * 4864], Fusion::NormAndSwiGlu),
        (int4(128), [4864, 896], Fusion::BiasAndResidual),
        (int4(128), [3584, 3584], Fusion::BiasAndResidual),
        (int8(128), [3584, 896], Fusion::NormAndSwiGlu),
        (F16, [896, 4864], Fusion::None),
    ];
    let layers = [Layer::seven_to_one(2, 64), Layer::seven_to_one(4, 128)];

    let rig = || Rig::new(seed);
    let mut cases =
        Vec::from(linears.map(|(format, shape, fusion)| matmul::linear(rig(), format, shape, fusion, REAL_ROWS)));
    cases.extend(layers.map(|layer| attention::chunked(rig(), layer, REAL_ROWS.iter().rev().copied())));
    cases.push(prefill_then_decode(rig(), Layer::seven_to_one(2, 128).fusable()));
    cases.push(sample::sample(rig(), F16, 896, 9001));
    cases
}

pub fn tiles(seed: u64) -> Vec<Case> {
    const ROWS: &[usize] = &[8, 9, 30, 61, 120, 250];
    let formats = [F16, int4(32), int4(64), int4(128), int8(32), int8(64), int8(128)];
    let shapes = [(Fusion::BiasAndResidual, [2304, 250]), (Fusion::NormAndSwiGlu, [384, 1500])];

    let rig = || Rig::new(seed);
    let mut cases = Vec::new();
    for format in formats {
        cases.extend(shapes.map(|(fusion, shape)| matmul::linear(rig(), format, shape, fusion, ROWS)));
    }
    // Int4's tiles are twice as wide, so its largest is split only in a larger matrix.
    let large = |group| matmul::linear(rig(), int4(group), [2048, 1250], Fusion::BiasAndResidual, &[120]);
    cases.extend([32, 64, 128].map(large));
    cases.push(sample::skewed_head(rig(), 64, 33_333));
    cases
}

pub fn long(seed: u64) -> Vec<Case> {
    vec![attention::far(Rig::new(seed), 3100, Layer::seven_to_one(2, 64))]
}

/// A page of these holds 2¹⁵ numbers, and sequences take pages from the end of the pool.
pub fn far(seed: u64) -> Vec<Case> {
    const PAGES: usize = 140_000;
    let mut rig = Rig::new(seed);
    rig.pages = PAGES;
    let in_int8 =
        attention::chunked(rig, Layer::causal(vec![0, 1, 2, 3], 128, false).int8().fusable(), [40, 1].into_iter());
    vec![attention::far(Rig::new(seed), PAGES, Layer::seven_to_one(4, 128)), in_int8]
}
