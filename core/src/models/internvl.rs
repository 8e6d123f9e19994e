//! InternVL2 to 3.5: InternViT on each tile, a pixel shuffle that joins its patches two by two, and an MLP into a
//! language model of any family. Its makers publish it in a layout of their own, and in transformers'.

use super::config::{ChatMl, Config};
use super::names::{Names, Qkv};
use super::recipes::vector;
use super::sizes::MAX_WIDTH;
use super::vit::{Activation, Builder, LayerNames, NormKind, PatchOrder, Shape, Tower, Vision, Vit, regrid, table};
use crate::Result;
use crate::checkpoint::Fields;
use crate::image::{Layout, MAX_TILES, Markup, Placement, Tiling};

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

const MERGE: usize = 2;

/// What a layout calls the tower's tensors.
#[derive(Debug)]
struct TowerNames {
    class_token: &'static str,
    positions: &'static str,
    convolution: &'static str,
    layers: &'static str,
    layer: LayerNames,
    /// Its norm and its two matmuls.
    projector: [&'static str; 3],
}

const MAKERS_NAMES: TowerNames = TowerNames {
    class_token: "vision_model.embeddings.class_embedding",
    positions: "vision_model.embeddings.position_embedding",
    convolution: "vision_model.embeddings.patch_embedding",
    layers: "vision_model.encoder.layers",
    layer: LayerNames {
        norms: ["norm1", "norm2"],
        qkv: Qkv::Stacked("attn.qkv"),
        output: "attn.proj",
        mlp: &["mlp.fc1", "mlp.fc2"],
        gains: Some(["ls1", "ls2"]),
        qk_norms: Some(["attn.q_norm", "attn.k_norm"]),
    },
    projector: ["mlp1.0", "mlp1.1", "mlp1.3"],
};

const TRANSFORMERS_NAMES: TowerNames = TowerNames {
    class_token: "vision_tower.embeddings.cls_token",
    positions: "vision_tower.embeddings.position_embeddings",
    convolution: "vision_tower.embeddings.patch_embeddings.projection",
    layers: "vision_tower.encoder.layer",
    layer: LayerNames {
        norms: ["layernorm_before", "layernorm_after"],
        qkv: Qkv::Apart(["attention.q_proj", "attention.k_proj", "attention.v_proj"]),
        output: "attention.projection_layer",
        mlp: &["mlp.fc1", "mlp.fc2"],
        gains: Some(["lambda_1", "lambda_2"]),
        qk_norms: Some(["attention.q_norm", "attention.k_norm"]),
    },
    projector: ["multi_modal_projector.layer_norm", "multi_modal_projector.linear_1", "multi_modal_projector.linear_2"],
};

/// Reads the language model's config.
type ParseLanguage = fn(&Fields) -> Result<Config>;

/// The makers' layout.
pub fn parse(fields: &Fields, parse_language: ParseLanguage) -> Result<Config> {
    let language = parse_language(&fields.required_child("llm_config")?)?;
    fields.expect_word("template", &["internlm2-chat", "hermes-2", "internvl2_5"], "the chat template")?;
    let chat = if fields.word("template")?.as_deref() == Some("internvl2_5") { INTERNVL2_5 } else { INTERNVL2 };

    let tower = fields.required_child("vision_config")?;
    let stored_side = tower.size("image_size", MAX_WIDTH)?;
    let side = fields.count("force_image_size", MAX_WIDTH)?.unwrap_or(stored_side);
    let shape = shape(fields, &tower, "select_layer", tower.optional("qkv_bias")?.unwrap_or(true))?;
    let vit = InternVit {
        shape,
        names: &MAKERS_NAMES,
        has_qk_norms: tower.flag("qk_normalization")?,
        grid: shape.grid(fields, side, MERGE)?,
        stored_grid: shape.grid(&tower, stored_side, 1)?,
        by_columns: fields.word("ps_version")?.as_deref() != Some("v2"),
    };
    let tiles = |name, usual| {
        Ok(if fields.flag("dynamic_image_size")? { fields.count(name, MAX_TILES)?.unwrap_or(usual) } else { 1 })
    };
    let layout = Layout::NearestGrid {
        side,
        min_tiles: tiles("min_dynamic_patch", 1)?,
        max_tiles: tiles("max_dynamic_patch", 6)?,
        thumbnail: fields.flag("use_thumbnail")?,
    };
    Ok(Config { chat: Some(chat), ..vit.before(language, layout, Placement::OwnLine(None)) })
}

/// transformers' layout, whose repositories end in `-hf`.
pub fn parse_hf(fields: &Fields, parse_language: ParseLanguage) -> Result<Config> {
    let language = parse_language(&fields.text_config_or_missing()?)?;
    fields.expect_word("projector_hidden_act", &["gelu"], "the projector's activation")?;
    fields.expect("vision_feature_select_strategy", "default".into())?;
    let mut tower = fields.required_child("vision_config")?;
    for name in ["use_absolute_position_embeddings", "use_mean_pooling"] {
        tower.expect(name, true.into())?;
    }
    for name in ["image_size", "patch_size"] {
        if let Ok(Some([height, width])) = tower.optional::<[u32; 2]>(name)
            && height == width
        {
            tower.object_mut().insert(name.into(), height.into());
        }
    }
    let side = tower.size("image_size", MAX_WIDTH)?;
    let shape = shape(fields, &tower, "vision_feature_layer", tower.flag("attention_bias")?)?;
    let grid = shape.grid(&tower, side, MERGE)?;
    let has_qk_norms = tower.flag("use_qk_norm")?;
    let vit = InternVit { shape, names: &TRANSFORMERS_NAMES, has_qk_norms, grid, stored_grid: grid, by_columns: false };
    let layout = Layout::NearestGrid { side, min_tiles: 1, max_tiles: 12, thumbnail: true };
    Ok(vit.before(language, layout, Placement::AtMark("<IMG_CONTEXT>\n")))
}

/// The tower as far as the hidden state that the field `last_state` names, of which the first is the embedding's.
fn shape(fields: &Fields, tower: &Fields, last_state: &str, qkv_bias: bool) -> Result<Shape> {
    fields.expect("downsample_ratio", 0.5.into())?;
    tower.expect_word("norm_type", &["layer_norm", "rms_norm"], "the tower's `norm_type`")?;
    let norm = if tower.word("norm_type")?.as_deref() == Some("rms_norm") { NormKind::Rms } else { NormKind::Layer };
    let whole = Shape::parse_standard(tower)?;
    let state = fields.optional::<i32>(last_state)?.unwrap_or(-1) as isize;
    let layers = if state < 0 { (whole.layers + 1).checked_add_signed(state) } else { Some(state as usize) };
    let layers = layers.filter(|&layers| layers <= whole.layers);
    let layers = layers.ok_or_else(|| fields.error(format!("`{last_state}` {state} is no layer")))?;
    Ok(Shape { layers, norm, qkv_bias, activation: Activation::parse_gelu(tower, "gelu")?, ..whole })
}

#[derive(Debug)]
struct InternVit {
    shape: Shape,
    names: &'static TowerNames,
    has_qk_norms: bool,
    /// Patches along a tile's side.
    grid: usize,
    /// The grid that its positions were learned on.
    stored_grid: usize,
    /// The first version of the pixel shuffle left the joined patches transposed.
    by_columns: bool,
}

impl InternVit {
    fn before(self, language: Config, layout: Layout, placement: Placement) -> Config {
        let tiling = Tiling::new(layout, self.shape.patch, (self.grid / MERGE).pow(2));
        let markup = Markup { tokens: ["<img>", "<IMG_CONTEXT>", "</img>"], placement, tags_tiles: false };
        let names = Names { prefix: "language_model.", ..language.names };
        Config { names, vision: Some(Vision::new(self, tiling, markup)), ..language }
    }
}

impl Vit for InternVit {
    fn root(&self) -> &'static str {
        self.names.layers
    }

    fn tower(&self, mut tower: Builder, hidden: usize) -> Tower {
        let TowerNames { class_token, positions, convolution, layers, layer, projector: [norm, up, down] } =
            *self.names;
        let width = self.shape.width;
        let hidden_states = tower.embed(width, convolution.into(), false, true);
        let layer = LayerNames { qk_norms: layer.qk_norms.filter(|_| self.has_qk_norms), ..layer };
        tower.layers(&self.shape, hidden_states, layers, &layer);

        let joined = tower.join_cells(hidden_states, MERGE);
        let normed = tower.norm(NormKind::Layer, joined, norm, 1e-5);
        tower.tap_mlp(normed, [(up.into(), hidden), (down.into(), hidden)]);
        let order = PatchOrder { by_columns: self.by_columns, has_class_token: true, ..PatchOrder::merging(MERGE) };
        let constants = vec![
            table(class_token, 1, width),
            table(positions, 1 + self.stored_grid.pow(2), width),
            vector(format!("{convolution}.bias"), width),
        ];
        Tower { constants, ..tower.finish(hidden_states, order) }
    }

    /// The convolution's bias goes in here, since the class token must not get it.
    fn tables(&self, constants: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
        let class_token = &constants[0];
        let (class_position, stored_positions) = constants[1].split_at(self.shape.width);
        let bias = &constants[2];
        let positions = regrid(stored_positions, self.shape.width, self.grid);
        let terms = bias.iter().cycle().zip(&positions).chain(class_token.iter().zip(class_position));
        vec![terms.map(|(embedding, position)| embedding + position).collect()]
    }
}
