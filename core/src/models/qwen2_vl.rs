//! Qwen's vision models since Qwen2-VL: a ViT with rope takes the whole image at about its own size, and the language
//! model places each token by its row and column (M-RoPE).
//!
//! Qwen2.5-VL adds windows, RMS norms and SwiGLU. Qwen3-VL has learned positions in their stead, and deepstack. Qwen3.5
//! has that tower without deepstack.

use super::config::Config;
use super::names::{Names, Qkv};
use super::sizes::{MAX_MERGE, MAX_WIDTH};
use super::vit::{Activation, Builder, LayerNames, NormKind, PatchOrder, Shape, Tower, Vision, Vit, table};
use super::{qwen2, qwen3};
use crate::Result;
use crate::checkpoint::{Fields, RopeConfig};
use crate::graph::{Axis, ValueId};
use crate::image::{Layout, Markup, Placement, Tiling};

const MAX_FRAMES: usize = 8;
/// Cells along a window's side.
const MAX_WINDOW: usize = 16;

const LAYER: LayerNames = LayerNames {
    norms: ["norm1", "norm2"],
    qkv: Qkv::Stacked("attn.qkv"),
    output: "attn.proj",
    mlp: &["mlp.fc1", "mlp.fc2"],
    gains: None,
    qk_norms: None,
};
const MARKUP: Markup = Markup {
    tokens: ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"],
    placement: Placement::AtMark("<|vision_start|><|image_pad|><|vision_end|>"),
    tags_tiles: false,
};

/// Qwen2-VL.
pub fn parse(fields: &Fields) -> Result<Config> {
    let defaults = [("embed_dim", 1280), ("depth", 32), ("patch_size", 14)];
    let tower = tower_fields(fields, defaults)?;
    let inner = tower.size("embed_dim", MAX_WIDTH)? as f64 * tower.positive("mlp_ratio")?.unwrap_or(4.0);
    let shape = Shape::parse(&tower, ["depth", "embed_dim", "num_heads"], inner as usize)?;
    let vit = QwenVit::new(&tower, Shape { activation: Activation::parse_gelu(&tower, "quick_gelu")?, ..shape })?;
    vit.before_qwen2(fields)
}

/// Qwen2.5-VL.
pub fn parse_windowed(fields: &Fields) -> Result<Config> {
    let defaults = [("intermediate_size", 3420), ("depth", 32), ("patch_size", 14), ("window_size", 112)];
    let tower = tower_fields(fields, defaults)?;
    tower.expect_word("hidden_act", &["silu"], "the vision activation")?;
    let vit = QwenVit::new(&tower, Shape { norm: NormKind::Rms, activation: Activation::SwiGlu, ..shape(&tower)? })?;
    let cell = vit.shape.patch * vit.order.merge;
    let window = Some(tower.size("window_size", MAX_WINDOW * cell)? / cell).filter(|&cells| cells > 0);
    let window = window.ok_or_else(|| tower.error(format!("`window_size` must be at least {cell} pixels")))?;
    let full_layers = tower.optional("fullatt_block_indexes")?.unwrap_or(vec![7, 15, 23, 31]);
    let vit = QwenVit {
        order: PatchOrder { window: Some(window), ..vit.order },
        is_windowed: (0..vit.shape.layers).map(|layer| !full_layers.contains(&layer)).collect(),
        mlp: &["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"],
        ..vit
    };
    vit.before_qwen2(fields)
}

/// Qwen3-VL.
pub fn parse_deepstack(fields: &Fields) -> Result<Config> {
    let language = Config { names: Names::NESTED, ..qwen3::parse(&fields.text_config()?)? };
    with_qwen3_tower(fields, language, [24, 20, 20], &[8, 16, 24])
}

/// Puts Qwen3-VL's tower before a language model, given the family's usual sections of M-RoPE and deepstack layers.
pub fn with_qwen3_tower(
    fields: &Fields,
    mut language: Config,
    usual_sections: [usize; 3],
    usual_deepstack: &[usize],
) -> Result<Config> {
    let defaults = [("intermediate_size", 4304), ("depth", 27), ("patch_size", 16), ("num_position_embeddings", 2304)];
    let tower = tower_fields(fields, defaults)?;
    let shape = Shape { activation: Activation::parse_gelu(&tower, "gelu_pytorch_tanh")?, ..shape(&tower)? };
    let positions = tower.size("num_position_embeddings", MAX_WIDTH)?;
    if positions.isqrt().pow(2) != positions {
        return Err(tower.error(format!("`num_position_embeddings` is {positions}; it must be a square")));
    }
    let deepstack: Vec<usize> = tower.optional("deepstack_visual_indexes")?.unwrap_or(usual_deepstack.into());
    let rises = deepstack.iter().chain([&shape.layers]).is_sorted_by(|one, next| one < next);
    if !rises || deepstack.len() >= language.layers.len() {
        return Err(tower.error(format!(
            "{} must name layers of the tower in order, and fewer than the language model has",
            tower.quote("deepstack_visual_indexes")
        )));
    }

    let [_, rows, columns] = RopeConfig::mrope_sections(&fields.text_config()?, usual_sections)?;
    let interleaved = |pair: usize| match pair % 3 {
        1 if pair / 3 < rows => Axis::Row,
        2 if pair / 3 < columns => Axis::Column,
        _ => Axis::Time,
    };
    for attention in language.attentions_mut() {
        attention.axes = (0..attention.rotated / 2).map(interleaved).collect();
    }
    let vit = QwenVit {
        mlp: &["mlp.linear_fc1", "mlp.linear_fc2"],
        merger: ["norm", "linear_fc1", "linear_fc2"],
        positions: Some(positions),
        deepstack,
        ..QwenVit::new(&tower, shape)?
    };
    let tiling = vit.tiling(256 * 256, 4096 * 4096).as_siglip();
    let vision = Vision { deepstack: vit.deepstack.len(), prefix: "model.", ..Vision::new(vit, tiling, MARKUP) };
    Ok(Config { vision: Some(vision), ..language })
}

/// `vision_config`, with the defaults of its generation and those of all.
fn tower_fields<'a, const N: usize>(fields: &Fields<'a>, defaults: [(&'static str, usize); N]) -> Result<Fields<'a>> {
    let common = [("num_heads", 16), ("spatial_merge_size", 2), ("temporal_patch_size", 2)];
    let defaults = defaults.into_iter().chain(common).map(|(name, value)| (name, value.into()));
    Ok(fields.required_child("vision_config")?.with_defaults(defaults))
}

fn shape(tower: &Fields) -> Result<Shape> {
    Shape::parse(tower, ["depth", "hidden_size", "num_heads"], tower.size("intermediate_size", MAX_WIDTH)?)
}

#[derive(Debug)]
struct QwenVit {
    shape: Shape,
    order: PatchOrder,
    frames: usize,
    /// See [`Tower::is_windowed`].
    is_windowed: Vec<bool>,
    /// See [`LayerNames::mlp`].
    mlp: &'static [&'static str],
    /// A merger's norm and its two matmuls.
    merger: [&'static str; 3],
    /// The rows of its table of learned positions. A tower that has one gives its patches a bias too.
    positions: Option<usize>,
    /// The layers whose results go through mergers of their own.
    deepstack: Vec<usize>,
}

impl QwenVit {
    /// Qwen2-VL's tower.
    fn new(tower: &Fields, shape: Shape) -> Result<Self> {
        if !shape.width.is_multiple_of(4 * shape.heads) {
            return Err(tower.error("the vision tower's heads must be a multiple of 4 wide, for its rope"));
        }
        Ok(Self {
            shape: Shape { has_rope: true, ..shape },
            order: PatchOrder::merging(tower.size("spatial_merge_size", MAX_MERGE)?),
            frames: tower.size("temporal_patch_size", MAX_FRAMES)?,
            is_windowed: Vec::new(),
            mlp: LAYER.mlp,
            merger: ["ln_q", "mlp.0", "mlp.2"],
            positions: None,
            deepstack: Vec::new(),
        })
    }

    fn tiling(&self, min_pixels: usize, max_pixels: usize) -> Tiling {
        let cell = self.shape.patch * self.order.merge;
        let tiling = Tiling::new(Layout::AnySize { cell }, self.shape.patch, max_pixels.div_ceil(cell.pow(2)));
        Tiling { frames: self.frames, min_pixels, max_pixels, ..tiling }
    }

    /// Qwen2's M-RoPE gives a run of pairs to each axis.
    fn before_qwen2(self, fields: &Fields) -> Result<Config> {
        let fields = fields.text_config()?;
        let mut language = qwen2::parse(&fields)?;
        let sections = RopeConfig::mrope_sections(&fields, [16, 24, 24])?;
        for attention in language.attentions_mut() {
            let pairs = attention.rotated / 2;
            if sections.into_iter().fold(0, usize::saturating_add) != pairs {
                return Err(fields.error(format!("`mrope_section` {sections:?} must add up to a head's {pairs} pairs")));
            }
            let runs = [Axis::Time, Axis::Row, Axis::Column].into_iter().zip(sections);
            attention.axes = runs.flat_map(|(axis, pairs)| std::iter::repeat_n(axis, pairs)).collect();
        }
        let tiling = self.tiling(56 * 56, 3584 * 3584).as_clip();
        Ok(Config { vision: Some(Vision::new(self, tiling, MARKUP)), ..language })
    }

    /// Taps what the merger `module` makes of cells. Deepstack's mergers normalise whole cells, and the last each patch.
    fn tap_merger(&self, tower: &mut Builder, input: ValueId, module: &str, norms_cells: bool, hidden: usize) {
        let Shape { norm: kind, epsilon, width, .. } = self.shape;
        let merge = self.order.merge;
        let [norm, up, down] = self.merger.map(|part| format!("{module}.{part}"));
        let cells = if norms_cells {
            let joined = tower.join_cells(input, merge);
            tower.norm(kind, joined, &norm, epsilon)
        } else {
            let normed = tower.norm(kind, input, &norm, epsilon);
            tower.join_cells(normed, merge)
        };
        tower.tap_mlp(cells, [(up, merge * merge * width), (down, hidden)]);
    }
}

impl Vit for QwenVit {
    fn root(&self) -> &'static str {
        "visual"
    }

    fn tower(&self, mut tower: Builder, hidden: usize) -> Tower {
        let width = self.shape.width;
        let has_positions = self.positions.is_some();
        let hidden_states = tower.embed(width, "visual.patch_embed.proj".into(), has_positions, has_positions);
        let names = LayerNames { mlp: self.mlp, ..LAYER };
        tower.layers_with(&self.shape, hidden_states, "visual.blocks", &names, |tower, layer| {
            if let Some(index) = self.deepstack.iter().position(|&own| own == layer) {
                self.tap_merger(tower, hidden_states, &format!("visual.deepstack_merger_list.{index}"), true, hidden);
            }
        });
        self.tap_merger(&mut tower, hidden_states, "visual.merger", false, hidden);
        Tower {
            is_windowed: self.is_windowed.clone(),
            constants: Vec::from_iter(self.positions.map(|rows| table("visual.pos_embed.weight", rows, width))),
            interpolates_positions: has_positions,
            ..tower.finish(hidden_states, self.order)
        }
    }
}
