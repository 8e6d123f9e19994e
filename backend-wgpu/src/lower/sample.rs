//! Launches of the head, and of the kernels that share `sampling.wgsl`.

use halfbyte_core::Result;
use halfbyte_core::graph::{self, Rows};
use halfbyte_shaders::wgsl::Module;

use super::matmul::Matmul;
use super::{Command, Lowering};
use crate::gpu::Buffer;
use crate::kernels::{Kernel, Launch};
use crate::schedule::{Grid, When};
use crate::weight::{Layout, Screen};
use crate::workspace::MAX_SLICES;

/// Each takes 16 of an output row's listed tokens at a time.
const RESCORING_WORKGROUPS: usize = 64;
/// Eight tokens for each thread. Smaller slices would cost more to start than to read.
const MIN_SLICE_TOKENS: usize = 2048;

halfbyte_core::plain_structs! {
    Sample { head: Layout; epsilon: f32; screened, slices: u32 }
}

impl Lowering<'_> {
    /// One output row that needs the full head makes all use it: its bytes are read either way.
    pub(super) fn sample(&mut self, op: &graph::Sample) -> Result<()> {
        let workspace = self.workspace;
        let (head, screen) = self.matrix(op.head)?;
        let input = self.value(op.input);
        let matmul = Matmul::new(Rows::Outputs, input, Some(op.norm), &workspace.logits);
        let gains = self.gains(Some(op.norm))?;
        let first = &head.pieces[0];
        let vocabulary = first.0.width as usize;
        let slices = vocabulary.div_ceil(MIN_SLICE_TOKENS).min(MAX_SLICES);
        let launch = |module, entry, (layout, weights): &(Layout, Buffer), steps: Option<&Buffer>| {
            let screened = steps.is_some().into();
            let parameters = Sample { head: *layout, epsilon: op.norm.epsilon, screened, slices: slices as u32 };
            Launch::new(Kernel::new(head.shader(module), entry), &parameters)
                .reads(&workspace.inputs)
                .reads(weights)
                .reads(input)
                .reads(gains)
                .reads(steps.unwrap_or(&workspace.nothing))
                .writes(&workspace.logits)
                .writes(&workspace.lists)
                .writes(&workspace.tokens)
        };
        let shortlist = |lowering: &mut Self, steps| {
            for entry in ["scan", "shortlist"] {
                lowering.push(launch(Module::Shortlist, entry, first, steps), Grid::per_row(Rows::Outputs, slices));
            }
        };

        if let Some(Screen { copy, steps, .. }) = screen {
            self.only(When::Screened(true), |lowering| {
                lowering.matmul(copy, &matmul)?;
                shortlist(lowering, Some(steps));
                for piece in &head.pieces {
                    let grid = Grid::per_row(Rows::Outputs, RESCORING_WORKGROUPS);
                    lowering.push(launch(Module::Sample, "rescore", piece, Some(steps)), grid);
                }
                Ok(())
            })?;
        }
        self.only(if screen.is_some() { When::Screened(false) } else { When::Always }, |lowering| {
            lowering.matmul(head, &matmul)?;
            lowering.command(Command::Logits(vocabulary));
            shortlist(lowering, None);
            Ok(())
        })?;
        self.push(launch(Module::Sample, "sample_token", first, None), Grid::per_row(Rows::Outputs, 1));
        Ok(())
    }
}
