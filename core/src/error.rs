//! The one error type that every library crate returns.

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong. The message names the place, the cause and, where there is one, the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is missing, damaged, or asks for something that halfbyte does not implement.
    #[error("{path}: {problem}")]
    #[non_exhaustive]
    File {
        /// The file's path or address.
        path: String,
        /// The cause and the fix.
        problem: String,
    },
    /// A model could not be fetched from the hub.
    #[error("{0}")]
    Download(String),
    /// A prompt, message or option cannot be served as given. The model stays usable.
    #[error("{0}")]
    Request(String),
    /// The model does not fit in the device's memory.
    #[error("{0}")]
    Memory(String),
    /// The backend is unavailable or failed.
    #[error("{0}")]
    Backend(String),
}

impl Error {
    #[doc(hidden)]
    pub fn file(path: impl ToString, problem: impl ToString) -> Self {
        Self::File { path: path.to_string(), problem: problem.to_string() }
    }
}
