//! The decoder that Llama, Mistral, Qwen2 and Qwen3 share: pre-norm attention with rope, then a SwiGLU MLP.

use super::Blueprint;
use crate::checkpoint::Config;
use crate::graph::{Attention, CacheShape, Linear, Norm, Op, Rope, Rows, Select, ValueId};
use crate::weights::Role;

pub fn build(config: &Config, context: usize) -> Blueprint {
    let &Config { vocabulary, hidden, .. } = config;
    let mut decoder = Decoder::new(config, context);
    let table_role = if config.tied { Role::Head } else { Role::Table };
    let table = decoder.model.weight(table_role, hidden, &[("model.embed_tokens".into(), vocabulary)], "weight");
    decoder.push(Op::Embed { table, output: decoder.stream });
    (0..config.layers).for_each(|layer| decoder.layer(layer, layer + 1 == config.layers));

    let norm = decoder.rms("model.norm".into(), hidden);
    let own_head = [("lm_head".into(), vocabulary)];
    let head = if config.tied { table } else { decoder.model.weight(Role::Head, hidden, &own_head, "weight") };
    decoder.push(Op::Select(Select { input: decoder.stream, norm, head }));
    decoder.model
}

pub fn build_layer(config: &Config, context: usize, layer: usize) -> Blueprint {
    let mut decoder = Decoder::new(config, context);
    decoder.push(Op::Feed { port: 0, output: decoder.stream });
    decoder.layer(layer, false);
    decoder.model
}

/// A model in the making, and the values that its layers share.
struct Decoder<'a> {
    config: &'a Config,
    model: Blueprint,
    stream: ValueId,
    qkv: ValueId,
    queries: ValueId,
    mixed: ValueId,
    inner: ValueId,
}

impl<'a> Decoder<'a> {
    fn new(config: &'a Config, context: usize) -> Self {
        let (query_width, kv_width) = (config.heads * config.head_dim, config.kv_heads * config.head_dim);
        let mut model = Blueprint::default();
        model.graph.rotary = config.rope.rotary(config.head_dim, context);
        let [stream, qkv, queries, mixed, inner] =
            [config.hidden, query_width + 2 * kv_width, query_width, query_width, config.intermediate]
                .map(|width| model.graph.value(Rows::Tokens, width));
        Self { config, model, stream, qkv, queries, mixed, inner }
    }

    fn push(&mut self, op: Op) {
        self.model.graph.ops.push(op);
    }

    fn rms(&mut self, module: String, width: usize) -> Norm {
        Norm { gains: self.model.weight(Role::Vector, 1, &[(module, width)], "weight"), epsilon: self.config.epsilon }
    }

    /// After the `last` attention no row feeds another, so only those that choose a token go on.
    fn layer(&mut self, layer: usize, last: bool) {
        let Self { config, mut stream, qkv, queries, mut mixed, mut inner, .. } = *self;
        let &Config { hidden, intermediate, heads, kv_heads, head_dim, .. } = config;
        let (query_width, kv_width) = (heads * head_dim, kv_heads * head_dim);
        let name = |module: &str| format!("model.layers.{layer}.{module}");

        let norm = Some(self.rms(name("input_layernorm"), hidden));
        let modules = [("q", query_width), ("k", kv_width), ("v", kv_width)]
            .map(|(letter, width)| (name(&format!("self_attn.{letter}_proj")), width));
        let (weight, bias) = self.model.linear(Role::Projection, hidden, &modules, config.qkv_bias);
        self.push(Op::Linear(Linear { input: stream, norm, weight, bias, residual: false, output: qkv }));

        let cache = self.model.graph.cache(CacheShape { kv_heads, head_dim });
        let [query_norm, key_norm] = ["self_attn.q_norm", "self_attn.k_norm"]
            .map(|module| config.qk_norm.then(|| self.rms(name(module), head_dim)));
        self.push(Op::Rope(Rope { qkv, query_norm, key_norm, cache, queries }));

        // `Gather` reads the last layer's result, which keeps a backend from storing it as it does the others'.
        if last {
            mixed = self.model.graph.value(Rows::Tokens, query_width);
        }
        let kv_head_of = (0..heads).map(|head| head / (heads / kv_heads)).collect();
        self.push(Op::Attention(Attention { queries, cache, kv_head_of, output: mixed }));

        if last {
            let picked = [hidden, query_width, intermediate].map(|width| self.model.graph.value(Rows::Picks, width));
            self.push(Op::Gather { input: stream, output: picked[0] });
            self.push(Op::Gather { input: mixed, output: picked[1] });
            [stream, mixed, inner] = picked;
        }

        let modules = [(name("self_attn.o_proj"), hidden)];
        let (weight, bias) = self.model.linear(Role::Projection, query_width, &modules, config.output_bias);
        self.push(Op::Linear(Linear { input: mixed, norm: None, weight, bias, residual: true, output: stream }));

        let norm = Some(self.rms(name("post_attention_layernorm"), hidden));
        let modules = ["mlp.gate_proj", "mlp.up_proj"].map(|module| (name(module), intermediate));
        let (weight, bias) = self.model.linear(Role::Gated, hidden, &modules, config.mlp_bias);
        self.push(Op::Linear(Linear { input: stream, norm, weight, bias, residual: false, output: inner }));

        let modules = [(name("mlp.down_proj"), hidden)];
        let (weight, bias) = self.model.linear(Role::Projection, intermediate, &modules, config.mlp_bias);
        self.push(Op::Linear(Linear { input: inner, norm: None, weight, bias, residual: true, output: stream }));
        self.stream = stream;
    }
}
