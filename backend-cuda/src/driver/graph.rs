//! CUDA graphs, and timing on the card's own clock.

use std::ptr::null_mut;
use std::rc::Rc;

use cudarc::driver::sys::{self, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL};
use halfbyte_core::Result;

use super::{Gpu, call};

/// An instantiated graph: many kernels for the price of one launch.
pub struct CudaGraph {
    gpu: Rc<Gpu>,
    executable: sys::CUgraphExec,
}

impl CudaGraph {
    /// Captures the launches that `queue` makes.
    pub fn new(gpu: &Rc<Gpu>, queue: impl FnOnce() -> Result<()>) -> Result<Self> {
        let mut graph = null_mut();
        let mut executable = null_mut();
        // SAFETY: the pointers are to locals, the capture ends on every path, and the graph is destroyed once.
        unsafe {
            call!(cuStreamBeginCapture_v2(gpu.stream, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))?;
            let captured = queue();
            let ended = call!(cuStreamEndCapture(gpu.stream, &mut graph));
            let built =
                captured.and(ended).and_then(|()| call!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            built?;
        }
        Ok(Self { gpu: Rc::clone(gpu), executable })
    }

    pub fn launch(&self) -> Result<()> {
        // SAFETY: both handles live as long as `self`.
        unsafe { call!(cuGraphLaunch(self.executable, self.gpu.stream)) }
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: this is the handle's only owner.
        self.gpu.release(|| unsafe { sys::cuGraphExecDestroy(self.executable) });
    }
}

pub struct Timer {
    gpu: Rc<Gpu>,
    events: [sys::CUevent; 2],
}

impl Timer {
    pub fn new(gpu: &Rc<Gpu>) -> Result<Self> {
        let mut timer = Self { gpu: Rc::clone(gpu), events: [null_mut(); 2] };
        for event in &mut timer.events {
            // SAFETY: the pointer is to a field.
            unsafe { call!(cuEventCreate(event, 0)) }?;
        }
        Ok(timer)
    }

    /// The seconds that the card takes over what `queue` gives it.
    pub fn time(&self, queue: impl FnOnce() -> Result<()>) -> Result<f64> {
        let [start, end] = self.events;
        let mut milliseconds = 0.0;
        // SAFETY: the events and the stream live as long as `self`, and both events are complete when compared.
        unsafe {
            call!(cuEventRecord(start, self.gpu.stream))?;
            queue()?;
            call!(cuEventRecord(end, self.gpu.stream))?;
            self.gpu.wait()?;
            call!(cuEventElapsedTime(&mut milliseconds, start, end))?;
        }
        Ok(f64::from(milliseconds) / 1e3)
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        for event in self.events.into_iter().filter(|event| !event.is_null()) {
            // SAFETY: this is the handle's only owner.
            self.gpu.release(|| unsafe { sys::cuEventDestroy_v2(event) });
        }
    }
}
