//! What format 1 hashed of a conversion's settings: `Debug` text, with a flat `Config` for a model whose layers were all
//! alike. `tests/release` fails if a change to any type that is printed here strands such a conversion.

use std::fmt;

use halfbyte_core::models::{Config, DenseMlp};
use serde_json::Value;

use crate::job::Job;
use crate::settings::Scheme;

/// `settings` is the model's `config.json`.
pub fn text(job: &Job, scheme: &Scheme, settings: &Value) -> String {
    let config @ Config { architecture, names, vocabulary, hidden, epsilon, float, chat, vision, .. } = job.config();
    let first = &config.layers[0];
    let Some((attention, DenseMlp { intermediate, bias: mlp_bias, .. })) = first.attention().zip(first.dense_mlp())
    else {
        return String::new();
    };
    let flat = fmt::from_fn(|out| {
        out.debug_struct("Config")
            .field("architecture", architecture)
            .field("names", names)
            .field("vocabulary", vocabulary)
            .field("hidden", hidden)
            .field("intermediate", intermediate)
            .field("layers", &config.layers.len())
            .field("heads", &attention.heads)
            .field("kv_heads", &attention.kv_heads)
            .field("head_dim", &attention.head_dim)
            .field("epsilon", epsilon)
            .field("tied", &job.folder.checkpoint.config.tied)
            .field("qkv_bias", &attention.qkv_bias)
            .field("output_bias", &attention.output_bias)
            .field("mlp_bias", mlp_bias)
            .field("qk_norm", &attention.qk_norm)
            .field("rope", &attention.rope)
            .field("sliding_window", &config.sliding_window())
            .field("float", float)
            .field("chat", chat)
            .field("vision", &vision.as_ref().map(|_| fmt::from_fn(|out| out.write_str(&tower(settings, *hidden)))))
            .finish()
    });
    format!("0.1.0 {scheme:?} {} {flat:?}", job.settings.seed)
}

/// Qwen-VL's or InternVL2's tower as it was printed then. It is read from `config.json`, so today's towers are free to change.
fn tower(settings: &Value, hidden: usize) -> String {
    let whole = |value: &Value| value.as_f64().map(|number| number as i64);
    let size = |value: &Value| whole(value).unwrap_or(1);
    let shape = |tower: &Value, [layers, width, inner, heads, side]: [i64; 5]| {
        let patch = size(&tower["patch_size"]).max(1);
        let epsilon = tower["layer_norm_eps"].as_f64().unwrap_or(1e-6) as f32;
        format!(
            "Shape {{ layers: {layers}, width: {width}, inner: {inner}, heads: {heads}, grid: {}, patch: {patch}, \
             epsilon: {epsilon:?} }}",
            side / patch
        )
    };
    if let tower @ Value::Object(_) = &settings["visual"] {
        let [layers, width, heads, side] = ["layers", "width", "heads", "image_size"].map(|name| size(&tower[name]));
        let inner = (width as f64 * tower["mlp_ratio"].as_f64().unwrap_or(1.0)) as i64;
        return format!("QwenVit {{ shape: {}, hidden: {hidden} }}", shape(tower, [layers, width, inner, heads, side]));
    }

    let tower = &settings["vision_config"];
    let names = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "image_size"];
    let [all_layers, width, inner, heads, stored_side] = names.map(|name| size(&tower[name]));
    let last_state = whole(&settings["select_layer"]).unwrap_or(-1);
    let layers = if last_state < 0 { all_layers + 1 + last_state } else { last_state };
    let side = whole(&settings["force_image_size"]).unwrap_or(stored_side);
    let tiles = |name: &str, usual| {
        if settings["dynamic_image_size"] == true { whole(&settings[name]).unwrap_or(usual) } else { 1 }
    };
    format!(
        "InternVit {{ shape: {}, stored_grid: {}, tiles: {:?}, thumbnail: {}, by_columns: {} }}",
        shape(tower, [layers, width, inner, heads, side]),
        stored_side / size(&tower["patch_size"]).max(1),
        (tiles("min_dynamic_patch", 1), tiles("max_dynamic_patch", 6)),
        settings["use_thumbnail"] == true,
        !settings["ps_version"].as_str().is_some_and(|version| version.eq_ignore_ascii_case("v2")),
    )
}
