//! Launches of `rope.wgsl` and `attention.wgsl`. A `Rope` op and the `Attention` op after it may be one launch.

use halfbyte_core::gpu::{stored_values, task_queries, window_operand};
use halfbyte_core::graph::{self, Op, Rows, ValueId};
use halfbyte_core::{Error, Result};
use halfbyte_shaders::wgsl::{Module, Shader};

use super::Lowering;
use crate::kernels::{Kernel, Launch};
use crate::schedule::{Grid, When};
use crate::workspace::kv_bits;

/// The heads that a team of threads owns.
const TEAM_HEADS: usize = 4;

halfbyte_core::plain_structs! {
    Attention {
        heads, kv_heads: u32; normed: [u32; 2]; epsilons: [f32; 2]; log_gain: f32;
        pool, cos_sin_before, group, plan, window: u32; softmax_scale: f32
    }
}

type Pair<'a> = (&'a graph::Rope, &'a graph::Attention);

impl Lowering<'_> {
    /// The launches for the graph's op number `index`, which is a `Rope` or an `Attention`.
    pub(super) fn attention(&mut self, index: usize) -> Result<()> {
        match self.graph.ops.split_at(index) {
            (_, [Op::Rope(rope), Op::Attention(op), ..]) if rope.feeds(op) => {
                self.only(self.when_unfused(rope), |lowering| lowering.rope((rope, op)))
            }
            ([.., Op::Rope(rope)], [Op::Attention(op), ..]) if rope.feeds(op) => self.attend_and_combine((rope, op)),
            _ => Err(Error::Backend(
                "the WebGPU kernels need each rope op right before the attention op that it feeds".into(),
            )),
        }
    }

    /// Each task of a prefill chunk would rotate all its keys again, so those steps keep a rope kernel.
    fn when_unfused(&self, rope: &graph::Rope) -> When {
        if stored_values(self.graph)[rope.queries.0] { When::Always } else { When::Prefill(true) }
    }

    fn attend_and_combine(&mut self, pair @ (rope, op): Pair) -> Result<()> {
        let when_unfused = self.when_unfused(rope);
        self.only(when_unfused, |lowering| lowering.attend(pair, false))?;
        if !matches!(when_unfused, When::Always) {
            self.only(When::Prefill(false), |lowering| lowering.attend(pair, true))?;
        }
        self.push(self.of_attention(pair, "combine", false)?, Grid::Splits(op.kv_head_of.len()));
        Ok(())
    }

    fn rope(&mut self, pair @ (rope, op): Pair) -> Result<()> {
        let launch = self.of_heads(pair, Kernel::new(self.shader(pair, Module::Rope), "rope"), rope.qkv)?;
        let across = op.kv_head_of.len() + 2 * self.graph.caches[op.cache.0].kv_heads;
        let grid = Grid::Rows { rows: Rows::Tokens, each: task_queries(self.graph), heights: 1..=usize::MAX, across };
        self.push(launch.writes(self.value(rope.queries)), grid);
        Ok(())
    }

    fn attend(&mut self, pair @ (_, op): Pair, fuses_rope: bool) -> Result<()> {
        let shape = self.graph.caches[op.cache.0];
        let work = 2 * op.kv_head_of.len() * shape.head_dim;
        let subject = if fuses_rope { "with rope" } else { "" };
        let launch = self.of_attention(pair, "attention", fuses_rope)?;
        self.push_costly(launch, Grid::Tasks(shape.kv_heads), work as u64, subject.into());
        Ok(())
    }

    fn shader(&self, (rope, op): Pair, module: Module) -> Shader {
        let shape = &self.graph.caches[op.cache.0];
        Shader::new(module)
            .with("HEAD_DIM", shape.head_dim)
            .with("KV_BITS", kv_bits(shape))
            .with("TEAMS", task_queries(self.graph) / TEAM_HEADS)
            .with("NORMED", rope.query_norm.is_some() || rope.key_norm.is_some())
    }

    /// A launch with the bindings of `attention.wgsl`.
    fn of_attention(&self, pair @ (rope, op): Pair, entry: &'static str, fuses_rope: bool) -> Result<Launch> {
        let kernel = Kernel::new(self.shader(pair, Module::Attention).with("FUSES_ROPE", fuses_rope), entry);
        let launch = self.of_heads(pair, kernel, if fuses_rope { rope.qkv } else { op.queries })?;
        Ok(launch
            .reads(&self.workspace.first_heads[&op.kv_head_of])
            .writes(&self.workspace.attention_parts)
            .writes(self.value(op.output)))
    }

    /// A launch with the bindings of `heads.wgsl`.
    fn of_heads(&self, (rope, op): Pair, kernel: Kernel, input: ValueId) -> Result<Launch> {
        let shape = self.graph.caches[op.cache.0];
        let norms = [rope.query_norm, rope.key_norm];
        let earlier_rotaries = &self.graph.rotaries[..rope.rotary.0];
        let parameters = Attention {
            heads: op.kv_head_of.len() as u32,
            kv_heads: shape.kv_heads as u32,
            normed: norms.map(|norm| norm.is_some().into()),
            epsilons: norms.map(|norm| norm.map_or(0.0, |norm| norm.epsilon)),
            log_gain: self.graph.rotaries[rope.rotary.0].log_gain,
            pool: shape.pool.0 as u32,
            cos_sin_before: earlier_rotaries.iter().map(|rotary| 2 * rotary.frequencies.len() as u32).sum(),
            group: self.workspace.encoder.group() as u32,
            plan: self.workspace.encoder.plan_of(self.graph, op) as u32,
            window: window_operand(op.mask),
            softmax_scale: op.scale,
        };
        Ok(self
            .launch(kernel, &parameters)
            .reads(self.value(input))
            .reads(self.gains(rope.query_norm)?)
            .reads(self.gains(rope.key_norm)?)
            .writes(&self.workspace.caches[op.cache.0]))
    }
}
