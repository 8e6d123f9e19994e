//! The tiny checkpoints, from which the seeds are cut.

pub fn read(file: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../checkpoints/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}
