//! Fuzz targets for the parsers that halfbyte has of its own. Each parses its input as a folder's file, and then uses
//! what it got. An error is a right answer; a panic, a hang or a large allocation is not.

mod archive;
mod checkpoints;
mod pickle;
mod safetensors;
mod sentencepiece;
mod tensors;
#[cfg(test)]
mod tests;
mod tiktoken;
mod tokenizer;
mod zip;

/// One parser under test.
pub struct Target {
    /// Its name in `cargo xtask fuzz`.
    pub name: &'static str,
    /// Small inputs that the parser accepts.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Parses an input, and counts the tensors that it then read or the tokens that it encoded.
    pub run: fn(&[u8]) -> halfbyte_core::Result<usize>,
}

/// Every target.
pub const TARGETS: [Target; 5] = [
    Target { name: "safetensors", seeds: safetensors::seeds, run: safetensors::run },
    Target { name: "pickle", seeds: pickle::seeds, run: pickle::run },
    Target { name: "zip", seeds: zip::seeds, run: zip::run },
    Target { name: "tiktoken", seeds: tiktoken::seeds, run: tiktoken::run },
    Target { name: "sentencepiece", seeds: sentencepiece::seeds, run: sentencepiece::run },
];
