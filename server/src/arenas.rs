//! Keeps glibc's allocator within a limited address space.
//!
//! It gives threads up to eight arenas for each core, and each reserves 64 MiB however little it holds. On eight cores
//! that is all of a `ulimit -v` of 4 GB.

/// Lets arenas reserve an eighth of the address space, if that has a limit. Call it before any thread starts, because
/// glibc settles their number once.
#[cfg(all(target_os = "linux", target_env = "gnu"))]
#[allow(unsafe_code)]
pub fn limit_arenas() {
    const ARENA_BYTES: libc::rlim_t = 64 << 20;

    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: the pointer is to a live `rlimit`.
    unsafe { libc::getrlimit(libc::RLIMIT_AS, &mut limit) };
    if limit.rlim_cur == libc::RLIM_INFINITY {
        return;
    }
    let affordable = (limit.rlim_cur / 8 / ARENA_BYTES).try_into().unwrap_or(libc::c_int::MAX);
    let asked = std::env::var("MALLOC_ARENA_MAX").ok().and_then(|count| count.parse().ok());
    // SAFETY: it takes plain numbers, and locks the allocator itself.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, affordable.min(asked.unwrap_or(affordable)).max(1)) };
}

/// Other allocators reserve little for a thread.
#[cfg(not(all(target_os = "linux", target_env = "gnu")))]
pub fn limit_arenas() {}
