//! The suite that every backend passes, in each variant and within WebGPU's default limits.

use halfbyte_core::conformance::{Suite, check};
use halfbyte_test_kit::any_gpu::assert_all_passed;
use halfbyte_wgpu::{Options, Variant};

use crate::lavapipe;

fn assert_conforms(suite: Suite, options: Options) {
    let verdicts = pollster::block_on(check(&mut lavapipe::open(options), suite, 0)).unwrap();
    assert_all_passed(&format!("{suite:?}, {options:?}"), verdicts);
}

#[test]
fn kernels_agree_with_the_reference_at_awkward_shapes() {
    for variant in Variant::ALL {
        assert_conforms(Suite::Awkward, Options::strict(variant));
    }
}

/// With its default, the backend leaves most of these small matrices to `gemv`.
#[test]
fn the_gemm_agrees_with_the_reference_at_awkward_shapes() {
    for (f16, dot4) in [(false, false), (true, false), (false, true)] {
        let options = Options::strict(Variant { f16, dot4, subgroups: false });
        assert_conforms(Suite::Awkward, Options { enough_tiles: 1, ..options });
    }
}

/// `f16` changes only `gemm`, and `subgroups` only `gemv`, so these variants have every kernel between them.
#[test]
fn kernels_agree_with_the_reference_at_real_shapes() {
    for variant in Variant::ALL.into_iter().filter(|variant| variant.f16 == variant.subgroups) {
        assert_conforms(Suite::RealShapes, Options::strict(variant));
    }
}

/// As above, these variants have every matmul between them.
#[test]
fn experts_agree_with_the_reference() {
    for variant in Variant::ALL.into_iter().filter(|variant| variant.f16 == variant.subgroups) {
        assert_conforms(Suite::Experts, Options::strict(variant));
    }
}

/// Their kernels are the same in every variant, and this one has the tightest tolerances.
#[test]
fn delta_net_and_adapters_agree_with_the_reference() {
    for suite in [Suite::DeltaNet, Suite::Adapters] {
        assert_conforms(suite, Options::strict(Variant::default()));
    }
}

/// Variants differ only in their matmuls.
#[test]
fn attention_agrees_with_the_reference_in_an_int8_cache_with_wide_heads_and_past_position_32000() {
    for suite in [Suite::Int8Cache, Suite::WideHeads, Suite::Long] {
        assert_conforms(suite, Options::strict(Variant::default()));
    }
}
