//! The end of an embedding model. Its graph's last op taps each output row before the final norm.

/// A final RMS norm that the host applies to tapped rows, so that no backend needs a kernel for it.
#[derive(Clone, Debug)]
pub struct HostNorm {
    /// The norm's gains.
    pub gains: Vec<f32>,
    /// The norm's epsilon.
    pub epsilon: f32,
}

/// Makes an input's vector from its last row.
#[derive(Clone, Debug)]
pub struct Pooler {
    /// The model's final norm.
    pub norm: HostNorm,
    /// Whether the graph has no head, so that the model only embeds.
    pub replaces_head: bool,
}

impl Pooler {
    /// The vector of one tapped row, or `None` if a number is NaN or infinite.
    pub(super) fn pool(&self, tap: &[f32], output_row: usize) -> Option<Vec<f32>> {
        let vector = self.norm.normalize(tap, output_row);
        vector.iter().all(|x| x.is_finite()).then_some(vector)
    }
}

impl HostNorm {
    /// One row of a tapped value, normalised.
    pub(super) fn normalize(&self, tap: &[f32], row: usize) -> Vec<f32> {
        let width = self.gains.len();
        let row = &tap[row * width..][..width];
        let mean_square = row.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>() / row.len() as f64;
        let scale = (mean_square + f64::from(self.epsilon)).sqrt().recip() as f32;
        row.iter().zip(&self.gains).map(|(x, gain)| x * scale * gain).collect()
    }
}
