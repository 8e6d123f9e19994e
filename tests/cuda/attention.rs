//! The attention kernels at the edges of their own tiles, which the op suite knows nothing of, and what their traces show.

use std::ops::Range;

use halfbyte_core::TokenId;
use halfbyte_core::backend::{Backend, Limits};
use halfbyte_core::conformance::row_error;
use halfbyte_core::graph::{Attention, Graph, Mask, Op, Rope, Rotary, Rows};
use halfbyte_core::kv::KvFormat;
use halfbyte_core::random::Random;
use halfbyte_core::reference::Reference;
use halfbyte_core::step::{Feed, Lease, PAGE_TOKENS, PageId, Span, Step, pages_of};
use halfbyte_test_kit::halfbyte;
use serde_json::{Value, json};

const HEAD_DIM: usize = 64;
const QUERY_HEADS: usize = 2;
const WIDTH: usize = QUERY_HEADS * HEAD_DIM;
/// With one key head and one value head.
const QKV_WIDTH: usize = WIDTH + 2 * HEAD_DIM;
const MAX_ROWS: usize = 256;
const POOL_PAGES: usize = 40;
const FORMATS: [KvFormat; 2] = [KvFormat::F16, KvFormat::Int8];
/// The op suite's, for attention with f16 operands.
const TOLERANCE: f64 = 2e-3;

/// One layer's attention over a fed `qkv`. Nothing is rotated, so no int8 level depends on a sine's last bit.
fn layer(mask: Mask, format: KvFormat) -> Graph {
    let mut graph = Graph::default();
    let [qkv, queries, output] = [QKV_WIDTH, WIDTH, WIDTH].map(|width| graph.value(Rows::Tokens, width));
    let cache = graph.cache(mask, 1, HEAD_DIM);
    let rotary = graph.rotary(Rotary::identity(HEAD_DIM));
    graph.set_kv_format(format);
    let scale = Attention::usual_scale(HEAD_DIM);
    graph.ops = vec![
        Op::Feed { port: 0, output: qkv },
        Op::Rope(Rope { qkv, query_norm: None, key_norm: None, rotary, cache, queries }),
        Op::Attention(Attention { queries, cache, kv_head_of: vec![0; QUERY_HEADS], mask, scale, output }),
        Op::Tap(output),
    ];
    graph
}

/// A span whose page number `i` has the id `id_of(i)`.
fn span(positions: Range<usize>, id_of: impl Fn(usize) -> usize) -> Span {
    let pages = pages_of(0..positions.end).map(|page| PageId(id_of(page) as u32)).collect();
    Span::new(positions, vec![Lease { first: 0, pages }])
}

fn step(random: &mut Random, spans: Vec<Span>) -> Step {
    let rows = spans.iter().map(|span| span.positions.len()).sum();
    let numbers = (0..rows * QKV_WIDTH).map(|_| random.between(-2.0, 2.0)).collect();
    Step {
        tokens: vec![TokenId(0); rows],
        spans,
        feeds: vec![Feed { port: 0, first_row: 0, numbers }],
        ..Step::default()
    }
}

/// Each step's output.
fn outputs(backend: &mut dyn Backend, graph: &Graph, steps: &[Step]) -> Vec<Vec<f32>> {
    let limits = Limits { rows: MAX_ROWS, output_rows: 1, pages: vec![POOL_PAGES], slots: 0, steps_in_flight: 1 };
    let program = pollster::block_on(backend.compile(graph, limits, None)).unwrap().id;
    let run = |step| {
        let ticket = backend.submit(program, step).unwrap();
        pollster::block_on(backend.read(ticket)).unwrap().taps.remove(0)
    };
    steps.iter().map(run).collect()
}

/// Checks every row against the reference. Returns how many rows of each step both make NaN.
fn check(graph: &Graph, steps: &[Step]) -> Vec<usize> {
    let found = outputs(&mut *halfbyte_cuda::open().unwrap(), graph, steps);
    let expected = outputs(&mut Reference::default(), graph, steps);
    let has_nan = |row: &[f32]| row.iter().any(|number| number.is_nan());
    let check_step = |(index, (found, expected)): (usize, (&Vec<f32>, &Vec<f32>))| {
        for (row, (found, expected)) in found.chunks(WIDTH).zip(expected.chunks(WIDTH)).enumerate() {
            let error = row_error(found, expected);
            let agrees = if has_nan(expected) { has_nan(found) } else { error <= TOLERANCE };
            assert!(agrees, "{:?}, step {index}, row {row}: {error}", graph.caches[0]);
        }
        expected.chunks(WIDTH).filter(|row| has_nan(row)).count()
    };
    found.iter().zip(&expected).enumerate().map(check_step).collect()
}

#[test]
fn a_block_follows_its_page_table_past_the_32_ids_that_a_warp_holds() {
    const FILLED: usize = 7;
    let random = &mut Random::new(0);
    // The past is the filled pages in an order that never repeats soon, and the new tokens go to pages of their own.
    let far = |first_page: usize, rows: usize| {
        let id_of = |page: usize| if page < first_page { (page + page / 5 + page / 64) % FILLED } else { FILLED };
        span(first_page * PAGE_TOKENS..first_page * PAGE_TOKENS + rows, id_of)
    };
    // A decoded token has at most 64 parts.
    let spans = [span(0..FILLED * PAGE_TOKENS, |page| page), far(70, 17), far(64 * 39, 1)];
    let mut steps = spans.map(|span| step(random, vec![span]));
    // Each page's values stand out in numbers of their own, so that one page taken for another shows.
    for (row, numbers) in steps[0].feeds[0].numbers.chunks_mut(QKV_WIDTH).enumerate() {
        numbers[WIDTH + HEAD_DIM + row / PAGE_TOKENS] += 8.0;
    }
    assert_eq!(check(&layer(Mask::Causal, KvFormat::F16), &steps), [0; 3]);
}

#[test]
fn spans_of_every_length_that_decode_takes_cross_a_page_beside_a_prefill_chunk() {
    for (mask, format) in
        [(Mask::Causal, KvFormat::Int8), (Mask::Window(9), KvFormat::F16), (Mask::Full, KvFormat::F16)]
    {
        let random = &mut Random::new(1);
        let of_sequence = |rows: usize, positions| span(positions, |page| 2 * rows + page);
        let start = |rows: usize| PAGE_TOKENS - rows / 2;
        let lengths = [1, 2, 7, 8, 9, 15, 16, 17];
        let prompts = step(random, lengths.map(|rows| of_sequence(rows, 0..start(rows))).into());
        let drafts = step(random, lengths.map(|rows| of_sequence(rows, start(rows)..start(rows) + rows)).into());
        let tokens = lengths.map(|rows| of_sequence(rows, start(rows) + rows..start(rows) + rows + 1));
        assert_eq!(check(&layer(mask, format), &[prompts, drafts, step(random, tokens.into())]), [0; 3]);
    }
}

#[test]
fn scores_that_keep_growing_rescale_what_came_before() {
    let random = &mut Random::new(2);
    let mut steps = [0..150, 150..151].map(|positions| step(random, vec![span(positions, |page| page)]));
    // In powers of two, each page's scores are about 6 above the last one's: within the softmax's slack, and then not.
    let rows = steps.iter_mut().flat_map(|step| step.feeds[0].numbers.chunks_mut(QKV_WIDTH));
    for (position, numbers) in rows.enumerate() {
        numbers[..WIDTH].iter_mut().step_by(HEAD_DIM).for_each(|number| *number = 8.0);
        numbers[WIDTH] = position as f32 / 8.0;
    }
    assert_eq!(check(&layer(Mask::Causal, KvFormat::F16), &steps), [0; 2]);
}

#[test]
fn a_nan_reaches_the_rows_that_see_it_and_not_the_pages_next_sequence() {
    let key = WIDTH + 5;
    let value = WIDTH + HEAD_DIM + 5;
    for (format, column) in FORMATS.into_iter().flat_map(|format| [(format, key), (format, value)]) {
        let random = &mut Random::new(3);
        let positions = [0..64, 64..65, 65..90, 0..20, 20..21, 21..40, 40..41, 41..42];
        let mut steps = positions.map(|positions| step(random, vec![span(positions, |page| page)]));
        // The first sequence is NaN from its first token on, and the second only at its last.
        for index in [0, 7] {
            steps[index].feeds[0].numbers.chunks_mut(QKV_WIDTH).for_each(|row| row[column] = f32::NAN);
        }
        assert_eq!(check(&layer(Mask::Causal, format), &steps), [64, 1, 25, 0, 0, 0, 0, 1]);
    }
}

#[test]
fn an_int8_cache_holds_1_85_times_the_tokens() {
    let backend = halfbyte_cuda::open().unwrap();
    for head_dim in [64, 128] {
        let [f16, int8] = FORMATS.map(|format| {
            let mut graph = Graph::default();
            graph.cache(Mask::Causal, 4, head_dim);
            graph.set_kv_format(format);
            backend.memory_needs(&graph, &[], &Limits::alone(1, 1, 1)).unwrap().pools[0].bytes_per_token as f64
        });
        assert!(f16 / int8 >= 1.85, "heads of {head_dim}: {f16} and {int8} bytes");
    }
}

#[test]
fn rope_without_its_attention_is_refused() {
    let mut graph = layer(Mask::Causal, KvFormat::F16);
    graph.ops.swap(2, 3);
    let mut backend = halfbyte_cuda::open().unwrap();
    let error = pollster::block_on(backend.compile(&graph, Limits::alone(1, 1, 1), None)).err().unwrap();
    assert!(error.to_string().contains("right before the attention op"), "{error}");
}

fn count(object: &Value, field: &str) -> u64 {
    object[field].as_u64().unwrap()
}

fn mma_by_block(kernel: &Value) -> Vec<u64> {
    kernel["block_mma"].as_array().unwrap().iter().map(|mma| mma.as_u64().unwrap()).collect()
}

#[test]
fn prefill_shares_each_page_among_128_queries_and_decode_gives_each_page_a_block() {
    const PAGES: u64 = 12;
    const PAGE_BYTES: u64 = 2 * 32 * 128 * 2;
    // One of Qwen2.5-7B's four groups of heads, in a model that has little else.
    let config = json!({
        "model_type": "qwen2", "hidden_size": 128, "intermediate_size": 128, "vocab_size": 128, "head_dim": 128,
        "num_attention_heads": 7, "num_key_value_heads": 1, "num_hidden_layers": 1, "tie_word_embeddings": true,
    });
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    let flags = ["--backend=cuda", "--random-weights", "--runs=1", "--prompt-tokens=384", "--new-tokens=2"];
    let trace = halfbyte("bench", folder.path()).args(flags).simulating("SM", 90).traced().1;
    let named = |name: &'static str| trace.iter().filter(move |event| event["kernel"] == name);

    let prefill = named("attention_prefill").max_by_key(|kernel| count(kernel, "mma")).unwrap();
    let main_loop = &prefill["main_loop"];
    assert!(count(main_loop, "global_bytes") <= 32 * count(main_loop, "mma"), "{main_loop}");
    assert_eq!([&main_loop["global_loads"], &prefill["bank_conflicts"]], [0, 0]);
    let blocks = mma_by_block(prefill);
    assert_eq!(blocks.len() as u64, 7 * 32 * PAGES / 128);
    assert!(blocks.is_sorted_by(|first, next| first >= next), "{blocks:?}");

    assert!(named("rope").all(|rope| rope["in_graph"] == false));
    let decode = named("attention_decode").next_back().unwrap();
    assert!(decode["in_graph"] == true && decode["main_loop"]["bank_conflicts"] == 0, "{decode}");
    assert!(mma_by_block(decode).iter().filter(|&&mma| mma > 0).count() as u64 >= PAGES, "{decode}");
    assert!(count(decode, "bytes_before_wait") >= PAGES * PAGE_BYTES, "{decode}");
}
