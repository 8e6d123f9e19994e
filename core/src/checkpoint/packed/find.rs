//! Tells a module's layout from the names and shapes of its tensors.

use safetensors::Dtype;

use super::layer::Packed;
use super::layout::Layout;
use super::module::Module;
use super::{awq, awq_gemv, compressed, gptq};
use crate::Result;
use crate::checkpoint::Source;

/// Checks a module's tensors, or gives `None` if it is not quantized. Three layouts share the name `qweight`, and
/// `likely` decides among them where the shapes do not.
pub async fn find_packed(module: &Module<'_>, likely: Layout, source: &dyn Source) -> Result<Option<Packed>> {
    let weight = module.get("weight").ok();
    let has_only = |suffix| weight.is_none() && module.has(suffix);
    if module.has("qweight") || has_only("scales") {
        with_qweight(module, likely, source).await.map(Some)
    } else if module.has("weight_packed") || has_only("weight_shape") {
        compressed::find(module, Layout::PackQuantized, source).await.map(Some)
    } else if weight.is_some_and(|weight| weight.dtype == Dtype::I8) {
        compressed::find(module, Layout::IntQuantized, source).await.map(Some)
    } else {
        Ok(None)
    }
}

async fn with_qweight(module: &Module<'_>, likely: Layout, source: &dyn Source) -> Result<Packed> {
    let levels = module.get("qweight")?;
    let scales = module.get("scales")?;
    let fits = |layout: &Layout| match layout {
        Layout::AwqGemm => awq::fits(module, &levels, &scales),
        Layout::AwqGemv => awq_gemv::fits(module, &levels, &scales),
        Layout::Gptq => gptq::fits(module, &levels, &scales),
        Layout::PackQuantized | Layout::IntQuantized => false,
    };
    match [likely, Layout::AwqGemm, Layout::Gptq, Layout::AwqGemv].into_iter().find(fits).unwrap_or(likely) {
        Layout::AwqGemv => awq_gemv::find(module, levels, scales, source).await,
        Layout::Gptq => gptq::find(module, levels, scales),
        _ => awq::find(module, levels, scales),
    }
}
