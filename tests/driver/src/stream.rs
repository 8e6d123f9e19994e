//! A stream, and the capture that it may be in.

use std::thread::ThreadId;

use crate::handle::Handle;
use crate::work::Work;

/// The legacy default stream, which is ordered with every blocking stream.
pub const DEFAULT: Handle = 0;

pub struct Stream {
    /// Whether it is ordered with the default stream.
    pub blocking: bool,
    pub capture: Option<Capture>,
}

impl Stream {
    pub fn new(blocking: bool) -> Self {
        Self { blocking, capture: None }
    }
}

pub struct Capture {
    pub mode: Mode,
    pub thread: ThreadId,
    pub work: Vec<Work>,
    pub invalidated: bool,
}

/// Which threads a capture bars from allocating, freeing and waiting.
#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    Global,
    ThreadLocal,
    Relaxed,
}
