//! The `Experts` op: routes rows, takes them through two grouped matmuls, and mixes the results.

use halfbyte_core::Result;
use halfbyte_core::graph::{Experts, Graph};

use crate::isa::Isa;
use crate::kernels::activations::grown;
use crate::kernels::matmul::Epilogue;
use crate::kernels::routing::Routing;
use crate::run::Run;

/// Room for what the experts make, with a row for each pair of a row and one of its experts.
#[derive(Default)]
pub struct Mixture {
    channels: Vec<f32>,
    results: Vec<f32>,
}

impl Mixture {
    pub fn run<I: Isa>(
        &mut self,
        run: &mut Run<I>,
        op: &Experts,
        graph: &Graph,
        values: &mut [Vec<f32>],
    ) -> Result<()> {
        let hidden = graph.values[op.input.0].width;
        let routing = Routing::new(run.pool, op, &values[op.router_logits.0], graph.values[op.router_logits.0].width);
        let pairs = routing.rows.len();

        let rows = Vec::from_iter(values[op.input.0].chunks(hidden));
        let width = run.prepare(&rows, Some(&routing.rows), Some(op.norm), op.gate_up)?.written_width() / op.experts;
        let channels = grown(&mut self.channels, pairs * width);
        run.multiply(op.gate_up, &routing.grouped, Epilogue::store(channels))?;

        run.prepare(&Vec::from_iter(channels.chunks(width)), None, None, op.down)?;
        let results = grown(&mut self.results, pairs * hidden);
        run.multiply(op.down, &routing.grouped, Epilogue::store(results))?;

        let mut output = std::mem::take(&mut values[op.output.0]);
        routing.mix(run.isa, run.pool, results, op.shared.map(|shared| &*values[shared.0]), &mut output, hidden);
        values[op.output.0] = output;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};
    use std::num::NonZeroUsize;

    use halfbyte_core::graph::{Norm, Rows};
    use halfbyte_core::weights::{Bits, Float, Format, Grouping, Role, WeightId, WeightSpec};

    use super::*;
    use crate::isa::Watched;
    use crate::memory::Arena;
    use crate::pool::Pool;
    use crate::run::Weights;
    use crate::weight::Weight;

    // Granite 3.1 1B's sizes.
    const HIDDEN: usize = 1024;
    const CHANNELS: usize = 512;
    const EXPERTS: usize = 32;
    const TOP_K: usize = 8;

    /// The bytes of weights that one row makes the kernels load, and those in the cache lines they load or prefetch.
    fn weight_traffic(format: Format) -> [usize; 2] {
        let specs = [
            WeightSpec { role: Role::Vector, format: Format::Dense(Float::F32), outputs: HIDDEN, inputs: 1 },
            WeightSpec { role: Role::Gated, format, outputs: 2 * EXPERTS * CHANNELS, inputs: HIDDEN },
            WeightSpec { role: Role::Projection, format, outputs: EXPERTS * HIDDEN, inputs: CHANNELS },
        ];
        let ids = [0, 1, 2].map(WeightId);
        let mut arena = Arena::default();
        let before = arena.allocate(1).unwrap();
        let weights = specs.map(|spec| Weight::new::<Watched>(&mut arena, &spec).unwrap());
        let addresses = before.as_ptr().addr()..arena.allocate(1).unwrap().as_ptr().addr();

        let mut graph = Graph::default();
        let [input, router_logits] = [HIDDEN, EXPERTS].map(|width| graph.value(Rows::Tokens, width));
        let [gains, gate_up, down] = ids;
        let op = Experts {
            input,
            norm: Norm { gains, epsilon: 1e-6 },
            router_logits,
            experts: EXPERTS,
            top_k: TOP_K,
            renormalizes: true,
            gate_up,
            down,
            shared: None,
            residual: true,
            output: input,
        };
        // No two chosen experts are neighbours, so all that is prefetched past one is wasted.
        let logits = (0..EXPERTS).map(|expert| (expert % (EXPERTS / TOP_K)) as f32).collect();
        let mut run = Run {
            isa: Watched,
            pool: &mut Pool::new(NonZeroUsize::MIN).unwrap(),
            weights: Weights(&HashMap::from_iter(ids.into_iter().zip(weights))),
            floats: &mut Default::default(),
            bytes: &mut Default::default(),
            shorts: &mut Default::default(),
        };
        Mixture::default().run(&mut run, &op, &graph, &mut [vec![1.0; HIDDEN], logits]).unwrap();

        let mut reads = Watched::take_reads();
        reads.retain(|read| addresses.contains(&read.address));
        let lines: HashSet<_> = reads.iter().map(|read| read.address / 64).collect();
        [reads.iter().map(|read| read.loaded_bytes).sum(), 64 * lines.len()]
    }

    #[test]
    fn a_decoded_token_reads_its_experts_once_and_little_else() {
        let weights = TOP_K * 3 * HIDDEN * CHANNELS;
        let int4 = Format::Quantized(Grouping { bits: Bits::Four, group: 128 });
        // A group has an f16 scale and a zero point, which takes a byte.
        for (format, active) in [(int4, weights / 2 + weights / 128 * 3), (Format::Dense(Float::Bf16), 2 * weights)] {
            let [loaded, touched] = weight_traffic(format);
            assert_eq!(loaded, active, "{format}");
            assert!(active <= touched && touched <= active * 11 / 10, "{format}: {touched} bytes for {active}");
        }
    }
}
