//! Qwen-VL: the first Qwen, a ViT on the whole image, and learned queries that resample its patches to 256 rows.

use std::sync::Arc;

use super::config::Config;
use super::names::Qkv;
use super::sizes::MAX_WIDTH;
use super::vit::{Builder, LayerNames, Shape, Tower, Vision, regrid, table};
use crate::Result;
use crate::checkpoint::{Fields, Part, Recipe};
use crate::graph::{Function, Op, Rows};
use crate::image::{Markup, Tiling};

/// The rows of an image, and of each table of positions.
const QUERIES: usize = 256;
const RESAMPLER_HEAD_DIM: usize = 128;

const LAYER: LayerNames = LayerNames {
    norms: ["ln_1", "ln_2"],
    qkv: Qkv::Interleaved("attn.in_proj"),
    output: "attn.out_proj",
    mlp: ["mlp.c_fc", "mlp.c_proj"],
    gains: None,
};

/// A config without `visual` is the plain language model's.
pub fn parse(fields: &Fields) -> Result<Config> {
    let config = super::qwen1::parse(fields)?;
    let Some(visual) = fields.child("visual")? else { return Ok(config) };
    visual.expect("output_dim", config.hidden.into())?;
    visual.expect("n_queries", QUERIES.into())?;
    let ratio = visual.positive("mlp_ratio")?.ok_or_else(|| visual.missing("mlp_ratio"))?;
    let intermediate = (visual.size("width", MAX_WIDTH)? as f64 * ratio) as usize;
    let shape =
        Shape::parse(&visual, ["layers", "width", "heads"], intermediate, visual.size("image_size", MAX_WIDTH)?)?;
    if shape.grid.pow(2) < QUERIES || !config.hidden.is_multiple_of(RESAMPLER_HEAD_DIM) {
        return Err(visual.unsupported("this resampler", "those with at least 256 patches, and heads of 128"));
    }
    Ok(Config { vision: Some(Arc::new(QwenVit { shape, hidden: config.hidden })), ..config })
}

#[derive(Debug)]
struct QwenVit {
    shape: Shape,
    hidden: usize,
}

fn name(module: &str) -> String {
    format!("transformer.visual.{module}")
}

impl Vision for QwenVit {
    fn tiling(&self) -> Tiling {
        Tiling {
            side: self.shape.grid * self.shape.patch,
            patch: self.shape.patch,
            mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
            deviation: [0.268_629_54, 0.261_302_6, 0.275_777_1],
            tiles: (1, 1),
            thumbnail: false,
            tokens: QUERIES,
        }
    }

    fn markup(&self) -> Markup {
        Markup { tokens: ["<img>", "<imgpad>", "</img>"], label: Some("Picture") }
    }

    fn tower(&self, recipes: &mut Vec<Recipe>, hidden: usize) -> Tower {
        let mut tower = Builder::new(recipes);
        let Shape { width, epsilon, grid, .. } = self.shape;
        let embedded = tower.embed(&self.shape, &name("conv1"));
        let residual = tower.value(width);
        tower.layer_norm(embedded, &name("ln_pre"), epsilon, residual);
        tower.layers(&self.shape, residual, &name("transformer.resblocks"), &LAYER);

        // Every row has a query, so that this is ordinary attention. Only the first ones are fed, and kept.
        let [learned_queries, query_positions, key_inputs] = [hidden; 3].map(|width| tower.fed(width));
        let [projected, values, query_inputs, part, queries, attn_out] = [hidden; 6].map(|width| tower.value(width));
        if width != hidden {
            tower.matmul(residual, name("attn_pool.kv_proj.weight"), false, projected);
        }
        tower.layer_norm(if width == hidden { residual } else { projected }, &name("attn_pool.ln_kv"), epsilon, values);
        tower.map(values, Function::Add { gains: None }, key_inputs);
        tower.layer_norm(learned_queries, &name("attn_pool.ln_q"), epsilon, query_inputs);
        tower.map(query_positions, Function::Add { gains: None }, query_inputs);
        let qkv = tower.value(3 * hidden);
        let cache = tower.cache(hidden / RESAMPLER_HEAD_DIM, RESAMPLER_HEAD_DIM);
        for (column, input) in (0..).step_by(hidden).zip([query_inputs, key_inputs, values]) {
            let third = Part {
                name: name("attn_pool.attn.in_proj_"),
                stored_outputs: 3 * hidden,
                outputs: column..column + hidden,
            };
            tower.linear(input, &[third], false, part);
            tower.map(part, Function::Copy { skip: 0, column }, qkv);
        }
        tower.attend(qkv, cache, queries, attn_out);

        let [kept, pooled, normed, rows] = [hidden; 4].map(|width| tower.graph.value(Rows::Outputs, width));
        tower.graph.ops.push(Op::Gather { input: attn_out, output: kept });
        tower.linear(kept, &[Part::whole(name("attn_pool.attn.out_proj"), hidden)], false, pooled);
        tower.layer_norm(pooled, &name("ln_post"), epsilon, normed);
        tower.matmul(normed, name("proj"), true, rows);
        tower.graph.ops.push(Op::Tap(rows));
        let constants = [("positional_embedding", width), ("attn_pool.query", hidden), ("attn_pool.pos_embed", hidden)];
        Tower {
            graph: tower.graph,
            patches: (0..grid * grid).map(Some).collect(),
            output_rows: (0..QUERIES).collect(),
            constants: constants.map(|(module, width)| table(&name(module), QUERIES, width)).into(),
        }
    }

    fn fixed_rows(&self, mut constants: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
        constants[0] = regrid(&constants[0], self.shape.width, self.shape.grid);
        constants.push(regrid(&constants[2], self.hidden, self.shape.grid));
        constants
    }
}
