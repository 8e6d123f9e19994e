//! What a stream can queue and a graph can hold.

use std::sync::Arc;

use halfbyte_simulator::Launch;

use crate::clique::Communicator;
use crate::handle::Handle;

/// A place in page-locked host memory.
#[derive(Clone, Copy)]
pub struct Pinned {
    pub buffer: Handle,
    pub offset: usize,
}

pub enum Work {
    Fill {
        to: u64,
        length: usize,
        value: u8,
    },
    /// An upload from pageable memory, which is read at the call.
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
    /// A graph launch: its nodes, and the index of the next one to run.
    Graph(Arc<[Work]>, usize),
    InjectedFault,
    InjectedHang,
}
