//! SHA-256 in hex, as `sha256sum` prints it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use ring::digest::{Context, Digest, SHA256, digest};

/// The checksums of the files that a conversion wrote, by name.
pub type Checksums = BTreeMap<String, String>;

pub fn of_bytes(bytes: &[u8]) -> String {
    hex(digest(&SHA256, bytes))
}

pub fn of_file(path: &Path) -> io::Result<String> {
    let mut file = File::open(path)?;
    let mut hash = Context::new(&SHA256);
    let mut buffer = vec![0; 256 << 10];
    while let count @ 1.. = file.read(&mut buffer)? {
        hash.update(&buffer[..count]);
    }
    Ok(hex(hash.finish()))
}

pub fn hex(hash: Digest) -> String {
    hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
