//! The decoder that Llama, Mistral, Qwen2 and Qwen3 share: pre-norm attention with rope, then a SwiGLU MLP.

use super::Blueprint;
use crate::checkpoint::Config;
use crate::graph::{Attention, CacheShape, Linear, Norm, Op, Rope, Rows, Select};
use crate::weights::Role;

pub fn build(config: &Config, context: usize) -> Blueprint {
    let &Config { vocabulary, hidden, intermediate, heads, kv_heads, head_dim, epsilon, .. } = config;
    let (query_width, kv_width) = (heads * head_dim, kv_heads * head_dim);
    let rms = |model: &mut Blueprint, module: String, width| Norm {
        gains: model.weight(Role::Vector, 1, &[(module, width)], "weight"),
        epsilon,
    };

    let mut model = Blueprint::default();
    model.graph.rotary = config.rope.rotary(head_dim, context);
    let [mut stream, qkv, queries, mut mixed, mut inner] =
        [hidden, query_width + 2 * kv_width, query_width, query_width, intermediate]
            .map(|width| model.graph.value(Rows::Tokens, width));

    let table_role = if config.tied { Role::Head } else { Role::Table };
    let table = model.weight(table_role, hidden, &[("model.embed_tokens".into(), vocabulary)], "weight");
    let mut ops = vec![Op::Embed { table, output: stream }];

    for layer in 0..config.layers {
        let name = |module: &str| format!("model.layers.{layer}.{module}");

        let norm = Some(rms(&mut model, name("input_layernorm"), hidden));
        let modules = [("q", query_width), ("k", kv_width), ("v", kv_width)]
            .map(|(letter, width)| (name(&format!("self_attn.{letter}_proj")), width));
        let (weight, bias) = model.linear(Role::Projection, hidden, &modules, config.qkv_bias);
        ops.push(Op::Linear(Linear { input: stream, norm, weight, bias, residual: false, output: qkv }));

        let cache = model.graph.cache(CacheShape { kv_heads, head_dim });
        let [query_norm, key_norm] = ["self_attn.q_norm", "self_attn.k_norm"]
            .map(|module| config.qk_norm.then(|| rms(&mut model, name(module), head_dim)));
        ops.push(Op::Rope(Rope { qkv, query_norm, key_norm, cache, queries }));

        // `Gather` reads the last layer's result, which keeps a backend from storing it as it does the others'.
        let last = layer + 1 == config.layers;
        if last {
            mixed = model.graph.value(Rows::Tokens, query_width);
        }
        let kv_head_of = (0..heads).map(|head| head / (heads / kv_heads)).collect();
        ops.push(Op::Attention(Attention { queries, cache, kv_head_of, output: mixed }));

        // After the last attention no row feeds another, so only those that choose a token go on.
        if last {
            let picked = [hidden, query_width, intermediate].map(|width| model.graph.value(Rows::Picks, width));
            ops.push(Op::Gather { input: stream, output: picked[0] });
            ops.push(Op::Gather { input: mixed, output: picked[1] });
            [stream, mixed, inner] = picked;
        }

        let modules = [(name("self_attn.o_proj"), hidden)];
        let (weight, bias) = model.linear(Role::Projection, query_width, &modules, config.output_bias);
        ops.push(Op::Linear(Linear { input: mixed, norm: None, weight, bias, residual: true, output: stream }));

        let norm = Some(rms(&mut model, name("post_attention_layernorm"), hidden));
        let modules = ["mlp.gate_proj", "mlp.up_proj"].map(|module| (name(module), intermediate));
        let (weight, bias) = model.linear(Role::Gated, hidden, &modules, config.mlp_bias);
        ops.push(Op::Linear(Linear { input: stream, norm, weight, bias, residual: false, output: inner }));

        let modules = [(name("mlp.down_proj"), hidden)];
        let (weight, bias) = model.linear(Role::Projection, intermediate, &modules, config.mlp_bias);
        ops.push(Op::Linear(Linear { input: inner, norm: None, weight, bias, residual: true, output: stream }));
    }

    let norm = rms(&mut model, "model.norm".into(), hidden);
    let own_head = [("lm_head".into(), vocabulary)];
    let head = if config.tied { table } else { model.weight(Role::Head, hidden, &own_head, "weight") };
    ops.push(Op::Select(Select { input: stream, norm, head }));
    model.graph.ops = ops;
    model
}
