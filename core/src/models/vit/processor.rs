//! Reads an image processor's settings. Any that are left out are those that the family's makers publish.

use super::Vision;
use crate::Result;
use crate::checkpoint::{Documents, Fields};
use crate::image::{Filter, Layout, MAX_SETTABLE_PIXELS, MAX_TILES, Placement};

/// SmolVLM's processor scales no image beyond this.
const MAX_EDGE: usize = 4096;

impl Vision {
    /// The files that hold those settings. transformers 5 saves them inside the first.
    pub const PROCESSOR_FILES: [&str; 2] = ["processor_config.json", "preprocessor_config.json"];

    /// Whether transformers has a processor for the model. The others prepare their images in their makers' own code.
    pub(in crate::models) fn has_processor(&self) -> bool {
        matches!(self.markup.placement, Placement::AtMark(_))
    }

    pub(in crate::models) fn follow_processor(&mut self, documents: &Documents) -> Result<()> {
        let [outer, own] = Self::PROCESSOR_FILES.map(|file| Fields::of(documents, file));
        let nested = outer?.map(|outer| outer.child("image_processor")).transpose()?.flatten();
        let Some(fields) = nested.or(own?) else { return Ok(()) };
        for step in ["do_resize", "do_rescale", "do_normalize"] {
            fields.expect(step, true.into())?;
        }
        fields.expect("rescale_factor", (1.0 / 255.0).into())?;
        let tiling = &mut self.tiling;
        tiling.mean = fields.optional("image_mean")?.unwrap_or(tiling.mean);
        tiling.deviation = fields.optional("image_std")?.unwrap_or(tiling.deviation);
        if tiling.deviation.iter().any(|&deviation| deviation <= 0.0) {
            return Err(fields.error(format!("{} must be above 0 in every channel", fields.quote("image_std"))));
        }
        tiling.filter = match fields.optional::<f64>("resample")? {
            None => tiling.filter,
            Some(1.0) => Filter::Lanczos,
            Some(2.0) => Filter::Bilinear,
            Some(3.0) => Filter::Bicubic,
            Some(_) => {
                return Err(fields.unsupported(fields.quote("resample"), "1 (Lanczos), 2 (bilinear) and 3 (bicubic)"));
            }
        };
        self.follow_sizes(&fields)
    }

    fn follow_sizes(&mut self, fields: &Fields) -> Result<()> {
        let inside = |object: &str, name: &str, limit: usize| {
            Ok(fields.child(object)?.map(|object| object.count(name, limit)).transpose()?.flatten())
        };
        let expect_side = |given: Option<usize>, side: usize| match given.filter(|&given| given != side) {
            Some(given) => {
                Err(fields.error(format!("has tiles of {given} pixels, but config.json's tower takes {side}")))
            }
            None => Ok(()),
        };
        let tiling = &mut self.tiling;
        match &mut tiling.layout {
            Layout::NearestGrid { side, min_tiles, max_tiles, .. } => {
                expect_side(inside("size", "height", MAX_EDGE)?, *side)?;
                expect_side(inside("size", "width", MAX_EDGE)?, *side)?;
                *min_tiles = fields.count("min_patches", MAX_TILES)?.unwrap_or(*min_tiles);
                *max_tiles = fields.count("max_patches", MAX_TILES)?.unwrap_or(*max_tiles);
            }
            Layout::LongestEdge { side, edge, splits } => {
                expect_side(inside("max_image_size", "longest_edge", MAX_EDGE)?, *side)?;
                *edge = inside("size", "longest_edge", MAX_EDGE.min(*side * MAX_TILES.isqrt()))?.unwrap_or(*edge);
                *splits = fields.optional("do_image_splitting")?.unwrap_or(*splits);
            }
            Layout::AnySize { cell } => {
                fields.expect("patch_size", tiling.patch.into())?;
                fields.expect("temporal_patch_size", tiling.frames.into())?;
                fields.expect("merge_size", (*cell / tiling.patch).into())?;
                // Under `size`, both "edges" are areas.
                let pixels = |name: &str, edge: &str| -> Result<Option<usize>> {
                    let in_size = |name| inside("size", name, MAX_SETTABLE_PIXELS);
                    Ok(fields.count(name, MAX_SETTABLE_PIXELS)?.or(in_size(edge)?).or(in_size(name)?))
                };
                tiling.min_pixels = pixels("min_pixels", "shortest_edge")?.unwrap_or(tiling.min_pixels);
                tiling.max_pixels = pixels("max_pixels", "longest_edge")?.unwrap_or(tiling.max_pixels);
                tiling.tokens = tiling.max_pixels.div_ceil(cell.pow(2));
            }
        }
        Ok(())
    }
}
