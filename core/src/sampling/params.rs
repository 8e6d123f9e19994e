//! A request's sampling settings.

/// How a request samples its tokens. The default is greedy.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct SamplingParams {
    /// 0 always takes the best token.
    pub temperature: f32,
    /// Keeps this many of the best tokens. 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest best tokens whose probabilities reach this sum.
    pub top_p: f32,
    /// Drops tokens less than this share as likely as the best.
    pub min_p: f32,
    /// Divides the logits of tokens in the prompt or the answer, as transformers does.
    pub repetition_penalty: f32,
    /// Subtracted once from the logits of tokens in the answer, as OpenAI's API does.
    pub presence_penalty: f32,
    /// Subtracted for each time that a token is in the answer, as OpenAI's API does.
    pub frequency_penalty: f32,
    /// The same seed gives the same answer.
    pub seed: u64,
}

impl Default for SamplingParams {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: 0,
        }
    }
}

impl SamplingParams {
    /// Says which setting is out of range, if one is.
    pub fn check(&self) -> Result<(), String> {
        let ranges = [
            ("temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top_p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min_p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("repetition_penalty", self.repetition_penalty, f32::MIN_POSITIVE..=f32::MAX, "above 0"),
            ("presence_penalty", self.presence_penalty, -2.0..=2.0, "from -2 to 2"),
            ("frequency_penalty", self.frequency_penalty, -2.0..=2.0, "from -2 to 2"),
        ];
        match ranges.into_iter().find(|(_, value, range, _)| !range.contains(value)) {
            Some((name, value, _, wanted)) => Err(format!("`{name}` is {value}; it must be a number {wanted}")),
            None => Ok(()),
        }
    }
}
