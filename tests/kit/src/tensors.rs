//! Safetensors files, read without the loader under test.

use std::collections::BTreeMap;
use std::path::Path;

use half::f16;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

/// A file's tensors, by name.
pub type Tensors = BTreeMap<String, Tensor>;

/// A tensor as it is stored.
#[derive(Clone)]
pub struct Tensor {
    /// The type of its elements.
    pub dtype: Dtype,
    /// Its dimensions, outermost first.
    pub shape: Vec<usize>,
    /// Its elements, little-endian.
    pub bytes: Vec<u8>,
}

impl Tensor {
    /// An f32 tensor that holds `numbers`.
    pub fn f32(shape: &[usize], numbers: &[f32]) -> Self {
        Self { dtype: Dtype::F32, shape: shape.into(), bytes: bytemuck::cast_slice(numbers).into() }
    }

    /// The elements of a tensor of floats.
    pub fn floats(&self) -> Vec<f32> {
        match self.dtype {
            Dtype::F32 => bytemuck::pod_collect_to_vec(&self.bytes),
            Dtype::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(&self.bytes).into_iter().map(f32::from).collect(),
            Dtype::BF16 => {
                bytemuck::pod_collect_to_vec::<u8, half::bf16>(&self.bytes).into_iter().map(f32::from).collect()
            }
            other => panic!("{other}"),
        }
    }
}

pub fn read_tensors(file: &Path) -> Tensors {
    let bytes = std::fs::read(file).unwrap();
    let own = |view: TensorView| Tensor { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| (name, own(view))).collect()
}

pub fn serialize(tensors: &Tensors) -> Vec<u8> {
    let views = tensors
        .iter()
        .map(|(name, tensor)| (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.bytes).unwrap()));
    safetensors::serialize(views, None).unwrap()
}
