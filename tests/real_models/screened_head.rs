//! The screened head beside the full one, at every position of prose, code and chats.

use std::path::Path;

use halfbyte::internal::{Compiled, Fetch, Folder, Workload, compile};
use halfbyte::{GenerateOptions, LoadOptions, Message, Model, Quantize};
use halfbyte_core::TokenId;
use halfbyte_core::random::draw;
use halfbyte_core::sampling::{Penalties, RowSampling, SamplingParams};
use halfbyte_core::step::{OutputRow, Span, Step};

use super::{awq, text};

const WINDOW: usize = 512;
/// Of each kind of text.
const WINDOWS: usize = 14;
const CHUNK: usize = 32;

const QUESTIONS: [&str; WINDOWS] = [
    "Write a long story about a lighthouse keeper.",
    "Explain how vaccines work.",
    "Write a Python class for an LRU cache, with tests.",
    "Plan a week in Portugal for two people.",
    "What is 17 times 23? Show your steps.",
    "Write a poem about the first snow.",
    "Give me a recipe for lentil soup.",
    "Why did the Roman Republic fall?",
    "Draft an email that asks my landlord to fix the heating.",
    "Compare TCP and UDP.",
    "¿Cuáles son las ciudades más grandes de México?",
    "Describe three imaginary animals as a JSON array.",
    "I feel nervous before interviews. What can I do?",
    "Write a dialogue between a cat and a robot.",
];

/// The start of this project's Python and of its Rust.
fn code(folder: &Folder) -> Vec<TokenId> {
    let source = |(path, extension): (&str, &str)| {
        let files = std::fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(path)).unwrap();
        let mut files = Vec::from_iter(files.map(|file| file.unwrap().path()));
        files.retain(|file| file.extension().is_some_and(|found| found == extension));
        files.sort();
        let text = String::from_iter(files.iter().map(|file| std::fs::read_to_string(file).unwrap()));
        folder.tokenizer().unwrap().encode(&text).unwrap()[..WINDOWS / 2 * WINDOW].to_vec()
    };
    [("../xtask/python", "py"), ("../core/src/engine", "rs")].map(source).concat()
}

/// Each window is one of the AWQ model's own chats.
fn chats() -> Vec<TokenId> {
    let model = Model::load(awq(), &LoadOptions::default()).unwrap();
    let started = QUESTIONS.map(|question| {
        let prompt = model.chat_prompt(&[Message::user(question)]).unwrap();
        let mut options = GenerateOptions::default();
        options.max_tokens = Some(WINDOW - prompt.token_ids().len());
        options.ignore_eos = true;
        options.seed = Some(1);
        (model.generate(&prompt, &options).unwrap(), prompt)
    });
    let finished = started.map(|(mut answer, prompt)| {
        answer.by_ref().for_each(|piece| drop(piece.unwrap()));
        [prompt.token_ids(), answer.token_ids()].concat()
    });
    finished.concat().into_iter().map(TokenId).collect()
}

fn every_sampling(seen: &[TokenId]) -> [(&'static str, RowSampling); 9] {
    let params = SamplingParams { repetition_penalty: 1.1, ..SamplingParams::default() };
    let penalties = Penalties::new(&params, seen, &[]);
    let at = |temperature| RowSampling { temperature, ..RowSampling::default() };
    [
        ("greedy", at(0.0)),
        ("top-k", RowSampling { top_k: 50, ..at(1.0) }),
        // So hot that the twentieth token is drawn about as often as the first.
        ("hot top-k", RowSampling { top_k: 20, ..at(100.0) }),
        ("Qwen2.5's", RowSampling { top_k: 20, top_p: 0.8, penalties, ..at(0.7) }),
        ("long top-k", RowSampling { top_k: 200, top_p: 0.95, ..at(1.0) }),
        ("top-p", RowSampling { top_p: 0.9, ..at(1.0) }),
        ("cool top-p", RowSampling { top_p: 0.95, ..at(0.6) }),
        ("min-p", RowSampling { min_p: 0.05, ..at(1.5) }),
        ("no truncation", at(1.0)),
    ]
}

fn assert_screened_picks_equal_the_full_heads(model: &str, options: &LoadOptions) {
    let folder = Folder::open(model.as_ref(), Fetch::Everything, &mut |_| {}).unwrap();
    let prose = folder.tokenizer().unwrap().encode(&text()).unwrap();
    let tokens = [&prose[..WINDOWS * WINDOW], &code(&folder), &chats()].concat();
    assert_eq!(tokens.len(), 21_504);
    let kinds = every_sampling(&[]).len();
    let workload = Workload { output_rows: Some((1 + kinds) * CHUNK), ..Workload::default() };
    let Compiled { mut backend, program, .. } = compile(&folder, options, workload).unwrap();

    for (first, chunk) in (0..).step_by(CHUNK).zip(tokens.chunks(CHUNK)) {
        let start = first % WINDOW;
        let samplings = every_sampling(&tokens[first - start..first]);
        let mut output_rows = Vec::new();
        for row in 0..CHUNK {
            output_rows.push(OutputRow { wants_logits: true, ..OutputRow::greedy(row) });
            for (kind, (_, sampling)) in (0..).zip(&samplings) {
                let sampling = RowSampling { key: draw((first + row) as u64, kind), ..sampling.clone() };
                output_rows.push(OutputRow { sampling, ..OutputRow::greedy(row) });
            }
        }
        let spans = vec![Span::alone(start..start + CHUNK)];
        let step = Step { tokens: chunk.into(), spans, output_rows, ..Step::default() };
        let ticket = backend.submit(program.id, &step).unwrap();
        let outputs = pollster::block_on(backend.read(ticket)).unwrap().row_outputs;
        assert_eq!(outputs.len(), step.output_rows.len());

        for (position, (rows, outputs)) in
            (first..).zip(step.output_rows.chunks(1 + kinds).zip(outputs.chunks(1 + kinds)))
        {
            let logits = outputs[0].logits.as_ref().unwrap();
            for ((row, output), (name, _)) in rows[1..].iter().zip(&outputs[1..]).zip(&samplings) {
                let expected = row.sampling.sample(&mut logits.clone()).unwrap();
                assert_eq!(output.token, Some(expected), "{name} at {position}");
            }
        }
    }

    // A pick that the screen left to the full head proves nothing.
    let counts = backend.take_head_counts(program.id).unwrap();
    let picks = (kinds * tokens.len()) as u64;
    println!("{model}: the screen decided {} of {picks} picks, and rescored {} rows", counts.screened, counts.rescored);
    assert!(counts.screened >= picks * 99 / 100, "{counts:?}");
}

#[test]
fn the_awq_model_picks_the_full_heads_tokens() {
    assert_screened_picks_equal_the_full_heads(&awq(), &LoadOptions::default());
}

#[test]
fn a_larger_model_with_a_bf16_head_picks_the_full_heads_tokens() {
    let mut options = LoadOptions::default();
    options.quantize = Some(Quantize::Int4);
    assert_screened_picks_equal_the_full_heads("HuggingFaceTB/SmolLM2-360M-Instruct", &options);
}
