//! Modules, functions and launches.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};

use halfbyte_simulator::{DEFAULT_SHARED_LIMIT, Launch, Module};

use super::{Out, ensure, put};
use crate::context::Function;
use crate::driver::in_context;
use crate::handle::Handle;
use crate::status::{self, Result, fail};
use crate::work::Work;

/// # Safety
/// `pointer` is null, or a string that ends in a zero and outlives the result.
unsafe fn text<'a>(pointer: *const c_char) -> Result<Cow<'a, str>> {
    ensure(!pointer.is_null(), "a string is null")?;
    // SAFETY: promised by the caller.
    Ok(unsafe { CStr::from_ptr(pointer) }.to_string_lossy())
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleLoadData(handle: Out<Handle>, image: *const c_char) -> u32 {
    in_context("cuModuleLoadData", |context| {
        context.refuse_during_capture()?;
        // SAFETY: a PTX image ends in a zero.
        let module = Module::parse(&unsafe { text(image) }?)?;
        let capability = context.settings.capability;
        let newest = context.settings.newest_ptx();
        if module.version > newest {
            let reason = format!("PTX ISA {:?} is newer than the driver's {newest:?}", module.version);
            return fail(status::UNSUPPORTED_PTX_VERSION, reason);
        }
        if module.target > capability {
            return fail(
                status::INVALID_PTX,
                format!("the PTX is for sm_{}, and the device is sm_{capability}", module.target),
            );
        }
        let functions = module.kernels.into_iter().map(|kernel| {
            let dynamic_shared_limit = DEFAULT_SHARED_LIMIT.saturating_sub(kernel.static_shared);
            (kernel.name.clone(), context.functions.add(Function { kernel, dynamic_shared_limit }))
        });
        put(handle, context.modules.add(functions.collect()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuModuleUnload(module: Handle) -> u32 {
    in_context("cuModuleUnload", |context| {
        context.drain()?;
        for &function in context.modules.get(module)?.values() {
            context.functions.remove(function)?;
        }
        context.modules.remove(module)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuModuleGetFunction(handle: Out<Handle>, module: Handle, name: *const c_char) -> u32 {
    in_context("cuModuleGetFunction", |context| {
        // SAFETY: the name is a C string.
        let name = unsafe { text(name) }?;
        match context.modules.get(module)?.get(&*name) {
            Some(&function) => put(handle, function),
            None => fail(status::NOT_FOUND, format!("the module has no kernel `{name}`")),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuFuncSetAttribute(function: Handle, attribute: u32, value: i32) -> u32 {
    const MAX_DYNAMIC_SHARED_SIZE_BYTES: u32 = 8;
    const PREFERRED_SHARED_MEMORY_CARVEOUT: u32 = 9;
    in_context("cuFuncSetAttribute", |context| {
        let Function { kernel, dynamic_shared_limit } = context.functions.get(function)?;
        let room = context.device.shared_limit().saturating_sub(kernel.static_shared);
        match attribute {
            MAX_DYNAMIC_SHARED_SIZE_BYTES => {
                let reason = format!("{} has room for {room} bytes of dynamic shared memory, not {value}", kernel.name);
                ensure(value as usize <= room, &reason)?;
                *dynamic_shared_limit = value as usize;
                Ok(())
            }
            PREFERRED_SHARED_MEMORY_CARVEOUT => {
                ensure((-1..=100).contains(&value), "a carve-out is a percentage or -1")
            }
            _ => fail(status::INVALID_VALUE, format!("attribute {attribute} cannot be set")),
        }
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuLaunchKernel(
    function: Handle,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared: u32,
    stream: Handle,
    arguments: *const *const u8,
    extra: *const c_void,
) -> u32 {
    in_context("cuLaunchKernel", |context| {
        let Function { kernel, dynamic_shared_limit: limit } = context.functions.get(function)?;
        if !extra.is_null() {
            return fail(status::NOT_SUPPORTED, "arguments in `extra` are not simulated");
        }
        if shared as usize > *limit {
            let reason =
                format!("{} wants {shared} bytes of dynamic shared memory, but has opted in to {limit}", kernel.name);
            return fail(status::INVALID_VALUE, reason);
        }
        let mut parameters = Vec::new();
        for (index, place) in kernel.parameters.iter().enumerate() {
            ensure(!arguments.is_null(), "the arguments are null")?;
            parameters.resize(place.end, 0);
            // SAFETY: the caller gives a pointer for each parameter, to a value of that parameter's size.
            unsafe { arguments.add(index).read().copy_to(parameters[place.clone()].as_mut_ptr(), place.len()) };
        }
        let grid = [grid_x, grid_y, grid_z];
        let block = [block_x, block_y, block_z];
        let launch = Launch { grid, block, shared: shared as usize, parameters };
        context.device.check(kernel, &launch)?;
        context.enqueue(stream, Work::Kernel { function, launch })
    })
}
