//! Tests of draft models and MTP heads, which every backend passes.

use std::cell::RefCell;
use std::rc::Rc;

use halfbyte::internal::{Compiled, Workload, compile};
use halfbyte::{Backend, Drafter};
use halfbyte_core::backend::{Executor, ProgramId, Ticket};
use halfbyte_core::conformance::row_error;
use halfbyte_core::engine::{DraftCosts, DraftStats, Request};
use halfbyte_core::step::{Output, Step};
use halfbyte_core::{Pending, Result, TokenId};

use crate::any_backend::{events_of, tokens_of};
use crate::checkpoints::{F32_TOLERANCE, checkpoint, open, options_for};
use crate::expected::Expected;
use crate::tensors::read_tensors;

/// The tiny models are all of a size, so no drafter would pay at its real costs.
const FREE: DraftCosts = DraftCosts { draft_step: 0.0, draft_row: 0.0, verified_row: 0.0, prefill_row: 0.0 };

/// A checkpoint whose drafter is taken to cost nothing, so that it drafts all that it can.
pub fn eager_to_draft(name: &str, drafter: Drafter, backend: Backend, ranks: usize) -> Compiled {
    let mut options = options_for(backend, ranks);
    options.drafter = Some(drafter);
    let mut model = compile(&open(name), &options, Workload::default()).unwrap();
    model.drafter.as_mut().unwrap().costs = FREE;
    model
}

/// Asserts that the first chat gets upstream's answer, and that it gets there with drafts. Returns how those fared.
pub fn assert_upstreams_answer(name: &str, drafter: Drafter, backend: Backend, ranks: usize) -> DraftStats {
    let place = format!("{name} with {drafter:?} on {ranks} ranks of {backend:?}");
    let (mut engine, _) = eager_to_draft(name, drafter, backend, ranks).into_engine();
    let chat = Expected::of(name).chats.remove(0);
    let request = Request { prompt: chat.prompt_ids, max_tokens: chat.output_ids.len(), ..Request::default() };
    assert_eq!(tokens_of(events_of(&mut engine, request)), chat.output_ids, "{place}");
    let stats = engine.stats();
    assert!(stats.drafter.drafted > 0 && stats.held_pages + stats.held_slots == 0, "{place}: {stats:?}");
    stats.drafter
}

/// With attention alone, and with recurrent state in both.
pub fn a_model_accepts_all_that_its_twin_drafts(backend: Backend) {
    for (name, twin) in [("qwen2-f16", "qwen2-w4a16"), ("qwen3_5-awq", "qwen3_5-awq")] {
        let stats = assert_upstreams_answer(name, Drafter::Model(checkpoint(twin)), backend, 1);
        assert_eq!(stats.accepted, stats.drafted, "{name}");
    }
}

/// The checkpoint's head is untrained, so the model's state must be rewound at nearly every step.
pub fn an_mtp_heads_rejected_drafts_change_no_answer(backend: Backend) {
    let stats = assert_upstreams_answer("qwen3_5-awq", Drafter::Mtp, backend, 1);
    assert!(stats.drafted > stats.accepted + 10, "{stats:?}");
}

/// Passes steps on, and notes the logits of each row that a drafter samples.
struct Eavesdropper {
    backend: Box<dyn Executor>,
    drafter: ProgramId,
    logits: Rc<RefCell<Vec<Vec<f32>>>>,
}

impl Executor for Eavesdropper {
    fn submit(&mut self, program: ProgramId, step: &Step) -> Result<Ticket> {
        let mut step = step.clone();
        step.output_rows.iter_mut().for_each(|row| row.wants_logits = program == self.drafter);
        self.backend.submit(program, &step)
    }

    fn read(&mut self, ticket: Ticket) -> Pending<'_, Output> {
        Box::pin(async move {
            let output = self.backend.read(ticket).await?;
            self.logits.borrow_mut().extend(output.row_outputs.iter().filter_map(|row| row.logits.clone()));
            Ok(output)
        })
    }
}

/// On one rank, with float activations.
pub fn an_mtp_head_gives_the_logits_of_an_independent_computation(backend: Backend) {
    let error = worst_mtp_error(backend, 1);
    assert!(error <= F32_TOLERANCE, "{error}");
}

/// The worst error in the logits of an MTP head's first draft, beside those of `xtask/python/mtp_logits.py`.
pub fn worst_mtp_error(backend: Backend, ranks: usize) -> f64 {
    const PROMPT: usize = 7;
    let ids = Vec::from_iter(Expected::of("qwen3_5-awq").ids.into_iter().map(TokenId));
    let expected = &read_tensors(&checkpoint("expected/qwen3_5-awq-mtp.safetensors"))["logits"];
    let mut model = eager_to_draft("qwen3_5-awq", Drafter::Mtp, backend, ranks);
    let logits = Rc::default();
    let drafter = model.drafter.as_ref().unwrap().program;
    model.backend = Box::new(Eavesdropper { backend: model.backend, drafter, logits: Rc::clone(&logits) });
    // With more steps in flight, the model would decode a few tokens before the head's first draft.
    model.program.limits.steps_in_flight = 1;
    let request = Request {
        prompt: ids[..PROMPT].into(),
        allowed: Some([ids[PROMPT]].into_iter().collect()),
        max_tokens: expected.shape[0] + 2,
        ..Request::default()
    };
    events_of(&mut model.into_engine().0, request);
    let logits = logits.take();
    assert_eq!(logits.len(), expected.shape[0]);
    let numbers = expected.floats();
    let rows = logits.iter().zip(numbers.chunks(expected.shape[1]));
    rows.map(|(ours, theirs)| row_error(ours, theirs)).fold(0.0, f64::max)
}
