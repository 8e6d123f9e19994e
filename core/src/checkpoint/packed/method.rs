//! The formats of quantized layers that halfbyte reads.

/// A format of quantized layers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// AutoAWQ's GEMM layout.
    Awq,
    /// AutoGPTQ's layout.
    Gptq,
    /// The `pack-quantized` layout of compressed-tensors.
    CompressedTensors,
}

impl Method {
    /// As `quant_method` and `--model-format` spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Awq => "awq",
            Self::Gptq => "gptq",
            Self::CompressedTensors => "compressed-tensors",
        }
    }
}

impl std::fmt::Display for Method {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str(match self {
            Self::Awq => "AWQ",
            Self::Gptq => "GPTQ",
            Self::CompressedTensors => "compressed-tensors",
        })
    }
}
