//! Stream order. Work is only queued, and runs when the host could first tell that it has not.

use std::collections::HashSet;

use crate::context::{Context, EventState};
use crate::handle::Handle;
use crate::status::{self, Result, fail};
use crate::stream::{Capture, DEFAULT};
use crate::work::Work;

impl Context {
    /// Queues `work`, or adds it to the capture that `stream` is in.
    pub fn enqueue(&mut self, stream: Handle, work: Work) -> Result {
        let reason = "the default stream was used while a blocking stream captures";
        self.invalidate_captures(status::STREAM_CAPTURE_IMPLICIT, reason, |_, blocking, _| {
            blocking && stream == DEFAULT
        })?;
        match &mut self.streams.get(stream)?.capture {
            Some(Capture { invalidated: true, .. }) => {
                return fail(status::STREAM_CAPTURE_INVALIDATED, "the capture is invalid");
            }
            Some(capture) => capture.work.push(work),
            None => self.queue.push((stream, work)),
        }
        Ok(())
    }

    /// Runs what `stream` has queued and what that is ordered after, and nothing else.
    pub fn synchronize(&mut self, stream: Handle) -> Result {
        self.refuse_if_capturing(stream, "a capturing stream cannot be queried or waited for")?;
        self.refuse_during_capture()?;
        self.run_stream(stream, self.queue.len())
    }

    /// Runs what comes before the latest record of `event`. Work queued after that record stays queued.
    pub fn synchronize_event(&mut self, event: Handle) -> Result {
        if let EventState::Captured(stream) = self.events.get(event)?.state {
            let reason = "the event was last recorded in a capture";
            self.invalidate_captures(status::CAPTURED_EVENT, reason, |handle, _, _| handle == stream)?;
            return fail(status::CAPTURED_EVENT, reason);
        }
        self.refuse_during_capture()?;
        match self.pending_record(event) {
            Some((stream, end)) => self.run_stream(stream, end),
            None => Ok(()),
        }
    }

    /// The stream of the record that `event` waits for, and the length of the queue up to and including that record.
    fn pending_record(&self, event: Handle) -> Option<(Handle, usize)> {
        let latest = self.events.items.get(&event)?.records;
        let index = self.queue.iter().position(|(_, work)| match *work {
            Work::Record { event: recorded, serial } => recorded == event && serial == latest,
            _ => false,
        })?;
        Some((self.queue[index].0, index + 1))
    }

    /// Runs `stream`'s work among the first `end` items of the queue, and the work that it is ordered after.
    fn run_stream(&mut self, stream: Handle, end: usize) -> Result {
        let blocking = |stream| self.streams.items.get(&stream).is_some_and(|stream| stream.blocking);
        let mut needed = HashSet::from([stream]);
        let mut after_blocking = false;
        let mut after_default = stream == DEFAULT;
        let mut now = Vec::new();
        let mut later = Vec::new();
        for (owner, work) in self.queue.drain(..end).rev() {
            let is_implicitly_ordered = (after_default && blocking(owner)) || (after_blocking && owner == DEFAULT);
            if needed.contains(&owner) || is_implicitly_ordered {
                needed.insert(owner);
                after_default |= owner == DEFAULT;
                after_blocking |= blocking(owner);
                now.push((owner, work));
            } else {
                later.push((owner, work));
            }
        }
        self.queue.splice(..0, later.into_iter().rev());
        now.reverse();
        self.run_all(now)
    }

    /// Runs the work of every stream, as a free does.
    pub fn drain(&mut self) -> Result {
        self.refuse_during_capture()?;
        let queue = std::mem::take(&mut self.queue);
        self.run_all(queue)
    }

    /// Whether `stream` has work that will never end.
    pub fn is_hung(&self, stream: Handle) -> bool {
        self.hangs_before(stream, self.queue.len())
    }

    /// Whether `event` is queued behind work that will never end.
    pub fn is_event_hung(&self, event: Handle) -> bool {
        self.pending_record(event).is_some_and(|(stream, end)| self.hangs_before(stream, end))
    }

    fn hangs_before(&self, stream: Handle, end: usize) -> bool {
        self.queue[..end].iter().any(|(owner, work)| *owner == stream && matches!(work, Work::InjectedHang))
    }
}
