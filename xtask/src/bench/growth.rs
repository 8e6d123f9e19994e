//! Ten times the prompt, the batch or the output, beside what the arithmetic needs. On Qwen2.5-0.5B's shapes.

use anyhow::Result;

use super::cpu::SMALL;
use super::ours::Ours;
use super::{Row, median, number};

/// For each earlier token: two products of 896 numbers in 24 layers. They are in f32, of which a vector holds a quarter.
const ATTENTION_MULTIPLIES: f64 = 4.0 * 2.0 * 896.0 * 24.0;
/// Timing noise.
const TIME_ALLOWANCE: f64 = 1.1;
/// A row's activations: the stream, queries, keys, values and the MLP, in f32 and again rounded.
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
    let rows = cases.into_iter().map(|(name, sizes)| {
        let (mut seconds, mut bytes) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
        for (index, [prompt, new, batch]) in (0..rounds).flat_map(|_| sizes.into_iter().enumerate()) {
            let found =
                ours.json("bench", &format!("--runs 1 --prompt-tokens {prompt} --new-tokens {new} --batch {batch}"))?;
            let (tokens, rate) = if new == 0 { (prompt, "prompt_tokens_per_s") } else { (new, "decode_tokens_per_s") };
            seconds[index].push((tokens * batch) as f64 / number(&found, rate)?);
            bytes[index].push(number(&found, "peak_rss_bytes")?);
        }
        let (time, time_needed) =
            (median(&seconds[1]) / median(&seconds[0]), multiplies(sizes[1]) / multiplies(sizes[0]));
        let (memory, memory_needed) =
            (median(&bytes[1]) - median(&bytes[0]), held(sizes[1], kv_bytes) - held(sizes[0], kv_bytes));
        let [ours, needed] = [(time, memory), (time_needed, memory_needed)]
            .map(|(time, bytes)| format!("{time:.1}× the time, {:+.0} MB", bytes / 1e6));
        let met = time <= TIME_ALLOWANCE * time_needed && memory <= memory_needed + SLACK_BYTES;
        let cells = [
            format!("{}, {name}", SMALL.name),
            ours,
            format!("arithmetic {needed}"),
            format!("{:.0}% of that time", 100.0 * time / time_needed),
        ];
        Ok(Row { cells, met })
    });
    rows.collect()
}

/// Of the part that is timed: the prompt if nothing follows it, and else the decoding.
fn multiplies([prompt, new, batch]: Size) -> f64 {
    let (positions, head) = if new == 0 { (0..prompt, 0.0) } else { (prompt..prompt + new, SMALL.head_weights) };
    batch as f64
        * positions.map(|position| SMALL.layer_weights + head + ATTENTION_MULTIPLIES * position as f64).sum::<f64>()
}

/// The KV cache in whole pages, a step's activations, and each sequence's logits.
fn held([prompt, new, batch]: Size, kv_bytes: f64) -> f64 {
    let (cache, rows) = ((prompt + new + 1).next_multiple_of(32) as f64 * kv_bytes, (prompt * batch).min(240));
    batch as f64 * (cache + LOGIT_BYTES) + rows as f64 * ROW_BYTES
}
