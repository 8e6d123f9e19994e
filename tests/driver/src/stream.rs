//! Stream order and capture. Work is only queued, and runs when the host could first tell that it has not.

use std::collections::HashSet;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::time::Instant;

use halfbyte_simulator::Launch;

use crate::clique::Communicator;
use crate::context::{Context, EventState, Handle, Pinned};
use crate::status::{self, Result, fail};
use crate::trace;

/// The legacy default stream, which is ordered with every blocking stream.
pub const DEFAULT: Handle = 0;

pub struct Stream {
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

pub enum Work {
    Fill {
        to: u64,
        length: usize,
        value: u8,
    },
    /// From pageable memory, which is read at the call.
    Write {
        to: u64,
        values: Vec<u8>,
    },
    Upload {
        to: u64,
        from: Pinned,
        length: usize,
    },
    Download {
        to: Pinned,
        from: u64,
        length: usize,
    },
    Copy {
        to: u64,
        from: u64,
        length: usize,
    },
    Kernel {
        function: Handle,
        launch: Launch,
    },
    /// The `serial`th record of an event.
    Record {
        event: Handle,
        serial: u64,
    },
    AllReduce {
        communicator: Arc<Communicator>,
        call: usize,
        from: u64,
        to: u64,
        count: usize,
    },
    /// With the next node to run.
    Graph(Arc<[Work]>, usize),
    InjectedFault,
    InjectedHang,
}

impl Context {
    /// Fails, and invalidates them, if there are captures that `offends` picks.
    fn spoil_captures(
        &mut self,
        status: u32,
        reason: &str,
        offends: impl Fn(Handle, bool, &Capture) -> bool,
    ) -> Result {
        let mut result = Ok(());
        for (&handle, stream) in &mut self.streams.items {
            if let Some(capture) = stream.capture.as_mut().filter(|capture| offends(handle, stream.blocking, capture)) {
                capture.invalidated = true;
                result = fail(status, reason);
            }
        }
        result
    }

    /// For calls that a graph could not replay.
    pub fn refuse_during_capture(&mut self) -> Result {
        self.spoil_captures(status::STREAM_CAPTURE_UNSUPPORTED, "not allowed during a capture", |_, _, capture| {
            capture.mode == Mode::Global
                || capture.mode == Mode::ThreadLocal && capture.thread == thread::current().id()
        })
    }

    pub fn refuse_if_capturing(&mut self, stream: Handle, reason: &str) -> Result {
        self.streams.get(stream)?;
        self.spoil_captures(status::STREAM_CAPTURE_UNSUPPORTED, reason, |handle, _, _| handle == stream)
    }

    pub fn enqueue(&mut self, stream: Handle, work: Work) -> Result {
        let reason = "the default stream was used while a blocking stream captures";
        self.spoil_captures(status::STREAM_CAPTURE_IMPLICIT, reason, |_, blocking, _| blocking && stream == DEFAULT)?;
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
            self.spoil_captures(status::CAPTURED_EVENT, reason, |handle, _, _| handle == stream)?;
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

    /// Stops at an all-reduce that waits for another rank, and leaves the rest queued.
    fn run_all(&mut self, mut queue: Vec<(Handle, Work)>) -> Result {
        for done in 0..queue.len() {
            let outcome = match &mut queue[done].1 {
                Work::Graph(nodes, next) => {
                    nodes[*next..].iter().try_for_each(|node| self.run(node, true).map(|()| *next += 1))
                }
                work => self.run(work, false),
            };
            match &outcome {
                Ok(()) => continue,
                Err(waiting) if waiting.status == status::NOT_READY => {
                    drop(self.queue.splice(..0, queue.drain(done..)))
                }
                Err(fault) => self.fault = Some(fault.clone()),
            }
            return outcome;
        }
        Ok(())
    }

    fn run(&mut self, work: &Work, in_graph: bool) -> Result {
        let memory = &mut self.device.memory;
        let gone = |what| status::Failure { status: status::ILLEGAL_ADDRESS, reason: format!("a graph uses {what}") };
        match *work {
            Work::Fill { to, length, value } => memory.fill(to, length, value)?,
            Work::Write { to, ref values } => memory.write(to, values)?,
            Work::Upload { to, from, length } => {
                let buffer = self.pinned.get(from.buffer).map_err(|_| gone("freed pinned memory"))?;
                memory.write(to, &buffer[from.offset..][..length])?;
            }
            Work::Download { to, from, length } => {
                let buffer = self.pinned.get(to.buffer).map_err(|_| gone("freed pinned memory"))?;
                memory.read(from, &mut buffer[to.offset..][..length])?;
            }
            Work::Copy { to, from, length } => memory.copy(to, from, length)?,
            Work::Kernel { function, ref launch } => {
                let kernel = &self.functions.get(function).map_err(|_| gone("an unloaded module"))?.kernel;
                trace::kernel(&kernel.name, in_graph, launch, &self.device.launch(kernel, launch)?);
            }
            Work::Record { event, serial } => {
                if !in_graph
                    && let Some(event) = self.events.items.get_mut(&event)
                    && event.records == serial
                {
                    event.state = EventState::Reached(Instant::now());
                }
            }
            Work::AllReduce { ref communicator, call, from, to, count } => {
                let mut bytes = vec![0; 4 * count];
                memory.read(from, &mut bytes)?;
                let sum =
                    communicator.reduce(call, bytes.as_chunks().0.iter().copied().map(f32::from_ne_bytes).collect())?;
                memory.write(to, &Vec::from_iter(sum.into_iter().flat_map(f32::to_ne_bytes)))?;
                trace::all_reduce(in_graph);
            }
            Work::Graph(..) => return fail(status::INVALID_VALUE, "a graph holds another"),
            Work::InjectedFault => {
                return fail(status::ILLEGAL_ADDRESS, "the fault that HALFBYTE_SIM_FAIL_LAUNCH asked for");
            }
            // A test cannot wait forever, so this stands in for it.
            Work::InjectedHang => {
                return fail(status::LAUNCH_TIMEOUT, "this call would block forever on the hung launch");
            }
        }
        Ok(())
    }
}
