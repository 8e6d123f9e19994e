//! Rotary position encoding, as a table of frequencies.

/// A row's place along each [`Axis`]. Text has the same in all three.
pub type RopePosition = [u32; 3];

/// Which part of a position turns a pair, in M-RoPE and in a vision tower's rope.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    /// Along the sequence.
    Time,
    /// Down an image.
    Row,
    /// Across it.
    Column,
}

/// Number `i` of a head is rotated with number `i + head_dim / 2`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// Radians per position, for each pair. A partial rope has 0 for the pairs that it leaves alone.
    pub frequencies: Vec<f32>,
    /// For each of the first pairs. The others follow time.
    pub axes: Vec<Axis>,
    /// Multiplies the pairs that turn, of queries and keys. Only YaRN's and LongRoPE's is not 1.
    pub gain: f32,
    /// See [`Self::query_gain`]. Only log-n attention's is not 0.
    pub log_gain: f32,
}

impl Rotary {
    /// Leaves heads as they are, for attention that gets its positions elsewhere.
    pub fn identity(head_dim: usize) -> Self {
        Self { frequencies: vec![0.0; head_dim / 2], axes: Vec::new(), gain: 1.0, log_gain: 0.0 }
    }

    /// Log-n attention's factor on a query, which grows past the trained length.
    pub fn query_gain(&self, position: usize) -> f32 {
        (((position + 1) as f32).log2() * self.log_gain).max(1.0)
    }

    /// How far each pair turns. It is an f32 product because upstream's is.
    pub fn angles(&self, position: RopePosition) -> impl Iterator<Item = f32> {
        let axes = self.axes.iter().chain(std::iter::repeat(&Axis::Time));
        self.frequencies.iter().zip(axes).map(move |(frequency, &axis)| position[axis as usize] as f32 * frequency)
    }

    /// The cosine and sine for each pair, times the gain.
    pub fn cos_sin(&self, position: RopePosition) -> impl Iterator<Item = (f32, f32)> {
        self.angles(position).zip(&self.frequencies).map(|(angle, &frequency)| {
            let gain = if frequency == 0.0 { 1.0 } else { self.gain };
            let (sin, cos) = angle.sin_cos();
            (cos * gain, sin * gain)
        })
    }
}
