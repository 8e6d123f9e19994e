//! Cases for `Rope` and `Attention`.

use super::case::{Case, Tolerance};
use super::rig::{Rig, TOKENS};
use crate::TokenId;
use crate::graph::{Attention, Axis, Mask, Op, Rope, Rotary, Rows, ValueId};
use crate::kv::{Grid, KvFormat};
use crate::step::{OutputRow, PAGE_TOKENS, Stage};
use crate::weights::{Float, Format};

/// One layer's attention.
#[derive(Clone)]
pub struct Layer {
    pub kv_head_of: Vec<usize>,
    pub head_dim: usize,
    /// With QK norm and log-n scaling.
    pub normed: bool,
    /// With M-RoPE.
    pub has_axes: bool,
    pub mask: Mask,
    pub scale: f32,
    pub format: KvFormat,
    /// Whether the rotated queries are compared too. If not, a backend is free to fuse rope into attention.
    pub taps_queries: bool,
}

impl Layer {
    pub fn causal(kv_head_of: Vec<usize>, head_dim: usize, normed: bool) -> Self {
        let scale = Attention::usual_scale(head_dim);
        let format = KvFormat::F16;
        Self { kv_head_of, head_dim, normed, has_axes: false, mask: Mask::Causal, scale, format, taps_queries: true }
    }

    pub fn window(self, window: usize) -> Self {
        Self { mask: Mask::Window(window), ..self }
    }

    pub fn int8(self) -> Self {
        Self { format: KvFormat::Int8, ..self }
    }

    pub fn fusable(self) -> Self {
        Self { taps_queries: false, ..self }
    }

    /// Qwen2.5's seven query heads to a KV head.
    pub fn seven_to_one(kv_heads: usize, head_dim: usize) -> Self {
        Self::causal((0..7 * kv_heads).map(|head| head / 7).collect(), head_dim, false)
    }

    fn kv_heads(&self) -> usize {
        self.kv_head_of.last().map_or(0, |last| last + 1)
    }

    fn width(&self) -> usize {
        self.kv_head_of.len() * self.head_dim
    }

    fn tolerance(&self) -> Tolerance {
        if self.format == KvFormat::Int8 { Tolerance::INT8_ATTENTION } else { Tolerance::ATTENTION }
    }

    fn qkv_width(&self) -> usize {
        self.width() + 2 * self.kv_heads() * self.head_dim
    }

    /// Adds its ops, with a rotary of its own. Returns the rotated queries and the output.
    fn add_to(self, rig: &mut Rig) -> [ValueId; 2] {
        let mut frequencies = rig.numbers(self.head_dim / 2, 0.0, 1.0);
        // Normed heads have a partial rope too, which leaves the last pairs alone.
        if self.normed {
            frequencies[self.head_dim * 3 / 8..].fill(0.0);
        }
        let axes = if self.has_axes { self.head_dim / 2 - 1 } else { 0 };
        let axes = (0..axes).map(|_| [Axis::Time, Axis::Row, Axis::Column][rig.random.below(3)]).collect();
        let rotary = Rotary { frequencies, axes, gain: 1.1, log_gain: if self.normed { 0.2 } else { 0.0 } };
        let qkv = rig.any_input(self.qkv_width());
        self.add_over(rig, qkv, rotary)
    }

    fn add_over(self, rig: &mut Rig, qkv: ValueId, rotary: Rotary) -> [ValueId; 2] {
        let Self { head_dim, normed, mask, scale, .. } = self;
        let rotary = rig.graph.rotary(rotary);
        let [queries, output] = [self.width(); 2].map(|width| rig.graph.value(Rows::Tokens, width));
        let [query_norm, key_norm] = [head_dim; 2].map(|width| normed.then(|| rig.norm(width).0));
        let cache = rig.graph.cache(mask, self.kv_heads(), head_dim);
        rig.graph.caches[cache.0].format = self.format;
        rig.graph.ops.push(Op::Rope(Rope { qkv, query_norm, key_norm, rotary, cache, queries }));
        rig.test(Op::Attention(Attention { queries, cache, kv_head_of: self.kv_head_of, mask, scale, output }));
        [queries, output]
    }
}

/// A case with no steps yet.
fn tapped(mut rig: Rig, layer: Layer) -> Case {
    let Layer { head_dim, mask, format, taps_queries, .. } = layer;
    let name = format!(
        "rope {} attention, {} heads on {} of size {head_dim} in {}, {mask:?}",
        if taps_queries { "and" } else { "straight into" },
        layer.kv_head_of.len(),
        layer.kv_heads(),
        format.name()
    );
    let width = layer.width();
    let tolerance = layer.tolerance();
    let [queries, output] = layer.add_to(&mut rig);
    rig.graph.ops.extend(taps_queries.then_some(Op::Tap(queries)));
    rig.graph.ops.push(Op::Tap(output));
    Case { name, rig, width, tolerance }
}

/// Prefill chunks, decoded rows and a draft that crosses into a new page, in mixed steps.
fn add_ragged_steps(rig: &mut Rig) {
    rig.step(&[0..70, 0..1, 0..31]);
    rig.step(&[70..71, 1..45, 31..32]);
    rig.step(&[71..72, 0..0, 32..33]);
    rig.step(&[72..93, 45..46, 0..0]);
    // Every row samples, as when a draft is verified.
    rig.step(&[93..99, 0..0, 33..34]).output_rows = (0..7).map(OutputRow::greedy).collect();
    // A new sequence in used pages must not see what they held.
    rig.step(&[0..3, 46..47, 0..0]);
}

pub fn ragged(rig: Rig, layer: Layer) -> Case {
    let mut case = tapped(rig, layer);
    add_ragged_steps(&mut case.rig);
    case
}

/// One sequence, in chunks of these lengths.
pub fn chunked(rig: Rig, layer: Layer, lengths: impl Iterator<Item = usize>) -> Case {
    let mut case = tapped(rig, layer);
    let mut start = 0;
    for length in lengths {
        case.rig.step(std::slice::from_ref(&(start..start + length)));
        start += length;
    }
    case
}

/// An int8 cache whose every level is certain, which pins the rounding down: nothing is rotated, and no number is near
/// the border of two levels. Heads are off center, and some are constant or tiny.
pub fn certain_levels(mut rig: Rig, head_dim: usize) -> Case {
    let layer = Layer::causal(vec![0, 0, 0, 1], head_dim, false).int8();
    let mut table = Vec::new();
    for head in 0..TOKENS * layer.qkv_width() / head_dim {
        let offset = rig.random.between(-1.0, 1.0);
        let spread = [2.0, 1.0, 0.0, 2.0, 3.0, 1e-3, 2.0][head % 7];
        let numbers = rig.numbers(head_dim, offset - spread, offset + spread);
        table.extend(clear_of_borders(&numbers));
    }
    let width = layer.width();
    let qkv = rig.input(layer.qkv_width(), &table);
    let [_, output] = layer.add_over(&mut rig, qkv, Rotary::identity(head_dim));
    rig.graph.ops.push(Op::Tap(output));
    add_ragged_steps(&mut rig);
    let name = format!("attention over certain int8 levels, in heads of size {head_dim}");
    Case { name, rig, width, tolerance: Tolerance::ATTENTION }
}

/// Moves each number a tenth of the way to its level. The least and the greatest stay, and so the grid does.
fn clear_of_borders(head: &[f32]) -> impl Iterator<Item = f32> {
    let grid = Grid::of(head);
    let least = head.iter().copied().fold(f32::INFINITY, f32::min);
    let greatest = head.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    head.iter().map(move |&number| {
        let moved = number + 0.1 * (grid.number(grid.level(number)) - number);
        if number == least || number == greatest { number } else { moved.clamp(least, greatest) }
    })
}

/// Sequences in pages that a failed request has left full of NaN. Only their own rows are compared.
pub fn after_a_nan(mut rig: Rig, layer: Layer) -> Case {
    const POISON: TokenId = TokenId(0);
    let width = layer.width();
    let mut table = rig.numbers(TOKENS * layer.qkv_width(), -2.0, 2.0);
    table[..layer.qkv_width()].fill(f32::NAN);
    let qkv = rig.input(layer.qkv_width(), &table);
    let rotary = Rotary::identity(layer.head_dim);
    let name = format!("attention in {} pages that held NaN", layer.format.name());
    let tolerance = layer.tolerance();
    let [_, output] = layer.add_over(&mut rig, qkv, rotary);
    let output_rows = rig.gather(output);
    rig.graph.ops.push(Op::Tap(output_rows));

    rig.step(&[0..32, 0..64]).tokens.fill(POISON);
    for (spans, rows) in [([0..3, 0..37], [2, 39]), ([3..4, 37..38], [0, 1])] {
        let step = rig.step(&spans);
        step.tokens.iter_mut().filter(|token| **token == POISON).for_each(|token| *token = TokenId(1));
        step.output_rows = rows.map(OutputRow::greedy).into();
    }
    Case { name, rig, width, tolerance }
}

pub fn bidirectional(rig: Rig) -> Case {
    let mut case = tapped(rig, Layer { mask: Mask::Full, ..Layer::causal(vec![0, 1], 104, false) });
    case.rig.step(&[0..70, 0..1, 0..32]);
    case.rig.step(&[0..17, 0..0, 0..0]);
    case
}

/// Each row has a position of its own along each axis.
pub fn with_axes(rig: Rig, layer: Layer) -> Case {
    let mut case = ragged(rig, Layer { has_axes: true, ..layer });
    let Rig { steps, random, .. } = &mut case.rig;
    for span in steps.iter_mut().flat_map(|step| &mut step.spans).filter(|span| span.positions.start != 1) {
        span.rope_positions = span.positions.clone().map(|_| [(); 3].map(|()| random.below(99) as u32)).collect();
    }
    Case { name: format!("{}, along three axes", case.name), ..case }
}

/// Full attention over a sequence in chunks, as a tower runs it: they fill the cache in one stage, and attend in another.
pub fn in_stages(rig: Rig) -> Case {
    const LENGTH: usize = 75;
    let mut case = tapped(rig, Layer { mask: Mask::Full, ..Layer::causal(vec![0, 1], 72, false).fusable() });
    let rig = &mut case.rig;
    // The graph is `Embed`, `Rope`, `Attention`, `Tap`.
    let qkv = rig.graph.ops[0].values();
    rig.graph.carried.clone_from(&qkv);
    let leases = rig.step(&[0..LENGTH, 0..0]).spans.remove(0).leases;
    rig.steps.clear();
    for stage in [
        Stage { ops: 0..2, saves: qkv.clone(), ..Stage::default() },
        Stage { ops: 1..4, loads: qkv, ..Stage::default() },
    ] {
        for chunk in [0..40, 40..70, 70..LENGTH] {
            let step = rig.step(std::slice::from_ref(&chunk));
            step.spans[0].leases.clone_from(&leases);
            step.spans[0].chunk_of = Some(LENGTH);
            step.stage = Some(Stage { first_row: chunk.start, ..stage.clone() });
        }
    }
    Case { name: format!("{}, in stages", case.name), ..case }
}

/// Layers that differ in mask, pool, rope, scale and head size. Only matmuls and a gather read what they write, so a
/// backend may keep it in f16.
pub fn hybrid(mut rig: Rig) -> Case {
    let width = 100;
    let sliding = Layer { scale: 0.07, ..Layer::causal(vec![0, 0, 1], 80, true).window(24) };
    for layer in [Layer::causal(vec![0, 0], 64, false), sliding] {
        let [_, attn_out] = layer.add_to(&mut rig);
        for input in [attn_out, rig.gather(attn_out)] {
            let (op, output) = rig.projection(input, Format::Dense(Float::F16), width);
            rig.graph.ops.extend([op, Op::Tap(output)]);
        }
    }
    add_ragged_steps(&mut rig);
    Case { name: "full and sliding attention chained into matmuls".into(), rig, width, tolerance: Tolerance::ATTENTION }
}

/// Positions past 32,000, in a pool of so many pages.
pub fn far(mut rig: Rig, pages: usize, layer: Layer) -> Case {
    const FILLED_PAGES: usize = 3;
    const START: usize = 1010 * PAGE_TOKENS;
    rig.pages = pages;
    let mut case = tapped(rig, layer);
    let filled = case.rig.step(&[0..FILLED_PAGES * PAGE_TOKENS, 0..0]).spans[0].leases[0].pages.clone();
    // Writing 32,000 tokens would take the reference hours, so the far sequence's past is these pages over and over.
    for positions in [START..START + 3, START + 3..START + 4] {
        let past = &mut case.rig.step(&[0..0, positions]).spans[0].leases[0].pages[..START / PAGE_TOKENS];
        for (page, filled) in past.iter_mut().zip(filled.iter().cycle()) {
            *page = *filled;
        }
    }
    Case { name: format!("{}, far into a cache of {pages} pages", case.name), ..case }
}
