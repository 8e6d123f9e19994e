//! Anonymous mappings.

pub use memmap2::MmapRaw as Mapping;

use super::page_size::PageSize;

/// Address space that an arena maps at a time.
pub const CHUNK_BYTES: usize = 256 << 20;

pub fn map(length: usize, _page_size: PageSize) -> std::io::Result<Mapping> {
    let mapping = memmap2::MmapOptions::new().len(length).no_reserve_swap().map_anon()?;
    #[cfg(target_os = "linux")]
    match _page_size {
        PageSize::Small => mapping.advise(memmap2::Advice::NoHugePage).ok(),
        PageSize::Huge => mapping.advise(memmap2::Advice::HugePage).ok(),
    };
    Ok(mapping.into())
}
