//! Rotary position encoding, as a table of frequencies.

/// Number `i` of a head is rotated with number `i + head_dim / 2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// Radians per position, for each pair. A partial rope has 0 for the pairs that it leaves alone.
    pub frequencies: Vec<f32>,
    /// Multiplies the pairs that turn, of queries and keys. Only YaRN's and LongRoPE's is not 1.
    pub gain: f32,
    /// See [`Self::query_gain`]. Only log-n attention's is not 0.
    pub log_gain: f32,
}

impl Rotary {
    /// Leaves heads as they are, for attention that gets its positions elsewhere.
    pub fn identity(head_dim: usize) -> Self {
        Self { frequencies: vec![0.0; head_dim / 2], gain: 1.0, log_gain: 0.0 }
    }

    /// Log-n attention's factor on a query, which grows past the trained length.
    pub fn query_gain(&self, position: usize) -> f32 {
        (((position + 1) as f32).log2() * self.log_gain).max(1.0)
    }

    /// The cosine and sine for each pair, times the gain. The angle is an f32 product because upstream's is.
    pub fn cos_sin(&self, position: usize) -> impl Iterator<Item = (f32, f32)> {
        self.frequencies.iter().map(move |&frequency| {
            let gain = if frequency == 0.0 { 1.0 } else { self.gain };
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            (cos * gain, sin * gain)
        })
    }
}
