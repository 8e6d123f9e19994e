//! Attention over several blocks of keys: near the reference, and with the same bits however it is cut up.

use halfbyte_core::TokenId;
use halfbyte_core::backend::{Backend, Limits};
use halfbyte_core::conformance::row_error;
use halfbyte_core::graph::{Attention, Graph, Mask, Op, Rope, Rotary, Rows};
use halfbyte_core::kv::KvFormat;
use halfbyte_core::random::Random;
use halfbyte_core::reference::Reference;
use halfbyte_core::step::{Feed, Span, Step};
use halfbyte_cpu::Kernels;
use pollster::block_on;

const LENGTH: usize = 1100;
const HEADS: usize = 7;
const HEAD_DIM: usize = 80;
const WIDTH: usize = HEADS * HEAD_DIM;
const QKV_WIDTH: usize = WIDTH + 2 * HEAD_DIM;

fn cpu(kernels: Kernels, threads: usize) -> Box<dyn Backend> {
    halfbyte_cpu::open(Some(kernels), threads.try_into().unwrap()).unwrap()
}

fn random_rows() -> Vec<f32> {
    let mut random = Random::new(1);
    Vec::from_iter((0..LENGTH * QKV_WIDTH).map(|_| random.between(-2.0, 2.0)))
}

/// One sequence's results, from steps of `chunk` rows.
fn attend(mut backend: Box<dyn Backend>, (mask, format): (Mask, KvFormat), rows: &[f32], chunk: usize) -> Vec<f32> {
    let mut graph = Graph::default();
    let [qkv, queries, output] = [QKV_WIDTH, WIDTH, WIDTH].map(|width| graph.value(Rows::Tokens, width));
    let cache = graph.cache(mask, 1, HEAD_DIM);
    graph.caches[cache.0].format = format;
    let rotary = graph.rotary(Rotary::identity(HEAD_DIM));
    let scale = Attention::usual_scale(HEAD_DIM);
    graph.ops = vec![
        Op::Feed { port: 0, output: qkv },
        Op::Rope(Rope { qkv, query_norm: None, key_norm: None, rotary, cache, queries }),
        Op::Attention(Attention { queries, cache, kv_head_of: vec![0; HEADS], mask, scale, output }),
        Op::Tap(output),
    ];
    let program = block_on(backend.compile(&graph, Limits::alone(chunk, 1, LENGTH), None)).unwrap().id;
    let mut results = Vec::new();
    for (first, numbers) in (0..).step_by(chunk).zip(rows.chunks(chunk * QKV_WIDTH)) {
        let count = numbers.len() / QKV_WIDTH;
        let step = Step {
            tokens: vec![TokenId(0); count],
            spans: vec![Span::alone(first..first + count)],
            feeds: vec![Feed { port: 0, first_row: 0, numbers: numbers.into() }],
            ..Step::default()
        };
        let ticket = backend.submit(program, &step).unwrap();
        results.extend(block_on(backend.read(ticket)).unwrap().taps.concat());
    }
    results
}

fn assert_near(found: &[f32], wanted: &[f32], case: &str) {
    let errors = found.chunks(WIDTH).zip(wanted.chunks(WIDTH)).map(|(found, wanted)| row_error(found, wanted));
    for (row, error) in errors.enumerate() {
        assert!(error < 5e-4, "{case}: row {row} is off by {error}");
    }
}

#[test]
fn rows_are_near_the_reference_and_equal_in_any_chunking_on_any_number_of_threads() {
    let rows = random_rows();
    for layer in
        [(Mask::Causal, KvFormat::F16), (Mask::Window(300), KvFormat::F16), (Mask::Window(600), KvFormat::Int8)]
    {
        let wanted = attend(Box::new(Reference::default()), layer, &rows, LENGTH);
        for kernels in Kernels::available() {
            let decoded = attend(cpu(kernels, 3), layer, &rows, 1);
            assert_near(&decoded, &wanted, &format!("{kernels:?}, {layer:?}"));
            for (threads, chunk) in [(1, LENGTH), (3, 37), (2, 5)] {
                let found = attend(cpu(kernels, threads), layer, &rows, chunk);
                assert!(found == decoded, "{kernels:?}, {layer:?}: {threads} threads, steps of {chunk}");
            }
        }
    }
}

/// Equal numbers make every sum of integers as large as it can be.
#[test]
fn no_sum_overflows_where_all_keys_and_values_are_alike() {
    for (kernels, number) in Kernels::available().flat_map(|kernels| [(kernels, 1.0), (kernels, -60_000.0)]) {
        let found = attend(cpu(kernels, 2), (Mask::Causal, KvFormat::F16), &vec![number; LENGTH * QKV_WIDTH], 240);
        assert_near(&found, &vec![number; LENGTH * WIDTH], &format!("{kernels:?}, {number}"));
    }
}

#[test]
fn a_query_key_or_value_that_is_not_finite_spoils_its_results() {
    const ROW: usize = 700;
    for kernels in Kernels::available() {
        for (column, last_row) in [(0, ROW), (WIDTH, LENGTH - 1), (WIDTH + HEAD_DIM, LENGTH - 1)] {
            let mut rows = random_rows();
            rows[ROW * QKV_WIDTH + column] = f32::NAN;
            let found = attend(cpu(kernels, 2), (Mask::Causal, KvFormat::F16), &rows, 100);
            assert!(found[..ROW * WIDTH].iter().all(|number| number.is_finite()), "{kernels:?}, {column}");
            assert!((ROW..=last_row).all(|row| found[row * WIDTH].is_nan()), "{kernels:?}, {column}");
        }
    }
}
