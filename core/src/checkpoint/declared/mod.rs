//! The quantization that a folder's settings declare, wherever and however its maker's tool wrote it.

mod auto_round;
mod awq;
mod compressed;
mod gptq;
mod scheme;
mod settings;

use self::scheme::Rule;
pub(super) use self::scheme::{Modules, Scheme};
use self::settings::Settings;
use super::fields::Fields;
use super::packed::Layout;
use super::{Documents, Method};
use crate::Result;

const SUPPORTED: &str =
    "4-bit AWQ, int4 and int8 in GPTQ, auto-round and weight-only compressed-tensors, and dense f16, bf16 and f32";

/// What the settings say of quantization. What halfbyte cannot run is refused, and what they omit or contradict each
/// other on is left to the tensors.
#[derive(Clone, Debug, Default)]
pub struct QuantizationConfig {
    pub(super) layout: Option<Layout>,
    /// Whether GPTQ's zero points are stored less one, as its first format has them.
    pub(super) has_zeros_less_one: Option<bool>,
    /// Whether that one was subtracted from whole words, so that a zero point of 0 borrows from its neighbour.
    pub(super) has_borrowing_zeros: bool,
    /// The scheme of a linear module that no rule names.
    pub(super) usual: Scheme,
    /// The first rule that names a module decides.
    rules: Vec<Rule>,
    /// Where the settings contradict each other.
    pub(super) conflicts: Vec<String>,
}

impl QuantizationConfig {
    pub(crate) fn find(config: &Fields, documents: &Documents) -> Result<Option<Self>> {
        let Some(mut settings) = Settings::find(config, documents)? else { return Ok(None) };
        let label = settings.first_word(&["quant_method", "method"])?;
        // Before `quant_method`, each tool was known by the options that only it had.
        let implied = || {
            let telltales: [(&str, &[&str]); 3] = [
                ("gptq", &["desc_act", "damp_percent", "checkpoint_format"]),
                ("awq", &["zero_point", "q_group_size", "w_bit"]),
                ("compressed-tensors", &["config_groups"]),
            ];
            telltales.into_iter().find(|(_, names)| settings.first(names).is_some()).map(|(label, _)| label.into())
        };
        let declared = match label.or_else(implied).map(|label| label.replace('_', "-")).as_deref() {
            Some("awq" | "awq-marlin") => awq::parse(&mut settings)?,
            Some("gptq" | "gptq-marlin") => gptq::parse(&mut settings)?,
            Some("auto-round" | "intel/auto-round") => auto_round::parse(&mut settings)?,
            Some("compressed-tensors" | "sparseml") => return compressed::parse(settings.main()),
            Some(_) => return Err(settings.unsupported(&["quant_method", "method"], SUPPORTED)),
            None if config.mentions("quantization") => {
                return Err(config.unsupported("MLX's `quantization`", SUPPORTED));
            }
            None => Self { usual: Scheme::parse(&mut settings)?, ..Self::default() },
        };
        // These change the activations as the model runs, so its weights alone would give other answers.
        for name in ["rotation", "rotation_config", "spinquant_config", "hadamard_config", "activation", "adapter"] {
            if let Some((fields, _)) = settings.first(&[name]) {
                fields.expect_unused(name, SUPPORTED)?;
            }
        }
        Ok(Some(Self { conflicts: settings.conflicts, ..declared }))
    }

    /// The format, if the settings name one.
    pub fn method(&self) -> Option<Method> {
        self.layout.map(Layout::method)
    }

    /// The inputs in a group of most layers, if the settings give a size.
    pub fn group(&self) -> Option<usize> {
        self.usual.group.filter(|&group| group != Scheme::WHOLE_ROW)
    }

    /// The scheme of a module, or `None` if it is said to stay dense.
    pub(super) fn scheme_of(&self, module: &str, is_table: bool) -> Option<Scheme> {
        let rule = self.rules.iter().find(|rule| rule.modules.include(module, is_table));
        rule.map_or(Some(self.usual), |rule| rule.scheme)
    }

    /// Leaves dense the modules whose names contain any of `parts`.
    fn leave_dense(&mut self, parts: Vec<String>) {
        self.rules.extend(parts.into_iter().map(|part| Rule { modules: Modules::Containing(part), scheme: None }));
    }
}
