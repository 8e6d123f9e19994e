//! Weights on the GPU, laid out as `matrix.wgsl` says. Slabs go up as they are and a kernel repacks them.

use std::ops::Range;
use std::rc::Rc;

use half::f16;
use halfbyte_core::Result;
use halfbyte_core::backend::Footprint;
use halfbyte_core::screen::MAX_SHORTLIST;
use halfbyte_core::weights::{Bits, Float, Format, Grouping, Role, Slab, SlabData, WeightSpec};
use halfbyte_shaders::wgsl::{K_BLOCK, Module, Shader, level_offset};

use crate::gpu::{Buffer, Gpu, Usage};
use crate::kernels::{Kernel, Kernels, Launch};

const N_TILE_OUTPUTS: usize = 16;
const VECTOR_BYTES: usize = 16;
const SCREEN_FORMAT: Format = Format::Quantized(Grouping { bits: Bits::Four, group: 128 });

halfbyte_core::plain_structs! {
    pub Layout { first_n_tile, n_tiles, n_tile_vectors, k_blocks, inputs, width, gated, unused: u32 }
    Packing { matrix: Layout; first_output, outputs, first_input, inputs, groups: u32 }
}

impl Layout {
    fn whole(spec: &WeightSpec, format: Format) -> Self {
        let k_blocks = spec.inputs.div_ceil(K_BLOCK);
        let width = spec.written_width();
        let gated = spec.role == Role::Gated;
        let groups = group(format).map_or(0, |group| spec.inputs.div_ceil(group));
        Self {
            first_n_tile: 0,
            n_tiles: width.div_ceil(n_tile_width(gated)) as u32,
            n_tile_vectors: 4 * (bits(format) * k_blocks + groups) as u32,
            k_blocks: k_blocks as u32,
            inputs: spec.inputs as u32,
            width: width as u32,
            gated: gated.into(),
            unused: 0,
        }
    }

    fn bytes(&self) -> u64 {
        u64::from(self.n_tiles) * u64::from(self.n_tile_vectors) * VECTOR_BYTES as u64
    }

    /// The numbers that an n-tile writes for each row.
    pub fn n_tile_width(&self) -> u32 {
        n_tile_width(self.gated != 0) as u32
    }

    /// Whether this buffer holds any of `outputs`. If gated, it has a range of gates and the same range of their ups.
    fn overlaps(&self, outputs: &Range<usize>) -> bool {
        let start = self.first_n_tile * self.n_tile_width();
        let end = (start + self.n_tiles * self.n_tile_width()).min(self.width);
        let meets = |half: u32| ((half + start) as usize) < outputs.end && outputs.start < (half + end) as usize;
        meets(0) || (self.gated != 0 && meets(self.width))
    }

    fn slots(&self) -> Range<usize> {
        self.first_n_tile as usize * N_TILE_OUTPUTS..(self.first_n_tile + self.n_tiles) as usize * N_TILE_OUTPUTS
    }
}

fn n_tile_width(is_gated: bool) -> usize {
    if is_gated { N_TILE_OUTPUTS / 2 } else { N_TILE_OUTPUTS }
}

fn bits(format: Format) -> usize {
    match format {
        Format::Dense(float) => 8 * float.bytes(),
        Format::Quantized(grouping) => grouping.bits.count(),
    }
}

fn group(format: Format) -> Option<usize> {
    if let Format::Quantized(grouping) = format { Some(grouping.group) } else { None }
}

/// Groups that are not whole k-blocks have no kernel, and f32 holds their weights exactly.
fn running_format(spec: &WeightSpec) -> Format {
    match spec.format {
        Format::Quantized(grouping) if !grouping.group.is_multiple_of(K_BLOCK) => Format::Dense(Float::F32),
        format => format,
    }
}

fn is_screened(spec: &WeightSpec) -> bool {
    spec.role == Role::Head && matches!(running_format(spec), Format::Dense(_)) && spec.outputs > MAX_SHORTLIST
}

/// A vector of f32, padded so that kernels may read a k-block, or an n-tile, past its last number.
fn vector_bytes(length: usize) -> usize {
    (length + N_TILE_OUTPUTS).next_multiple_of(K_BLOCK) * size_of::<f32>()
}

/// A matrix, in as many buffers as the largest binding makes it need.
pub struct Matrix {
    pub format: Format,
    pub pieces: Vec<(Layout, Buffer)>,
}

impl Matrix {
    fn new(gpu: &Rc<Gpu>, spec: &WeightSpec, format: Format) -> Result<Self> {
        let whole = Layout::whole(spec, format);
        let max_n_tiles =
            (gpu.binding_bytes() / VECTOR_BYTES / whole.n_tile_vectors as usize).clamp(1, u16::MAX.into());
        let pieces = (0..whole.n_tiles).step_by(max_n_tiles).map(|first_n_tile| {
            let layout =
                Layout { first_n_tile, n_tiles: (whole.n_tiles - first_n_tile).min(max_n_tiles as u32), ..whole };
            Ok((layout, gpu.buffer(Usage::Storage, layout.bytes() as usize)?))
        });
        Ok(Self { format, pieces: pieces.collect::<Result<_>>()? })
    }

    /// A module, specialised for this matrix's format.
    pub fn shader(&self, module: Module) -> Shader {
        Shader::new(module).for_weights(
            bits(self.format),
            self.format == Format::Dense(Float::Bf16),
            group(self.format),
        )
    }

    fn packing(&self, parameters: &Packing, slab: &Buffer, packed: &Buffer) -> Launch {
        Launch::new(Kernel::new(self.shader(Module::Pack), "pack"), parameters).reads(slab).writes(packed)
    }

    /// `unused` fills a binding that the kernel ignores.
    fn screening(&self, layouts: [Layout; 2], unused: &Buffer, [head, copy, steps]: [&Buffer; 3]) -> Launch {
        let shader = self.shader(Module::Screen).with("COPY_LEVEL_OFFSET", level_offset(4));
        let launch = Launch::new(Kernel::new(shader, "screen"), &layouts);
        launch.reads(unused).reads(head).writes(copy).writes(steps)
    }

    fn pack(&self, gpu: &Rc<Gpu>, kernels: &mut Kernels, staging: &mut Option<Buffer>, slab: &Slab) -> Result<usize> {
        let mut numbers: &[u8];
        let mut groups: Vec<[f16; 2]> = Vec::new();
        match &slab.data {
            SlabData::Dense(floats) => numbers = &floats.bytes,
            SlabData::Quantized(levels) => {
                numbers = bytemuck::cast_slice(&levels.words);
                let offset = level_offset(bits(self.format)) as f32;
                let zeros = levels.zeros.iter().map(|&zero| f16::from_f32(offset + f32::from(zero)));
                groups = levels.scales.iter().zip(zeros).map(|(&scale, zero)| [scale, zero]).collect();
            }
        }
        // Buffer writes are whole words, so an odd last f16 is padded and goes where a dense slab has no groups.
        if let [whole @ .., low, high] = numbers
            && !numbers.len().is_multiple_of(4)
        {
            numbers = whole;
            groups = vec![[f16::from_le_bytes([*low, *high]), f16::ZERO]];
        }
        let bytes = numbers.len() + size_of_val(&groups[..]);
        let buffer = match staging.take().filter(|buffer| buffer.bytes() >= bytes) {
            Some(buffer) => staging.insert(buffer),
            None => staging.insert(gpu.buffer(Usage::Storage, bytes)?),
        };
        buffer.write(0, numbers);
        buffer.write(numbers.len(), &groups);

        let outputs = slab.outputs.len();
        let inputs = slab.inputs.len();
        let grid = [outputs.div_ceil(16), (inputs * bits(self.format)).div_ceil(32 * 8)];
        for (matrix, packed) in self.pieces.iter().filter(|(layout, _)| layout.overlaps(&slab.outputs)) {
            let parameters = Packing {
                matrix: *matrix,
                first_output: slab.outputs.start as u32,
                outputs: outputs as u32,
                first_input: slab.inputs.start as u32,
                inputs: inputs as u32,
                groups: (numbers.len() / 4) as u32,
            };
            kernels.run_once(&self.packing(&parameters, buffer, packed), grid)?;
        }
        Ok(bytes)
    }
}

/// A dense head's int4 copy.
pub struct Screen {
    pub copy: Matrix,
    /// Each token's largest quantization step.
    pub steps: Buffer,
    is_current: bool,
}

pub enum Weight {
    Vector(Buffer),
    Matrix { stored: Format, matrix: Matrix, screen: Option<Screen> },
}

impl Weight {
    pub fn footprint(spec: &WeightSpec) -> Footprint {
        let vector = vector_bytes(spec.outputs) as u64;
        let own = if spec.role == Role::Vector { vector } else { Layout::whole(spec, running_format(spec)).bytes() };
        let screen = is_screened(spec).then(|| Layout::whole(spec, SCREEN_FORMAT).bytes() + vector);
        Footprint { resident: own + screen.unwrap_or(0), read_per_token: screen.unwrap_or(own) }
    }

    pub fn new(gpu: &Rc<Gpu>, spec: &WeightSpec) -> Result<Self> {
        let vector = || gpu.buffer(Usage::Vector, vector_bytes(spec.outputs));
        if spec.role == Role::Vector {
            return vector().map(Self::Vector);
        }
        let screen =
            || Ok(Screen { copy: Matrix::new(gpu, spec, SCREEN_FORMAT)?, steps: vector()?, is_current: false });
        let screen = is_screened(spec).then(screen).transpose()?;
        Ok(Self::Matrix { stored: spec.format, matrix: Matrix::new(gpu, spec, running_format(spec))?, screen })
    }

    /// Compiles the kernels that [`Self::upload`] and [`Self::finish`] will run. `any` stands in for their buffers.
    pub fn compile_loaders(&self, kernels: &mut Kernels, any: &Buffer) {
        let Self::Matrix { matrix, screen, .. } = self else { return };
        kernels.compile(&matrix.packing(&Packing::default(), any, any));
        if screen.is_some() {
            kernels.compile(&matrix.screening(Default::default(), any, [any; 3]));
        }
    }

    /// Uploads one slab, and returns the bytes sent. `staging` is reused from slab to slab, and grows when it has to.
    pub fn upload(
        &self,
        gpu: &Rc<Gpu>,
        kernels: &mut Kernels,
        staging: &mut Option<Buffer>,
        slab: Slab,
    ) -> Result<usize> {
        match self {
            Self::Vector(buffer) => {
                buffer.write(slab.outputs.start * size_of::<f32>(), &slab.to_f32());
                Ok(slab.outputs.len() * size_of::<f32>())
            }
            Self::Matrix { matrix, .. } => matrix.pack(gpu, kernels, staging, &slab.convert(matrix.format)),
        }
    }

    /// Makes a head's int4 copy, once all of the head is there. `unused` fills a binding that the kernel ignores.
    pub fn finish(&mut self, kernels: &mut Kernels, unused: &Buffer) -> Result<()> {
        let Self::Matrix { matrix, screen: Some(screen @ Screen { is_current: false, .. }), .. } = self else {
            return Ok(());
        };
        for (head, weights) in &matrix.pieces {
            for (copy, levels) in screen.copy.pieces.iter().filter(|(copy, _)| copy.overlaps(&head.slots())) {
                let launch = matrix.screening([*head, *copy], unused, [weights, levels, &screen.steps]);
                kernels.run_once(&launch, [head.slots().len().div_ceil(64), 1])?;
            }
        }
        screen.is_current = true;
        Ok(())
    }
}

impl std::fmt::Display for Weight {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self::Matrix { stored, matrix, screen } = self else { return out.write_str("f32") };
        write!(out, "{}", matrix.format)?;
        if *stored != matrix.format {
            write!(out, " (from {stored})")?;
        }
        if screen.is_some() {
            write!(out, ", screened in int4 when greedy or top-k ≤ {MAX_SHORTLIST}")?;
        }
        Ok(())
    }
}
