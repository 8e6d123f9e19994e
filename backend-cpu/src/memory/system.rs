//! Anonymous mappings.

pub use memmap2::MmapRaw as Mapping;

use super::Pages;

/// Address space that an arena maps at a time.
pub const CHUNK_BYTES: usize = 256 << 20;

pub fn map(length: usize, _pages: Pages) -> std::io::Result<Mapping> {
    let mapping = memmap2::MmapOptions::new().len(length).no_reserve_swap().map_anon()?;
    #[cfg(target_os = "linux")]
    match _pages {
        Pages::Small => mapping.advise(memmap2::Advice::NoHugePage).ok(),
        Pages::Huge => mapping.advise(memmap2::Advice::HugePage).ok(),
    };
    Ok(mapping.into())
}
