//! Opens a weight file in memory, and reads its tensors.

use std::ops::Range;

use halfbyte_core::checkpoint::{Source, Tensors};
use halfbyte_core::{Pending, Result, ready};

/// Its reads panic outside the file, where no parser may look.
struct OneFile<'a>(&'a [u8]);

impl Source for OneFile<'_> {
    fn name(&self) -> &str {
        "model"
    }

    fn size<'a>(&'a self, _: &'a str) -> Pending<'a, Option<u64>> {
        ready(Ok(Some(self.0.len() as u64)))
    }

    fn read<'a>(&'a self, _: &'a str, range: Range<u64>) -> Pending<'a, Vec<u8>> {
        ready(Ok(self.0[range.start as usize..range.end as usize].to_vec()))
    }
}

/// Counts the tensors of the file called `name`. Each must lie within it, and a matrix's last row is read.
pub fn read_all(name: &str, file: &[u8]) -> Result<usize> {
    let source = OneFile(file);
    let size = file.len() as u64;
    let tensors = pollster::block_on(Tensors::of_file(&source, name, size))?;
    let tensors = tensors.sorted();
    for tensor in &tensors {
        let (_, bytes) = tensor.extent();
        assert!(bytes.start <= bytes.end && bytes.end <= size, "{tensor:?} is outside the file");
        if let [rows @ (1..), rest @ ..] = &tensor.shape[..] {
            let columns: usize = rest.iter().product();
            for part in [0..columns, columns / 2..columns] {
                // Integers and NaNs are refused here, which says nothing against the header.
                drop(pollster::block_on(tensor.read_floats(&source, rows - 1..*rows, part)));
            }
        }
    }
    Ok(tensors.len())
}
