//! InternVL2 and 2.5: InternViT on each tile, a pixel shuffle that joins its patches two by two, and an MLP into a
//! language model.

use std::sync::Arc;

use super::config::{ChatMl, Config};
use super::names::{Names, Qkv};
use super::recipes::vector;
use super::sizes::MAX_WIDTH;
use super::vit::{Builder, LayerNames, Shape, Tower, Vision, regrid, table};
use crate::Result;
use crate::checkpoint::{Fields, Part, Recipe};
use crate::graph::{Function, Op, Rows};
use crate::image::{MAX_TILES, Markup, Tiling};

const INTERNVL2: ChatMl = ChatMl {
    separator: "",
    system: "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。",
    overrules_folder: true,
};
const INTERNVL2_5: ChatMl = ChatMl {
    separator: "\n",
    system: "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。",
    overrules_folder: true,
};

const LAYER: LayerNames = LayerNames {
    norms: ["norm1", "norm2"],
    qkv: Qkv::Stacked("attn.qkv"),
    output: "attn.proj",
    mlp: ["mlp.fc1", "mlp.fc2"],
    gains: Some(["ls1", "ls2"]),
};

/// `parse_language` reads the language model's config, which may be of any family.
pub fn parse(fields: &Fields, parse_language: fn(&Fields) -> Result<Config>) -> Result<Config> {
    let child = |name| fields.child(name)?.ok_or_else(|| fields.missing(name));
    let language = parse_language(&child("llm_config")?)?;
    fields.expect_word("template", &["internlm2-chat", "hermes-2", "internvl2_5"], "the chat template")?;
    let chat = if fields.word("template")?.as_deref() == Some("internvl2_5") { INTERNVL2_5 } else { INTERNVL2 };
    let vision = Arc::new(InternVit::parse(fields, &child("vision_config")?)?);
    Ok(Config {
        names: Names { prefix: "language_model.", ..language.names },
        chat: Some(chat),
        vision: Some(vision),
        ..language
    })
}

#[derive(Debug)]
struct InternVit {
    shape: Shape,
    /// The grid that its positions were learned on.
    stored_grid: usize,
    tiles: (usize, usize),
    thumbnail: bool,
    /// The first version of the pixel shuffle left the joined patches transposed.
    by_columns: bool,
}

impl InternVit {
    fn parse(fields: &Fields, vision: &Fields) -> Result<Self> {
        fields.expect("downsample_ratio", 0.5.into())?;
        vision.expect("qk_normalization", false.into())?;
        vision.expect("qkv_bias", true.into())?;
        vision.expect_word("norm_type", &["layer_norm"], "the vision norm")?;
        vision.expect_word("hidden_act", &["gelu"], "the vision activation")?;
        let stored_side = vision.size("image_size", MAX_WIDTH)?;
        let intermediate = vision.size("intermediate_size", MAX_WIDTH)?;
        let side = fields.count("force_image_size", MAX_WIDTH)?.unwrap_or(stored_side);
        let mut shape =
            Shape::parse(vision, ["num_hidden_layers", "hidden_size", "num_attention_heads"], intermediate, side)?;
        // `select_layer` counts hidden states, of which the first is the embedding's.
        let select_layer = fields.optional::<i32>("select_layer")?.unwrap_or(-1) as isize;
        let layers = if select_layer < 0 {
            (shape.layers + 1).checked_add_signed(select_layer)
        } else {
            Some(select_layer as usize)
        };
        shape.layers = layers
            .filter(|&layers| layers <= shape.layers)
            .ok_or_else(|| fields.error(format!("`select_layer` {select_layer} is no layer")))?;
        if !shape.grid.is_multiple_of(2) {
            return Err(fields.error(format!("an image of {side} pixels has an odd number of patches to a side")));
        }
        let tiles = |name, usual| {
            Ok(if fields.flag("dynamic_image_size")? { fields.count(name, MAX_TILES)?.unwrap_or(usual) } else { 1 })
        };
        Ok(Self {
            shape,
            stored_grid: Shape::grid(vision, stored_side, shape.patch)?,
            tiles: (tiles("min_dynamic_patch", 1)?, tiles("max_dynamic_patch", 6)?),
            thumbnail: fields.flag("use_thumbnail")?,
            by_columns: fields.word("ps_version")?.as_deref() != Some("v2"),
        })
    }

    /// The patches in the order that they are fed. Attention does not mind it, so the four that the pixel shuffle joins
    /// lie next to each other.
    fn patches(&self) -> impl Iterator<Item = usize> {
        let grid = self.shape.grid;
        let cells = self.shape.grid / 2;
        (0..cells * cells).flat_map(move |cell| {
            let y = if self.by_columns { cell % cells } else { cell / cells };
            let x = if self.by_columns { cell / cells } else { cell % cells };
            [0, 1, grid, grid + 1].map(|offset| 2 * y * grid + 2 * x + offset)
        })
    }
}

impl Vision for InternVit {
    fn tiling(&self) -> Tiling {
        Tiling {
            side: self.shape.grid * self.shape.patch,
            patch: self.shape.patch,
            mean: [0.485, 0.456, 0.406],
            deviation: [0.229, 0.224, 0.225],
            tiles: self.tiles,
            thumbnail: self.thumbnail,
            tokens: (self.shape.grid / 2).pow(2),
        }
    }

    fn markup(&self) -> Markup {
        Markup { tokens: ["<img>", "<IMG_CONTEXT>", "</img>"], label: None }
    }

    fn tower(&self, recipes: &mut Vec<Recipe>, hidden: usize) -> Tower {
        let mut tower = Builder::new(recipes);
        let width = self.shape.width;
        let residual = tower.embed(&self.shape, "vision_model.embeddings.patch_embedding");
        tower.layers(&self.shape, residual, "vision_model.encoder.layers", &LAYER);

        let [shuffled, normed] = [4 * width; 2].map(|width| tower.graph.value(Rows::Outputs, width));
        let [mlp_hidden, activated, rows] = [hidden; 3].map(|width| tower.graph.value(Rows::Outputs, width));
        for skip in 0..4 {
            tower.map(residual, Function::Copy { skip, column: skip * width }, shuffled);
        }
        tower.layer_norm(shuffled, "mlp1.0", 1e-5, normed);
        tower.linear(normed, &[Part::whole("mlp1.1".into(), hidden)], false, mlp_hidden);
        tower.map(mlp_hidden, Function::Gelu, activated);
        tower.linear(activated, &[Part::whole("mlp1.3".into(), hidden)], false, rows);
        tower.graph.ops.push(Op::Tap(rows));
        Tower {
            graph: tower.graph,
            // The class token comes first.
            patches: [None].into_iter().chain(self.patches().map(Some)).collect(),
            output_rows: (1..=self.shape.grid.pow(2)).step_by(4).collect(),
            constants: vec![
                table("vision_model.embeddings.class_embedding", 1, width),
                table("vision_model.embeddings.position_embedding", 1 + self.stored_grid.pow(2), width),
                vector("vision_model.embeddings.patch_embedding.bias".into(), width),
            ],
        }
    }

    fn fixed_rows(&self, constants: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
        let width = self.shape.width;
        let class = &constants[0];
        let positions = &constants[1];
        let bias = &constants[2];
        let patch_positions = regrid(&positions[width..], width, self.shape.grid);
        let class_row = class.iter().zip(positions);
        let patch_rows = self.patches().flat_map(|patch| bias.iter().zip(&patch_positions[patch * width..]));
        vec![class_row.chain(patch_rows).map(|(embedding, position)| embedding + position).collect()]
    }
}
