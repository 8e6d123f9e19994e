//! The CUDA kernels, embedded so that building and running need no toolkit. `cargo xtask ptx` makes `ptx/` from `cuda/`.

/// Each module's name, target and text, packed with LZMA.
static MODULES: &[(&str, u32, &[u8])] = include!(concat!(env!("OUT_DIR"), "/modules.rs"));

/// The newest target that a card of this compute capability (75 for 7.5) runs.
pub fn target(capability: u32) -> Option<u32> {
    MODULES.iter().map(|&(_, target, _)| target).filter(|&target| target <= capability).max()
}

/// A module's PTX for that [`target`]. Where it would not differ from an older target's, it is that one's.
pub fn text(module: &str, capability: u32) -> Option<String> {
    let runnable = MODULES.iter().filter(|&&(name, target, _)| name == module && target <= capability);
    let (.., packed) = runnable.max_by_key(|(_, target, _)| target)?;
    lzma_rust2::LzmaReader::new_mem_limit(*packed, u32::MAX, None).and_then(std::io::read_to_string).ok()
}
