use std::ops::Range;

use super::{Source, Tensors};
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
fn no_damage_to_a_torch_file_panics_or_points_outside_it() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/checkpoints/qwen2-bin/pytorch_model-00002-of-00002.bin");
    let intact = std::fs::read(path).unwrap();
    let mut random = Random::new(3);
    let mut opened = 0;
    for round in 0..6000 {
        let mut bytes = intact.clone();
        for _ in 0..1 + round % 4 {
            // The pickle is at the start, and the directory at the end.
            let at = if round % 2 == 0 { random.below(2000) } else { intact.len() - 1 - random.below(2000) };
            bytes[at] = [random.bits() as u8, 0xFF, intact[random.below(2000)]][random.below(3)];
        }
        bytes.truncate(if round % 50 == 0 { random.below(intact.len()) } else { intact.len() });
        let source = Memory(bytes);
        if let Ok(tensors) = pollster::block_on(Tensors::open(&source, &["pytorch_model.bin"])) {
            assert!(tensors.unwrap().sorted().iter().all(|tensor| tensor.extent().1.end <= source.0.len() as u64));
            opened += 1;
        }
    }
    assert!((500..5500).contains(&opened), "{opened}");
}
