//! Progress and notices, for the caller to show.

/// What loading has to tell the user. The library itself prints nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Report<'a> {
    /// A file is downloading. Files come one at a time, and those already cached are not reported.
    Progress {
        /// The file's name in the repository.
        file: &'a str,
        /// Bytes on disk. Starts above zero on a resume, and falls back if the file has to start over.
        done: u64,
        /// The file's size in bytes.
        total: u64,
    },
    /// One line that explains a wait, or a choice made on the user's behalf.
    Notice(&'a str),
}

pub(crate) type Reporter<'a> = &'a mut dyn FnMut(Report<'_>);
