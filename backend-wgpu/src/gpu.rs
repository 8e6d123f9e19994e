//! The device. Everything that is made on it or sent to it passes here, to be counted, and its errors surface here.

use std::cell::{Cell, RefCell};
use std::mem::take;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_channel::oneshot;
use halfbyte_core::backend::StepTimeout;
use halfbyte_core::{Error, Result};
use wgpu::{BufferUsages, ErrorFilter};

/// A lack of memory causes validation errors too, so it comes last here and is reported first.
const FILTERS: [ErrorFilter; 3] = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];

const LESS_MEMORY: &str = "use --embedding int8, a smaller model, a shorter context, or the CPU backend";

/// What a device has been asked to do since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    /// Buffers, bind groups and pipelines made.
    pub objects: u64,
    /// Kernels started.
    pub dispatches: u64,
    /// Command buffers sent.
    pub submits: u64,
    /// Those sent since the host last waited for all work.
    pub unawaited_submits: u64,
    /// The most of those that loading has left in flight.
    pub most_loading_submits: u64,
    /// Times that the host waited for steps. One wait may bring several readbacks.
    pub waits: u64,
    /// Mapped buffers read.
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
    last_submission: Cell<Option<u64>>,
    timeout: Cell<Duration>,
}

type ScopeError = Pin<Box<dyn Future<Output = Option<wgpu::Error>>>>;

/// The work submitted up to some point.
struct Fence {
    /// The last of it. With none, a wait is for all work.
    submission: Option<u64>,
    /// Its errors since the fence before.
    errors: Vec<ScopeError>,
}

/// A mapping that has been asked for.
pub struct Readback {
    bytes: u64,
    mapped: oneshot::Receiver<Result<(), wgpu::BufferAsyncError>>,
    fence: Fence,
}

pub enum Usage {
    Storage,
    /// Storage that can also be bound as a uniform.
    Vector,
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
        let timeout = Cell::new(StepTimeout::DEFAULT);
        Rc::new(Self {
            device,
            queue,
            binding_bytes,
            scopes,
            lost,
            counts: Cell::default(),
            last_submission: Cell::new(None),
            timeout,
        })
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
            Usage::Storage | Usage::Vector if size > self.binding_bytes => {
                return Err(Error::Memory(format!(
                    "the model needs a buffer of {size} bytes, but the GPU's largest is {}; use a smaller model or batch",
                    self.binding_bytes
                )));
            }
            Usage::Storage => BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
            Usage::Vector => BufferUsages::STORAGE | BufferUsages::UNIFORM | BufferUsages::COPY_DST,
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
        self.count(|counts| {
            counts.submits += 1;
            counts.unawaited_submits += 1;
        });
        self.last_submission.set(platform::submit(&self.queue, encoder.finish()));
    }

    pub(crate) fn set_timeout(&self, timeout: Duration) {
        self.timeout.set(timeout);
    }

    /// Copies all of `from`, in a submit of its own.
    pub(crate) fn copy(&self, from: &Buffer, into: &Buffer) {
        let mut encoder = self.encoder();
        encoder.copy_buffer_to_buffer(&from.raw, 0, &into.raw, 0, from.raw.size());
        self.submit(encoder);
    }

    /// Waits for all submitted work, and reports any error since the last wait.
    async fn finish(&self) -> Result<()> {
        self.count(|counts| {
            counts.most_loading_submits = counts.most_loading_submits.max(take(&mut counts.unawaited_submits))
        });
        let (done, finished) = oneshot::channel();
        self.queue.on_submitted_work_done(move || _ = done.send(()));
        // That call puts pending writes in a submission of its own, which is later than the last one known here.
        self.wait(Fence { submission: None, ..self.fence() }, finished).await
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

    /// Asks for the first words of a readback buffer, as the work submitted so far leaves them.
    pub(crate) fn start_read(&self, buffer: &Buffer, words: usize) -> Readback {
        let (done, mapped) = oneshot::channel();
        let bytes = (words * size_of::<u32>()) as u64;
        buffer.raw.map_async(wgpu::MapMode::Read, 0..bytes, move |outcome| _ = done.send(outcome));
        Readback { bytes, mapped, fence: self.fence() }
    }

    /// Waits for that work, and for none that was submitted later.
    pub(crate) async fn finish_read(
        &self,
        buffer: &Buffer,
        Readback { bytes, mapped, fence }: Readback,
    ) -> Result<Vec<u32>> {
        self.count(|counts| {
            counts.readbacks += 1;
            counts.bytes_read += bytes;
        });
        self.wait(fence, mapped).await?.map_err(lost)?;
        let words = bytemuck::pod_collect_to_vec(&buffer.raw.get_mapped_range(0..bytes).map_err(lost)?);
        buffer.raw.unmap();
        Ok(words)
    }

    /// Waits for all submitted work, and reads the first words of a readback buffer.
    pub(crate) async fn read(&self, buffer: &Buffer, words: usize) -> Result<Vec<u32>> {
        self.finish_read(buffer, self.start_read(buffer, words)).await
    }

    fn fence(&self) -> Fence {
        // Every scope is popped before any is awaited, so a browser answers them in one round trip.
        let scopes = self.scopes.take().into_iter().rev();
        let errors = scopes.map(|scope| Box::pin(scope.pop()) as ScopeError).collect();
        self.scopes.replace(FILTERS.map(|filter| self.device.push_error_scope(filter)).into());
        Fence { submission: self.last_submission.get(), errors }
    }

    async fn wait<T>(&self, Fence { submission, errors }: Fence, event: oneshot::Receiver<T>) -> Result<T> {
        let outcome = match platform::block(&self.device, submission, self.timeout.get()) {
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

    /// Lets all submitted work end, which frees dropped buffers.
    pub(crate) fn block(&self) -> Result<()> {
        platform::block(&self.device, None, self.timeout.get())
    }
}

/// wgpu's own `poll` panics if the device is lost during the wait, so this goes through its core.
#[cfg(not(target_arch = "wasm32"))]
mod platform {
    use super::{Duration, Error, Result, lost};

    /// Returns the submission's index, unless it failed.
    pub fn submit(queue: &wgpu::Queue, commands: wgpu::CommandBuffer) -> Option<u64> {
        queue.as_core()?.submit(&[commands.as_core()?])
    }

    /// Waits for one submission, or for all, and fires their callbacks.
    pub fn block(device: &wgpu::Device, submission_index: Option<u64>, timeout: Duration) -> Result<()> {
        let device = device.as_core().ok_or_else(|| lost("it is not native"))?;
        match device.poll(wgpu::wgt::PollType::Wait { submission_index, timeout: Some(timeout) }) {
            Ok(_) => Ok(()),
            Err(error) if matches!(error.to_poll_error(), Some(wgpu::PollError::Timeout)) => {
                let seconds = timeout.as_secs_f64();
                Err(Error::Backend(format!("the GPU did not finish a step in {seconds} s; check its driver")))
            }
            Err(error) => Err(lost(error)),
        }
    }
}

/// A browser fires callbacks by itself, and resets a GPU that hangs.
#[cfg(target_arch = "wasm32")]
mod platform {
    use super::{Duration, Result};

    pub fn submit(queue: &wgpu::Queue, commands: wgpu::CommandBuffer) -> Option<u64> {
        queue.submit([commands]);
        None
    }

    pub fn block(_: &wgpu::Device, _: Option<u64>, _: Duration) -> Result<()> {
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
