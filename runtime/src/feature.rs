//! The parts that a build can leave out.

use halfbyte_core::Error;

/// One of this crate's Cargo features.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// The CUDA backend.
    Cuda,
    /// The WebGPU backend.
    Wgpu,
    /// Every download: hub models, hub data sets and linked images.
    Hub,
}

impl Feature {
    /// Whether this build has the feature.
    pub fn is_built_in(self) -> bool {
        match self {
            Self::Cuda => cfg!(feature = "cuda"),
            Self::Wgpu => cfg!(feature = "wgpu"),
            Self::Hub => cfg!(feature = "hub"),
        }
    }

    /// The reason to give when a build without the feature is asked for it.
    pub fn missing(self) -> Error {
        let reason = |name| format!("halfbyte was built without its `{name}` feature");
        match self {
            Self::Cuda => Error::Backend(reason("cuda")),
            Self::Wgpu => Error::Backend(reason("wgpu")),
            Self::Hub => Error::Download(reason("hub")),
        }
    }
}
