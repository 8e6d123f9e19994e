//! Finds adapters, chooses one, and opens it with the best kernels that it can run.

use std::rc::Rc;

use halfbyte_core::{Error, Result};
use halfbyte_shaders::wgsl::{Module, Shader, Variant};
use wgpu::{DeviceType, Features};

use crate::backend::WebGpu;
use crate::gpu::{Gpu, Usage};
use crate::kernels::{Kernel, Kernels, Launch, Target};

/// The largest buffer to ask for. Kernels index with 32 bits, and a larger one would gain nothing.
const MAX_BINDING_BYTES: u64 = 1 << 30;

/// The PCI id, and the name in a browser, of each maker whose current GPUs have an int8 dot product. WGSL offers
/// `dot4I8Packed` on any GPU, and where it is emulated, as on Apple's, floats are faster.
const DOT4_VENDORS: [(u32, &str); 5] =
    [(NVIDIA, "nvidia"), (0x1002, "amd"), (0x8086, "intel"), (0x13B5, "arm"), (0x5143, "qualcomm")];
const NVIDIA: u32 = 0x10DE;

/// How to open an adapter.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// The kernels to use. By default, the fastest that the adapter can run.
    pub variant: Option<Variant>,
    /// Lowers the largest buffer, which is the only limit taken above WebGPU's defaults.
    pub binding_bytes: Option<u64>,
    /// The workgroups that fill a GPU, from 1 up. WebGPU does not say how large one is.
    pub enough_tiles: usize,
    /// The decode steps that one wait serves, from 1 to 5.
    pub steps_per_wait: usize,
}

impl Default for Options {
    fn default() -> Self {
        let steps_per_wait = if cfg!(target_arch = "wasm32") { Self::BROWSER_STEPS_PER_WAIT } else { 1 };
        Self { variant: None, binding_bytes: None, enough_tiles: 56, steps_per_wait }
    }
}

impl Options {
    /// In a browser a wait crosses processes, and can take as long as several steps. Natively it costs nothing.
    pub const BROWSER_STEPS_PER_WAIT: usize = 4;

    /// This variant, within WebGPU's default limits.
    pub fn strict(variant: Variant) -> Self {
        let binding_bytes = Some(wgpu::Limits::defaults().max_storage_buffer_binding_size);
        Self { variant: Some(variant), binding_bytes, ..Self::default() }
    }
}

/// A GPU, or a driver that imitates one.
#[derive(Clone, Debug)]
pub struct Adapter {
    raw: wgpu::Adapter,
    /// Its maker's PCI id, or 0.
    vendor: u32,
    /// Whether its WGSL has `dot4I8Packed`.
    has_dot4: bool,
}

/// Every adapter, the most promising first. A browser offers one at most.
pub async fn adapters() -> Vec<Adapter> {
    adapters_within(100).await
}

/// Like [`adapters`], but they refuse a buffer that would take more than this percentage of the driver's memory budget.
pub async fn adapters_within(percent: u8) -> Vec<Adapter> {
    let mut settings = wgpu::InstanceDescriptor::new_without_display_handle_from_env();
    // Some drivers would rather page to the system's memory, slowly and silently, than refuse.
    settings.memory_budget_thresholds.for_resource_creation = Some(percent);
    settings.flags.remove(wgpu::InstanceFlags::VALIDATION_INDIRECT_CALL);
    let instance = wgpu::Instance::new(settings);
    let mut found = if cfg!(target_arch = "wasm32") {
        let fast = wgpu::RequestAdapterOptions {
            power_preference: wgpu::PowerPreference::HighPerformance,
            ..Default::default()
        };
        Vec::from_iter(instance.request_adapter(&fast).await)
    } else {
        instance.enumerate_adapters(wgpu::Backends::PRIMARY).await
    };
    found.sort_by_key(|adapter| kind(adapter.get_info().device_type));
    let has_dot4 = instance.wgsl_language_features().contains(wgpu::WgslLanguageFeatures::Packed4x8IntegerDotProduct);
    found.into_iter().map(|raw| Adapter { vendor: raw.get_info().vendor, has_dot4, raw }).collect()
}

/// A device type's rank, lowest first, and its name.
fn kind(device: DeviceType) -> (u8, &'static str) {
    match device {
        DeviceType::DiscreteGpu => (0, "discrete"),
        DeviceType::IntegratedGpu => (1, "integrated"),
        DeviceType::VirtualGpu => (2, "virtual"),
        DeviceType::Other => (3, "GPU"),
        DeviceType::Cpu => (4, "software"),
    }
}

/// The adapter with this number, or with this text in its name. By default the first.
pub async fn choose(wanted: Option<&str>) -> Result<Adapter> {
    let all = adapters().await;
    let Some(first) = all.first() else {
        let reason = if cfg!(target_arch = "wasm32") {
            "the browser offers no adapter"
        } else {
            "no Vulkan, Metal or DX12 driver offers an adapter"
        };
        return Err(Error::Backend(reason.into()));
    };
    let Some(wanted) = wanted else { return Ok(first.clone()) };
    let by_name = || all.iter().find(|adapter| adapter.to_string().to_lowercase().contains(&wanted.to_lowercase()));
    let found = wanted.parse::<usize>().map_or_else(|_| by_name(), |number| all.get(number));
    found.cloned().ok_or_else(|| {
        let choices = Vec::from_iter(all.iter().enumerate().map(|(number, adapter)| format!("{number} is {adapter}")));
        Error::Request(format!("--device {wanted} names no adapter: {}", choices.join("; ")))
    })
}

impl std::fmt::Display for Adapter {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let info = self.raw.get_info();
        let name = if info.name.is_empty() { "the browser's adapter" } else { &info.name };
        write!(out, "{name} ({}, {})", kind(info.device_type).1, info.backend)
    }
}

fn features(variant: Variant) -> Features {
    let mut features = Features::empty();
    features.set(Features::SHADER_F16, variant.f16);
    features.set(Features::SUBGROUP, variant.subgroups);
    features
}

impl Adapter {
    /// Whether it runs on the processor, where the CPU backend is far faster.
    pub fn is_software(&self) -> bool {
        self.raw.get_info().device_type == DeviceType::Cpu
    }

    /// Whether NVIDIA made it.
    pub fn is_nvidia(&self) -> bool {
        self.vendor == NVIDIA
    }

    /// Takes its maker from `GPUAdapterInfo.vendor`, which wgpu does not pass on.
    pub fn made_by(self, name: &str) -> Self {
        let known = DOT4_VENDORS.into_iter().find(|&(_, known)| known == name);
        Self { vendor: known.map_or(self.vendor, |(id, _)| id), ..self }
    }

    fn offers(&self, variant: Variant) -> bool {
        self.raw.features().contains(features(variant)) && (self.has_dot4 || !variant.dot4)
    }

    /// The variants whose features it offers, slowest first.
    pub fn variants(&self) -> impl DoubleEndedIterator<Item = Variant> {
        Variant::ALL.into_iter().filter(|&variant| self.offers(variant))
    }

    /// The variant that suits it best, and why that lacks any feature.
    pub fn fastest(&self) -> (Variant, Vec<&'static str>) {
        let offered = self.variants().next_back().unwrap_or_default();
        let is_dot4_fast = DOT4_VENDORS.iter().any(|&(id, _)| id == self.vendor)
            && self.raw.get_info().backend != wgpu::Backend::Metal;
        let variant = Variant { dot4: offered.dot4 && is_dot4_fast, ..offered };
        let lacks = [
            (variant.f16, "it has no shader-f16"),
            (variant.subgroups, "it has no subgroups"),
            (variant.dot4, "it is not known to have an int8 dot product"),
        ];
        (variant, lacks.into_iter().filter(|(has, _)| !has).map(|(_, reason)| reason).collect())
    }

    /// Starts a backend on it.
    pub async fn open(&self, options: Options) -> Result<WebGpu> {
        let (mut variant, mut reasons) = options.variant.map_or_else(|| self.fastest(), |named| (named, Vec::new()));
        if !self.offers(variant) {
            let offered = Vec::from_iter(self.variants().map(Variant::name)).join(", ");
            return Err(Error::Request(format!("{self} cannot run the {} kernels, only: {offered}", variant.name())));
        }
        let gpu = self.request(variant, options.binding_bytes).await?;
        if variant.subgroups && !subgroups_work(&gpu).await {
            if options.variant.is_some() {
                return Err(Error::Backend(format!("the subgroups of {self} fail a check; use other kernels")));
            }
            variant.subgroups = false;
            reasons.push("its subgroups fail a check");
        }
        let reasons = if reasons.is_empty() { String::new() } else { format!(" ({})", reasons.join(", and ")) };
        let target = Target { variant, enough_tiles: options.enough_tiles };
        Ok(WebGpu::new(gpu, target, options.steps_per_wait, format!("{self}, {} kernels{reasons}", variant.name())))
    }

    async fn request(&self, variant: Variant, binding_bytes: Option<u64>) -> Result<Rc<Gpu>> {
        let offered = self.raw.limits();
        let defaults = wgpu::Limits::defaults();
        let binding_bytes = (offered.max_storage_buffer_binding_size.min(offered.max_buffer_size))
            .min(binding_bytes.unwrap_or(u64::MAX))
            .min(MAX_BINDING_BYTES);
        let settings = wgpu::DeviceDescriptor {
            // By this label the npm package knows the request, and drops the limits that are not raised.
            label: Some("halfbyte"),
            required_features: features(variant) | (self.raw.features() & Features::TIMESTAMP_QUERY),
            required_limits: wgpu::Limits {
                max_storage_buffer_binding_size: binding_bytes,
                max_buffer_size: binding_bytes.max(defaults.max_buffer_size),
                ..defaults.or_worse_values_from(&offered)
            },
            // Small blocks, because what is left over in each is lost to the model.
            memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: 8 << 20..16 << 20 },
            ..Default::default()
        };
        let opened = self.raw.request_device(&settings).await;
        let (device, queue) = opened.map_err(|cause| Error::Backend(format!("{self} cannot be opened: {cause}")))?;
        Ok(Gpu::new(device, queue, binding_bytes))
    }
}

/// Runs `probe.wgsl`, because the subgroups feature promises neither full subgroups nor, in a browser, `subgroup_id`.
async fn subgroups_work(gpu: &Rc<Gpu>) -> bool {
    const THREADS: usize = 128;
    let probe = async || {
        let passed = gpu.buffer(Usage::Storage, 4 * THREADS)?;
        let results = gpu.buffer(Usage::Readback, 4 * THREADS)?;
        let variant = Variant { subgroups: true, ..Variant::default() };
        let launch =
            Launch::new(Kernel::new(Shader::new(Module::Probe).in_variant(variant), "probe"), &0u32).writes(&passed);
        Kernels::new(gpu, Target { variant, enough_tiles: 1 }).run_once(&launch, [1, 1])?;
        gpu.copy(&passed, &results);
        gpu.read(&results, THREADS).await
    };
    probe().await.is_ok_and(|words| words == [1; THREADS])
}
