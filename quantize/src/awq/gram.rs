//! A Gram matrix as an ordinary matmul, for a backend that has no kernel of its own for it. The rows are transposed, and
//! are then both the weight and its input.

use halfbyte_core::Result;
use halfbyte_core::backend::{Backend, Gram};
use halfbyte_core::weights::{Float, Floats, Role, Slab, SlabData, WeightId};

use crate::calibration::run_linear;
use crate::settings::STEP_ROWS;

/// The rows that are gathered before they go to the device. All sums come back each time, so fewer would cost more.
pub const STAGED_ROWS: usize = 2048;
/// The columns of sums that one weight makes. Rows above a band are skipped.
const BAND_COLUMNS: usize = 1024;
const WEIGHT: WeightId = WeightId(usize::MAX);

/// What rows of `width` numbers take while they are staged, and then transposed.
pub fn staging_bytes(width: usize) -> u64 {
    (2 * (STAGED_ROWS + STEP_ROWS) * (width + BAND_COLUMNS) * size_of::<f32>()) as u64
}

pub fn add_as_matmul(backend: &mut dyn Backend, Gram { rows, width, sums }: Gram) -> Result<()> {
    let columns = sums.len() / width;
    let length = (rows.len() / width).next_multiple_of(Gram::ALIGNMENT);
    // GPUs multiply in f16, so each column is brought into its range.
    let mut scales = vec![f32::MIN_POSITIVE; width];
    for row in rows.chunks(width) {
        scales.iter_mut().zip(row).for_each(|(scale, number)| *scale = scale.max(number.abs()));
    }
    let mut transposed = vec![0.0; width * length];
    for (first, tile) in (0..).step_by(Gram::ALIGNMENT).zip(rows.chunks(Gram::ALIGNMENT * width)) {
        for (column, (into, scale)) in transposed.chunks_mut(length).zip(&scales).enumerate() {
            into[first..].iter_mut().zip(tile.chunks(width)).for_each(|(into, row)| *into = row[column] / scale);
        }
    }

    for first in (0..columns).step_by(BAND_COLUMNS) {
        let band = first..columns.min(first + BAND_COLUMNS);
        let data = SlabData::Dense(Floats::from_f32(Float::F16, &transposed[first * length..band.end * length]));
        let slab = Slab { outputs: 0..band.len(), inputs: 0..length, data };
        let batches = transposed[first * length..].chunks(STEP_ROWS * length).map(|rows| Ok(rows.to_vec()));
        run_linear(backend, None, (WEIGHT, Role::Projection, slab), batches, |_, batch, products| {
            for (row, products) in (first + batch * STEP_ROWS..).zip(products.chunks(band.len())) {
                let terms = products.iter().zip(&scales[band.clone()]);
                for (sum, (product, scale)) in sums[row * columns + first..].iter_mut().zip(terms) {
                    *sum += product * scale * scales[row];
                }
            }
            Ok(())
        })?;
    }
    Ok(())
}
