//! Lowers an attention block.

use super::{Activation, Decoder, Matrix, RowParallel};
use crate::checkpoint::Part;
use crate::graph::{Attention, Function, Map, Norm, Op, Rope};
use crate::models::layer::AttentionConfig;
use crate::models::names::Heads;

impl Decoder<'_> {
    pub(super) fn attention(&mut self, prefix: &str, attention: &AttentionConfig, is_last: bool) {
        let &AttentionConfig { heads, kv_heads, head_dim, mask, scale, qkv_bias, .. } = attention;
        let names = self.config.names;
        let own_heads = self.shard.heads(attention);
        let own_kv_heads = self.shard.kv_heads(attention);
        let query_width = own_heads.len() * head_dim;
        let input_norm = || format!("{prefix}{}", names.attention_norm);

        let all_heads = Heads::all(heads, kv_heads, head_dim);
        let taken = Heads { taken_queries: own_heads.clone(), taken_kv: own_kv_heads.clone(), ..all_heads };
        let modules = in_head_order(attention, names.qkv.parts(prefix, &taken), own_heads.len() + own_kv_heads.len());
        let qkv = self.project(input_norm(), Activation::Qkv, Matrix { is_biased: qkv_bias, ..Matrix::of(modules) });

        let cache = self.model.graph.cache(mask, own_kv_heads.len(), head_dim);
        let rotary = self.model.graph.rotary(attention.rotary(self.context));
        let [query_norm, key_norm] = ["self_attn.q_norm", "self_attn.k_norm"]
            .map(|module| attention.qk_norm.then(|| self.head_norm(format!("{prefix}{module}"), attention)));
        let queries = self.activation(Activation::Queries, query_width);
        self.push(Op::Rope(Rope { qkv, query_norm, key_norm, rotary, cache, queries }));

        let kv_head_of = own_heads.clone().map(|head| head / (heads / kv_heads) - own_kv_heads.start).collect();
        let output = self.activation(Activation::AttnOut, query_width);
        self.push(Op::Attention(Attention { queries, cache, kv_head_of, mask, scale, output }));

        let attn_out = self.narrow(output, is_last);
        if let Some(modules) = names.qkv.gates(prefix, &taken) {
            let matrix = Matrix { is_biased: qkv_bias, ..Matrix::of(modules) };
            let gates = self.project(input_norm(), Activation::Gates, matrix);
            self.push(Op::Map(Map { input: gates, function: Function::Gate, output: attn_out }));
        }
        let projection = RowParallel {
            input: attn_out,
            module: format!("{prefix}{}", names.output),
            inputs: heads * head_dim,
            own_inputs: own_heads.start * head_dim..own_heads.end * head_dim,
            is_biased: attention.output_bias,
        };
        self.join(projection, format!("{prefix}post_attention_layernorm"));
    }

    fn head_norm(&mut self, module: String, attention: &AttentionConfig) -> Norm {
        let norm = self.rms_norm(module, attention.head_dim);
        let parts = &mut self.model.recipes[norm.gains.0].parts;
        *parts = in_head_order(attention, std::mem::take(parts), 1);
        norm
    }
}

/// Puts the numbers of the first `rotated_heads` of `parts` in [`AttentionConfig::head_order`].
fn in_head_order(attention: &AttentionConfig, parts: Vec<Part>, rotated_heads: usize) -> Vec<Part> {
    if !attention.has_partial_rope() {
        return parts;
    }
    let head_dim = attention.head_dim;
    let heads = parts.iter().flat_map(|part| part.outputs.clone().step_by(head_dim).map(move |first| (part, first)));
    let mut ordered = Vec::new();
    for (index, (part, first)) in heads.enumerate() {
        let runs = if index < rotated_heads { attention.head_order() } else { Vec::from_iter(Some(0..head_dim)) };
        ordered.extend(runs.iter().map(|run| Part { outputs: first + run.start..first + run.end, ..part.clone() }));
    }
    ordered
}
