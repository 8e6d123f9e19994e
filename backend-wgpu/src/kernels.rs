//! Makes each pipeline once, and binds launches to theirs.

use std::collections::HashMap;
use std::rc::Rc;

use halfbyte_core::Result;
use halfbyte_shaders::wgsl::{Shader, Variant};
use wgpu::BufferBindingType;

use crate::gpu::{Buffer, Gpu, Usage};

/// Each launch's parameters take this much of a uniform buffer: WebGPU's default alignment.
const PARAMETER_BYTES: usize = 256;

/// An entry point of a shader.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Kernel {
    shader: Shader,
    pub entry: &'static str,
}

impl Kernel {
    pub fn new(shader: Shader, entry: &'static str) -> Self {
        Self { shader, entry }
    }
}

/// A kernel and its arguments. Binding 0 is the parameters, and its buffers follow in order.
pub struct Launch {
    pub kernel: Kernel,
    parameters: Vec<u8>,
    buffers: Vec<Binding>,
}

struct Binding {
    buffer: wgpu::Buffer,
    kind: BufferBindingType,
}

impl Launch {
    pub fn new(kernel: Kernel, parameters: &impl bytemuck::Pod) -> Self {
        let mut parameters = bytemuck::bytes_of(parameters).to_vec();
        parameters.resize(PARAMETER_BYTES, 0);
        Self { kernel, parameters, buffers: Vec::new() }
    }

    pub fn reads(self, buffer: &Buffer) -> Self {
        self.binds(buffer, BufferBindingType::Storage { read_only: true })
    }

    /// For a short vector. It does not count among a kernel's eight storage buffers.
    pub fn reads_uniform(self, buffer: &Buffer) -> Self {
        self.binds(buffer, BufferBindingType::Uniform)
    }

    pub fn writes(self, buffer: &Buffer) -> Self {
        self.binds(buffer, BufferBindingType::Storage { read_only: false })
    }

    fn binds(mut self, buffer: &Buffer, kind: BufferBindingType) -> Self {
        self.buffers.push(Binding { buffer: buffer.raw.clone(), kind });
        self
    }
}

/// A launch with its pipeline and bind group made, ready to dispatch.
pub struct Bound {
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
}

impl Bound {
    pub fn dispatch(&self, gpu: &Gpu, pass: &mut wgpu::ComputePass<'_>, [x, y]: [usize; 2]) {
        gpu.count(|counts| counts.dispatches += 1);
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(x as u32, y as u32, 1);
    }
}

/// What decides the kernels.
#[derive(Clone, Copy)]
pub struct Target {
    pub variant: Variant,
    /// A matmul takes `gemm`'s large tiles only once they make this many workgroups.
    pub enough_tiles: usize,
}

/// A cache of shader modules and pipelines.
pub struct Kernels {
    gpu: Rc<Gpu>,
    pub target: Target,
    modules: HashMap<Shader, wgpu::ShaderModule>,
    pipelines: HashMap<Kernel, Pipeline>,
}

impl Kernels {
    pub fn new(gpu: &Rc<Gpu>, target: Target) -> Self {
        Self { gpu: Rc::clone(gpu), target, modules: HashMap::new(), pipelines: HashMap::new() }
    }

    /// Binds each launch. The returned buffer holds their parameters, and must outlive them.
    pub fn bind(&mut self, launches: &[&Launch]) -> Result<(Buffer, Vec<Bound>)> {
        let parameters = self.gpu.buffer(Usage::Uniform, launches.len() * PARAMETER_BYTES)?;
        parameters.write(0, &Vec::from_iter(launches.iter().map(|launch| &launch.parameters[..])).concat());
        let mut bound = Vec::with_capacity(launches.len());
        for (index, launch) in launches.iter().enumerate() {
            let uniform = wgpu::BindingResource::Buffer(wgpu::BufferBinding {
                buffer: &parameters.raw,
                offset: (index * PARAMETER_BYTES) as u64,
                size: wgpu::BufferSize::new(PARAMETER_BYTES as u64),
            });
            let buffers = launch.buffers.iter().map(|binding| binding.buffer.as_entire_binding());
            let resources = [uniform].into_iter().chain(buffers);
            let entries = &Vec::from_iter(
                (0..).zip(resources).map(|(binding, resource)| wgpu::BindGroupEntry { binding, resource }),
            );
            let Pipeline { pipeline, layout } = self.pipeline(launch);
            let settings = wgpu::BindGroupDescriptor { label: Some(launch.kernel.entry), layout: &layout, entries };
            bound.push(Bound { pipeline, bind_group: self.gpu.make(|device| device.create_bind_group(&settings)) });
        }
        Ok((parameters, bound))
    }

    /// Submits one launch by itself, as loading does.
    pub fn run_once(&mut self, launch: &Launch, grid: [usize; 2]) -> Result<()> {
        let (_parameters, bound) = self.bind(&[launch])?;
        let mut encoder = self.gpu.encoder();
        bound[0].dispatch(&self.gpu, &mut encoder.begin_compute_pass(&Default::default()), grid);
        self.gpu.submit(encoder);
        Ok(())
    }

    /// Compiles a launch's kernel ahead of its use.
    pub fn compile(&mut self, launch: &Launch) {
        self.pipeline(launch);
    }

    fn pipeline(&mut self, launch: &Launch) -> Pipeline {
        let Kernel { shader, entry } = &launch.kernel;
        let pipeline = self.pipelines.entry(launch.kernel.clone()).or_insert_with(|| {
            let module = self.modules.entry(shader.clone()).or_insert_with(|| {
                let source = wgpu::ShaderSource::Wgsl(shader.source().into());
                let settings = wgpu::ShaderModuleDescriptor { label: Some(entry), source };
                self.gpu.make(|device| device.create_shader_module(settings))
            });
            self.gpu.make(|device| Pipeline::new(device, module, launch))
        });
        pipeline.clone()
    }
}

#[derive(Clone)]
struct Pipeline {
    pipeline: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

impl Pipeline {
    fn new(device: &wgpu::Device, module: &wgpu::ShaderModule, launch: &Launch) -> Self {
        let entry = launch.kernel.entry;
        let layout = bind_group_layout(device, launch);
        let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&layout)],
            ..Default::default()
        });
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: Some(entry),
            layout: Some(&pipeline_layout),
            module,
            entry_point: Some(entry),
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                // No kernel reads workgroup memory that it has not written.
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Self { pipeline, layout }
    }
}

fn bind_group_layout(device: &wgpu::Device, launch: &Launch) -> wgpu::BindGroupLayout {
    let kinds = launch.buffers.iter().map(|binding| binding.kind);
    let entries = (0..).zip([BufferBindingType::Uniform].into_iter().chain(kinds)).map(|(binding, ty)| {
        let ty = wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
        wgpu::BindGroupLayoutEntry { binding, visibility: wgpu::ShaderStages::COMPUTE, ty, count: None }
    });
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label: None, entries: &Vec::from_iter(entries) })
}
