//! Times each launch of a step with timestamp queries, for profiles.

use std::ops::Range;
use std::rc::Rc;

use halfbyte_core::Result;
use halfbyte_core::backend::Profile;

use crate::gpu::{Buffer, Gpu, Usage};

/// A launch's start and end timestamps take two words each.
pub const WORDS_PER_LAUNCH: usize = 4;

pub struct Timer {
    queries: wgpu::QuerySet,
    resolved: Buffer,
    nanoseconds_per_tick: f32,
    names: Vec<String>,
    /// Where the timestamps go among the step's results.
    words: Range<usize>,
}

impl Timer {
    /// `None` if the device has no timestamps.
    pub fn new(gpu: &Rc<Gpu>, words: Range<usize>) -> Result<Option<Self>> {
        let Some(nanoseconds_per_tick) = gpu.tick() else { return Ok(None) };
        let settings =
            wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: words.len() as u32 / 2 };
        let queries = gpu.make(|device| device.create_query_set(&settings));
        let resolved = gpu.buffer(Usage::Timestamps, 4 * words.len())?;
        Ok(Some(Self { queries, resolved, nanoseconds_per_tick, names: Vec::new(), words }))
    }

    /// Settings for a pass that holds one launch.
    pub fn pass(&mut self, name: String) -> wgpu::ComputePassDescriptor<'_> {
        let first = 2 * self.names.len() as u32;
        self.names.push(name);
        let writes = wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(first),
            end_of_pass_write_index: Some(first + 1),
        };
        wgpu::ComputePassDescriptor { label: None, timestamp_writes: Some(writes) }
    }

    pub fn copy_out(&self, encoder: &mut wgpu::CommandEncoder, results: &Buffer) {
        encoder.resolve_query_set(&self.queries, 0..2 * self.names.len() as u32, &self.resolved.raw, 0);
        encoder.copy_buffer_to_buffer(
            &self.resolved.raw,
            0,
            &results.raw,
            4 * self.words.start as u64,
            4 * self.words.len() as u64,
        );
    }

    pub fn record(self, results: &[u32], profile: &mut Profile) {
        let timestamps: Vec<[u64; 2]> = bytemuck::pod_collect_to_vec(&results[self.words]);
        for (name, [start, end]) in self.names.into_iter().zip(timestamps) {
            let nanoseconds = end.saturating_sub(start) as f64 * f64::from(self.nanoseconds_per_tick);
            profile.entry(name).or_default().push(nanoseconds / 1e9);
        }
    }
}
