//! Gives freed memory back to the system.
//!
//! glibc keeps what a thread has freed in that thread's arena. Each load runs on new threads, so a program that loads one
//! model after another would keep a tokenizer's worth in each arena.

/// Trims the allocator's arenas when it is dropped.
pub struct TrimOnDrop;

impl Drop for TrimOnDrop {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        #[cfg(all(target_os = "linux", target_env = "gnu"))]
        // SAFETY: it takes a plain number, and locks the allocator itself.
        unsafe {
            libc::malloc_trim(0);
        }
    }
}
