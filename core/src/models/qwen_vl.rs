//! Qwen-VL: the first Qwen, a ViT on the whole image, and learned queries that resample its patches to 256 rows.

use super::config::Config;
use super::names::Qkv;
use super::sizes::MAX_WIDTH;
use super::vit::{Builder, LayerNames, NormKind, PatchOrder, Shape, Tower, Vision, Vit, regrid, table};
use crate::Result;
use crate::checkpoint::{Fields, Part};
use crate::graph::{Function, Op, Rows, ValueId};
use crate::image::{Layout, Markup, Placement, Tiling};

/// The rows of an image, and of each table of positions.
const QUERIES: usize = 256;
const RESAMPLER_HEAD_DIM: usize = 128;

const LAYER: LayerNames = LayerNames {
    norms: ["ln_1", "ln_2"],
    qkv: Qkv::Interleaved("attn.in_proj"),
    output: "attn.out_proj",
    mlp: &["mlp.c_fc", "mlp.c_proj"],
    gains: None,
    qk_norms: None,
};
const MARKUP: Markup = Markup {
    tokens: ["<img>", "<imgpad>", "</img>"],
    placement: Placement::OwnLine(Some("Picture")),
    tags_tiles: false,
};

/// A config without `visual` is the plain language model's.
pub fn parse(fields: &Fields) -> Result<Config> {
    let config = super::qwen1::parse(fields)?;
    let Some(visual) = fields.child("visual")? else { return Ok(config) };
    visual.expect("output_dim", config.hidden.into())?;
    visual.expect("n_queries", QUERIES.into())?;
    let ratio = visual.positive("mlp_ratio")?.ok_or_else(|| visual.missing("mlp_ratio"))?;
    let intermediate = (visual.size("width", MAX_WIDTH)? as f64 * ratio) as usize;
    let shape = Shape::parse(&visual, ["layers", "width", "heads"], intermediate)?;
    let side = visual.size("image_size", MAX_WIDTH)?;
    let grid = shape.grid(&visual, side, 1)?;
    if grid.pow(2) < QUERIES || !config.hidden.is_multiple_of(RESAMPLER_HEAD_DIM) {
        return Err(visual.unsupported("this resampler", "those with at least 256 patches, and heads of 128"));
    }
    let layout = Layout::NearestGrid { side, min_tiles: 1, max_tiles: 1, thumbnail: false };
    let tiling = Tiling::new(layout, shape.patch, QUERIES).as_clip();
    Ok(Config { vision: Some(Vision::new(QwenVit { shape, grid, hidden: config.hidden }, tiling, MARKUP)), ..config })
}

#[derive(Debug)]
struct QwenVit {
    shape: Shape,
    /// Patches along the image's side.
    grid: usize,
    hidden: usize,
}

fn name(module: &str) -> String {
    format!("transformer.visual.{module}")
}

impl QwenVit {
    /// Every row has a query, so that this is ordinary attention. Only the first ones are real, and kept.
    fn resample(&self, tower: &mut Builder, mut patches: ValueId) -> ValueId {
        let Shape { width, epsilon, .. } = self.shape;
        let hidden = self.hidden;
        let [learned_queries, query_positions, key_inputs] = [hidden; 3].map(|width| tower.fed(width));
        let [values, query_inputs, part] = [hidden; 3].map(|width| tower.value(width));
        if width != hidden {
            tower.linear(patches, &[Part::whole(name("attn_pool.kv_proj"), hidden)], false, part);
            patches = part;
        }
        tower.norm_into(NormKind::Layer, patches, &name("attn_pool.ln_kv"), epsilon, values);
        tower.map(values, Function::Add { gains: None }, key_inputs);
        tower.norm_into(NormKind::Layer, learned_queries, &name("attn_pool.ln_q"), epsilon, query_inputs);
        tower.map(query_positions, Function::Add { gains: None }, query_inputs);
        let qkv = tower.value(3 * hidden);
        for (column, input) in (0..).step_by(hidden).zip([query_inputs, key_inputs, values]) {
            let third = Part::of(name("attn_pool.attn.in_proj_"), 3 * hidden, column..column + hidden);
            tower.linear(input, &[third], true, part);
            tower.map(part, Function::Copy { skip: 0, column }, qkv);
        }
        let cache = tower.cache(hidden / RESAMPLER_HEAD_DIM, RESAMPLER_HEAD_DIM);
        let attn_out = tower.attend(qkv, cache, false);

        let [kept, pooled] = [hidden; 2].map(|width| tower.graph.value(Rows::Outputs, width));
        tower.graph.ops.push(Op::Gather { input: attn_out, output: kept });
        tower.linear(kept, &[Part::whole(name("attn_pool.attn.out_proj"), hidden)], true, pooled);
        pooled
    }
}

impl Vit for QwenVit {
    fn root(&self) -> &'static str {
        "transformer.visual"
    }

    fn tower(&self, mut tower: Builder, hidden: usize) -> Tower {
        let Shape { width, epsilon, .. } = self.shape;
        let embedded = tower.embed(width, name("conv1"), false, true);
        let hidden_states = tower.value(width);
        tower.norm_into(NormKind::Layer, embedded, &name("ln_pre"), epsilon, hidden_states);
        tower.layers(&self.shape, hidden_states, &name("transformer.resblocks"), &LAYER);

        let pooled = self.resample(&mut tower, hidden_states);
        let normed = tower.norm(NormKind::Layer, pooled, &name("ln_post"), epsilon);
        let rows = tower.graph.value(Rows::Outputs, hidden);
        tower.transposed_matmul(normed, name("proj"), rows);
        tower.graph.ops.push(Op::Tap(rows));
        let constants = [("positional_embedding", width), ("attn_pool.query", hidden), ("attn_pool.pos_embed", hidden)];
        let constants = constants.map(|(module, width)| table(&name(module), QUERIES, width)).into();
        Tower { constants, ..tower.finish(hidden_states, PatchOrder::merging(1)) }
    }

    fn tables(&self, mut constants: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
        constants[0] = regrid(&constants[0], self.shape.width, self.grid);
        constants.push(regrid(&constants[2], self.hidden, self.grid));
        constants
    }
}
