//! Shorthand for declaring a model's weights.

use crate::checkpoint::{Part, Recipe};
use crate::weights::{Role, WeightId};

pub fn declare(recipes: &mut Vec<Recipe>, recipe: Recipe) -> WeightId {
    recipes.push(recipe);
    WeightId(recipes.len() - 1)
}

/// A vector that is all of one tensor.
pub fn vector(name: String, length: usize) -> Recipe {
    Recipe::new(Role::Vector, 1, vec![Part::whole(name, length)])
}

/// The tensor `suffix` of each of some modules.
pub fn suffixed(modules: &[Part], suffix: &str) -> Vec<Part> {
    modules.iter().map(|module| Part { name: format!("{}{suffix}", module.name), ..module.clone() }).collect()
}
