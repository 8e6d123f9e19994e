//! Reads what RADV prints of a kernel: its RDNA2 code and its statistics.

use std::ops::RangeInclusive;

use anyhow::{Context, Result};

pub struct Kernel {
    blocks: Vec<Block>,
    statistics: String,
}

struct Block {
    label: String,
    /// Each one's mnemonic, and its first operand.
    instructions: Vec<(String, String)>,
}

impl Block {
    fn count(&self, prefix: &str) -> usize {
        self.instructions.iter().filter(|(mnemonic, _)| mnemonic.starts_with(prefix)).count()
    }
}

/// Consecutive blocks, the last of which branches back to the first.
pub type Loop = RangeInclusive<usize>;

impl Kernel {
    pub fn parse(log: &str) -> Result<Self> {
        let (_, listing) = log.rsplit_once("disasm:").context("RADV printed no machine code")?;
        let (code, statistics) = listing.split_once("SHADER STATS").context("RADV printed no statistics")?;
        let mut blocks: Vec<Block> = Vec::new();
        for line in code.lines() {
            let mut words = line.split_whitespace().map(str::to_owned);
            if let Some(label) = line.strip_suffix(':').filter(|label| label.starts_with("BB")) {
                blocks.push(Block { label: label.into(), instructions: Vec::new() });
            } else if let (Some(block), Some(mnemonic), true) =
                (blocks.last_mut(), words.next(), line.starts_with('\t'))
            {
                block.instructions.push((mnemonic, words.next().unwrap_or_default()));
            }
        }
        Ok(Self { blocks, statistics: statistics.into() })
    }

    /// A line of the statistics, such as `VGPRs`.
    pub fn statistic(&self, name: &str) -> Result<f64> {
        let value = self.statistics.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        Ok(value.with_context(|| format!("RADV did not print {name}"))?.parse()?)
    }

    fn loops(&self) -> impl Iterator<Item = Loop> {
        self.blocks.iter().enumerate().flat_map(move |(last, block)| {
            let targets = block.instructions.iter().filter(|(mnemonic, _)| mnemonic.contains("branch"));
            targets.filter_map(move |(_, label)| {
                Some(self.blocks[..=last].iter().position(|block| block.label == *label)?..=last)
            })
        })
    }

    /// The innermost loop around the block with the most instructions that start with `prefix`.
    pub fn loop_with_most(&self, prefix: &str) -> Result<Loop> {
        let richest = (0..self.blocks.len()).max_by_key(|&index| self.blocks[index].count(prefix));
        let richest = richest.filter(|&index| self.blocks[index].count(prefix) > 0);
        let around = self.loops().filter(|blocks| richest.is_some_and(|index| blocks.contains(&index)));
        around.min_by_key(|blocks| blocks.end() - blocks.start()).with_context(|| format!("no loop has a {prefix}"))
    }

    /// The blocks outside `main` of every loop that has an instruction there which starts with `prefix`.
    pub fn other_loops_with(&self, prefix: &str, main: &Loop) -> Vec<usize> {
        let outside = self.loops().map(|blocks| Vec::from_iter(blocks.filter(|index| !main.contains(index))));
        let mut found = Vec::from_iter(outside.filter(|blocks| self.count(blocks.clone(), prefix) > 0.0).flatten());
        found.sort_unstable();
        found.dedup();
        found
    }

    /// The instructions in `blocks` that start with `prefix`.
    pub fn count(&self, blocks: impl IntoIterator<Item = usize>, prefix: &str) -> f64 {
        blocks.into_iter().map(|index| self.blocks[index].count(prefix)).sum::<usize>() as f64
    }
}

#[test]
fn an_inner_loop_is_counted_apart_from_the_one_around_it() {
    let code = "disasm:\nBB0:\n\tv_mov v0\nBB1:\n\tbuffer_load v1\n\tv_mul v1\nBB4:\n\ts_cbranch_scc0 BB9\nBB5:\n\tv_dot4 v2\n\
                \tv_dot4 v3\n\ts_branch BB4\nBB9:\n\tv_add v4\n\ts_branch BB1\nBB10:\n\tbuffer_load v1\nSHADER STATS\nVGPRs: 8\n";
    let kernel = Kernel::parse(code).unwrap();
    let main = kernel.loop_with_most("v_dot4").unwrap();
    assert_eq!((main.clone(), kernel.count(main.clone(), "v_")), (2..=3, 2.0));
    assert_eq!(kernel.other_loops_with("buffer_load", &main), [1, 4]);
    assert_eq!(kernel.statistic("VGPRs").unwrap(), 8.0);
    assert!(kernel.loop_with_most("v_fma").is_err());
}
