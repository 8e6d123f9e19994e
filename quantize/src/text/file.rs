//! A calibration file: plain text, or JSON records if it is named so.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use halfbyte_core::checkpoint::refuse_lfs_pointer;
use halfbyte_core::text::with_plain_newlines;
use halfbyte_core::{Error, Result};

use super::pool::Pool;
use super::records;

pub fn read_start(path: &Path, max_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(max_bytes).read_to_end(&mut bytes));
    read.map_err(|cause| Error::file(path.display(), format!("cannot be read: {cause}")))?;
    Ok(bytes)
}

pub(super) fn read(path: &Path, max_bytes: u64, pool: &mut Pool) -> Result<()> {
    let bytes = read_start(path, max_bytes)?;
    let is_cut = bytes.len() as u64 == max_bytes;
    refuse_lfs_pointer(&path.display().to_string(), &bytes)?;
    let refuse = |problem: &str| Error::file(path.display(), problem);
    let mut text = decode(bytes, is_cut).ok_or_else(|| refuse("is not UTF-8 text; save it as UTF-8"))?;
    let extension = path.extension().unwrap_or_default().to_ascii_lowercase();
    if ["jsonl", "ndjson", "json"].iter().any(|json| extension == *json) {
        if is_cut {
            records::close_list(&mut text);
        }
        return records::read(text.as_bytes(), || is_cut, pool).map_err(|problem| refuse(&problem));
    }
    if text.contains('\0') {
        return Err(refuse("is not text; give a text or JSONL file"));
    }
    pool.add(&with_plain_newlines(&text))
}

/// Decodes UTF-8, or UTF-16 after a byte-order mark. A text that `is_cut` may end inside a character, which is dropped.
fn decode(bytes: Vec<u8>, is_cut: bool) -> Option<String> {
    let mut decoder = encoding_rs::UTF_8.new_decoder();
    let mut text = String::with_capacity(decoder.max_utf8_buffer_length_without_replacement(bytes.len())?);
    let (outcome, _) = decoder.decode_to_string_without_replacement(&bytes, &mut text, !is_cut);
    (outcome == encoding_rs::DecoderResult::InputEmpty).then_some(text)
}

#[test]
fn a_cut_at_any_byte_keeps_the_whole_characters_before_it() {
    // "aé🙂" from Python's codecs, and the length at which each character is whole.
    let cases: [(&[u8], [usize; 3]); 4] = [
        (b"a\xC3\xA9\xF0\x9F\x99\x82", [1, 3, 7]),
        (b"\xEF\xBB\xBFa\xC3\xA9\xF0\x9F\x99\x82", [4, 6, 10]),
        (b"\xFF\xFEa\0\xE9\0\x3D\xD8\x42\xDE", [4, 6, 10]),
        (b"\xFE\xFF\0a\0\xE9\xD8\x3D\xDE\x42", [4, 6, 10]),
    ];
    for (bytes, ends) in cases {
        for cut in ends[0]..=bytes.len() {
            let whole = String::from_iter("aé🙂".chars().take(ends.partition_point(|&end| end <= cut)));
            assert_eq!(decode(bytes[..cut].into(), true), Some(whole), "{bytes:?} cut at {cut}");
            assert_eq!(decode(bytes[..cut].into(), false).is_some(), ends.contains(&cut), "{bytes:?} ends at {cut}");
        }
    }
    assert_eq!(decode(b"caf\xE9 au lait".into(), true), None);
}
