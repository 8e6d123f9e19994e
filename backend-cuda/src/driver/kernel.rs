//! Loads and launches kernels. The driver compiles a module when it is first used, and caches the result on disk.

use std::collections::HashMap;
use std::ffi::CString;
use std::ptr::null_mut;

use cudarc::driver::sys::{self, CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES};
use halfbyte_core::{Error, Result};

use super::{Gpu, call};

#[derive(Default)]
pub(super) struct Loaded {
    modules: HashMap<String, sys::CUmodule>,
    functions: HashMap<(sys::CUmodule, &'static str), Function>,
}

struct Function {
    /// Null until the driver has found the kernel.
    handle: sys::CUfunction,
    /// The dynamic shared memory that it has opted in to.
    max_shared_bytes: usize,
}

impl Loaded {
    /// # Safety
    /// No [`Launch`] of these modules may be queued, or run later.
    pub unsafe fn unload(&mut self) {
        for (_, module) in self.modules.drain() {
            // SAFETY: the caller says that it is unused.
            unsafe { sys::cuModuleUnload(module) };
        }
    }

    fn module(&mut self, name: &str, capability: u32) -> Result<sys::CUmodule> {
        if let Some(&module) = self.modules.get(name) {
            return Ok(module);
        }
        let ptx =
            halfbyte_shaders::ptx(name, capability).ok_or_else(|| Error::Backend(format!("no CUDA module {name}")))?;
        let mut module = null_mut();
        // SAFETY: the text ends in NUL.
        unsafe { call!(cuModuleLoadData(&mut module, ptx.as_ptr().cast())) }?;
        self.modules.insert(name.to_owned(), module);
        Ok(module)
    }
}

/// A kernel with all that it needs to run. Every kernel takes one struct.
pub struct Launch {
    pub kernel: &'static str,
    function: sys::CUfunction,
    grid: [u32; 3],
    threads: u32,
    shared_bytes: u32,
    parameters: Vec<u64>,
}

impl Gpu {
    /// Loads the kernel and opts in to its shared memory, neither of which is allowed during graph capture.
    pub fn prepare(
        &self,
        (module, kernel): (&str, &'static str),
        grid: [usize; 3],
        (threads, shared_bytes): (usize, usize),
        parameters: &impl bytemuck::Pod,
    ) -> Result<Launch> {
        let mut loaded = self.kernels.borrow_mut();
        let module = loaded.module(module, self.card.capability)?;
        let function =
            loaded.functions.entry((module, kernel)).or_insert(Function { handle: null_mut(), max_shared_bytes: 0 });
        if function.handle.is_null() {
            let name = CString::new(kernel).unwrap_or_default();
            // SAFETY: the module is loaded, and the name ends in NUL.
            unsafe { call!(cuModuleGetFunction(&mut function.handle, module, name.as_ptr())) }?;
        }
        // The limit is only ever raised, so that launches prepared earlier stay valid.
        if shared_bytes > function.max_shared_bytes {
            // SAFETY: the function was just looked up.
            unsafe {
                call!(cuFuncSetAttribute(
                    function.handle,
                    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                    shared_bytes as i32
                ))
            }?;
            function.max_shared_bytes = shared_bytes;
        }
        Ok(Launch {
            kernel,
            function: function.handle,
            grid: grid.map(|blocks| blocks as u32),
            threads: threads as u32,
            shared_bytes: shared_bytes as u32,
            parameters: bytemuck::pod_collect_to_vec(bytemuck::bytes_of(parameters)),
        })
    }

    pub fn launch(&self, launch: &Launch) -> Result<()> {
        let Launch { function, grid: [x, y, z], threads, shared_bytes, .. } = *launch;
        let mut parameters = [launch.parameters.as_ptr().cast_mut().cast()];
        // SAFETY: the driver copies the struct before it returns. The addresses in it are on the card, where a wrong one
        // is a driver error and cannot touch this process's memory.
        unsafe {
            call!(cuLaunchKernel(
                function,
                x,
                y,
                z,
                threads,
                1,
                1,
                shared_bytes,
                self.stream,
                parameters.as_mut_ptr(),
                null_mut()
            ))
        }
    }
}
