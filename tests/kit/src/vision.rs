//! Holds a vision model to upstream's results, on any backend.

use halfbyte::Backend;
use halfbyte::internal::{Compiled, Workload};
use halfbyte_core::conformance::row_error;

use crate::chats::{Chatter, tiles};
use crate::checkpoints::{F32_TOLERANCE, VISION_SET, compiled_for, open};
use crate::expected::Expected;

/// Steps that end inside every image, and so short a turn for the tower that it takes its patches in chunks.
pub fn small_steps() -> Workload {
    Workload { rows: Some(7), output_rows: Some(1), ..Workload::default() }
}

/// The worst error in the vision tower's rows for one image, deepstack's included.
pub fn worst_feature_error(name: &str, model: &mut Compiled) -> f64 {
    let encoder = model.vision_encoder.as_mut().unwrap();
    let features = Vec::from_iter(tiles(&open(name).prompter().unwrap(), "images/wide.png").iter().map(|tile| {
        pollster::block_on(encoder.advance(&mut *model.backend, tile, &mut { u64::MAX })).unwrap().unwrap()
    }));
    let by_port = (0..features[0].len()).flat_map(|port| features.iter().flat_map(move |tile| &tile[port]));
    let ours = Vec::from_iter(by_port.copied());

    let tensors = Expected::of(name).tensors;
    let width = *tensors["wide.features"].shape.last().unwrap();
    let theirs = ["wide.features", "wide.deepstack"].into_iter().filter_map(|name| tensors.get(name));
    let theirs = Vec::from_iter(theirs.flat_map(|tensor| tensor.floats()));
    assert_eq!(ours.len(), theirs.len(), "{name}");
    ours.chunks(width).zip(theirs.chunks(width)).map(|(ours, theirs)| row_error(ours, theirs)).fold(0.0, f64::max)
}

/// Checks the tower's rows for one image, a chat about it, one with several images, and a follow-up turn with another
/// image. Returns the worst error.
pub fn worst_vision_error(name: &str, mut model: Compiled) -> f64 {
    let of_features = worst_feature_error(name, &mut model);
    let mut chatter = Chatter::new(name, model);
    let expected = Expected::of(name);
    let of_chats =
        chatter.worst_error(&expected, usize::MAX, |chat| chat.text.contains("ellipse") || chat.images() > 1);
    let has_follow_up = expected.chats.iter().any(|chat| chat.images() > 1 && chat.messages.len() > 1);
    // A model that has not learnt such a chat has only its first token on record.
    let of_follow_up =
        if has_follow_up { 0.0 } else { chatter.worst_error(&Expected::of(&format!("{name}-follow-up")), 1, |_| true) };
    of_features.max(of_chats).max(of_follow_up)
}

/// Every vision model gives upstream's numbers on a backend with float activations.
pub fn assert_sees(backend: Backend, ranks: usize, workload: Workload) {
    for name in VISION_SET {
        let error = worst_vision_error(name, compiled_for(name, backend, ranks, workload));
        assert!(error <= F32_TOLERANCE, "{name} on {ranks} ranks: {error}");
    }
}
