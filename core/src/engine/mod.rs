//! Continuous batching over a backend. The engine does no I/O: whoever owns it calls [`Engine::step`] in a loop.

mod draft;
mod logprobs;
mod pages;
mod request;
mod scheduler;
mod sequence;
mod vision;

pub use logprobs::Logprobs;
pub use request::{Event, FinishReason, Prompt, Request, RequestId};
pub use scheduler::EngineStats;
pub use vision::VisionEncoder;

use crate::backend::{Executor, Profile, Program, ProgramId};
use crate::load::Summary;
use crate::sampling::TokenMask;
use crate::{Error, Result};
use scheduler::Scheduler;

/// A compiled model and the requests that share it.
pub struct Engine {
    backend: Box<dyn Executor>,
    program: ProgramId,
    vision_encoder: Option<VisionEncoder>,
    scheduler: Scheduler,
    idle: bool,
}

impl Engine {
    /// Serves the model that `summary` describes, with a program that `backend` compiled.
    pub fn new(
        backend: Box<dyn Executor>,
        program: &Program,
        vision_encoder: Option<VisionEncoder>,
        summary: &Summary,
    ) -> Self {
        let scheduler = Scheduler::new(program.limits, summary.context, summary.vocabulary, summary.speculation_budget);
        Self { backend, program: program.id, vision_encoder, scheduler, idle: true }
    }

    /// Queues a request, or refuses one that could never run.
    pub fn add(&mut self, id: RequestId, request: Request) -> Result<()> {
        if self.vision_encoder.is_none() && !request.tiles.is_empty() {
            return Err(Error::Request("the model takes only text; leave out the images".into()));
        }
        self.scheduler.add(id, request)
    }

    /// Drops a request and frees its pages. An id that has already ended is ignored.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(id);
    }

    /// Gives a guided request the tokens that may come next.
    pub fn guide(&mut self, id: RequestId, allowed: TokenMask) {
        self.scheduler.guide(id, allowed);
    }

    /// What the engine is doing.
    pub fn stats(&self) -> EngineStats {
        EngineStats {
            encoded_tiles: self.vision_encoder.as_ref().map_or(0, |vision_encoder| vision_encoder.encoded),
            ..self.scheduler.stats()
        }
    }

    /// See [`Executor::profile`].
    pub fn profile(&mut self, on: bool) -> Profile {
        self.backend.profile(on)
    }

    /// Whether the last step found nothing to do. That lasts until a request is added, guided or cancelled.
    pub fn is_idle(&self) -> bool {
        self.idle
    }

    /// Schedules, runs and accounts for one step. An error is the backend's, and ends the engine.
    pub async fn step(&mut self) -> Result<Vec<(RequestId, Event)>> {
        let (mut step, image_slices) = self.scheduler.schedule();
        self.idle = step.tokens.is_empty();
        if self.idle {
            return Ok(Vec::new());
        }
        if let Some(vision_encoder) = &mut self.vision_encoder {
            for image_slice in image_slices {
                step.feeds.push(vision_encoder.feed(&mut *self.backend, image_slice).await?);
            }
        }
        let ticket = self.backend.submit(self.program, &step)?;
        let output = self.backend.read(ticket).await?;
        Ok(self.scheduler.advance(output.row_outputs))
    }
}

#[cfg(test)]
mod tests;
