//! Rearranges row-major matrices of any element.

pub fn transposed<T: Copy>(matrix: &[T], width: usize) -> Vec<T> {
    let mut columns = Vec::with_capacity(matrix.len());
    for column in 0..width {
        columns.extend(matrix.chunks_exact(width).map(|row| row[column]));
    }
    columns
}

pub fn take_rows<T: Copy>(matrix: &[T], width: usize, rows: &[usize]) -> Vec<T> {
    Vec::from_iter(rows.iter().map(|row| &matrix[row * width..][..width])).concat()
}

pub fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
