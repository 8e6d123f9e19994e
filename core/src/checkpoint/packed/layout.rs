//! The formats of quantized layers that halfbyte reads.

/// How a quantized layer's tensors are named and packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    AwqGemm,
    AwqGemv,
    Gptq,
    PackQuantized,
    IntQuantized,
}

impl Layout {
    pub fn method(self) -> Method {
        match self {
            Self::AwqGemm | Self::AwqGemv => Method::Awq,
            Self::Gptq => Method::Gptq,
            Self::PackQuantized | Self::IntQuantized => Method::CompressedTensors,
        }
    }

    /// The suffixes of the tensors of zero points, and of each input's group.
    pub fn optional_tensors(self) -> [&'static str; 2] {
        match self.method() {
            Method::Awq | Method::Gptq => ["qzeros", "g_idx"],
            Method::CompressedTensors => ["weight_zero_point", "weight_g_idx"],
        }
    }
}

impl std::fmt::Display for Layout {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "{}{}", self.method(), if *self == Self::AwqGemv { " gemv" } else { "" })
    }
}

/// A family of formats, as users know it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// AutoAWQ's layouts.
    Awq,
    /// AutoGPTQ's layout.
    Gptq,
    /// The integer layouts of compressed-tensors.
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
