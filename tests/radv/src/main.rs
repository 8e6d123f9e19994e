//! `halfbyte-radv ENTRY < SOURCE` makes a compute pipeline on the first Vulkan device. Under `RADV_FORCE_FAMILY` that is
//! a null device, and under `RADV_DEBUG` its compiler prints the machine code.

#[expect(unsafe_code, reason = "Vulkan's C interface")]
mod vulkan;

use std::ffi::CString;

use anyhow::{Context, Result, anyhow};
use naga::back::spv;
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ValidationFlags, Validator};

fn main() -> Result<()> {
    let entry = std::env::args().nth(1).context("name the entry point")?;
    let source = std::io::read_to_string(std::io::stdin())?;
    let module = naga::front::wgsl::parse_str(&source).map_err(|error| anyhow!(error.emit_to_string(&source)))?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module)?;
    // A browser clamps every index, unless it can trust the driver to.
    let clamp = BoundsCheckPolicy::Restrict;
    let options = spv::Options {
        lang_version: (1, 3),
        bounds_check_policies: BoundsCheckPolicies { index: clamp, buffer: clamp, ..Default::default() },
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        fake_missing_bindings: true,
        ..Default::default()
    };
    let pipeline = spv::PipelineOptions { shader_stage: naga::ShaderStage::Compute, entry_point: entry.clone() };
    let words = spv::write_vec(&module, &info, &options, Some(&pipeline))?;
    vulkan::compile(&words, &CString::new(entry)?)
}
