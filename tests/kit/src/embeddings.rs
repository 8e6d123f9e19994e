//! Tests of the embedding model on a real backend, which the host's backends and the GPUs' all pass.

use halfbyte::internal::Workload;
use halfbyte::{Backend, EmbedOptions, LoadOptions, Model};
use halfbyte_core::conformance::row_error;

use crate::checkpoints::{EMBEDDER, F32_TOLERANCE, open, options_for};
use crate::expected::Expected;

/// [`assert_embeddings`] on one rank.
pub fn embeddings_are_upstreams_in_batches_in_chunks_and_after_a_prefix_hit(backend: Backend) {
    assert_embeddings(&options_for(backend, 1));
}

/// [`assert_embeddings`] on two ranks.
pub fn assert_embeddings_on_two_ranks(backend: Backend) {
    assert_embeddings(&options_for(backend, 2));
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
