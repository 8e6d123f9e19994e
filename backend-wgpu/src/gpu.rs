//! The device. Everything that is made on it or sent to it passes here, to be counted, and its errors surface here.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use futures_channel::oneshot;
use halfbyte_core::{Error, Result};
use wgpu::{BufferUsages, ErrorFilter};

/// A lack of memory causes validation errors too, so it comes last here and is reported first.
const FILTERS: [ErrorFilter; 3] = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];

const LESS_MEMORY: &str = "use a smaller model, a shorter context, or the CPU backend";

/// What a device has been asked to do since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Buffers, bind groups and pipelines made.
    pub objects: u64,
    /// Kernels started.
    pub dispatches: u64,
    /// Command buffers sent.
    pub submits: u64,
    /// Buffers mapped.
    pub readbacks: u64,
    /// The bytes in those mappings.
    pub bytes_read: u64,
    /// The bytes in buffers that are alive.
    pub buffer_bytes: u64,
}

/// An open device.
pub struct Gpu {
    device: wgpu::Device,
    queue: wgpu::Queue,
    binding_bytes: u64,
    /// Always open. Errors arrive late, and only scopes say which work they belong to.
    scopes: RefCell<Vec<wgpu::ErrorScopeGuard>>,
    lost: Arc<OnceLock<String>>,
    counts: Cell<Counts>,
}

pub enum Usage {
    Storage,
    Uniform,
    Readback,
    Timestamps,
}

/// Freed when dropped, where a browser would wait for its garbage collector.
pub struct Buffer {
    pub raw: wgpu::Buffer,
    gpu: Rc<Gpu>,
}

impl Buffer {
    pub fn bytes(&self) -> usize {
        self.raw.size() as usize
    }

    /// Takes effect before the next submit.
    pub fn write<T: bytemuck::Pod>(&self, offset: usize, numbers: &[T]) {
        self.gpu.queue.write_buffer(&self.raw, offset as u64, bytemuck::cast_slice(numbers));
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        self.gpu.count(|counts| counts.buffer_bytes -= self.raw.size());
        self.raw.destroy();
    }
}

impl Gpu {
    pub(crate) fn new(device: wgpu::Device, queue: wgpu::Queue, binding_bytes: u64) -> Rc<Self> {
        let lost = Arc::new(OnceLock::new());
        let notify = Arc::clone(&lost);
        device.set_device_lost_callback(move |reason, message| {
            notify.get_or_init(|| if message.is_empty() { format!("{reason:?}").to_lowercase() } else { message });
        });
        let scopes = RefCell::new(FILTERS.map(|filter| device.push_error_scope(filter)).into());
        Rc::new(Self { device, queue, binding_bytes, scopes, lost, counts: Cell::default() })
    }

    /// What it has been asked to do.
    pub fn counts(&self) -> Counts {
        self.counts.get()
    }

    /// The memory that wgpu has taken from the driver, with whatever is unused in it. Not every driver says.
    pub fn reserved_bytes(&self) -> Option<u64> {
        self.device.generate_allocator_report().map(|report| report.total_reserved_bytes)
    }

    /// Loses the device, as a driver's reset would.
    pub fn destroy(&self) {
        self.device.destroy();
    }

    pub(crate) fn count(&self, change: impl FnOnce(&mut Counts)) {
        let mut counts = self.counts.get();
        change(&mut counts);
        self.counts.set(counts);
    }

    /// The size of the largest buffer that a kernel can be given.
    pub(crate) fn binding_bytes(&self) -> usize {
        self.binding_bytes as usize
    }

    /// The nanoseconds in a timestamp's unit, if there are timestamps.
    pub(crate) fn tick(&self) -> Option<f32> {
        self.device.features().contains(wgpu::Features::TIMESTAMP_QUERY).then(|| self.queue.get_timestamp_period())
    }

    pub(crate) fn make<T>(&self, make: impl FnOnce(&wgpu::Device) -> T) -> T {
        self.count(|counts| counts.objects += 1);
        make(&self.device)
    }

    /// Zeroed, and large enough to bind to any kernel.
    pub(crate) fn buffer(self: &Rc<Self>, usage: Usage, bytes: usize) -> Result<Buffer> {
        let size = (bytes as u64).max(64).next_multiple_of(16);
        let usage = match usage {
            Usage::Storage if size > self.binding_bytes => {
                return Err(Error::Memory(format!(
                    "the model needs a buffer of {size} bytes, but the GPU's largest is {}; use a smaller model or batch",
                    self.binding_bytes
                )));
            }
            Usage::Storage => BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
            Usage::Uniform => BufferUsages::UNIFORM | BufferUsages::COPY_DST,
            Usage::Readback => BufferUsages::MAP_READ | BufferUsages::COPY_DST,
            Usage::Timestamps => BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC,
        };
        let settings = wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.count(|counts| counts.buffer_bytes += size);
        Ok(Buffer { raw: self.make(|device| device.create_buffer(&settings)), gpu: Rc::clone(self) })
    }

    pub(crate) fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    pub(crate) fn submit(&self, encoder: wgpu::CommandEncoder) {
        self.count(|counts| counts.submits += 1);
        self.queue.submit([encoder.finish()]);
    }

    /// Copies all of `from`, in a submit of its own.
    pub(crate) fn copy(&self, from: &Buffer, into: &Buffer) {
        let mut encoder = self.encoder();
        encoder.copy_buffer_to_buffer(&from.raw, 0, &into.raw, 0, from.raw.size());
        self.submit(encoder);
    }

    /// Waits for all submitted work, and reports any error since the last wait.
    async fn finish(&self) -> Result<()> {
        let (done, finished) = oneshot::channel();
        self.queue.on_submitted_work_done(move || _ = done.send(()));
        self.wait(finished).await
    }

    /// Like [`Self::finish`], while a model loads. Some drivers meet one that is too big by dying.
    pub(crate) async fn finish_loading(&self) -> Result<()> {
        self.finish().await.map_err(|error| match self.lost.get() {
            Some(cause) => Error::Memory(format!(
                "the GPU was lost with {} MB asked for, so the model is probably too big for it ({cause}); {LESS_MEMORY}",
                self.megabytes()
            )),
            None => error,
        })
    }

    /// Waits likewise, and reads the first words of a readback buffer.
    pub(crate) async fn read(&self, buffer: &Buffer, words: usize) -> Result<Vec<u32>> {
        let ((done, mapped), range) = (oneshot::channel(), 0..4 * words as u64);
        self.count(|counts| {
            (counts.readbacks, counts.bytes_read) = (counts.readbacks + 1, counts.bytes_read + range.end)
        });
        buffer.raw.map_async(wgpu::MapMode::Read, range.clone(), move |outcome| _ = done.send(outcome));
        self.wait(mapped).await?.map_err(lost)?;
        let words = bytemuck::pod_collect_to_vec(&buffer.raw.get_mapped_range(range).map_err(lost)?);
        buffer.raw.unmap();
        Ok(words)
    }

    async fn wait<T>(&self, event: oneshot::Receiver<T>) -> Result<T> {
        // All are asked for before any is awaited, so a browser answers them in one round trip.
        let errors = Vec::from_iter(self.scopes.take().into_iter().rev().map(wgpu::ErrorScopeGuard::pop));
        self.scopes.replace(FILTERS.map(|filter| self.device.push_error_scope(filter)).into());
        let outcome = match self.block() {
            Ok(()) => event.await.map_err(lost),
            Err(error) => Err(error),
        };
        for error in errors {
            match error.await {
                None => {}
                Some(_) if self.lost.get().is_some() => break,
                Some(wgpu::Error::OutOfMemory { .. }) => return Err(self.out_of_memory()),
                Some(error) => return Err(Error::Backend(format!("the GPU refused the work: {error}"))),
            }
        }
        self.lost.get().map_or(outcome, |cause| Err(lost(cause)))
    }

    fn out_of_memory(&self) -> Error {
        Error::Memory(format!("the GPU ran out of memory with {} MB asked for; {LESS_MEMORY}", self.megabytes()))
    }

    fn megabytes(&self) -> u64 {
        self.counts().buffer_bytes.div_ceil(1_000_000)
    }

    /// Lets submitted work end, which fires callbacks and frees dropped buffers.
    #[cfg(not(target_arch = "wasm32"))]
    pub(crate) fn block(&self) -> Result<()> {
        const PATIENCE: std::time::Duration = std::time::Duration::from_secs(120);
        // wgpu's own `poll` panics if the device is lost during the wait.
        let device = self.device.as_core().ok_or_else(|| lost("it is not native"))?;
        device
            .poll(wgpu::wgt::PollType::Wait { submission_index: None, timeout: Some(PATIENCE) })
            .map(drop)
            .map_err(lost)
    }

    /// A browser does that by itself.
    #[cfg(target_arch = "wasm32")]
    pub(crate) fn block(&self) -> Result<()> {
        Ok(())
    }
}

fn lost(cause: impl std::fmt::Display) -> Error {
    Error::Backend(format!("the GPU was lost ({cause}); load the model again"))
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // Scopes must close innermost first.
        self.scopes.take().into_iter().rev().for_each(drop);
        self.device.destroy();
    }
}
