//! SmolVLM, which transformers calls Idefics3: SigLIP on each tile, a pixel shuffle, and one matmul into a Llama.

use super::config::Config;
use super::llama;
use super::names::{Names, Qkv};
use super::sizes::{MAX_MERGE, MAX_WIDTH};
use super::vit::{Activation, Builder, LayerNames, NormKind, PatchOrder, Shape, Tower, Vision, Vit, table};
use crate::Result;
use crate::checkpoint::{Fields, Part};
use crate::image::{Filter, Layout, Markup, Placement, Tiling};

/// Tiles along an image's longer side, if the processor's settings do not say.
const USUAL_TILES: usize = 4;

const NAMES: Names = Names {
    embedding: "model.text_model.embed_tokens",
    norm: "model.text_model.norm",
    layers: "model.text_model.layers",
    ..Names::STANDARD
};
const LAYER: LayerNames = LayerNames {
    norms: ["layer_norm1", "layer_norm2"],
    qkv: Qkv::Apart(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"]),
    output: "self_attn.out_proj",
    mlp: &["mlp.fc1", "mlp.fc2"],
    gains: None,
    qk_norms: None,
};
const MARKUP: Markup = Markup {
    tokens: ["<fake_token_around_image>", "<image>", "<fake_token_around_image>"],
    placement: Placement::AtMark("<image>"),
    tags_tiles: true,
};

pub fn parse(fields: &Fields) -> Result<Config> {
    let text = fields.text_config_or_missing()?.with_defaults([("num_attention_heads", 32.into())]);
    text.expect_word("model_type", &["llama"], "the language model")?;
    let defaults = [("intermediate_size", 3072), ("num_hidden_layers", 12), ("num_attention_heads", 16)];
    let tower = fields.required_child("vision_config")?.with_defaults(defaults.map(|(name, size)| (name, size.into())));
    let activation = Activation::parse_gelu(&tower, "gelu_pytorch_tanh")?;
    let shape = Shape { activation, ..Shape::parse_standard(&tower)? };
    let merge = fields.count("scale_factor", MAX_MERGE)?.unwrap_or(2);
    let side = tower.size("image_size", MAX_WIDTH)?;
    let grid = shape.grid(&tower, side, merge)?;

    let layout = Layout::LongestEdge { side, edge: USUAL_TILES * side, splits: true };
    let tiling =
        Tiling { filter: Filter::Lanczos, ..Tiling::new(layout, shape.patch, (grid / merge).pow(2)).as_siglip() };
    let vision = Vision { prefix: "model.", ..Vision::new(Siglip { shape, grid, merge }, tiling, MARKUP) };
    Ok(Config { names: NAMES, vision: Some(vision), ..llama::parse(&text)? })
}

#[derive(Debug)]
struct Siglip {
    shape: Shape,
    /// Patches along a tile's side.
    grid: usize,
    /// See [`PatchOrder::merge`].
    merge: usize,
}

impl Vit for Siglip {
    fn root(&self) -> &'static str {
        "vision_model"
    }

    fn tower(&self, mut tower: Builder, hidden: usize) -> Tower {
        let Shape { width, epsilon, .. } = self.shape;
        let hidden_states = tower.embed(width, "vision_model.embeddings.patch_embedding".into(), true, true);
        tower.layers(&self.shape, hidden_states, "vision_model.encoder.layers", &LAYER);
        let normed = tower.norm(NormKind::Layer, hidden_states, "vision_model.post_layernorm", epsilon);
        let joined = tower.join_cells(normed, self.merge);
        tower.tap_linear(joined, Part::whole("connector.modality_projection.proj".into(), hidden), false);
        let constants = vec![table("vision_model.embeddings.position_embedding.weight", self.grid.pow(2), width)];
        Tower { constants, ..tower.finish(hidden_states, PatchOrder::merging(self.merge)) }
    }
}
