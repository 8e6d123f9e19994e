//! The lines between the last that was written and the last that was read.
//!
//! A line that is done waits here for those before it, and meanwhile its place in the engine goes to a later one. So a
//! long answer stalls nothing until the window is full.

use std::collections::BTreeMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use anyhow::Result;
use halfbyte_server::{Offline, Reply};

use super::input::Line;
use super::output::Output;
use super::progress::Progress;
use super::record::Record;
use super::request::Requests;

/// For the requests that run and the records that wait: some 100,000 short answers.
const MAX_HELD_BYTES: usize = 64 << 20;
/// How often a silent engine is checked for having hung.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

/// A reply, with its line's number.
type Done = (usize, halfbyte::Result<Reply>);

pub struct Window<'a> {
    offline: &'a Offline,
    requests: Requests,
    progress: Progress,
    /// By line number, each with the bytes that it counts for.
    records: BTreeMap<usize, (Record, usize)>,
    held_bytes: usize,
    running: usize,
    max_running: usize,
    channel: (Sender<Done>, Receiver<Done>),
}

impl<'a> Window<'a> {
    pub fn new(offline: &'a Offline, requests: Requests, progress: Progress, batch_size: usize) -> Self {
        Self {
            offline,
            requests,
            progress,
            records: BTreeMap::new(),
            held_bytes: 0,
            running: 0,
            // A second batch is tokenized and queued, so that a free row is taken in the very next step.
            max_running: 2 * batch_size,
            channel: channel(),
        }
    }

    /// Answers every line, and writes the records in order.
    pub fn run(mut self, lines: impl Iterator<Item = Result<Line>>, output: &mut Output) -> Result<()> {
        let mut lines = lines.fuse();
        loop {
            while let Some(first) = self.records.first_entry().filter(|first| first.get().0.is_whole()) {
                let (record, bytes) = first.remove();
                self.held_bytes -= bytes;
                output.write(&record)?;
            }
            let has_room = self.running < self.max_running && self.held_bytes < MAX_HELD_BYTES;
            if has_room && let Some(line) = lines.next().transpose()? {
                self.start(&line, output.fingerprint.record_id(&line))?;
            } else if self.running > 0 {
                self.await_reply()?;
            } else {
                self.progress.finish();
                return Ok(());
            }
        }
    }

    fn start(&mut self, line: &Line, id: String) -> Result<()> {
        let number = line.number;
        let (custom_id, request) = self.requests.read(line);
        let mut record = Record::new(id, custom_id, number);
        match request {
            Ok(request) => {
                let sender = self.channel.0.clone();
                let done = move |reply| drop(sender.send((number, reply)));
                self.offline.post(request.route, serde_json::to_vec(&request.body)?, done);
                self.running += 1;
            }
            Err(problem) => {
                record.refuse(&problem);
                self.progress.count(0);
            }
        }
        let bytes = record.bytes() + line.bytes.len();
        self.hold(number, record, bytes);
        Ok(())
    }

    fn await_reply(&mut self) -> Result<()> {
        let done = self.channel.1.recv_timeout(POLL_INTERVAL);
        // What a failed engine says of a line is not that line's answer, and must not be written.
        self.offline.check()?;
        if let Ok((number, reply)) = done
            && let Some((mut record, bytes)) = self.records.remove(&number)
        {
            self.running -= 1;
            self.held_bytes -= bytes;
            self.progress.count(record.answer(reply?)?);
            let bytes = record.bytes();
            self.hold(number, record, bytes);
        }
        Ok(())
    }

    fn hold(&mut self, number: usize, record: Record, bytes: usize) {
        self.held_bytes += bytes;
        self.records.insert(number, (record, bytes));
    }
}
