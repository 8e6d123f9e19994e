//! Tests of the embedding model on a real backend, which the host's backends and the GPUs' all pass.

use halfbyte::internal::Workload;
use halfbyte::{Backend, EmbedOptions, GenerateOptions, Generation, LoadOptions, Model};
use halfbyte_core::conformance::row_error;

use crate::altered::Altered;
use crate::checkpoints::{EMBEDDER, F32_TOLERANCE, FRANCE, open, options_for};
use crate::expected::Expected;

const ANSWER_TOKENS: usize = 24;

/// [`assert_embeddings`] on one rank.
pub fn embeddings_are_upstreams_in_batches_in_chunks_and_after_a_prefix_hit(backend: Backend) {
    assert_embeddings(&options_for(backend, 1));
}

/// [`assert_generates_while_it_embeds`] on one rank.
pub fn a_whole_language_model_generates_while_it_embeds(backend: Backend) {
    assert_generates_while_it_embeds(&options_for(backend, 1));
}

/// [`assert_embeddings`] and [`assert_generates_while_it_embeds`] on two ranks.
pub fn assert_embeddings_on_two_ranks(backend: Backend) {
    assert_embeddings(&options_for(backend, 2));
    assert_generates_while_it_embeds(&options_for(backend, 2));
}

/// Steps are shorter than the longest text and take only some of the texts. The second round finds that one cached.
pub fn assert_embeddings(options: &LoadOptions) {
    let workload = Workload { rows: Some(50), output_rows: Some(3), ..Workload::default() };
    let model = Model::from_folder(&open(EMBEDDER), options, workload, |_| {}).unwrap();
    assert!(!model.kernels().iter().any(|kernel| kernel.contains("head")), "{:?}", model.kernels());
    for round in 0..2 {
        let error = worst_embedding_error(&model);
        println!("{} on {:?} ranks: {error:.5}", model.backend(), options.tensor_parallel);
        assert!(error <= F32_TOLERANCE, "in round {round}: {error}");
    }
    assert!(model.engine().status().stats.reused_tokens > 0);
}

/// [`EMBEDDER`] as a language model's class saves it.
pub fn whole_language_model() -> Altered {
    Altered::of(EMBEDDER).tensors(|tensors| {
        *tensors = std::mem::take(tensors).into_iter().map(|(name, tensor)| (format!("model.{name}"), tensor)).collect()
    })
}

/// The answer is under way before the texts arrive, so they share steps with it.
pub fn assert_generates_while_it_embeds(options: &LoadOptions) {
    let folder = whole_language_model();
    let model = Model::load(&folder.path, options).unwrap();
    let answer = start_answer(&model);
    let error = worst_embedding_error(&model);
    println!("{} on {:?} ranks, with a head: {error:.5}", model.backend(), options.tensor_parallel);
    assert!(error <= F32_TOLERANCE, "{error}");
    let tokens = answer_tokens(answer);
    drop(model);

    let plain = folder.without("modules.json");
    assert_eq!(tokens, answer_tokens(start_answer(&Model::load(&plain.path, options).unwrap())));
}

/// A greedy answer of a fixed length.
pub fn start_answer(model: &Model) -> Generation {
    let mut options = GenerateOptions::default();
    options.max_tokens = Some(ANSWER_TOKENS);
    options.temperature = Some(0.0);
    options.ignore_eos = true;
    model.generate(&model.raw_prompt(FRANCE).unwrap(), &options).unwrap()
}

/// Waits for all the tokens of [`start_answer`].
pub fn answer_tokens(mut answer: Generation) -> Vec<u32> {
    answer.by_ref().for_each(|text| drop(text.unwrap()));
    assert_eq!(answer.token_ids().len(), ANSWER_TOKENS);
    answer.token_ids().to_vec()
}

/// The worst error beside sentence-transformers, of a model that should be [`EMBEDDER`] in all that matters.
pub fn worst_embedding_error(model: &Model) -> f64 {
    let expected = Expected::of(EMBEDDER);
    let upstream = &expected.tensors["embeddings"];
    let vectors = upstream.floats();
    let cases = Vec::from_iter(expected.embeddings.iter().zip(vectors.chunks(upstream.shape[1])));
    let mut errors = Vec::new();
    for batch in cases.chunk_by(|(a, _), (b, _)| a.prompt_name == b.prompt_name) {
        let mut options = EmbedOptions::default();
        options.prompt_name = batch[0].0.prompt_name.clone();
        let ours = model.embed(&Vec::from_iter(batch.iter().map(|(case, _)| &case.text)), &options).unwrap();
        errors.extend(ours.iter().zip(batch).map(|(ours, (_, theirs))| row_error(ours, theirs)));
    }
    assert_eq!(errors.len(), upstream.shape[0]);
    errors.into_iter().max_by(f64::total_cmp).unwrap()
}
