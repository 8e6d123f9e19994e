//! The slots of recurrent state.
//!
//! ```text
//! slots = [[[part; key_heads]; layers]; slots]
//! ```
//!
//! A part is all that one key head and its value heads keep: see [`super::delta_net`]. A slot is contiguous over the
//! layers, so one in use lies in huge pages, and one that was never written takes no memory.

use halfbyte_core::Result;
use halfbyte_core::graph::{StateId, StateShape};
use halfbyte_core::step::SlotId;

use crate::memory::Buffer;
use crate::pool::Disjoint;

pub struct Slots {
    /// Where each layer starts in a slot, and the numbers in each of its parts.
    layers: Vec<[usize; 2]>,
    slot_numbers: usize,
    memory: Buffer,
}

impl Slots {
    pub fn new(shapes: &[StateShape], slots: usize) -> Result<Self> {
        let mut layers = Vec::new();
        let mut slot_numbers = 0;
        for shape in shapes {
            let numbers = shape.bytes() as usize / size_of::<f32>();
            layers.push([slot_numbers, numbers / shape.key_heads]);
            slot_numbers += numbers;
        }
        let memory = Buffer::sparse_in_huge_pages(slots.saturating_mul(slot_numbers * size_of::<f32>()))?;
        Ok(Self { layers, slot_numbers, memory })
    }

    pub fn layer(&mut self, state: StateId) -> Layer<'_> {
        let [start, part_numbers] = self.layers[state.0];
        let numbers = Disjoint::new(bytemuck::cast_slice_mut(&mut self.memory));
        Layer { numbers, start, part_numbers, slot_numbers: self.slot_numbers }
    }
}

/// One layer's share of every slot, for threads to update at once.
pub struct Layer<'a> {
    numbers: Disjoint<'a, f32>,
    start: usize,
    part_numbers: usize,
    slot_numbers: usize,
}

impl Layer<'_> {
    /// The start of `length` numbers from `offset` in a key head's part.
    #[inline(always)]
    pub fn locate(&self, slot: SlotId, key_head: usize, offset: usize, length: usize) -> *mut f32 {
        let part = slot.index() * self.slot_numbers + self.start + key_head * self.part_numbers;
        self.numbers.raw_part(part + offset, length)
    }
}

#[cfg(target_os = "linux")]
#[test]
fn only_slots_that_were_written_take_memory() {
    let resident_bytes = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find(|line| line.starts_with("VmRSS:")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() * 1024
    };
    // Qwen3.5-0.8B's layers, in 4 GB of slots.
    let shapes = [StateShape { key_heads: 16, value_heads: 16, key_dim: 128, value_dim: 128 }; 18];
    let before = resident_bytes();
    let mut slots = Slots::new(&shapes, 200).unwrap();
    // SAFETY: the number is in the slot, and there is one thread.
    unsafe { slots.layer(StateId(17)).locate(SlotId(199), 15, 0, 1).write_volatile(1.0) };
    // The margin is for the tests that run beside this one.
    assert!(resident_bytes() < before + 500_000_000);
}
