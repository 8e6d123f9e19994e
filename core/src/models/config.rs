//! `config.json`, in its many spellings, as one typed value. Defaults are those of transformers' config classes.

use super::dense_mlp::DenseMlp;
use super::experts::Storage;
use super::layer::{AttentionConfig, Layer, Mixer, Mlp};
use super::names::Names;
use super::sizes::{MAX_LAYERS, MAX_VOCABULARY, MAX_WIDTH};
use super::vit::Vision;
use crate::Result;
use crate::checkpoint::{EmbeddingConfig, Fields};
use crate::weights::Float;

/// The shape of a decoder-only transformer, and of the vision tower before it if there is one.
#[derive(Clone, Debug)]
pub struct Config {
    /// The class name that transformers gives it.
    pub architecture: &'static str,
    /// What its tensors are called.
    pub names: Names,
    /// Rows of the embedding table and of the head.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The decoder layers, in order. At least one has attention.
    pub layers: Vec<Layer>,
    /// The epsilon of every norm.
    pub epsilon: f32,
    /// Added to every norm's saved gains. Some families save them less one.
    pub norm_offset: f32,
    /// Whether each block's result is normalised too, before it joins the residual stream.
    pub has_post_norms: bool,
    /// Multiplies the embedding's rows.
    pub embedding_scale: f32,
    /// Multiplies the logits.
    pub logit_scale: f32,
    /// The layers of a multi-token prediction head that the folder is said to have.
    pub mtp_layers: usize,
    /// Whether the head is the embedding table.
    pub tied: bool,
    /// The type that the dense weights are said to have.
    pub float: Float,
    /// The chat format of a family that keeps it in code.
    pub chat: Option<ChatMl>,
    /// How it sees images.
    pub vision: Option<Vision>,
    /// The pooling that the folder names, or why that cannot run.
    pub embedding: Result<Option<EmbeddingConfig>>,
    /// False for an embedding model that was not saved as a whole language model.
    pub has_head: bool,
}

/// A dialect of ChatML.
#[derive(Clone, Copy, Debug)]
pub struct ChatMl {
    /// Goes between one turn's end and the next one's start.
    pub separator: &'static str,
    /// The system message of a chat that has none.
    pub system: &'static str,
    /// Whether it holds even where the folder has a template.
    pub overrules_folder: bool,
}

impl Config {
    /// Reads the fields that every family shares, as Llama spells them, for a model whose layers are all alike.
    pub(super) fn uniform(fields: &Fields, attention: AttentionConfig, mlp: DenseMlp) -> Result<Self> {
        Self::repeating(fields, Layer { mixer: Mixer::Attention(attention), mlp: Mlp::Dense(mlp) })
    }

    /// The same, with any kind of layer.
    pub(super) fn repeating(fields: &Fields, layer: Layer) -> Result<Self> {
        Ok(Self {
            architecture: "",
            names: Names::STANDARD,
            vocabulary: fields.size("vocab_size", MAX_VOCABULARY)?,
            hidden: fields.size("hidden_size", MAX_WIDTH)?,
            layers: vec![layer; fields.size("num_hidden_layers", MAX_LAYERS)?],
            epsilon: fields.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            norm_offset: 0.0,
            has_post_norms: false,
            embedding_scale: 1.0,
            logit_scale: 1.0,
            mtp_layers: 0,
            tied: fields.flag("tie_word_embeddings")?,
            float: match fields.word("dtype")?.or(fields.word("torch_dtype")?).as_deref() {
                Some("float32") => Float::F32,
                Some("bfloat16") => Float::Bf16,
                _ => Float::F16,
            },
            chat: None,
            vision: None,
            embedding: Ok(None),
            has_head: true,
        })
    }

    /// Each attention layer's settings.
    pub fn attentions(&self) -> impl Iterator<Item = &AttentionConfig> {
        self.layers.iter().filter_map(Layer::attention)
    }

    /// The same, to change.
    pub fn attentions_mut(&mut self) -> impl Iterator<Item = &mut AttentionConfig> {
        self.layers
            .iter_mut()
            .filter_map(|layer| if let Mixer::Attention(attention) = &mut layer.mixer { Some(attention) } else { None })
    }

    /// The same model with each expert saved as modules of its own, which is the only way to save them quantized.
    pub fn with_experts_apart(mut self) -> Self {
        for layer in &mut self.layers {
            if let Mlp::Experts(experts) = &mut layer.mlp {
                experts.storage = Storage::Apart;
            }
        }
        self
    }

    /// The context that the model was made for.
    pub fn own_context(&self) -> usize {
        self.attentions().map(|attention| attention.rope.own_context()).min().unwrap_or(usize::MAX)
    }

    /// The longest context that every layer's rope is defined for.
    pub fn longest_context(&self) -> usize {
        self.attentions().map(|attention| attention.rope.longest_context()).min().unwrap_or(usize::MAX)
    }

    /// The shortest sliding window, if any layer has one.
    pub fn sliding_window(&self) -> Option<usize> {
        self.attentions().filter_map(|attention| attention.mask.window()).min()
    }
}
