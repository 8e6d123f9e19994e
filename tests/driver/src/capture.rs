//! The calls that stream capture forbids. Making one fails, and invalidates the capture.

use std::thread;

use crate::context::Context;
use crate::handle::Handle;
use crate::status::{self, Result, fail};
use crate::stream::{Capture, Mode};

impl Context {
    /// Invalidates each capture for which `is_violated(stream, is_blocking, capture)` holds, and fails if there is one.
    pub fn invalidate_captures(
        &mut self,
        status: u32,
        reason: &str,
        is_violated: impl Fn(Handle, bool, &Capture) -> bool,
    ) -> Result {
        let mut result = Ok(());
        for (&handle, stream) in &mut self.streams.items {
            if let Some(capture) =
                stream.capture.as_mut().filter(|capture| is_violated(handle, stream.blocking, capture))
            {
                capture.invalidated = true;
                result = fail(status, reason);
            }
        }
        result
    }

    /// Guards a call that a graph could not replay: an allocation, a free or a wait.
    pub fn refuse_during_capture(&mut self) -> Result {
        self.invalidate_captures(status::STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture", |_, _, capture| {
            match capture.mode {
                Mode::Global => true,
                Mode::ThreadLocal => capture.thread == thread::current().id(),
                Mode::Relaxed => false,
            }
        })
    }

    /// Guards a call that cannot be captured on `stream`.
    pub fn refuse_if_capturing(&mut self, stream: Handle, reason: &str) -> Result {
        self.streams.get(stream)?;
        self.invalidate_captures(status::STREAM_CAPTURE_UNSUPPORTED, reason, |handle, _, _| handle == stream)
    }
}
