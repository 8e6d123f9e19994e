//! What vision towers share: pre-norm layers of full attention and an MLP, over the patches of one tile.

mod builder;
mod positions;
mod processor;
mod shape;
mod tower;

pub(super) use builder::{Builder, LayerNames, table};
pub use positions::interpolate;
pub(super) use positions::regrid;
pub(super) use shape::{Activation, NormKind, Shape};
pub use tower::{Arrangement, PatchOrder, Tower};

use std::sync::Arc;

use crate::checkpoint::Recipe;
use crate::image::{Markup, Tiling};

/// How a model sees.
#[derive(Clone, Debug)]
pub struct Vision {
    /// How an image becomes tiles.
    pub tiling: Tiling,
    /// How an image stands in a prompt.
    pub markup: Markup,
    /// How many of the language model's first layers have rows of the tower added to their results.
    pub deepstack: usize,
    /// Goes before the name of each of the tower's tensors.
    pub(super) prefix: &'static str,
    pub(super) vit: Arc<dyn Vit>,
}

/// What a family's tower has of its own.
pub(super) trait Vit: std::fmt::Debug + Send + Sync {
    /// What the names of its layers start with.
    fn root(&self) -> &'static str;

    /// The graph for one tile, which gives rows of `hidden` numbers.
    fn tower(&self, builder: Builder, hidden: usize) -> Tower;

    /// See [`Vision::tables`].
    fn tables(&self, constants: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
        constants
    }
}

impl Vision {
    pub(super) fn new(vit: impl Vit + 'static, tiling: Tiling, markup: Markup) -> Self {
        Self { tiling, markup, deepstack: 0, prefix: "", vit: Arc::new(vit) }
    }

    /// The tower for a language model of width `hidden`. Its weights are added to `recipes`.
    pub(super) fn tower(&self, recipes: &mut Vec<Recipe>, hidden: usize) -> Tower {
        let first = recipes.len();
        let mut tower = self.vit.tower(Builder::new(recipes, self.tiling.patch_width()), hidden);
        for part in recipes[first..].iter_mut().chain(&mut tower.constants).flat_map(|recipe| &mut recipe.parts) {
            part.name.insert_str(0, self.prefix);
        }
        tower
    }

    /// For each of the tower's ports from 1 on, a row for each patch, given the numbers of [`Tower::constants`].
    pub fn tables(&self, constants: Vec<Vec<f32>>) -> Vec<Vec<f32>> {
        self.vit.tables(constants)
    }
}
