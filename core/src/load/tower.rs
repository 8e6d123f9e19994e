//! Loads a vision tower: sets memory aside for the largest image, and lowers the limit on pixels until that fits.

use super::memory::readable_bytes;
use super::{Host, LoadPlan};
use crate::Result;
use crate::backend::{Backend, Limits};
use crate::engine::VisionEncoder;
use crate::image::{Layout, Tiling};
use crate::models::Tower;
use crate::step::PAGE_TOKENS;
use crate::weights::{Role, WeightId};

/// What grows with an image may take one part in this many of the memory that the weights leave.
const MEMORY_PARTS: u64 = 4;
/// A request may ask for an image of this many tokens, even where the folder's `max_pixels` is lower.
const SPARE_TOKENS: usize = 1280;

/// What bounds one image's tokens.
struct Room {
    /// Those that the tower has memory for, and what each takes.
    tokens: usize,
    token_bytes: u64,
    context: usize,
}

impl Room {
    /// Sets the largest tile of a tower that has a token for so many pixels. Returns a notice if its limit comes down.
    fn fit(&self, tiling: &mut Tiling, token_pixels: usize) -> Option<String> {
        let wanted = tiling.max_pixels.div_ceil(token_pixels);
        let usable = if wanted < self.context { wanted } else { self.context.div_ceil(2) };
        tiling.tokens = usable.min(self.tokens);
        if tiling.tokens == wanted {
            return None;
        }
        let reason = if tiling.tokens < usable {
            format!("the vision tower would take {} for larger ones", readable_bytes(self.token_bytes * usable as u64))
        } else {
            format!("an image would fill the context of {} tokens", self.context)
        };
        let wanted_pixels = std::mem::replace(&mut tiling.max_pixels, tiling.tokens * token_pixels);
        Some(format!("images are scaled down to {} pixels, not {wanted_pixels}: {reason}", tiling.max_pixels))
    }
}

impl LoadPlan<'_> {
    /// Rounds a dense vision tower to int8 as it loads.
    pub fn round_tower(&mut self) {
        let is_rounded = self.blueprint.tower.as_mut().map(|tower| self.plan.round_tower(&mut tower.graph));
        if self.config.vision.is_none() || is_rounded == Some(false) {
            self.notices.push("--quantize-vision changes nothing: the model has no dense vision tower".into());
        }
    }

    /// The tower with its tiling, on the rank that has it.
    fn tower(&self) -> Option<(&Tower, &Tiling)> {
        self.blueprint.tower.as_ref().zip(self.config.vision.as_ref().map(|vision| &vision.tiling))
    }

    /// Settles the limit on an image's pixels, and with it the largest tile.
    pub(super) fn limit_pixels(&mut self, backend: &dyn Backend, host: &Host, resident_bytes: u64) -> Result<()> {
        if host.max_pixels.is_some() && self.config.vision.is_none() {
            self.notices.push("--max-pixels changes nothing: the model takes only text".into());
        }
        let Some((tower, &own)) = self.tower() else { return Ok(()) };
        let mut tiling = Tiling { max_pixels: host.max_pixels.unwrap_or(own.max_pixels), ..own };
        if let Layout::AnySize { cell } = tiling.layout {
            let room = self.room(tower, backend, host, resident_bytes)?;
            self.notices.extend(room.fit(&mut tiling, cell.pow(2)));
            if host.max_pixels.is_none() {
                tiling.tokens = tiling.tokens.max(SPARE_TOKENS.min(room.tokens).min(room.context));
            }
        }
        self.config.vision.iter_mut().for_each(|vision| vision.tiling = tiling);
        Ok(())
    }

    fn room(&self, tower: &Tower, backend: &dyn Backend, host: &Host, resident_bytes: u64) -> Result<Room> {
        let free_bytes = backend.device().free_bytes.or(host.free_bytes).unwrap_or(u64::MAX);
        let usual_bytes = if host.max_pixels.is_some() { u64::MAX } else { backend.usual_image_bytes() };
        let bytes = (free_bytes.saturating_sub(resident_bytes) / MEMORY_PARTS).min(usual_bytes);
        let specs = Vec::from_iter(self.plan.specs().copied());
        let of_patch = backend.memory_needs(&tower.graph, &specs, &Limits::alone(1, 1, 1))?.pools[0];
        let patches = usize::try_from(bytes / of_patch.bytes_per_token).unwrap_or(usize::MAX).min(of_patch.max_tokens);
        let cell_patches = tower.order.merge.pow(2);
        Ok(Room {
            tokens: (patches / PAGE_TOKENS * PAGE_TOKENS / cell_patches).max(1),
            token_bytes: of_patch.bytes_per_token * cell_patches as u64,
            context: self.wanted_context(host),
        })
    }

    /// All that the tower takes beside its weights, next to a language model with these limits.
    pub(super) fn tower_bytes(&self, backend: &dyn Backend, language: &Limits) -> Result<u64> {
        let Some((tower, tiling)) = self.tower() else { return Ok(0) };
        let limits = VisionEncoder::limits(tower, tiling, language);
        let needs = backend.memory_needs(&tower.graph, &Vec::from_iter(self.plan.specs().copied()), &limits)?;
        // A tile's features wait in the host's memory, which a card's does not include.
        let ports = self.config.vision.as_ref().map_or(0, |vision| 1 + vision.deepstack);
        let feature_bytes = tiling.tokens as u64 * (ports * self.config.hidden * size_of::<f32>()) as u64;
        let on_host = if backend.device().free_bytes.is_none() { feature_bytes } else { 0 };
        Ok(needs.working_bytes + needs.kv_bytes_per_token() * limits.kv_tokens() as u64 + on_host)
    }

    pub(super) async fn preflight_tower(&self, backend: &mut dyn Backend, language: &Limits) -> Result<()> {
        let Some((tower, tiling)) = self.tower() else { return Ok(()) };
        backend.preflight(&tower.graph, &VisionEncoder::limits(tower, tiling, language)).await
    }

    /// The encoder, if there is a tower. Its kernels are added to `kernels`.
    pub(super) async fn compile_tower(
        &mut self,
        backend: &mut dyn Backend,
        language: &Limits,
        kernels: &mut Vec<String>,
    ) -> Result<Option<VisionEncoder>> {
        let Some((tower, vision)) = self.blueprint.tower.take().zip(self.config.vision.as_ref()) else {
            return Ok(None);
        };
        let program =
            backend.compile(&tower.graph, VisionEncoder::limits(&tower, &vision.tiling, language), None).await?;
        kernels.extend(program.kernels.iter().cloned());
        let mut constants = Vec::new();
        for id in (0..tower.constants.len()).map(WeightId) {
            constants.push(self.constants.read_numbers(id, self.source).await?);
        }
        // Prefill skips the head.
        let size_of = |id: WeightId| {
            let spec = self.plan.spec(id);
            if spec.role == Role::Head { 0 } else { spec.outputs as u64 * spec.inputs as u64 }
        };
        let turn_work = self.blueprint.graph.bytes_per_token(size_of) * language.rows as u64;
        Ok(Some(VisionEncoder::new(program, tower, vision.tiling, vision.tables(constants), turn_work, &size_of)))
    }
}
