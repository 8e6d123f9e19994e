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
    /// How many outputs of zeros follow the parts. A weight with no parts is in f16, for its maker to fill.
    pub blank_outputs: usize,
    /// Whether quantizing on load leaves the weight alone.
    pub stays_dense: bool,
    /// Whether tokens are looked up in it.
    pub is_table: bool,
    /// Whether its tensor is `[input][output]`.
    pub is_transposed: bool,
    /// Its tensor's dimensions, if they are not those of a matrix or a vector. The same numbers are read as one.
    pub stored_shape: Option<Vec<usize>>,
    /// Whether it is a stack of experts. They share a matrix but not their rows, so none can have an act-order.
    pub is_stack: bool,
    /// What is done to a vector's numbers as they load.
    pub affine: Option<Affine>,
}

/// `(x + offset) * scale`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Affine {
    /// Added first.
    pub offset: f32,
    /// Multiplies the sum.
    pub scale: f32,
}

impl Affine {
    /// `None` if it would change nothing.
    pub fn new(offset: f32, scale: f32) -> Option<Self> {
        (offset != 0.0 || scale != 1.0).then_some(Self { offset, scale })
    }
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
            stored_shape: None,
            is_stack: false,
            affine: None,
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

    /// Some of a tensor's outputs.
    pub fn of(name: String, stored_outputs: usize, outputs: Range<usize>) -> Self {
        Self { name, stored_outputs, outputs }
    }
}
