use std::ops::Range;

use super::*;
use crate::checkpoint::Tensors;
use crate::random::Random;
use crate::{Pending, ready};

struct Memory(Vec<u8>);

impl Source for Memory {
    fn name(&self) -> &str {
        "model"
    }

    fn size<'a>(&'a self, file: &'a str) -> Pending<'a, Option<u64>> {
        ready(Ok((file == "pytorch_model.bin").then_some(self.0.len() as u64)))
    }

    fn read<'a>(&'a self, _: &'a str, range: Range<u64>) -> Pending<'a, Vec<u8>> {
        ready(Ok(self.0[range.start as usize..range.end as usize].to_vec()))
    }
}

#[test]
fn a_pickle_that_calls_anything_else_is_refused_by_name() {
    for pickle in [&b"\x80\x02cos\nsystem\nX\x02\0\0\0id\x85R."[..], b"\x80\x04\x8c\x02os\x8c\x06system\x93."] {
        assert!(pickle::read(pickle).unwrap_err().contains("would call `os.system`"));
    }
}

#[test]
fn deep_and_doubling_objects_cost_no_more_than_their_bytes() {
    let deep = [&b"})"[..], &b"\x85".repeat(500_000), b"b."].concat();
    let doubling = [&b"})q\0"[..], &b"h\0\x86q\0".repeat(100_000), b"b."].concat();
    assert!([deep, doubling].iter().all(|pickle| pickle::read(pickle).unwrap().is_empty()));
}

#[test]
fn no_damage_panics_or_points_outside_the_file() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/checkpoints/qwen2-bin/pytorch_model-00002-of-00002.bin");
    let (sound, mut random, mut opened) = (std::fs::read(path).unwrap(), Random::new(3), 0);
    for round in 0..6000 {
        let mut bytes = sound.clone();
        for _ in 0..1 + round % 4 {
            // The pickle is at the start, and the directory at the end.
            let at = if round % 2 == 0 { random.below(2000) } else { sound.len() - 1 - random.below(2000) };
            bytes[at] = [random.bits() as u8, 0xFF, sound[random.below(2000)]][random.below(3)];
        }
        bytes.truncate(if round % 50 == 0 { random.below(sound.len()) } else { sound.len() });
        let source = Memory(bytes);
        if let Ok(tensors) = pollster::block_on(Tensors::open(&source)) {
            assert!(tensors.unwrap().sorted().iter().all(|tensor| tensor.extent().1.end <= source.0.len() as u64));
            opened += 1;
        }
    }
    assert!((500..5500).contains(&opened), "{opened}");
}
