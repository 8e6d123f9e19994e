//! A weight in the layout that its kernels read.

use halfbyte_core::backend::Footprint;
use halfbyte_core::weights::{Float, Format, Role, Slab, SlabData, WeightSpec};
use halfbyte_core::{Error, Result};

use crate::isa::Isa;
use crate::kernels::dense::Dense;
use crate::kernels::panels::{Layout, Panels};
use crate::kernels::screen::Screen;
use crate::kernels::shorts::ShortPanels;
use crate::memory::Arena;
use crate::pool::Pool;

pub enum Weight {
    Vector(Vec<f32>),
    Dense(Dense, Option<Screen>),
    Quantized(Panels),
    /// What a dense projection becomes for a graph that allows rounding.
    Shorts(ShortPanels),
}

/// A projection has room to be rounded in place.
fn dense_bytes<I: Isa>(spec: &WeightSpec, float: Float) -> usize {
    let may_round = I::MULTIPLIES_SHORTS && spec.role.is_projection();
    (spec.outputs * Dense::row_bytes(spec, float)).max(if may_round { ShortPanels::bytes::<I>(spec) } else { 0 })
}

impl Weight {
    pub fn footprint<I: Isa>(spec: &WeightSpec) -> Footprint {
        let bytes = match spec.format {
            _ if spec.role == Role::Vector => spec.outputs * size_of::<f32>(),
            Format::Dense(float) => dense_bytes::<I>(spec, float),
            Format::Quantized(grouping) => Layout::new::<I>(spec, grouping).bytes(),
        } as u64;
        let screen = Screen::layout::<I>(spec).map(|layout| (layout.bytes() + spec.outputs * size_of::<f32>()) as u64);
        Footprint { resident: bytes + screen.unwrap_or(0), read_per_token: screen.unwrap_or(bytes) }
    }

    pub fn new<I: Isa>(arena: &mut Arena, spec: &WeightSpec) -> Result<Self> {
        Ok(match spec.format {
            _ if spec.role == Role::Vector => Self::Vector(vec![0.0; spec.outputs]),
            Format::Dense(float) => Self::Dense(Dense::new(arena, spec, float, dense_bytes::<I>(spec, float))?, None),
            Format::Quantized(grouping) => Self::Quantized(Panels::new(arena, spec, Layout::new::<I>(spec, grouping))?),
        })
    }

    pub fn pack<I: Isa>(&mut self, isa: I, pool: &mut Pool, slab: &Slab) -> Result<()> {
        match (self, &slab.data) {
            (Self::Vector(numbers), SlabData::Dense(source)) => {
                numbers[slab.outputs.clone()].copy_from_slice(&source.to_f32())
            }
            (Self::Dense(dense, screen), SlabData::Dense(source))
                if dense.spec.format == Format::Dense(source.float) =>
            {
                dense.pack(slab, source);
                *screen = None;
            }
            (Self::Quantized(panels), SlabData::Quantized(source))
                if panels.spec.format == Format::Quantized(source.grouping) =>
            {
                panels.pack(isa, pool, slab, source);
            }
            _ => return Err(Error::Backend("a slab is not in its weight's format".into())),
        }
        Ok(())
    }

    /// Makes a head's screen, if it can have one. That needs all its slabs.
    pub fn add_screen<I: Isa>(&mut self, isa: I, pool: &mut Pool, arena: &mut Arena) -> Result<()> {
        if let Self::Dense(head, screen @ None) = self
            && let Some(layout) = Screen::layout::<I>(&head.spec)
        {
            *screen = Some(Screen::new(isa, pool, arena, head, layout)?);
        }
        Ok(())
    }

    /// Rounds a dense projection to int16. That needs all its slabs, and it takes no more.
    pub fn rounded<I: Isa>(self, isa: I, pool: &mut Pool) -> Self {
        match self {
            Self::Dense(dense, _) if dense.spec.role.is_projection() => {
                Self::Shorts(ShortPanels::new(isa, pool, dense))
            }
            other => other,
        }
    }

    /// Describes the matmul kernel that this weight runs on.
    pub fn kernel(&self) -> String {
        match self {
            Self::Vector(_) => "f32".into(),
            Self::Dense(dense, None) => format!("{} × f32", dense.spec.format),
            Self::Dense(dense, Some(_)) => {
                format!("{} × f32, screened in int4 wherever that is faster", dense.spec.format)
            }
            Self::Quantized(panels) => format!("{} × int8", panels.spec.format),
            Self::Shorts(panels) => format!("{} as int16 × int16", panels.spec.format),
        }
    }
}
