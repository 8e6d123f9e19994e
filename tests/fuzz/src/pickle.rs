//! A state dict's pickle. The input is put in a sound archive, so that no check of the zip reader stands before it.

use halfbyte_core::Result;

use crate::archive::{self, Format};
use crate::{checkpoints, tensors};

/// As large as the largest tensor of the seeds. Every storage is these same bytes.
static STORAGE: [u8; 192 << 10] = [0; _];
const STORAGE_NAMES: [&str; 16] = [
    "data/0", "data/1", "data/2", "data/3", "data/4", "data/5", "data/6", "data/7", "data/8", "data/9", "data/10",
    "data/11", "data/12", "data/13", "data/14", "data/15",
];

/// `{"w": Parameter}` of 2 × 2 floats in protocol 4, whose opcodes the checkpoints do not use.
pub const ONE_PARAMETER: &[u8] = b"\x80\x04\x95\0\0\0\0\0\0\0\0}\x94\x8c\x01w\
    \x8c\x0ctorch._utils\x94\x8c\x12_rebuild_parameter\x93h\x01\x8c\x12_rebuild_tensor_v2\x93\
    ((\x8c\x07storage\x8c\x05torch\x8c\x0cFloatStorage\x93\x8c\x010\x8c\x03cpuK\x04tQ\
    K\0\x8a\x08\x02\0\0\0\0\0\0\0J\x02\0\0\0\x86K\x02K\x01\x86\x89}tR\x88}\x87Rs.";

pub fn run(input: &[u8]) -> Result<usize> {
    let file = archive::write(Format::Zip32, &[(&["data.pkl"], input), (&STORAGE_NAMES, &STORAGE)]);
    tensors::read_all("pytorch_model.bin", &file)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let saved =
        ["00001", "00002"].map(|shard| checkpoints::read(&format!("qwen2-bin/pytorch_model-{shard}-of-00002.bin")));
    saved.iter().map(|file| first_member(file)).chain([ONE_PARAMETER]).map(Vec::from).collect()
}

/// PyTorch writes the pickle first, and a data descriptor after it.
fn first_member(file: &[u8]) -> &[u8] {
    let length_at = |at: usize| usize::from(u16::from_le_bytes([file[at], file[at + 1]]));
    let rest = &file[30 + length_at(26) + length_at(28)..];
    &rest[..rest.windows(4).position(|bytes| bytes == b"PK\x07\x08").unwrap()]
}
