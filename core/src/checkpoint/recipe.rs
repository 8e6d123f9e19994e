//! Where a weight comes from, whatever format it is stored in.

use std::ops::Range;

use crate::weights::Role;

/// A weight, as parts of stored tensors. Its index among a model's recipes is its [`crate::weights::WeightId`].
#[derive(Clone, Debug)]
pub struct Recipe {
    /// How ops read the weight.
    pub role: Role,
    /// The inputs of each tensor: 1 for a vector.
    pub stored_inputs: usize,
    /// The stored inputs that the weight takes.
    pub inputs: Range<usize>,
    /// The outputs that the weight fuses, in order.
    pub parts: Vec<Part>,
    /// How many outputs of zeros follow the parts.
    pub blank_outputs: usize,
    /// Whether quantizing on load leaves the weight alone.
    pub stays_dense: bool,
    /// Whether tokens are looked up in it.
    pub is_table: bool,
    /// Whether its tensor is `[input][output]`.
    pub is_transposed: bool,
}

/// Consecutive outputs of one tensor.
#[derive(Clone, Debug)]
pub struct Part {
    /// The tensor's name when it is dense.
    pub name: String,
    /// All of the tensor's outputs.
    pub stored_outputs: usize,
    /// The stored outputs that the weight takes.
    pub outputs: Range<usize>,
}

impl Recipe {
    /// A weight that takes every input.
    pub fn new(role: Role, inputs: usize, parts: Vec<Part>) -> Self {
        Self {
            role,
            stored_inputs: inputs,
            inputs: 0..inputs,
            parts,
            blank_outputs: 0,
            stays_dense: !role.is_projection(),
            is_table: false,
            is_transposed: false,
        }
    }

    /// The weight's outputs.
    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|part| part.outputs.len()).sum::<usize>() + self.blank_outputs
    }
}

impl Part {
    /// All of a tensor.
    pub fn whole(name: String, outputs: usize) -> Self {
        Self { name, stored_outputs: outputs, outputs: 0..outputs }
    }
}
