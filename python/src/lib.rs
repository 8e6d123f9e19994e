//! `halfbyte._native`, under the Python package in `../halfbyte`. Its types are in `_native.pyi` there.
//!
//! Nothing here works on its caller's thread: each call starts a [`job::Job`], which Python waits for. So the GIL is
//! free, and Ctrl-C and asyncio's cancellation take effect at once.

mod answers;
mod images;
mod job;
mod json;
mod manner;
mod model;
mod prompt;
mod trials;
mod trim;

use pyo3::pymodule;

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::path::PathBuf;
    use std::sync::{Mutex, PoisonError};

    use halfbyte_cli::embedded;
    use pyo3::prelude::*;

    use crate::images::Source;
    #[pymodule_export]
    use crate::job::Job;
    #[pymodule_export]
    use crate::model::Model;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    /// An interrupted conversion holds its folder until it notices, so the next waits for that.
    static CONVERTING: Mutex<()> = Mutex::new(());

    #[pyfunction]
    fn load(arguments: Vec<OsString>) -> Job {
        Job::start(|worker| {
            worker.take_console();
            Ok(Model::new(embedded::load(arguments, worker.cancelled())?))
        })
    }

    #[pyfunction]
    fn quantize(arguments: Vec<OsString>) -> Job {
        Job::start(|worker| {
            let _turn = CONVERTING.lock().unwrap_or_else(PoisonError::into_inner);
            worker.take_console();
            embedded::quantize(arguments)
        })
    }

    #[pyfunction]
    fn decode_image(mut source: Source) -> Job {
        Job::start(move |worker| {
            let image = source.decode(None, worker)?;
            let (width, rgb) = image.as_rgb();
            Ok((width, rgb.to_vec()))
        })
    }

    #[pyfunction]
    fn set_launcher(python: PathBuf, arguments: Vec<OsString>) {
        halfbyte_server::set_launcher(python, arguments);
    }

    #[pyfunction]
    fn main(py: Python<'_>, words: Vec<OsString>) -> u8 {
        py.detach(|| halfbyte_cli::main(words))
    }
}
