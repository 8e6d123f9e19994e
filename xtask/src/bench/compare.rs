//! Times halfbyte and llama.cpp in alternation.

use anyhow::Result;

use super::ours::Ours;
use super::report::{Row, median, number, speed_row};

/// Rows for decode and prefill, with the programs taking turns. Each has a least ratio to the peer, and halfbyte must be
/// no slower than its `baseline`, if any.
pub fn compare(
    subject: &str,
    (halfbyte, baseline): (&Ours, Option<&Ours>),
    peer: impl Fn(usize, usize) -> Result<[f64; 2]>,
    [prompt_tokens, new_tokens]: [usize; 2],
    rounds: usize,
    [min_prompt_ratio, min_decode_ratio]: [f64; 2],
) -> Result<Vec<Row>> {
    let works = [
        (format!("decode {new_tokens}"), 0, new_tokens, "decode_tokens_per_s", min_decode_ratio),
        (format!("{prompt_tokens}-token prompt"), prompt_tokens, 0, "prompt_tokens_per_s", min_prompt_ratio),
    ];
    let mut rows = Vec::new();
    for (work, prompt_tokens, new_tokens, field, min_ratio) in works {
        let flags = format!("--runs 1 --prompt-tokens {} --new-tokens {new_tokens}", prompt_tokens.max(1));
        let rate = |program: &Ours| number(&program.json("bench", &flags)?, field);
        let mut earlier = Vec::new();
        let ours = |_| {
            earlier.extend(baseline.map(rate).transpose()?);
            rate(halfbyte)
        };
        let [ours, theirs] = take_turns(rounds, ours, |_| peer(prompt_tokens, new_tokens))?;
        rows.push(speed_row(format!("{subject}, {work}"), &ours, ("llama.cpp", &theirs), min_ratio));
        if baseline.is_some() {
            rows.push(speed_row(format!("{subject}, {work}"), &ours, ("baseline", &earlier), 1.0));
        }
    }
    Ok(rows)
}

/// What `measure` gives for each of two setups, which go first in turn.
pub fn alternate<Setup: ?Sized>(
    setups: [&Setup; 2],
    rounds: usize,
    mut measure: impl FnMut(&Setup) -> Result<f64>,
) -> Result<[Vec<f64>; 2]> {
    let mut samples = [Vec::new(), Vec::new()];
    for index in (0..rounds).flat_map(|round| [round % 2, 1 - round % 2]) {
        samples[index].push(measure(setups[index])?);
    }
    Ok(samples)
}

/// Our rates, and the peer's with flash attention off or on, whichever has the better median.
pub fn take_turns(
    rounds: usize,
    mut ours: impl FnMut(usize) -> Result<f64>,
    theirs: impl Fn(usize) -> Result<[f64; 2]>,
) -> Result<[Vec<f64>; 2]> {
    let mut rates = Vec::new();
    let mut plain = Vec::new();
    let mut flash = Vec::new();
    for round in 0..rounds {
        rates.push(ours(round)?);
        let [without, with] = theirs(round)?;
        plain.push(without);
        flash.push(with);
    }
    Ok([rates, if median(&flash) > median(&plain) { flash } else { plain }])
}
