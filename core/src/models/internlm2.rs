//! InternLM2 and 2.5: Llama under other names, with queries, keys and values interleaved in one matrix.

use super::config::Config;
use super::dense_mlp::DenseMlp;
use super::layer::AttentionConfig;
use super::names::{Names, Qkv};
use crate::Result;
use crate::checkpoint::Fields;

const NAMES: Names = Names {
    embedding: "model.tok_embeddings",
    head: "output",
    attention_norm: "attention_norm",
    qkv: Qkv::Interleaved("attention.wqkv"),
    output: "attention.wo",
    mlp_norm: "ffn_norm",
    mlp: ["feed_forward.w1", "feed_forward.w3", "feed_forward.w2"],
    ..Names::STANDARD
};

pub fn parse(fields: &Fields) -> Result<Config> {
    let bias = fields.optional("bias")? != Some(false);
    let attention =
        AttentionConfig { qkv_bias: bias, output_bias: bias, ..AttentionConfig::parse(fields, 2048, None)? };
    Ok(Config { names: NAMES, ..Config::uniform(fields, attention, DenseMlp::parse(fields)?)? })
}
