//! Gives names and literals their rows, and variables their addresses.

use std::collections::HashMap;

use crate::error::{Error, Result};
use crate::lanes::Register;
use crate::program::Preset;
use crate::syntax::Variable;

/// What one pair of braces declares.
#[derive(Default)]
pub struct Frame<'a> {
    /// A name or prefix, with its count and whether it has 64 bits.
    pub declared: HashMap<&'a str, (Option<u32>, bool)>,
    pub labels: HashMap<&'a str, usize>,
    pub shared: Vec<Variable<'a>>,
    used: HashMap<&'a str, Register>,
}

#[derive(Default)]
pub struct Scope<'a> {
    pub frames: Vec<Frame<'a>>,
    pub addresses: HashMap<&'a str, usize>,
    pub presets: HashMap<Preset, usize>,
    pub rows: usize,
    pub shared_bytes: usize,
    pub dynamic_align: usize,
}

impl<'a> Scope<'a> {
    pub fn fresh(&mut self, wide: bool) -> Register {
        let row = self.rows;
        self.rows += 1 + usize::from(wide);
        Register { row, wide }
    }

    /// A preset can be read at either width.
    pub fn preset(&mut self, preset: Preset, wide: bool) -> Register {
        let row = self.presets.get(&preset).copied().unwrap_or_else(|| self.fresh(true).row);
        self.presets.insert(preset, row);
        Register { row, wide }
    }

    pub fn label(&self, name: &str) -> Result<usize> {
        let found = self.frames.iter().rev().find_map(|frame| frame.labels.get(name));
        found.copied().ok_or_else(|| Error::ptx(format!("there is no label `{name}`")))
    }

    pub fn register(&mut self, name: &'a str) -> Option<Register> {
        let (prefix, number) = name.split_at(name.trim_end_matches(|last: char| last.is_ascii_digit()).len());
        for depth in (0..self.frames.len()).rev() {
            let frame = &self.frames[depth];
            if let Some(&register) = frame.used.get(name) {
                return Some(register);
            }
            let wide = match (frame.declared.get(name), frame.declared.get(prefix)) {
                (Some(&(None, wide)), _) => wide,
                (_, Some(&(Some(count), wide))) if number.parse().is_ok_and(|number: u32| number < count) => wide,
                _ => continue,
            };
            let register = self.fresh(wide);
            self.frames[depth].used.insert(name, register);
            return Some(register);
        }
        None
    }

    /// A register, a special register or the address of a variable.
    pub fn value(&mut self, name: &'a str, wide: bool) -> Result<Register> {
        if let Some(register) = self.register(name) {
            return Ok(register);
        }
        let preset = special(name).or_else(|| self.address(name));
        Ok(self.preset(preset.ok_or_else(|| Error::ptx(format!("`{name}` is not declared")))?, wide))
    }

    /// Shared variables are placed at first use, because a kernel pays only for those of the module that it names.
    fn address(&mut self, name: &'a str) -> Option<Preset> {
        if !self.addresses.contains_key(name) {
            let variable = self.frames.iter().rev().flat_map(|frame| &frame.shared).find(|known| known.name == name)?;
            let Some(bytes) = variable.bytes else {
                self.dynamic_align = self.dynamic_align.max(variable.align);
                return Some(Preset::DynamicShared);
            };
            let start = self.shared_bytes.next_multiple_of(variable.align);
            self.shared_bytes = start + bytes;
            self.addresses.insert(name, start);
        }
        Some(Preset::Literal(self.addresses[name] as u64))
    }
}

fn special(name: &str) -> Option<Preset> {
    let (name, axis) = name.split_once('.').unwrap_or((name, ""));
    Some(match (name, ["x", "y", "z"].iter().position(|&known| known == axis)) {
        ("%tid", Some(axis)) => Preset::Thread(axis),
        ("%ntid", Some(axis)) => Preset::BlockSize(axis),
        ("%ctaid", Some(axis)) => Preset::Block(axis),
        ("%nctaid", Some(axis)) => Preset::GridSize(axis),
        ("%laneid", _) => Preset::Lane,
        ("%lanemask_lt", _) => Preset::LaneMaskLt,
        ("%warpid", _) => Preset::Warp,
        ("WARP_SZ", _) => Preset::Literal(32),
        _ => return None,
    })
}
