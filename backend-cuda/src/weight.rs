//! Weights on the card. Slabs go up as they are and a kernel repacks them, so loading is bound by the disk or the bus.

use std::rc::Rc;

use halfbyte_core::Result;
use halfbyte_core::backend::Footprint;
use halfbyte_core::weights::{Float, Format, Grouping, Role, Slab, SlabData, WeightSpec};

use crate::driver::{Buffer, Gpu};
use crate::parameters::{self, K_BLOCK, Matrix, float_kind};

const PACK_THREADS: usize = 128;
const STRIP_OUTPUTS: usize = 16;
/// A screened head's input must fit in a block's shared memory.
const MAX_SCREENED_INPUTS: usize = 16_384;

pub struct Weight {
    pub spec: WeightSpec,
    numbers: Buffer,
    /// A dense head's int4 copy, and each token's rounding step.
    screen: Option<(Buffer, Buffer)>,
    /// Whether the copy has caught up with the head.
    screen_is_current: bool,
}

/// The format that a matrix runs in. Groups are cut down to a size that has kernels, which only repeats their scales.
fn format_on_card(spec: &WeightSpec) -> Format {
    let Format::Quantized(Grouping { bits, group }) = spec.format else { return Format::Dense(Float::F16) };
    let group = [128, 64, 32].into_iter().find(|&size| group.is_multiple_of(size));
    group.map_or(Format::Dense(Float::F16), |group| Format::Quantized(Grouping { bits, group }))
}

fn layout(spec: &WeightSpec) -> Matrix {
    let (bits, groups) = match format_on_card(spec) {
        Format::Quantized(Grouping { bits, group }) => (bits.count(), K_BLOCK / group),
        Format::Dense(_) => (16, 0),
    };
    let (width, gated) = (spec.written_width(), spec.role == Role::Gated);
    Matrix {
        data: 0,
        width: width as u32,
        gated: gated.into(),
        k_blocks: spec.inputs.div_ceil(K_BLOCK) as u32,
        bits: bits as u32,
        groups: groups as u32,
        n_tiles: width.div_ceil(if gated { STRIP_OUTPUTS / 2 } else { STRIP_OUTPUTS }) as u32,
    }
}

fn screen_layout(spec: &WeightSpec) -> Option<Matrix> {
    let head = layout(spec);
    (spec.role == Role::Head && head.bits == 16 && spec.inputs <= MAX_SCREENED_INPUTS).then_some(Matrix {
        bits: 4,
        groups: 1,
        ..head
    })
}

impl Matrix {
    fn bytes(&self) -> usize {
        let per_output = K_BLOCK * self.bits as usize / 8 + 4 * self.groups as usize;
        self.n_tiles as usize * STRIP_OUTPUTS * self.k_blocks as usize * per_output
    }

    fn format(&self) -> String {
        (K_BLOCK as u32).checked_div(self.groups).map_or("f16".into(), |group| format!("int{} g{group}", self.bits))
    }

    /// The module that multiplies by it.
    pub fn module(&self) -> String {
        format!("matmul_{}", self.format().replace(' ', "_"))
    }
}

/// A vector of f32, padded so that kernels may read a block, or a strip, past its last number.
fn vector_bytes(length: usize) -> usize {
    (length + STRIP_OUTPUTS).next_multiple_of(K_BLOCK) * size_of::<f32>()
}

fn bytes(spec: &WeightSpec) -> usize {
    match spec.role {
        Role::Vector => vector_bytes(spec.outputs),
        Role::Table => spec.bytes() as usize,
        Role::Projection | Role::Gated | Role::Head => layout(spec).bytes(),
    }
}

impl Weight {
    pub fn footprint(spec: &WeightSpec) -> Footprint {
        let screen = screen_layout(spec).map(|copy| (copy.bytes() + vector_bytes(spec.outputs)) as u64);
        Footprint {
            resident: bytes(spec) as u64 + screen.unwrap_or(0),
            read_per_token: screen.unwrap_or(bytes(spec) as u64),
        }
    }

    pub fn new(gpu: &Rc<Gpu>, spec: &WeightSpec) -> Result<Self> {
        let screen =
            |copy: Matrix| Ok((Buffer::zeroed(gpu, copy.bytes())?, Buffer::zeroed(gpu, vector_bytes(spec.outputs))?));
        let screen = screen_layout(spec).map(screen).transpose()?;
        Ok(Self { spec: *spec, numbers: Buffer::zeroed(gpu, bytes(spec))?, screen, screen_is_current: false })
    }

    pub fn address(&self) -> u64 {
        self.numbers.address()
    }

    pub fn matrix(&self) -> Matrix {
        Matrix { data: self.address(), ..layout(&self.spec) }
    }

    /// The int4 copy, and the address of its rounding steps.
    pub fn screen(&self) -> Option<(Matrix, u64)> {
        let (copy, steps) = self.screen.as_ref()?;
        Some((Matrix { data: copy.address(), ..screen_layout(&self.spec)? }, steps.address()))
    }

    /// The kernel that multiplies by it, in words.
    pub fn kernel(&self) -> String {
        let (stored, running) = (self.spec.format, self.matrix().format());
        let origin = if stored.to_string() == running { String::new() } else { format!(" (from {stored})") };
        format!("{running}{origin} × f16 mma")
    }

    /// `staging` is reused from slab to slab, and grows when it has to.
    pub fn upload(&mut self, gpu: &Rc<Gpu>, staging: &mut Buffer, slab: Slab) -> Result<()> {
        let slab = match (&slab.data, format_on_card(&self.spec)) {
            (SlabData::Quantized(_), Format::Dense(float)) => slab.convert(Format::Dense(float)),
            _ => slab,
        };
        match (self.spec.role, &slab.data) {
            (Role::Vector, _) => {
                self.numbers.write(slab.outputs.start * size_of::<f32>(), bytemuck::cast_slice(&slab.to_f32()))
            }
            (Role::Table, SlabData::Dense(rows)) => {
                self.numbers.write(slab.outputs.start * self.spec.inputs * rows.float.bytes(), &rows.bytes)
            }
            _ => self.pack(gpu, staging, &slab),
        }
    }

    fn pack(&self, gpu: &Rc<Gpu>, staging: &mut Buffer, slab: &Slab) -> Result<()> {
        let (outputs, inputs) = (slab.outputs.len(), slab.inputs.len());
        let (kernel, grid, kind_or_group, arrays): (_, _, _, [&[u8]; 3]) = match &slab.data {
            SlabData::Dense(floats) => (
                "pack_dense",
                [outputs, inputs.div_ceil(8 * PACK_THREADS), 1],
                float_kind(floats.float),
                [&floats.bytes, &[], &[]],
            ),
            SlabData::Quantized(levels) => (
                "pack_quantized",
                [outputs.div_ceil(PACK_THREADS), inputs / 32, 1],
                levels.grouping.group as u32,
                [bytemuck::cast_slice(&levels.words), bytemuck::cast_slice(&levels.scales), &levels.zeros],
            ),
        };
        // Their elements get smaller, so each array starts aligned.
        let offsets = [0, arrays[0].len(), arrays[0].len() + arrays[1].len()];
        let needed = offsets[2] + arrays[2].len();
        if needed > staging.length() {
            *staging = Buffer::zeroed(gpu, needed.next_power_of_two())?;
        }
        offsets.into_iter().zip(arrays).try_for_each(|(offset, bytes)| staging.write(offset, bytes))?;
        let [numbers, scales, zeros] = offsets.map(|offset| staging.address() + offset as u64);
        let parameters = parameters::Slab {
            matrix: self.matrix(),
            numbers,
            scales,
            zeros,
            first_output: slab.outputs.start as u32,
            outputs: outputs as u32,
            first_input: slab.inputs.start as u32,
            inputs: inputs as u32,
            kind_or_group,
            unused: 0,
        };
        gpu.launch(&gpu.prepare(("pack", kernel), grid, (PACK_THREADS, 0), &parameters)?)
    }

    /// Makes a head's int4 copy, once all of the head is there.
    pub fn finish(&mut self, gpu: &Gpu) -> Result<()> {
        let Some((copy, steps)) = self.screen().filter(|_| !self.screen_is_current) else { return Ok(()) };
        self.screen_is_current = true;
        let grid = [self.spec.outputs.div_ceil(PACK_THREADS), copy.k_blocks as usize, 1];
        let parameters = parameters::Screening { head: self.matrix(), copy, steps };
        gpu.launch(&gpu.prepare(("pack", "pack_screen"), grid, (PACK_THREADS, 0), &parameters)?)
    }
}
