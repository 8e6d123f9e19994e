//! Ten times the prompt, the batch or the output, beside what the arithmetic needs. On Qwen2.5-0.5B's shapes.

use anyhow::Result;

use super::cpu::SMALL;
use super::ours::Ours;
use super::report::{Row, median, number};

/// Attention's cost for each earlier token: two dot products of 896 numbers in 24 layers. They count three times:
/// twice because a vector holds half as many int16s as int8s, and once more for the softmax.
const ATTENTION_MULTIPLIES: f64 = 3.0 * 2.0 * 896.0 * 24.0;
/// The margin for timing noise.
const TIME_ALLOWANCE: f64 = 1.1;
/// A row's activations: the residual, queries, keys, values and the MLP, in f32 and again in int8.
const ROW_BYTES: f64 = 5.0 * (4.0 * 896.0 + 1152.0 + 4864.0);
const LOGIT_BYTES: f64 = 4.0 * 151_936.0;
/// The system commits memory in huge pages.
const SLACK_BYTES: f64 = 4e6;

/// Prompt tokens, new tokens and sequences.
type Size = [usize; 3];

pub fn measure(ours: &Ours, rounds: usize) -> Result<Vec<Row>> {
    let kv_bytes = number(&ours.json("inspect", "")?, "kv_bytes_per_token")?;
    let cases: [(&str, [Size; 2]); 3] = [
        ("prompt of 240, 2,400", [[240, 0, 1], [2400, 0, 1]]),
        ("batch of 2, 20", [[12, 20, 2], [12, 20, 20]]),
        ("output of 32, 320", [[1, 32, 1], [1, 320, 1]]),
    ];
    let mut rows = Vec::new();
    for (name, sizes) in cases {
        let mut seconds = [Vec::new(), Vec::new()];
        let mut bytes = [Vec::new(), Vec::new()];
        for (index, [prompt, new, batch]) in (0..rounds).flat_map(|_| sizes.into_iter().enumerate()) {
            let found =
                ours.json("bench", &format!("--runs 1 --prompt-tokens {prompt} --new-tokens {new} --batch {batch}"))?;
            let tokens = if new == 0 { prompt } else { new };
            let rate = if new == 0 { "prompt_tokens_per_s" } else { "decode_tokens_per_s" };
            seconds[index].push((tokens * batch) as f64 / number(&found, rate)?);
            bytes[index].push(number(&found, "peak_rss_bytes")?);
        }
        let time = median(&seconds[1]) / median(&seconds[0]);
        let time_needed = multiplies(sizes[1]) / multiplies(sizes[0]);
        let memory = median(&bytes[1]) - median(&bytes[0]);
        let memory_needed = needed_bytes(sizes[1], kv_bytes) - needed_bytes(sizes[0], kv_bytes);
        let describe = |time: f64, bytes: f64| format!("{time:.1}× the time, {:+.0} MB", bytes / 1e6);
        let met = time <= TIME_ALLOWANCE * time_needed && memory <= memory_needed + SLACK_BYTES;
        let cells = [
            format!("{}, {name}", SMALL.name),
            describe(time, memory),
            format!("arithmetic {}", describe(time_needed, memory_needed)),
            format!("{:.0}% of that time", 100.0 * time / time_needed),
        ];
        rows.push(Row { cells, met });
    }
    Ok(rows)
}

/// The multiplications in the timed part: prefill if there are no new tokens, and else decode.
fn multiplies([prompt, new, batch]: Size) -> f64 {
    let positions = if new == 0 { 0..prompt } else { prompt..prompt + new };
    let head = if new == 0 { 0.0 } else { SMALL.head_weights };
    batch as f64
        * positions.map(|position| SMALL.layer_weights + head + ATTENTION_MULTIPLIES * position as f64).sum::<f64>()
}

/// The bytes of the KV cache in whole pages, a step's activations, and each sequence's logits.
fn needed_bytes([prompt, new, batch]: Size, kv_bytes: f64) -> f64 {
    let cache = (prompt + new + 1).next_multiple_of(32) as f64 * kv_bytes;
    let rows = (prompt * batch).min(240);
    batch as f64 * (cache + LOGIT_BYTES) + rows as f64 * ROW_BYTES
}
