//! The cases.

use super::rig::{Rig, TOKENS};
use crate::TokenId;
use crate::graph::{Attention, CacheShape, Function, Linear, Map, Op, Rope, Rotary, Rows, Sample};
use crate::sampling::{Penalty, RowSampling};
use crate::step::{Feed, OutputRow, PAGE_TOKENS};
use crate::weights::{Bits, Float, Format, Grouping, Role};

/// Room for f32 sums in another order, and no more.
const F32_TOLERANCE: f64 = 1e-5;
/// A key that differs in its last f32 bit can round to the next f16.
const F16_CACHE_TOLERANCE: f64 = 5e-4;

const DENSE: [Format; 3] = [Format::Dense(Float::F32), Format::Dense(Float::F16), Format::Dense(Float::Bf16)];

pub struct Case {
    pub name: String,
    pub rig: Rig,
    /// The width of the rows that are compared.
    pub width: usize,
    pub tolerance: f64,
}

fn quantized(bits: Bits, group: usize) -> Format {
    Format::Quantized(Grouping { bits, group })
}

const AWKWARD_ROWS: &[usize] = &[1, 2, 3, 4, 5, 6, 23, 40];
const REAL_ROWS: &[usize] = &[1, 7, 16, 17, 64, 200];

/// Widths that no vector divides, odd head counts, and groups of any size.
pub fn awkward(seed: u64) -> Vec<Case> {
    let int4 = [(128, 896), (64, 576), (32, 96), (320, 320), (48, 96), (12, 36)];
    let int8 = [(128, 256), (32, 160), (576, 576), (20, 60)];
    let matrices = (DENSE.into_iter().zip([100, 588, 160]))
        .chain(int4.map(|(group, inputs)| (quantized(Bits::Four, group), inputs)))
        .chain(int8.map(|(group, inputs)| (quantized(Bits::Eight, group), inputs)));
    let attentions = [
        (vec![0; 7], 64, false),
        (vec![0, 0, 1, 1], 128, true),
        (vec![0, 1, 2], 80, false),
        (vec![0, 1, 1, 1], 104, true),
        (vec![0; 18], 6, false),
    ];
    let heads = [(DENSE[0], 160), (DENSE[1], 576), (DENSE[2], 256), (DENSE[1], 100), (quantized(Bits::Four, 64), 128)];

    let rig = || Rig::new(seed);
    let mut cases: Vec<Case> = DENSE.into_iter().map(|format| embed(rig(), format)).collect();
    cases.push(feed(rig()));
    for (format, inputs) in matrices {
        let fusions = [(Fusion::None, 128), (Fusion::BiasAndResidual, 107), (Fusion::NormAndSwiGlu, 150)];
        cases.extend(fusions.map(|(fusion, outputs)| linear(rig(), format, (inputs, outputs), fusion, AWKWARD_ROWS)));
    }
    cases.extend(attentions.map(|(kv_head_of, head_dim, normed)| {
        let mut case = attention(rig(), kv_head_of, head_dim, normed);
        case.rig.step(&[0..70, 0..1, 0..31]);
        case.rig.step(&[70..71, 1..45, 31..32]);
        case.rig.step(&[71..72, 0..0, 32..33]);
        // A new sequence in used pages must not see what they held.
        case.rig.step(&[0..3, 45..46, 0..0]);
        case
    }));
    cases.push(full_attention(rig()));
    cases.extend((0..6).map(|kind| map(rig(), kind)));
    cases.extend(heads.map(|(format, hidden)| select(rig(), format, hidden, 499)));
    cases
}

pub fn real_shapes(seed: u64) -> Vec<Case> {
    let (int4, int8) = (quantized(Bits::Four, 128), quantized(Bits::Eight, 128));
    let linears = [
        (int4, (896, 2 * 4864), Fusion::NormAndSwiGlu),
        (int4, (4864, 896), Fusion::BiasAndResidual),
        (int4, (3584, 3584), Fusion::BiasAndResidual),
        (int8, (3584, 896), Fusion::NormAndSwiGlu),
        (DENSE[1], (896, 4864), Fusion::None),
    ];
    let mut cases =
        Vec::from(linears.map(|(format, shape, fusion)| linear(Rig::new(seed), format, shape, fusion, REAL_ROWS)));
    for (kv_heads, head_dim) in [(2, 64), (4, 128)] {
        let (mut case, mut start) = (attention(Rig::new(seed), seven_to_one(kv_heads), head_dim, false), 0);
        for rows in REAL_ROWS.iter().rev() {
            case.rig.step(std::slice::from_ref(&(start..start + rows)));
            start += rows;
        }
        cases.push(case);
    }
    cases.push(select(Rig::new(seed), DENSE[1], 896, 9001));
    cases
}

pub fn far(seed: u64, pages: usize, (kv_heads, head_dim): (usize, usize)) -> Case {
    const FILLED_PAGES: usize = 3;
    const START: usize = 1010 * PAGE_TOKENS;
    let mut rig = Rig::new(seed);
    rig.limits.pages = pages;
    let mut case = attention(rig, seven_to_one(kv_heads), head_dim, false);
    let filled = case.rig.step(&[0..FILLED_PAGES * PAGE_TOKENS, 0..0]).spans[0].pages.clone();
    // Writing 32,000 tokens would take the reference hours, so the far sequence's past is these pages over and over.
    for positions in [START..START + 3, START + 3..START + 4] {
        let past = &mut case.rig.step(&[0..0, positions]).spans[0].pages[..START / PAGE_TOKENS];
        past.iter_mut().zip(filled.iter().cycle()).for_each(|(page, filled)| *page = *filled);
    }
    Case { name: format!("{}, far into a cache of {pages} pages", case.name), ..case }
}

fn seven_to_one(kv_heads: usize) -> Vec<usize> {
    (0..7 * kv_heads).map(|head| head / 7).collect()
}

fn embed(mut rig: Rig, format: Format) -> Case {
    let width = 100;
    let (table, output) = (rig.weight(Role::Table, format, TOKENS, width), rig.graph.value(Rows::Tokens, width));
    rig.test(Op::Embed { table, output });
    rig.graph.ops.push(Op::Tap(output));
    rig.step(&[0..9, 0..2]);
    Case { name: format!("embed {format}"), rig, width, tolerance: 0.0 }
}

fn feed(mut rig: Rig) -> Case {
    let width = 100;
    let output = rig.any_input(width);
    rig.test(Op::Feed { port: 1, output });
    rig.graph.ops.push(Op::Tap(output));
    let feeds = [(1, 3), (9, 2)].map(|(first_row, rows)| Feed {
        port: 1,
        first_row,
        numbers: rig.numbers(rows * width, -1.0, 1.0),
    });
    rig.step(&[0..9, 0..2]).feeds = feeds.into();
    rig.step(&[0..9, 0..2]);
    Case { name: "feed".into(), rig, width, tolerance: 0.0 }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fusion {
    None,
    BiasAndResidual,
    NormAndSwiGlu,
}

fn linear(mut rig: Rig, format: Format, (inputs, outputs): (usize, usize), fusion: Fusion, rows: &[usize]) -> Case {
    let (role, width) =
        if fusion == Fusion::NormAndSwiGlu { (Role::Gated, outputs / 2) } else { (Role::Projection, outputs) };
    let (norm, gains) = (fusion == Fusion::NormAndSwiGlu).then(|| rig.norm(inputs)).unzip();
    let input = rig.int8_input(&gains.unwrap_or_else(|| vec![1.0; inputs]), group_of(format, inputs));
    let weight = rig.weight(role, format, outputs, inputs);
    let bias = (fusion != Fusion::None).then(|| rig.weight(Role::Vector, DENSE[1], outputs, 1));
    let output = rig.any_input(width);
    rig.test(Op::Linear(Linear { input, norm, weight, bias, residual: fusion == Fusion::BiasAndResidual, output }));
    rig.graph.ops.push(Op::Tap(output));
    for rows in rows {
        rig.step(&[0..rows / 2, 0..rows - rows / 2]);
    }
    Case {
        name: format!("linear {format}, {inputs} → {outputs}, fused: {fusion:?}"),
        rig,
        width,
        tolerance: F32_TOLERANCE,
    }
}

fn group_of(format: Format, inputs: usize) -> usize {
    if let Format::Quantized(grouping) = format { grouping.group } else { inputs }
}

/// A case with no steps yet.
fn attention(mut rig: Rig, kv_head_of: Vec<usize>, head_dim: usize, normed: bool) -> Case {
    let (heads, kv_heads) = (kv_head_of.len(), kv_head_of.last().map_or(0, |last| last + 1));
    let width = heads * head_dim;
    rig.graph.rotary = Rotary {
        frequencies: rig.numbers(head_dim / 2, 0.0, 1.0),
        gain: 1.1,
        log_gain: if normed { 0.2 } else { 0.0 },
    };
    let qkv = rig.any_input(width + 2 * kv_heads * head_dim);
    let [queries, output] = [width; 2].map(|width| rig.graph.value(Rows::Tokens, width));
    let [query_norm, key_norm] = [head_dim; 2].map(|width| normed.then(|| rig.norm(width).0));
    let cache = rig.graph.cache(CacheShape { kv_heads, head_dim });
    rig.graph.ops.push(Op::Rope(Rope { qkv, query_norm, key_norm, cache, queries }));
    rig.test(Op::Attention(Attention { queries, cache, kv_head_of, output }));
    rig.graph.ops.extend([Op::Tap(queries), Op::Tap(output)]);
    let name = format!("rope and attention, {heads} heads on {kv_heads} of size {head_dim}");
    Case { name, rig, width, tolerance: F16_CACHE_TOLERANCE }
}

fn full_attention(rig: Rig) -> Case {
    let mut case = attention(rig, vec![0, 1], 104, false);
    case.rig.graph.attends_ahead = true;
    case.rig.step(&[0..70, 0..1, 0..32]);
    case.rig.step(&[0..17, 0..0, 0..0]);
    Case { name: format!("full {}", case.name), ..case }
}

fn map(mut rig: Rig, kind: usize) -> Case {
    let (inputs, width) = (300, if kind < 4 { 300 } else { 650 });
    let table = rig.numbers(TOKENS * inputs, -5.0, 9.0);
    let (input, mut output) = (rig.input(inputs, &table), rig.any_input(width));
    let [gains, bias] = [inputs; 2].map(|width| rig.norm(width).0.gains);
    let function = match kind {
        0 => Function::LayerNorm { gains, bias, epsilon: 0.01 },
        1 => Function::Gelu,
        2 | 3 => Function::Add { gains: (kind == 3).then_some(gains) },
        4 => {
            let order = Vec::from_iter((0..width).map(|_| rig.random.below(inputs) as f32));
            Function::Permute { order: rig.weight_of(Role::Vector, 1, &order) }
        }
        _ => {
            let row_outputs = rig.graph.value(Rows::Outputs, width);
            rig.graph.ops.push(Op::Gather { input: std::mem::replace(&mut output, row_outputs), output: row_outputs });
            Function::Copy { skip: 2, column: 301 }
        }
    };
    rig.test(Op::Map(Map { input, function, output }));
    rig.graph.ops.push(Op::Tap(output));
    rig.step(&[0..9, 0..2]).output_rows =
        [8, 0, 3].map(|row| OutputRow { row, sampling: RowSampling::default(), wants_logits: false }).into();
    Case { name: function.name().into(), rig, width, tolerance: F32_TOLERANCE }
}

fn select(mut rig: Rig, format: Format, hidden: usize, vocabulary: u32) -> Case {
    let (norm, gains) = rig.norm(hidden);
    let rows = rig.int8_input(&gains, group_of(format, hidden));
    let (head, input) =
        (rig.weight(Role::Head, format, vocabulary as usize, hidden), rig.graph.value(Rows::Outputs, hidden));
    rig.graph.ops.push(Op::Gather { input: rows, output: input });
    rig.test(Op::Sample(Sample { input, norm, head }));

    let sampled = RowSampling { temperature: 2.0, ..RowSampling::default() };
    let penalties = (0..vocabulary).step_by(2).map(|id| Penalty { token: TokenId(id), repetition: 1.5, offset: 2.0 });
    let choices = [
        RowSampling::default(),
        RowSampling { penalties: penalties.collect(), ..RowSampling::default() },
        RowSampling { allowed: Some([TokenId(vocabulary - 1)].into_iter().collect()), ..RowSampling::default() },
        RowSampling { allowed: Some((0..40).map(TokenId).collect()), top_k: 50, ..sampled.clone() },
        RowSampling { top_k: 20, top_p: 0.8, ..sampled.clone() },
        RowSampling { top_k: 300, top_p: 0.95, ..sampled.clone() },
        RowSampling { top_p: 0.9, min_p: 0.05, ..sampled.clone() },
        sampled,
    ];
    for wants_logits in [false, true, false, false] {
        let output_rows = choices.iter().enumerate().map(|(index, sampling)| OutputRow {
            row: rig.random.below(20),
            sampling: RowSampling { key: rig.random.bits(), ..sampling.clone() },
            wants_logits: wants_logits && index % 3 != 2,
        });
        let output_rows = output_rows.collect();
        rig.step(&[0..15, 0..5]).output_rows = output_rows;
    }
    rig.step(&[0..15, 0..5]);
    // Plain decoding, which a backend may replay from a recording. Alone, each of the first choices can be screened.
    for choices in choices.chunks(1).chain(choices.chunks(3)) {
        let output_rows = choices.iter().enumerate().map(|(row, sampling)| OutputRow {
            row,
            sampling: sampling.clone(),
            wants_logits: false,
        });
        rig.step(&[0..1, 0..1, 0..1][..choices.len()]).output_rows = output_rows.collect();
    }
    Case {
        name: format!("gather and select {format}, {hidden} → {vocabulary}"),
        rig,
        width: vocabulary as usize,
        tolerance: F32_TOLERANCE,
    }
}
