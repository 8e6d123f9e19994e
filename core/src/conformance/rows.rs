//! Cases for the ops that copy or map rows.

use super::case::{Case, Tolerance};
use super::rig::{Rig, TOKENS};
use crate::graph::{FastGelu, Function, Glu, Map, Norm, Op, Rows};
use crate::step::{Feed, OutputRow};
use crate::weights::{Format, Role};

pub fn embed(mut rig: Rig, format: Format, scale: f32) -> Case {
    let width = 100;
    let table = rig.weight(Role::Table, format, TOKENS, width);
    let output = rig.graph.value(Rows::Tokens, width);
    rig.test(Op::Embed { table, scale, output });
    rig.graph.ops.push(Op::Tap(output));
    rig.step(&[0..9, 0..2]);
    Case { name: format!("embed {format} × {scale}"), rig, width, tolerance: Tolerance::EXACT }
}

/// A feed that replaces rows, or one that `adds` to them.
pub fn feed(mut rig: Rig, adds: bool) -> Case {
    let width = 100;
    let output = rig.any_input(width);
    let scratch = rig.graph.value(Rows::Tokens, width);
    rig.test(if adds { Op::AddFeed { port: 1, scratch, output } } else { Op::Feed { port: 1, output } });
    rig.graph.ops.push(Op::Tap(output));
    let feeds = [(1, 3), (9, 2)].map(|(first_row, rows)| Feed {
        port: 1,
        first_row,
        numbers: rig.numbers(rows * width, -1.0, 1.0),
    });
    for count in [2, 0, 1] {
        rig.step(&[0..9, 0..2]).feeds = feeds[..count].into();
    }
    Case { name: if adds { "added feed" } else { "feed" }.into(), rig, width, tolerance: Tolerance::EXACT }
}

#[derive(Clone, Copy, PartialEq)]
pub enum MapKind {
    LayerNorm,
    RmsNorm,
    Gelu,
    FastGelu(FastGelu),
    Add,
    AddScaled,
    Permute,
    Copy,
    AddNormed,
    Gate,
    Glu(Glu),
}

impl MapKind {
    pub const ALL: [Self; 13] = [
        Self::LayerNorm,
        Self::RmsNorm,
        Self::Gelu,
        Self::FastGelu(FastGelu::Tanh),
        Self::FastGelu(FastGelu::Quick),
        Self::Add,
        Self::AddScaled,
        Self::Permute,
        Self::Copy,
        Self::AddNormed,
        Self::Gate,
        Self::Glu(Glu::SwiGlu),
        Self::Glu(Glu::GeGlu),
    ];
}

pub fn map(mut rig: Rig, kind: MapKind) -> Case {
    let inputs = 300;
    let width = match kind {
        MapKind::Permute | MapKind::Copy => 650,
        MapKind::Glu(_) => inputs / 2,
        _ => inputs,
    };
    let table = rig.numbers(TOKENS * inputs, -5.0, 9.0);
    let input = rig.input(inputs, &table);
    let mut output = rig.any_input(width);
    let [gains, bias] = [inputs; 2].map(|width| rig.norm(width).0.gains);
    let function = match kind {
        MapKind::LayerNorm => Function::LayerNorm { gains, bias, epsilon: 0.01 },
        MapKind::RmsNorm => Function::RmsNorm(Norm { gains, epsilon: 0.01 }),
        MapKind::Gelu => Function::Gelu,
        MapKind::FastGelu(kind) => Function::FastGelu(kind),
        MapKind::Add => Function::Add { gains: None },
        MapKind::AddScaled => Function::Add { gains: Some(gains) },
        MapKind::Permute => {
            let order = Vec::from_iter((0..width).map(|_| rig.random.below(inputs) as f32));
            Function::Permute { order: rig.weight_of(Role::Vector, 1, &order) }
        }
        MapKind::Copy => {
            output = rig.gather(output);
            Function::Copy { skip: 2, column: 301 }
        }
        MapKind::AddNormed => Function::AddNormed(Norm { gains, epsilon: 0.01 }),
        MapKind::Gate => Function::Gate,
        MapKind::Glu(glu) => Function::Glu(glu),
    };
    rig.test(Op::Map(Map { input, function, output }));
    rig.graph.ops.push(Op::Tap(output));
    rig.step(&[0..9, 0..2]).output_rows = [8, 0, 3].map(OutputRow::greedy).into();
    Case { name: function.name().into(), rig, width, tolerance: Tolerance::F32 }
}
