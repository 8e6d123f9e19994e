//! NCCL's all-reduce, with one thread and one communicator for each card. The library is loaded only when it is needed.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};
use std::ptr::{null_mut, with_exposed_provenance_mut};
use std::rc::Rc;
use std::sync::{OnceLock, mpsc};
use std::time::Duration;

use cudarc::driver::sys::{CUstream, cuStreamQuery};
use cudarc::nccl::sys::{self, ncclComm_t, ncclDataType_t, ncclRedOp_t, ncclUniqueId};
use halfbyte_core::communicator::Communicator;
use halfbyte_core::{Error, Result};
use libloading::Library;

use super::{Buffer, Gpu, Pinned, TIMEOUT_VARIABLE, call};

/// 2.9 is the first that a CUDA graph can record.
const OLDEST_VERSION: c_int = 20_900;
/// For each stage of connecting, which takes seconds where it works.
const CONNECT_TIME: Duration = Duration::from_secs(120);
const LINK_ADVICE: &str = "check the cards' links with NCCL_DEBUG=INFO, try NCCL_P2P_DISABLE=1";

/// A plain number, because a newer library may give a status that cudarc's enum lacks.
type Status = u32;

/// cudarc's own functions would look for `libnccl.so`, which only development packages have.
struct Nccl {
    unique_id: unsafe extern "C" fn(*mut ncclUniqueId) -> Status,
    init_rank: unsafe extern "C" fn(*mut ncclComm_t, c_int, ncclUniqueId, c_int) -> Status,
    all_reduce: unsafe extern "C" fn(u64, u64, usize, ncclDataType_t, ncclRedOp_t, ncclComm_t, CUstream) -> Status,
    async_error: unsafe extern "C" fn(ncclComm_t, *mut Status) -> Status,
    abort: unsafe extern "C" fn(ncclComm_t) -> Status,
    destroy: unsafe extern "C" fn(ncclComm_t) -> Status,
    version: unsafe extern "C" fn(*mut c_int) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Nccl {
    fn load() -> Option<Self> {
        // SAFETY: the library is never unloaded, and each field has the type that `nccl.h` gives its function.
        unsafe {
            let versioned = Library::new("libnccl.so.2").ok().map(|library| &*Box::leak(Box::new(library)));
            let library = versioned.or_else(|| sys::is_culib_present().then(|| sys::culib()))?;
            Some(Self {
                unique_id: *library.get(b"ncclGetUniqueId").ok()?,
                init_rank: *library.get(b"ncclCommInitRank").ok()?,
                all_reduce: *library.get(b"ncclAllReduce").ok()?,
                async_error: *library.get(b"ncclCommGetAsyncError").ok()?,
                abort: *library.get(b"ncclCommAbort").ok()?,
                destroy: *library.get(b"ncclCommDestroy").ok()?,
                version: *library.get(b"ncclGetVersion").ok()?,
                error_string: *library.get(b"ncclGetErrorString").ok()?,
            })
        }
    }

    fn check(&self, status: Status, action: &str) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: every status has a static string.
        let cause = unsafe { CStr::from_ptr((self.error_string)(status)) }.to_string_lossy();
        Err(Error::Backend(format!("NCCL failed to {action}: {cause}; NCCL_DEBUG=INFO says more")))
    }
}

fn nccl() -> Result<&'static Nccl> {
    static NCCL: OnceLock<Option<Nccl>> = OnceLock::new();
    let problem = "--tp needs NCCL, and libnccl.so.2 was not found; install libnccl2, or put it on LD_LIBRARY_PATH";
    NCCL.get_or_init(Nccl::load).as_ref().ok_or_else(|| Error::Backend(problem.into()))
}

pub fn require_nccl() -> Result<()> {
    let nccl = nccl()?;
    let mut version = 0;
    // SAFETY: the pointer is to a local.
    nccl.check(unsafe { (nccl.version)(&mut version) }, "give its version")?;
    let problem = || Error::Backend(format!("--tp needs NCCL 2.9 or later, not version {version}; upgrade libnccl2"));
    (version >= OLDEST_VERSION).then_some(()).ok_or_else(problem)
}

/// How long a rank waits for its abort, so that a process which exits on the error has stopped its kernels first.
const ABORT_WAIT: Duration = Duration::from_millis(500);

pub struct NcclComm {
    nccl: &'static Nccl,
    /// Null once it has been aborted.
    handle: Cell<ncclComm_t>,
    communicator: Communicator,
}

impl NcclComm {
    /// Fails if any rank has, and then stops this card's kernels from waiting for it.
    pub(super) fn check(&self) -> Result<()> {
        let mut status = 0;
        let healthy = self.communicator.check().and_then(|()| {
            // SAFETY: the handle is live until the group fails, and the pointer is to a local.
            let asked = unsafe { (self.nccl.async_error)(self.handle.get(), &mut status) };
            self.nccl.check(asked.max(status), "finish an all-reduce")
        });
        healthy.map_err(|error| self.communicator.fail(error)).inspect_err(|_| self.abort())
    }

    /// An abort stops the kernels at once, but then waits until CUDA graphs are destroyed, so it gets a thread.
    fn abort(&self) {
        let abort = self.nccl.abort;
        let handle = self.handle.replace(null_mut()).expose_provenance();
        if handle != 0 {
            // SAFETY: the handle was live, and this is its last use.
            let abort = move || unsafe { abort(with_exposed_provenance_mut(handle)) };
            let (running, ended) = mpsc::channel::<()>();
            std::thread::Builder::new().spawn(move || (abort(), drop(running))).ok();
            ended.recv_timeout(ABORT_WAIT).ok();
        }
    }
}

impl Drop for NcclComm {
    fn drop(&mut self) {
        if self.check().is_ok() {
            // SAFETY: the handle is live, and this is its only owner.
            unsafe { (self.nccl.destroy)(self.handle.get()) };
        }
    }
}

/// An all-reduce that any thread can queue, with its handles as numbers.
struct AllReduce {
    nccl: &'static Nccl,
    comm: usize,
    stream: usize,
    address: u64,
    count: usize,
}

impl AllReduce {
    fn queue(self) -> Result<()> {
        let Self { nccl, address, count, .. } = self;
        let comm = with_exposed_provenance_mut(self.comm);
        let stream = with_exposed_provenance_mut(self.stream);
        let float = ncclDataType_t::ncclFloat32;
        // SAFETY: the communicator is live until the group fails, and NCCL allows an abort to end a call that blocks. The
        // address is the card's, which NCCL never reads here.
        let status = unsafe { (nccl.all_reduce)(address, address, count, float, ncclRedOp_t::ncclSum, comm, stream) };
        nccl.check(status, "queue an all-reduce")
    }
}

impl Gpu {
    /// Connects this card to the other ranks', each of which must call this too. NCCL may put off opening its links until
    /// the first all-reduce, so one is run here, where a broken link fails the load and cannot hang a request.
    pub fn join(self: &Rc<Self>, communicator: &Communicator) -> Result<()> {
        let nccl = nccl()?;
        let count = Buffer::holding(self, &[1f32])?;
        let mut sum = Pinned::zeroed(self, 1)?;
        let mut id = ncclUniqueId { internal: [0; 128] };
        if communicator.rank == 0 {
            // SAFETY: the pointer is to a local.
            nccl.check(unsafe { (nccl.unique_id)(&mut id) }, "start")?;
        }
        let ids = communicator.all_gather(&id.internal)?;
        id.internal.copy_from_slice(bytemuck::cast_slice(&ids[0]));
        let ranks = communicator.ranks();
        let rank = communicator.rank;
        let init = move || {
            let mut handle = null_mut();
            // SAFETY: the pointer is to a local, and this card's context is current.
            let status = unsafe { (nccl.init_rank)(&mut handle, ranks as c_int, id, rank as c_int) };
            nccl.check(status, "connect the cards").map(|()| handle.expose_provenance())
        };
        let handle = Cell::new(with_exposed_provenance_mut(self.in_time(communicator, "connect the cards", init)?));
        self.nccl_comm.get_or_init(|| NcclComm { nccl, handle, communicator: communicator.clone() });

        let all_reduce = self.prepare_all_reduce(count.address(), 1)?;
        self.in_time(communicator, "start its first all-reduce", move || all_reduce.queue())?;
        sum.receive(0..1, count.address())?;
        // SAFETY: the stream lives as long as `self`.
        let finished = self.poll_for(self.connect_time(), || unsafe { cuStreamQuery(self.stream.handle()) })?;
        finished.ok_or_else(|| self.give_up(communicator, "finish its first all-reduce"))?;
        let counted = f32::from_bits(sum.words()[0]);
        let miscounted = || Error::Backend(format!("NCCL summed {ranks} ones to {counted}; {LINK_ADVICE}"));
        (counted == ranks as f32).then_some(()).ok_or_else(miscounted)
    }

    fn connect_time(&self) -> Duration {
        self.timeout.get().given(CONNECT_TIME).limit
    }

    /// Makes a call that blocks forever on a broken link, on a thread that can be left behind.
    fn in_time<T: Send + 'static>(
        &self,
        communicator: &Communicator,
        action: &str,
        blocking: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let context = self.context.expose_provenance();
        let (reply, answer) = mpsc::channel();
        let work = move || {
            // SAFETY: the context is retained until this thread answers, and for good if it is given up on.
            let current = unsafe { call!(cuCtxSetCurrent(with_exposed_provenance_mut(context))) };
            reply.send(current.and_then(|()| blocking())).ok();
        };
        let cannot_start = |cause| Error::Backend(format!("cannot start a thread for NCCL: {cause}"));
        std::thread::Builder::new().spawn(work).map_err(cannot_start)?;
        answer.recv_timeout(self.connect_time()).map_err(|_| self.give_up(communicator, action))?
    }

    /// Fails the group, which aborts this card's communicator when it is dropped.
    fn give_up(&self, communicator: &Communicator, action: &str) -> Error {
        self.stalled.set(true);
        let seconds = self.connect_time().as_secs_f64();
        let problem = format!("NCCL did not {action} in {seconds} s; {LINK_ADVICE}, or raise {TIMEOUT_VARIABLE}");
        communicator.fail(Error::Backend(problem))
    }

    /// Queues the sum, over all ranks and in place, of `count` f32 at `address`.
    pub fn all_reduce(&self, address: u64, count: usize) -> Result<()> {
        self.prepare_all_reduce(address, count)?.queue()
    }

    fn prepare_all_reduce(&self, address: u64, count: usize) -> Result<AllReduce> {
        let NcclComm { nccl, handle, communicator } =
            self.nccl_comm.get().ok_or_else(|| Error::Backend("an all-reduce has no other ranks".into()))?;
        communicator.check()?;
        let stream = self.stream.handle().expose_provenance();
        Ok(AllReduce { nccl, comm: handle.get().expose_provenance(), stream, address, count })
    }
}
