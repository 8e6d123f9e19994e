//! Takes the place of `wgpu.rs` in a build without the `wgpu` feature.

use halfbyte_core::Result;
use halfbyte_core::backend::Backend;

use crate::feature::Feature;
use crate::options::LoadOptions;

pub fn open(_options: &LoadOptions, _rank: usize) -> Result<Box<dyn Backend>> {
    Err(Feature::Wgpu.missing())
}

pub fn open_hardware(_options: &LoadOptions, _rank: usize) -> Result<Box<dyn Backend>> {
    Err(Feature::Wgpu.missing())
}
