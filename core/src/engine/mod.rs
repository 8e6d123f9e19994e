//! Continuous batching over a backend. The engine does no I/O: whoever owns it calls [`Engine::step`] in a loop.

mod batch;
mod config;
mod draft;
mod drafter;
mod images;
mod logprobs;
mod memory;
mod pooler;
mod request;
mod sampler;
mod scheduler;
mod sequence;
mod shares;
mod vision;

pub use config::{DrafterConfig, EngineConfig, MtpNorms};
pub use draft::DraftCosts;
pub use drafter::DraftStats;
pub use logprobs::Logprobs;
pub use memory::{SNAPSHOTS_PER_SEQUENCE, max_sequences, page_quota};
pub use pooler::{HostNorm, Pooler};
pub use request::{EMBEDS_ONLY, Event, FinishReason, GroupId, Prompt, Request, RequestId};
pub use scheduler::EngineStats;
pub use vision::VisionEncoder;

use std::collections::VecDeque;

use crate::backend::{Executor, Profile, ProgramId, Ticket};
use crate::sampling::TokenMask;
use crate::screen::HeadCounts;
use crate::{Error, Result};
use batch::Results;
use scheduler::Scheduler;

/// A compiled model and the requests that share it.
pub struct Engine {
    backend: Box<dyn Executor>,
    program: ProgramId,
    draft_program: Option<ProgramId>,
    /// Whether each step's last tap is for an MTP head.
    taps_hidden: bool,
    vision_encoder: Option<VisionEncoder>,
    pooler: Option<Pooler>,
    scheduler: Scheduler,
    /// The steps that are submitted and not read, the oldest first.
    in_flight: VecDeque<Ticket>,
    idle: bool,
    failure: Option<Error>,
}

impl Engine {
    /// Serves a program that `backend` compiled.
    pub fn new(
        backend: Box<dyn Executor>,
        program: ProgramId,
        vision_encoder: Option<VisionEncoder>,
        config: EngineConfig,
    ) -> Self {
        Self {
            backend,
            program,
            draft_program: config.drafter.as_ref().map(|drafter| drafter.program),
            taps_hidden: config.drafter.as_ref().is_some_and(|drafter| drafter.mtp.is_some()),
            vision_encoder,
            pooler: None,
            scheduler: Scheduler::new(config),
            in_flight: VecDeque::new(),
            idle: true,
            failure: None,
        }
    }

    /// With a pooler the program is an embedding model's, and a request may ask to [embed](Request::embeds).
    pub fn with_pooler(self, pooler: Option<Pooler>) -> Self {
        Self { pooler, ..self }
    }

    /// Queues a request, or refuses one that could never run.
    pub fn add(&mut self, id: RequestId, request: Request) -> Result<()> {
        if self.vision_encoder.is_none() && !request.tiles.is_empty() {
            return Err(Error::Request("the model takes only text; leave out the images".into()));
        }
        match &self.pooler {
            None if request.embeds => Err(Error::Request("the model gives no embeddings".into())),
            Some(pooler) if pooler.replaces_head && !request.embeds => Err(Error::Request(EMBEDS_ONLY.into())),
            _ => self.scheduler.add(id, request),
        }
    }

    /// Drops a request and frees its pages, even with steps in flight. An id that has already ended is ignored.
    pub fn cancel(&mut self, id: RequestId) {
        self.scheduler.cancel(id);
    }

    /// Gives a guided request the tokens that may come next.
    pub fn guide(&mut self, id: RequestId, allowed: TokenMask) {
        self.scheduler.guide(id, allowed);
    }

    /// What the engine is doing.
    pub fn stats(&self) -> EngineStats {
        let encoded_tiles = self.vision_encoder.as_ref().map_or(0, |encoder| encoder.encoded);
        EngineStats { encoded_tiles, ..self.scheduler.stats() }
    }

    /// See [`Executor::profile`].
    pub fn profile(&mut self, on: bool) -> Profile {
        self.backend.profile(on)
    }

    /// See [`Executor::take_head_counts`].
    pub fn take_head_counts(&mut self) -> Option<HeadCounts> {
        self.backend.take_head_counts(self.program)
    }

    /// Whether [`Self::step`] last found nothing to do. That lasts until a request is added, guided or cancelled.
    pub fn is_idle(&self) -> bool {
        self.idle
    }

    /// The requests that the last [`Self::step`] took from the queue, for the first time or after a preemption.
    pub fn started(&self) -> &[RequestId] {
        &self.scheduler.started
    }

    /// Submits as many steps as may be in flight, and then reads the oldest, so the device works while the caller deals
    /// with the events. An error is the backend's, and every later call returns it too.
    pub async fn step(&mut self) -> Result<Vec<(RequestId, Event)>> {
        if let Some(error) = &self.failure {
            return Err(error.clone());
        }
        self.submit_and_read().await.inspect_err(|error| self.failure = Some(error.clone()))
    }

    async fn submit_and_read(&mut self) -> Result<Vec<(RequestId, Event)>> {
        self.scheduler.started.clear();
        self.encode_tiles().await?;
        self.draft().await?;
        while let Some(batch) = self.scheduler.schedule() {
            self.in_flight.push_back(self.backend.submit(self.program, &batch.step)?);
        }
        self.idle = self.in_flight.is_empty() && self.scheduler.awaited_tiles().next().is_none();
        let Some(ticket) = self.in_flight.pop_front() else { return Ok(Vec::new()) };
        let mut output = self.backend.read(ticket).await?;
        let hidden = output.taps.pop_if(|_| self.taps_hidden);
        let tapped = output.taps.pop().zip(self.pooler.as_ref());
        Ok(self.scheduler.advance(Results { sampled: output.row_outputs, tapped, hidden }))
    }

    /// Runs a round of the drafter, if there is one and it pays.
    async fn draft(&mut self) -> Result<()> {
        let Some(program) = self.draft_program else { return Ok(()) };
        self.scheduler.start_drafts();
        while let Some(step) = self.scheduler.schedule_drafts() {
            let ticket = self.backend.submit(program, &step)?;
            self.scheduler.advance_drafts(&self.backend.read(ticket).await?);
        }
        Ok(())
    }

    /// Gives the vision tower a turn, which is about as much work as a full step of the language model.
    async fn encode_tiles(&mut self) -> Result<()> {
        let Some(encoder) = &mut self.vision_encoder else { return Ok(()) };
        for tile in Vec::from_iter(self.scheduler.awaited_tiles().cloned()) {
            if let Some(features) = encoder.cached(&tile) {
                self.scheduler.supply(&tile, &features);
            }
        }
        let mut work_left = encoder.turn_work();
        while work_left > 0 {
            let Some(tile) = encoder.next_tile(self.scheduler.awaited_tiles()) else { break };
            if let Some(features) = encoder.advance(&mut *self.backend, &tile, &mut work_left).await? {
                self.scheduler.supply(&tile, &features);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
