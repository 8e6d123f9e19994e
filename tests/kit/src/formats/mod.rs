//! One model, written as each quantization tool writes it. The packing follows the tools' definitions, and shares no
//! code with the loader.

mod layer;
mod tools;

use std::collections::BTreeMap;

use halfbyte_core::random::Random;
use serde_json::Value;

pub use self::layer::{Layer, Scheme};
pub use self::tools::{TOOLS, Tool};
use crate::tensors::read_tensors;
use crate::{Altered, Expected, INT8_TOLERANCE, Tensor, Tensors, checkpoint, halfbyte};

const DENSE: &str = "qwen2-f16";
/// The module that is the dense model's embedding, and its head.
pub const TABLE: &str = "model.embed_tokens";

/// The dense checkpoint with its layers rounded.
pub struct Rounded {
    /// The quantized modules, by name.
    pub layers: BTreeMap<String, Layer>,
    /// How most of them are quantized.
    pub scheme: Scheme,
    others: Tensors,
}

impl Rounded {
    /// Rounds every projection to `scheme`.
    pub fn new(scheme: Scheme, random: &mut Random) -> Self {
        let others = read_tensors(&checkpoint(DENSE).join("model.safetensors"));
        let projections =
            Vec::from_iter(others.keys().filter_map(|name| Some(name.strip_suffix("_proj.weight")?.to_owned())));
        let mut model = Self { layers: BTreeMap::new(), scheme, others };
        let order = random.bits();
        for name in projections {
            model.round(&format!("{name}_proj"), scheme, order);
        }
        model
    }

    /// Rounds one module, or rounds it again. `order` seeds any act-order.
    pub fn round(&mut self, module: &str, scheme: Scheme, order: u64) {
        let weights = self.others.remove(&format!("{module}.weight")).unwrap_or_else(|| self.layers[module].dense());
        self.layers.insert(module.into(), Layer::round(&weights, scheme, order));
    }

    /// A folder with each layer's tensors as `pack` gives them, and no quantization settings.
    pub fn packed(&self, pack: impl Fn(&Layer) -> Vec<(&'static str, Tensor)>) -> Altered {
        Altered::of(DENSE).tensors(|tensors| {
            *tensors = self.others.clone();
            for (module, layer) in &self.layers {
                tensors.extend(pack(layer).into_iter().map(|(suffix, tensor)| (format!("{module}.{suffix}"), tensor)));
            }
        })
    }

    /// The folder that `tool` writes.
    pub fn written_by(&self, tool: &Tool) -> Altered {
        let mut folder = self.packed(tool.pack);
        for (file, pointer) in tool.places {
            folder = folder.json(file, |all| *at(all, pointer) = (tool.settings)(self.scheme));
        }
        folder
    }

    /// What the same weights give in f32, which is checked against upstream elsewhere.
    pub fn expected(&self) -> Expected {
        let dense = self.packed(|layer| vec![("weight", layer.dense())]);
        Expected::computed_by(halfbyte("eval", &dense.path).args(["--backend=reference"]), vec![5, 300, 41, 77, 482, 9])
    }
}

/// The value of a field, which is made if need be, or all of a file for an empty `field`.
pub fn at<'a>(all: &'a mut Value, field: &str) -> &'a mut Value {
    if field.is_empty() { all } else { &mut all[field] }
}

/// Checks the layouts that give a backend other weights than the tiny checkpoints do: a quantized table that is the head
/// too, a short last group, and act-order beside a neighbour without.
pub fn unusual_weights_run_on(backend: &str) {
    let gptq = Tool::named("AutoGPTQ");
    let scheme = Scheme { bits: 4, group: 96, is_symmetric: false, has_act_order: false };
    let mut model = Rounded::new(scheme, &mut Random::new(1));
    model.round(TABLE, Scheme { group: 64, ..scheme }, 0);
    model.round("model.layers.0.self_attn.k_proj", Scheme { has_act_order: true, ..scheme }, 1);
    let folder = model.written_by(gptq);
    let error = model.expected().worst_error(&folder.path, &["--backend", backend]);
    assert!(error <= INT8_TOLERANCE, "{backend}: {error}");
}
