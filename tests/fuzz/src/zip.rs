//! The zip archive of a `pytorch_model.bin`. The input is the whole file.

use halfbyte_core::Result;

use crate::archive::{self, Format};
use crate::pickle::ONE_PARAMETER;
use crate::tensors;

pub fn run(input: &[u8]) -> Result<usize> {
    tensors::read_all("pytorch_model.bin", input)
}

/// The checkpoints' own archives are too large to be seeds, and no part of one is an archive.
pub fn seeds() -> Vec<Vec<u8>> {
    let members: [(&[&str], &[u8]); 3] =
        [(&["data.pkl"], ONE_PARAMETER), (&["byteorder"], b"little"), (&["data/0"], &[0; 16])];
    [Format::Zip32, Format::Zip64].map(|format| archive::write(format, &members)).into()
}
