//! The seeds, and one input of each kind that has broken a parser.

use crate::{TARGETS, pickle, safetensors, sentencepiece, tiktoken};

#[track_caller]
fn assert_refused(outcome: halfbyte_core::Result<usize>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}

/// A seed that is refused would leave the fuzzer at the parser's first check.
#[test]
fn every_seed_is_small_and_parsed_to_the_end() {
    for target in TARGETS {
        for (number, seed) in (target.seeds)().iter().enumerate() {
            assert!(seed.len() <= 4096, "seed {number} of {} has {} bytes", target.name, seed.len());
            let used = (target.run)(seed);
            assert!(matches!(used, Ok(1..)), "seed {number} of {}: {used:?}", target.name);
        }
    }
}

#[test]
fn an_empty_tensor_is_read_unless_its_other_dimensions_overflow() {
    let in_safetensors = |size: u64| {
        let header = format!(r#"{{"w": {{"dtype": "F32", "shape": [0, {size}, {size}], "data_offsets": [0, 0]}}}}"#);
        safetensors::run(header.as_bytes())
    };
    let in_pickle = |size: u64| {
        let start =
            b"}\x8c\x01wctorch._utils\n_rebuild_tensor_v2\n((\x8c\x07storagectorch\nFloatStorage\n\x8c\x010tQK\0";
        let size = [&b"\x8a\x08"[..], &size.to_le_bytes()].concat();
        pickle::run(&[&start[..], &size, &size, b"K\0\x87K\0K\0K\x01\x87tRs."].concat())
    };
    for open in [in_safetensors, in_pickle] {
        assert_eq!(open(3).unwrap(), 1);
        assert_refused(open(1 << 40), "impossible shape");
    }
}

/// Each can be cut anywhere into two others, so half a megabyte of them would make 360 MB of merges.
#[test]
fn tokens_of_every_length_are_refused_before_their_merges_are_made() {
    let runs = Vec::from_iter((2..=1024).map(|length| vec![b'Z'; length]));
    assert_refused(tiktoken::run(&[vec![tiktoken::LATER_TOKENS], runs.join(&0)].concat()), "long tokens");

    let field = |bytes: &[u8]| [&[0x0A, bytes.len() as u8 | 0x80, (bytes.len() >> 7) as u8], bytes].concat();
    let pieces = runs.iter().flat_map(|text| field(&field(text)));
    assert_refused(sentencepiece::run(&Vec::from_iter(pieces.chain(sentencepiece::seeds().remove(0)))), "long tokens");
}
