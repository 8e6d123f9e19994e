//! The choices that depend on the card. The defaults suit an H200, and `gpu_check.py` tries the others.

use halfbyte_core::{Error, Result};

const VARIABLE: &str = "HALFBYTE_CUDA_TUNE";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tuning {
    /// The most rows that `gemv` takes. More go to a GEMM.
    pub gemv_rows: usize,
    /// The rows of the largest GEMM tile.
    pub gemm_rows: usize,
    /// The blocks for each SM that split-k attention aims at.
    pub attention_blocks: usize,
}

impl Default for Tuning {
    fn default() -> Self {
        Self { gemv_rows: 8, gemm_rows: 128, attention_blocks: 2 }
    }
}

impl Tuning {
    pub fn from_environment() -> Result<Self> {
        Self::parse(&std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy())
    }

    /// Reads `name=value` pairs, separated by commas.
    fn parse(text: &str) -> Result<Self> {
        let mut tuning = Self::default();
        for pair in text.split(',').map(str::trim).filter(|pair| !pair.is_empty()) {
            let refuse = |fix: String| Error::Request(format!("{VARIABLE} has {pair:?}; {fix}"));
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let (choice, allowed): (_, &[usize]) = match name {
                "gemv_rows" => (&mut tuning.gemv_rows, &[1, 2, 4, 8]),
                "gemm_rows" => (&mut tuning.gemm_rows, &[16, 32, 64, 128]),
                "attention_blocks" => (&mut tuning.attention_blocks, &[1, 2, 4]),
                _ => return Err(refuse("it takes gemv_rows, gemm_rows and attention_blocks".into())),
            };
            let value = value.parse().ok().filter(|value| allowed.contains(value));
            *choice = value.ok_or_else(|| refuse(format!("{name} must be one of {allowed:?}")))?;
        }
        Ok(tuning)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairs_change_their_own_choices_and_anything_else_is_refused_with_what_is_allowed() {
        let tuned = Tuning { gemv_rows: 4, gemm_rows: 64, ..Tuning::default() };
        assert_eq!(Tuning::parse("gemv_rows=4, gemm_rows=64").unwrap(), tuned);
        for (text, fix) in [("gemm_rows=48", "[16, 32, 64, 128]"), ("gemv_rows", "[1, 2, 4, 8]"), ("a=1", "gemv_rows")]
        {
            let message = Tuning::parse(text).unwrap_err().to_string();
            assert!(message.contains(VARIABLE) && message.contains(fix), "{message}");
        }
    }
}
