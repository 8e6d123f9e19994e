//! Tests of the embedding model on a real backend, which the host's backends and the GPUs' all pass.

use std::collections::BTreeMap;

use halfbyte::internal::{Fetch, Folder, Workload, compile};
use halfbyte::{Backend, EmbedOptions, LoadOptions, Model};
use halfbyte_core::TokenId;
use halfbyte_core::conformance::row_error;
use halfbyte_core::engine::{Event, Request, RequestId};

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

/// A text joins every other step of an answer, which must be that of the same folder with no pooling.
pub fn assert_generates_while_it_embeds(options: &LoadOptions) {
    let expected = Expected::of(EMBEDDER);
    let upstream = &expected.tensors["embeddings"];
    let vectors = upstream.floats();
    let cases = expected.embeddings.iter().zip(vectors.chunks(upstream.shape[1]));
    let (texts, theirs): (Vec<_>, Vec<_>) =
        cases.filter(|(case, _)| case.prompt_name.is_none()).map(|(case, vector)| (&*case.text, vector)).unzip();

    let (tokens, ours) = interleave(&whole_language_model(), options, &texts);
    assert_eq!((tokens.len(), ours.len()), (ANSWER_TOKENS, theirs.len()));
    assert_eq!(tokens, interleave(&whole_language_model().without("modules.json"), options, &[]).0);
    for (ours, theirs) in ours.values().zip(theirs) {
        let length = ours.iter().map(|x| x * x).sum::<f32>().sqrt();
        let error = row_error(&Vec::from_iter(ours.iter().map(|x| x / length)), theirs);
        println!("{:?} on {:?} ranks, with a head: {error:.5}", options.backend, options.tensor_parallel);
        assert!(error <= F32_TOLERANCE, "{error}");
    }
}

/// A greedy answer's tokens, and each text's vector by its number.
fn interleave(folder: &Altered, options: &LoadOptions, texts: &[&str]) -> (Vec<TokenId>, BTreeMap<u64, Vec<f32>>) {
    let folder = Folder::open(&folder.path, Fetch::Everything, &mut |_| {}).unwrap();
    let tokenizer = folder.tokenizer().unwrap();
    let request = |text| Request { prompt: tokenizer.encode_raw_prompt(text).unwrap(), ..Request::default() };
    let (mut engine, _) = compile(&folder, options, Workload::default()).unwrap().into_engine();
    engine.add(RequestId(0), Request { max_tokens: ANSWER_TOKENS, ..request(FRANCE) }).unwrap();
    let mut arrivals = (1..).zip(texts).flat_map(|arrival| [None, Some(arrival)]);
    let mut tokens = Vec::new();
    let mut vectors = BTreeMap::new();
    while engine.stats().requests > 0 {
        if let Some((id, text)) = arrivals.next().flatten() {
            engine.add(RequestId(id), Request { embeds: true, ..request(text) }).unwrap();
        }
        for (RequestId(id), event) in pollster::block_on(engine.step()).unwrap() {
            match event {
                Event::Token(token) => tokens.push(token),
                Event::Embedding(vector) => drop(vectors.insert(id, vector)),
                _ => {}
            }
        }
    }
    (tokens, vectors)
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
