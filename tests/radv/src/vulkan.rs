//! The least of Vulkan that makes a driver compile a kernel. The process ends afterwards, so nothing is freed.

use std::ffi::CStr;

use anyhow::{Context, Result};
use ash::vk;

/// WebGPU's default limit. Every kernel has its parameters at binding 0, and storage buffers after them.
const STORAGE_BUFFERS: u32 = 8;

pub fn compile(spirv: &[u32], entry: &CStr) -> Result<()> {
    let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
    let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
    let bindings = Vec::from_iter((0..=STORAGE_BUFFERS).map(|binding| {
        let kind = if binding == 0 { vk::DescriptorType::UNIFORM_BUFFER } else { vk::DescriptorType::STORAGE_BUFFER };
        let slot = vk::DescriptorSetLayoutBinding::default().binding(binding).descriptor_type(kind);
        slot.descriptor_count(1).stage_flags(vk::ShaderStageFlags::COMPUTE)
    }));
    // SAFETY: each handle is made here before its use and never destroyed, and each settings struct borrows what it
    // points to.
    unsafe {
        let loader = ash::Entry::load()?;
        let instance =
            loader.create_instance(&vk::InstanceCreateInfo::default().application_info(&application), None)?;
        let adapter = *instance.enumerate_physical_devices()?.first().context("the driver has no device")?;
        let device =
            instance.create_device(adapter, &vk::DeviceCreateInfo::default().queue_create_infos(&queues), None)?;
        let sets = [device
            .create_descriptor_set_layout(&vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings), None)?];
        let layout =
            device.create_pipeline_layout(&vk::PipelineLayoutCreateInfo::default().set_layouts(&sets), None)?;
        let module = device.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(spirv), None)?;
        let stage = vk::PipelineShaderStageCreateInfo::default()
            .stage(vk::ShaderStageFlags::COMPUTE)
            .module(module)
            .name(entry);
        let settings = [vk::ComputePipelineCreateInfo::default().stage(stage).layout(layout)];
        device.create_compute_pipelines(vk::PipelineCache::null(), &settings, None).map_err(|(_, error)| error)?;
    }
    Ok(())
}
