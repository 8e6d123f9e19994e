//! Resizing that gives Pillow's very bytes, since models were trained on those: weights in fixed point, one direction at
//! a time, rounded to bytes in between.

use std::f64::consts::PI;

const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

/// For each new pixel, the first old one that it draws on and the weights from there.
type Taps = Vec<(usize, Vec<i32>)>;

/// Pillow's resampling filters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// A sinc in a window of three pixels.
    Lanczos,
    /// A triangle.
    Bilinear,
    /// Keys' cubic.
    Bicubic,
}

/// Keys' cubic convolution kernel.
pub fn cubic(sharpness: f64, distance: f64) -> f64 {
    match distance.abs() {
        x @ ..1.0 => ((sharpness + 2.0) * x - (sharpness + 3.0)) * x * x + 1.0,
        x @ ..2.0 => (((x - 5.0) * x + 8.0) * x - 4.0) * sharpness,
        _ => 0.0,
    }
}

impl Filter {
    /// Resizes rows of RGB from one width and height to another.
    pub fn resize(self, pixels: &[u8], [width, height]: [usize; 2], [new_width, new_height]: [usize; 2]) -> Vec<u8> {
        // Pillow 13's rule. Earlier versions mostly go across first, which moves some bytes by one.
        let goes_down_first = new_height < height && height + 2 * new_width > new_height + 2 * width;
        if goes_down_first {
            return self.across(&self.down(pixels, height, new_height), width, new_width);
        }
        self.down(&self.across(pixels, width, new_width), height, new_height)
    }

    fn across(self, pixels: &[u8], width: usize, new_width: usize) -> Vec<u8> {
        if width == new_width {
            return pixels.to_vec();
        }
        let taps = self.taps(width, new_width);
        let mut resized = Vec::with_capacity(pixels.len() / width * new_width);
        for row in pixels.chunks(3 * width) {
            for (first, weights) in &taps {
                let mut sums = [HALF; 3];
                for (pixel, weight) in row.as_chunks::<3>().0[*first..].iter().zip(weights) {
                    sums = [0, 1, 2].map(|channel| sums[channel] + i32::from(pixel[channel]) * weight);
                }
                resized.extend(sums.map(to_byte));
            }
        }
        resized
    }

    fn down(self, pixels: &[u8], height: usize, new_height: usize) -> Vec<u8> {
        if height == new_height {
            return pixels.to_vec();
        }
        let row_bytes = pixels.len() / height;
        let mut resized = Vec::with_capacity(row_bytes * new_height);
        for (first, weights) in self.taps(height, new_height) {
            let mut sums = vec![HALF; row_bytes];
            for (row, weight) in pixels.chunks(row_bytes).skip(first).zip(weights) {
                for (sum, &level) in sums.iter_mut().zip(row) {
                    *sum += i32::from(level) * weight;
                }
            }
            resized.extend(sums.into_iter().map(to_byte));
        }
        resized
    }

    /// Shrinking widens the filter.
    fn taps(self, old: usize, new: usize) -> Taps {
        let scale = old as f64 / new as f64;
        let filter_scale = scale.max(1.0);
        let radius = self.radius() * filter_scale;
        let of_pixel = |pixel: usize| {
            let centre = (pixel as f64 + 0.5) * scale;
            let support = (centre - radius + 0.5) as usize..old.min((centre + radius + 0.5) as usize);
            let weights = Vec::from_iter(
                support.clone().map(|at| self.weight((at as f64 - centre + 0.5) * filter_scale.recip())),
            );
            let total: f64 = weights.iter().sum();
            (
                support.start,
                weights.iter().map(|weight| (weight / total * f64::from(2 * HALF)).round() as i32).collect(),
            )
        };
        (0..new).map(of_pixel).collect()
    }

    fn radius(self) -> f64 {
        match self {
            Self::Lanczos => 3.0,
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        match self {
            _ if distance.abs() >= self.radius() => 0.0,
            Self::Lanczos => sinc(distance) * sinc(distance / 3.0),
            Self::Bilinear => 1.0 - distance.abs(),
            Self::Bicubic => cubic(-0.5, distance),
        }
    }
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}
