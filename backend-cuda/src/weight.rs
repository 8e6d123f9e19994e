//! Weights on the card. Slabs go up as they are and a kernel repacks them, so loading is bound by the disk or the bus.

use std::rc::Rc;

use halfbyte_core::Result;
use halfbyte_core::backend::Footprint;
use halfbyte_core::weights::{Float, Floats, Format, Grouping, Role, Slab, SlabData, WeightSpec};

use crate::driver::{Buffer, Gpu};
use crate::parameters::{K_BLOCK, Matrix, N_TILE, PACK_THREADS, float_kind, vector_bytes};
use crate::screen::Screen;

halfbyte_core::plain_structs! {
    Packed { matrix: Matrix; numbers, scales, zeros: u64; first_output, outputs, first_input, inputs, kind_or_group, unused: u32 }
}

pub struct Weight {
    pub spec: WeightSpec,
    numbers: Buffer,
    screen: Option<Screen>,
}

/// The kernel of `pack.cu` that repacks a slab, and what it reads.
struct Packing<'a> {
    kernel: &'static str,
    grid: [usize; 3],
    kind_or_group: u32,
    /// The numbers, the scales and the zero points.
    arrays: [&'a [u8]; 3],
}

impl<'a> Packing<'a> {
    fn of(slab: &'a Slab) -> Self {
        let outputs = slab.outputs.len();
        let inputs = slab.inputs.len();
        match &slab.data {
            SlabData::Dense(floats) => Self {
                kernel: "pack_dense",
                grid: [outputs, inputs.div_ceil(8 * PACK_THREADS), 1],
                kind_or_group: float_kind(floats.float),
                arrays: [&floats.bytes, &[], &[]],
            },
            SlabData::Quantized(levels) => Self {
                kernel: "pack_quantized",
                grid: [outputs.div_ceil(PACK_THREADS), inputs / 32, 1],
                kind_or_group: levels.grouping.group as u32,
                arrays: [bytemuck::cast_slice(&levels.words), bytemuck::cast_slice(&levels.scales), &levels.zeros],
            },
        }
    }
}

/// The format that a matrix runs in. Groups are cut down to a size that has kernels, which only repeats their scales.
fn format_on_card(spec: &WeightSpec) -> Format {
    let Format::Quantized(Grouping { bits, group }) = spec.format else { return Format::Dense(Float::F16) };
    let group = [128, 64, 32].into_iter().find(|&size| group.is_multiple_of(size));
    group.map_or(Format::Dense(Float::F16), |group| Format::Quantized(Grouping { bits, group }))
}

fn layout(spec: &WeightSpec) -> Matrix {
    let grouping = match format_on_card(spec) {
        Format::Quantized(grouping) => Some(grouping),
        Format::Dense(_) => None,
    };
    let width = spec.written_width();
    let gated = spec.role == Role::Gated;
    Matrix {
        data: 0,
        width: width as u32,
        gated: gated.into(),
        k_blocks: spec.inputs.div_ceil(K_BLOCK) as u32,
        bits: grouping.map_or(16, |grouping| grouping.bits.count()) as u32,
        groups: grouping.map_or(0, |grouping| K_BLOCK / grouping.group) as u32,
        n_tiles: width.div_ceil(if gated { N_TILE / 2 } else { N_TILE }) as u32,
    }
}

/// The numbers from one row of a table to the next. Rows are padded with zeros, so that each starts at a 16-byte load.
pub fn table_stride(spec: &WeightSpec) -> usize {
    spec.inputs.next_multiple_of(8)
}

fn bytes(spec: &WeightSpec) -> usize {
    match spec.role {
        Role::Vector => vector_bytes(spec.outputs),
        Role::Table => WeightSpec { inputs: table_stride(spec), ..*spec }.bytes() as usize,
        Role::Projection | Role::Gated | Role::Head => layout(spec).bytes(),
    }
}

impl Weight {
    pub fn footprint(spec: &WeightSpec) -> Footprint {
        let screen =
            Screen::layout(spec, layout(spec)).map(|copy| Screen::sizes(spec, copy).iter().sum::<usize>() as u64);
        Footprint {
            resident: bytes(spec) as u64 + screen.unwrap_or(0),
            read_per_token: screen.unwrap_or(bytes(spec) as u64),
        }
    }

    pub fn new(gpu: &Rc<Gpu>, spec: &WeightSpec) -> Result<Self> {
        let screen = Screen::layout(spec, layout(spec)).map(|layout| Screen::new(gpu, spec, layout)).transpose()?;
        Ok(Self { spec: *spec, numbers: Buffer::zeroed(gpu, bytes(spec))?, screen })
    }

    pub fn address(&self) -> u64 {
        self.numbers.address()
    }

    pub fn matrix(&self) -> Matrix {
        Matrix { data: self.address(), ..layout(&self.spec) }
    }

    pub fn screen(&self) -> Option<&Screen> {
        self.screen.as_ref()
    }

    /// Describes the matmul kernel that this weight runs on.
    pub fn kernel(&self) -> String {
        let stored = self.spec.format;
        let running = self.matrix().format();
        let origin = if stored.to_string() == running { String::new() } else { format!(" (from {stored})") };
        format!("{running}{origin} × f16 mma")
    }

    /// Uploads one slab. `staging` is reused from slab to slab, and grows when it has to.
    pub fn upload(&mut self, gpu: &Rc<Gpu>, staging: &mut Buffer, slab: Slab) -> Result<()> {
        let slab = match (&slab.data, format_on_card(&self.spec)) {
            (SlabData::Quantized(_), Format::Dense(float)) => slab.convert(Format::Dense(float)),
            _ => slab,
        };
        if let Some(screen) = &mut self.screen {
            screen.observe(&slab);
        }
        match (self.spec.role, &slab.data) {
            (Role::Vector, _) => {
                self.numbers.write(slab.outputs.start * size_of::<f32>(), bytemuck::cast_slice(&slab.to_f32()))
            }
            (Role::Table, SlabData::Dense(rows)) => self.write_rows(slab.outputs.start, rows),
            _ => self.pack(gpu, staging, &slab),
        }
    }

    fn write_rows(&self, first: usize, rows: &Floats) -> Result<()> {
        let row_bytes = self.spec.inputs * rows.float.bytes();
        let stride = table_stride(&self.spec) * rows.float.bytes();
        if stride == row_bytes {
            return self.numbers.write(first * stride, &rows.bytes);
        }
        let mut padded = vec![0; rows.bytes.len() / row_bytes * stride];
        for (into, row) in padded.chunks_mut(stride).zip(rows.bytes.chunks(row_bytes)) {
            into[..row_bytes].copy_from_slice(row);
        }
        self.numbers.write(first * stride, &padded)
    }

    fn pack(&self, gpu: &Rc<Gpu>, staging: &mut Buffer, slab: &Slab) -> Result<()> {
        let Packing { kernel, grid, kind_or_group, arrays } = Packing::of(slab);
        // Each array has smaller elements than the one before it, so each starts aligned.
        let offsets = [0, arrays[0].len(), arrays[0].len() + arrays[1].len()];
        let needed = offsets[2] + arrays[2].len();
        if needed > staging.length() {
            *staging = Buffer::zeroed(gpu, needed.next_power_of_two())?;
        }
        for (offset, bytes) in offsets.into_iter().zip(arrays) {
            staging.write(offset, bytes)?;
        }
        let [numbers, scales, zeros] = offsets.map(|offset| staging.address() + offset as u64);
        let parameters = Packed {
            matrix: self.matrix(),
            numbers,
            scales,
            zeros,
            first_output: slab.outputs.start as u32,
            outputs: slab.outputs.len() as u32,
            first_input: slab.inputs.start as u32,
            inputs: slab.inputs.len() as u32,
            kind_or_group,
            unused: 0,
        };
        gpu.launch(&gpu.prepare(("pack", kernel), grid, (PACK_THREADS, 0), &parameters)?)
    }

    /// Makes a head's int4 copy, once all of the head is there, for a final norm with the gains at `norm_gains`.
    pub fn finish(&mut self, gpu: &Gpu, norm_gains: u64) -> Result<()> {
        let head = self.matrix();
        self.screen.as_mut().map_or(Ok(()), |screen| screen.finish(gpu, head, norm_gains))
    }
}
