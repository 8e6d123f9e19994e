//! A LoRA adapter's folder, as PEFT saves it. Only its settings and its tensors' headers are read here.

use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::declared::Modules;
use super::{Fields, Source, Tensor, Tensors, read_documents};
use crate::graph::Lora;
use crate::{Error, Result};

const SETTINGS_FILE: &str = "adapter_config.json";
const WEIGHT_FILES: [&str; 2] = ["adapter_model.safetensors", "adapter_model.bin"];
/// The files of an adapter's folder that are read.
pub const ADAPTER_FILES: [&str; 3] = [SETTINGS_FILE, WEIGHT_FILES[0], WEIGHT_FILES[1]];

const SUPPORTED: &str = "plain LoRA and rsLoRA on a layer's projections; merge this adapter into the model instead";
/// Each of these makes an adapter more than `y += s * B (A x)`.
const OTHER_METHODS: [&str; 10] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
];
/// The other initialisations, such as PiSSA, rewrite the base model's weights.
const INITS_THAT_KEEP_THE_BASE: [&str; 3] = ["gaussian", "eva", "orthogonal"];
const USUAL_ALPHA: f64 = 8.0;

/// One module's update.
#[derive(Clone, Debug)]
pub(crate) struct Factors {
    /// `[rank][input]`.
    pub a: Tensor,
    /// `[output][rank]`.
    pub b: Tensor,
    pub scale: f32,
}

impl Factors {
    pub fn rank(&self) -> usize {
        self.a.shape[0]
    }
}

/// Every update of the adapter in `source`, by the name of its module in the base model.
pub(crate) async fn find_factors(source: &dyn Source) -> Result<BTreeMap<String, Factors>> {
    let documents = read_documents(source, &[SETTINGS_FILE]).await?;
    let lacks =
        |file| Error::file(source.name(), format!("has no {file}; give the folder that PEFT saved the adapter in"));
    let settings = Fields::of(&documents, SETTINGS_FILE)?.ok_or_else(|| lacks(SETTINGS_FILE))?;
    let scaling = Scaling::parse(&settings)?;
    refuse_other_methods(&settings)?;
    let tensors = Tensors::first_of(source, &WEIGHT_FILES).await?.ok_or_else(|| lacks(WEIGHT_FILES[0]))?;

    let mut all = BTreeMap::new();
    for tensor in tensors.sorted() {
        let stem = [".lora_A.weight", ".lora_B.weight"].iter().find_map(|suffix| tensor.name.strip_suffix(suffix));
        let stem = stem.ok_or_else(|| tensor.error(format!("is no LoRA factor; halfbyte runs {SUPPORTED}")))?;
        let factor = |letter| {
            let name = format!("{stem}.lora_{letter}.weight");
            tensors.get(&name).cloned().map_err(|_| tensor.error(format!("has no `{name}`; save the adapter again")))
        };
        let module = stem.strip_prefix("base_model.model.").unwrap_or(stem);
        let a = factor('A')?;
        let b = factor('B')?;
        let scale = scaling.of(module, checked_rank(&a, &b)?);
        all.insert(module.to_owned(), Factors { a, b, scale });
    }
    if all.is_empty() {
        return Err(Error::file(source.name(), "holds an adapter with no tensors; save it again"));
    }
    Ok(all)
}

fn refuse_other_methods(settings: &Fields) -> Result<()> {
    if settings.word("peft_type")?.is_some_and(|method| method != "lora") {
        return Err(settings.unsupported(settings.quote("peft_type"), SUPPORTED));
    }
    let is_used = |value: Value| value != false && value.as_array().is_none_or(|list| !list.is_empty());
    for name in OTHER_METHODS {
        if settings.optional(name)?.is_some_and(is_used) {
            return Err(settings.unsupported(format_args!("an adapter with `{name}`"), SUPPORTED));
        }
    }
    match settings.optional("init_lora_weights")? {
        Some(Value::String(init)) if !INITS_THAT_KEEP_THE_BASE.contains(&init.to_lowercase().as_str()) => {
            Err(settings.unsupported(settings.quote("init_lora_weights"), SUPPORTED))
        }
        _ => Ok(()),
    }
}

fn checked_rank(a: &Tensor, b: &Tensor) -> Result<usize> {
    a.float().and(b.float())?;
    match (&a.shape[..], &b.shape[..]) {
        (&[rank, _], &[_, same]) if rank == same && (1..=Lora::MAX_RANK).contains(&rank) => Ok(rank),
        (of_a, of_b) => Err(a.error(format!(
            "has shape {of_a:?} and its B {of_b:?}; they must be matrices of one rank, from 1 to {}",
            Lora::MAX_RANK
        ))),
    }
}

struct Scaling {
    usual_alpha: f64,
    /// The first that names a module decides.
    alphas: Vec<(Modules, f64)>,
    is_rank_stabilized: bool,
}

impl Scaling {
    fn parse(settings: &Fields) -> Result<Self> {
        let mut alphas = Vec::new();
        for (pattern, alpha) in settings.optional::<Map<String, Value>>("alpha_pattern")?.unwrap_or_default() {
            let alpha =
                alpha.as_f64().ok_or_else(|| settings.error(format!("`alpha_pattern` has {alpha}, not a number")))?;
            alphas.push((Modules::matching(settings, &format!(r"(.*\.)?({pattern})$"))?, alpha));
        }
        let usual_alpha = settings.optional("lora_alpha")?.unwrap_or(USUAL_ALPHA);
        Ok(Self { usual_alpha, alphas, is_rank_stabilized: settings.flag("use_rslora")? })
    }

    fn of(&self, module: &str, rank: usize) -> f32 {
        let own = self.alphas.iter().find(|(modules, _)| modules.include(module, false));
        let alpha = own.map_or(self.usual_alpha, |(_, alpha)| *alpha);
        (alpha / if self.is_rank_stabilized { (rank as f64).sqrt() } else { rank as f64 }) as f32
    }
}
