//! Finds the tensors of one recipe, and cuts them into the slices that it takes.

use super::act_order::ActOrder;
use super::agreement::Agreement;
use super::packed::Module;
use super::slice::{OutputRun, SortedInputs, Stored, TensorSlice};
use super::{Part, Recipe, Tensors};
use crate::Result;
use crate::weights::Role;

/// How a tensor is stored, and the order of the inputs that are taken from it.
pub type Found = (Stored, Option<ActOrder>);

pub fn by_tensor(recipe: &Recipe) -> impl Iterator<Item = &[Part]> {
    recipe.parts.chunk_by(|one, next| one.name == next.name)
}

/// The slices that make up a weight, from what was `found` of each of its tensors.
pub fn slices_of(recipe: &Recipe, found: Vec<Found>) -> Vec<TensorSlice> {
    let mut slices = Vec::new();
    let mut next_output = 0;
    for (parts, (stored, order)) in by_tensor(recipe).zip(found) {
        let stored_outputs = parts[0].stored_outputs;
        let mut runs = Vec::new();
        for part in parts {
            runs.push(OutputRun { stored: part.outputs.clone(), first_output: next_output });
            next_output += part.outputs.len();
        }
        // Parts with nothing between them are read together.
        runs.sort_by_key(|run| run.stored.start);
        slices.extend(runs.chunk_by(|one, next| one.stored.end == next.stored.start).map(|runs| TensorSlice {
            stored: stored.clone(),
            stored_outputs,
            runs: runs.to_vec(),
            inputs: recipe.inputs.clone(),
            sorted: order.clone().map(|order| SortedInputs { order, first_input: 0 }),
        }));
    }
    slices
}

pub async fn find_stored(
    recipe: &Recipe,
    part: &Part,
    tensors: &Tensors,
    agreement: &mut Agreement<'_>,
) -> Result<Found> {
    let outputs = part.stored_outputs;
    let inputs = recipe.stored_inputs;
    if let Some(name) = part.name.strip_suffix(".weight").filter(|_| recipe.role != Role::Vector) {
        let module = Module { tensors, name, outputs, inputs };
        let transposed = module.transposed().filter(|_| recipe.is_table);
        if let Some((layer, g_idx)) = agreement.find(recipe, transposed.unwrap_or(module)).await? {
            if recipe.is_table && g_idx.is_some() {
                return Err(
                    layer.error("is an embedding in act-order, which is not supported; leave the embedding dense")
                );
            }
            let order = ActOrder::new(&layer, g_idx.as_deref(), &recipe.inputs);
            if recipe.is_stack && order.is_some() {
                let problem = "is an expert in act-order, which is not supported; use a copy made without `desc_act`";
                return Err(layer.error(problem));
            }
            let stored = if transposed.is_some() { Stored::PackedTransposed } else { Stored::Packed };
            return Ok((stored(Box::new(layer)), order));
        }
    }
    let tensor = tensors.get(&part.name)?;
    let tensor = match &recipe.stored_shape {
        Some(shape) if recipe.role == Role::Vector => tensor.reshaped(shape, &[outputs])?,
        Some(shape) => tensor.reshaped(shape, &[outputs, inputs])?,
        None => tensor.as_matrix(),
    };
    let float = tensor.float()?;
    let stored = match (recipe.role, recipe.is_transposed) {
        (Role::Vector, _) => tensor.expect_shape(&[outputs]).map(|()| Stored::Dense(tensor, float)),
        (_, false) => tensor.expect_shape(&[outputs, inputs]).map(|()| Stored::Dense(tensor, float)),
        (_, true) => tensor.expect_shape(&[inputs, outputs]).map(|()| Stored::Transposed(tensor, float)),
    };
    Ok((stored?, None))
}
