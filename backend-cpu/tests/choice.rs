//! The kernels chosen on a known processor. `cargo xtask arm` emulates one, and names the family that it should get.

use std::num::NonZeroUsize;

use halfbyte_core::conformance::{self, Suite};
use halfbyte_cpu::{Kernels, open};

fn expected() -> Kernels {
    let name = std::env::var("HALFBYTE_EXPECTED_KERNELS").expect("run this test with `cargo xtask arm`");
    Kernels::ALL.into_iter().find(|kernels| kernels.name() == name).expect("no family has that name")
}

#[test]
fn the_fastest_family_is_chosen_and_agrees_with_the_reference() {
    let mut backend = open(None, NonZeroUsize::MIN).unwrap();
    let description = &backend.device().description;
    assert!(description.contains(expected().name()), "{description}");

    let mut verdicts = pollster::block_on(conformance::check(&mut *backend, Suite::Awkward, 0)).unwrap();
    verdicts.retain(|verdict| !verdict.passed());
    assert!(verdicts.is_empty(), "{verdicts:#?}");
}

#[test]
fn families_that_the_processor_lacks_are_refused() {
    for kernels in Kernels::ALL.into_iter().take_while(|&kernels| kernels != expected()) {
        let refusal = open(Some(kernels), NonZeroUsize::MIN).err().unwrap().to_string();
        assert!(refusal.ends_with(&format!("use {}", expected().name())), "{refusal}");
    }
}
