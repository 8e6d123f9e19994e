//! Bounds the time of a call. Kilobytes of schema can take hours to compile, and nothing outside can interrupt wasm
//! that runs on the engine's own thread. But all such work allocates, so the allocator watches the clock, and traps.

#![expect(unsafe_code, reason = "an allocator's trait is unsafe")]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// As the server allows a schema's trial.
const MAX_MILLISECONDS: f64 = 10_000.0;
const ALLOCATIONS_PER_CHECK: u32 = 1024;

thread_local! {
    static DEADLINE: Cell<f64> = const { Cell::new(f64::INFINITY) };
    static ALLOCATIONS: Cell<u32> = const { Cell::new(0) };
}

pub fn in_time<T>(work: impl FnOnce() -> T) -> T {
    DEADLINE.set(js_sys::Date::now() + MAX_MILLISECONDS);
    let result = work();
    DEADLINE.set(f64::INFINITY);
    result
}

struct Watchful;

#[global_allocator]
static ALLOCATOR: Watchful = Watchful;

// SAFETY: every request goes to `System` as it is, or else never returns.
unsafe impl GlobalAlloc for Watchful {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set((ALLOCATIONS.get() + 1) % ALLOCATIONS_PER_CHECK);
        if ALLOCATIONS.get() == 0 && js_sys::Date::now() > DEADLINE.get() {
            std::process::abort();
        }
        // SAFETY: the caller keeps the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: `System` gave this pointer, for this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}
