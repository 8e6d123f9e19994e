//! Thinking as the opaque string that clients carry from turn to turn: a `signature`, or `encrypted_content`.
//!
//! It is only encoded. The same client may ask to see the thinking, and may write any that it likes into its history.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

const MARK: &str = "halfbyte:";

pub fn wrap(thought: &str) -> String {
    BASE64_STANDARD.encode([MARK, thought].concat())
}

/// `None` for the string of another service, from a chat that began there.
pub fn unwrap(opaque: &str) -> Option<String> {
    let text = String::from_utf8(BASE64_STANDARD.decode(opaque).ok()?).ok()?;
    text.strip_prefix(MARK).map(str::to_owned)
}
