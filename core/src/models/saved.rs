//! Holds `config.json` against the tensors that were saved: the head, the biases, and tensors that no op would read.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use super::config::Config;
use super::decoder::Blueprint;
use super::experts::Storage;
use super::layer::{Layer, Mixer, Mlp};
use super::names::Names;
use crate::checkpoint::{SUFFIXES, Source, Tensor, Tensors, unless_unreachable};
use crate::{Result, TokenId};

/// Rows in each sample of a head and its table.
const SAMPLE_ROWS: usize = 4;
/// Samples from a disk, and from a source where each is a round trip.
const CHEAP_SAMPLES: usize = 256;
const COSTLY_SAMPLES: usize = 4;
/// Rows that are compared at once, where all are.
const CHUNK_ROWS: usize = 256;

/// Parts of the names of tensors that change no answer: cached rope tables and masks, scales for an 8-bit KV cache, and
/// transforms that are already in the weights.
const INERT: [&str; 11] = [
    ".inv_freq",
    ".cos_cached",
    ".sin_cached",
    ".masked_bias",
    ".attn.bias",
    "._extra_state",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    "_weight_input.",
    "_weight_output.",
];

/// How much of a tied model's saved head is compared with its table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Comparison {
    /// Enough to tell a trained head from a copy, which is then never read.
    Samples,
    /// Every row, for a caller that would drop a copy for good.
    Whole,
}

/// The model that a folder's tensors hold.
pub struct Saved {
    /// The config, corrected where the tensors decide.
    pub config: Config,
    /// What was corrected.
    pub notices: Vec<String>,
}

impl Saved {
    pub(super) async fn find(
        config: &Config,
        end_tokens: &[TokenId],
        tensors: &Tensors,
        source: &dyn Source,
        comparison: Comparison,
    ) -> Result<Self> {
        let mut saved = Self { config: config.clone(), notices: Vec::new() };
        let is_base_model = saved.follow_names(tensors);
        saved.follow_tower(tensors);
        saved.follow_experts(tensors);
        saved.follow_pooling(tensors, is_base_model)?;
        let rows = compared_rows(config.vocabulary, end_tokens, source, comparison);
        let followed = async {
            saved.follow_head(tensors, source, &rows).await?;
            saved.follow_biases(tensors, source).await
        };
        if unless_unreachable(source, followed.await)?.is_none() {
            saved.notices.push("the saved head and biases cannot be checked offline; following config.json".into());
        }
        saved.refuse_unread(tensors, source).await?;
        Ok(saved)
    }

    /// As in transformers, a language model loads from where another of its classes saved it. Says whether that class has
    /// no head.
    fn follow_names(&mut self, tensors: &Tensors) -> bool {
        let has_layers = |names: Names| {
            let in_layers = format!("{}{}.", names.prefix, names.layers);
            tensors.starting_with(&in_layers).next().is_some()
        };
        let names = &mut self.config.names;
        if has_layers(*names) {
            return false;
        }
        let is_base_model = has_layers(names.of_base_model());
        let mut places = std::iter::once(names.of_base_model()).chain(names.elsewhere());
        *names = places.find(|&place| has_layers(place)).unwrap_or(*names);
        is_base_model
    }

    /// A tower is saved at the top or under `model.`. A tool that keeps only the language model may leave its config.
    fn follow_tower(&mut self, tensors: &Tensors) {
        let Some(vision) = &mut self.config.vision else { return };
        let root = vision.vit.root();
        let has_tower = |prefix: &&str| tensors.starting_with(&format!("{prefix}{root}.")).next().is_some();
        if let Some(prefix) = ["", "model."].into_iter().find(has_tower) {
            vision.prefix = prefix;
        } else {
            self.notices
                .push(format!("config.json has a vision tower, but no `{root}` is saved; the model takes only text"));
            self.config.vision = None;
        }
    }

    /// Whatever their makers did, transformers 5 may save a layer's experts stacked, and quantizers save them apart.
    fn follow_experts(&mut self, tensors: &Tensors) {
        let Config { names, layers, .. } = &mut self.config;
        for (index, layer) in layers.iter_mut().enumerate() {
            let Mlp::Experts(experts) = &mut layer.mlp else { continue };
            let layer = names.layer(index);
            if matches!(Storage::RESTACKED, Storage::Stacked { gate_up, .. } if tensors.has(&format!("{layer}{gate_up}")))
            {
                experts.storage = Storage::RESTACKED;
            } else if tensors.starting_with(&experts.module(&layer, 0)).next().is_some() {
                experts.storage = Storage::Apart;
            }
        }
    }

    /// A whole language model keeps its head, whatever its pooling. Any other is there to embed, and must be able to.
    fn follow_pooling(&mut self, tensors: &Tensors, is_base_model: bool) -> Result<()> {
        let Config { names, tied, .. } = self.config;
        let head = format!("{}{}.", names.prefix, names.head);
        let is_whole = !is_base_model && (tied || tensors.starting_with(&head).next().is_some());
        if is_whole {
            return Ok(());
        }
        if self.config.embedding.clone()?.is_some() {
            self.config.has_head = false;
        } else if is_base_model {
            let notice = "the tensors' names lack `model.`, as an embedding model's do; running it as a language model";
            self.notices.push(notice.into());
        }
        Ok(())
    }

    /// As in transformers 5, a tied model keeps a head that differs, and ties to its head if that alone was saved.
    async fn follow_head(&mut self, tensors: &Tensors, source: &dyn Source, rows: &[Range<usize>]) -> Result<()> {
        let Config { names, tied, vocabulary, hidden, .. } = &mut self.config;
        let [table, head] = [names.embedding, names.head].map(|module| format!("{}{module}.", names.prefix));
        let [has_table, has_head] =
            [&table, &head].map(|module| tensors.starting_with(module).any(|tensor| !is_bias(tensor)));
        if !*tied || !has_head {
            return Ok(());
        }
        if !has_table {
            names.embedding = names.head;
            return Ok(());
        }
        let dense = |module: &str| {
            let tensor = tensors.get(&format!("{module}weight")).ok()?;
            (tensor.float().is_ok() && tensor.shape == [*vocabulary, *hidden]).then_some(tensor)
        };
        *tied = match dense(&table).zip(dense(&head)) {
            Some((table, head)) => are_equal([table, head], source, rows).await?,
            None => false,
        };
        if !*tied {
            let head = head.trim_end_matches('.');
            self.notices.push(format!("config.json says tied, but `{head}` differs from the embedding; using it"));
        }
        Ok(())
    }

    /// AutoGPTQ once gave every layer a bias of zeros. Any other bias was trained, whatever the config says.
    async fn follow_biases(&mut self, tensors: &Tensors, source: &dyn Source) -> Result<()> {
        let names = self.config.names;
        let mut first = None;
        for (index, layer) in self.config.layers.iter_mut().enumerate() {
            for (is_biased, modules) in bias_flags(layer).into_iter().zip(names.linear_modules()) {
                let Some(is_biased) = is_biased else { continue };
                for module in modules {
                    let name = format!("{}{module}.bias", names.layer(index));
                    if !*is_biased && tensors.has(&name) && !is_zero(tensors.get(&name)?, source).await? {
                        *is_biased = true;
                        first.get_or_insert(name);
                    }
                }
            }
        }
        self.notices
            .extend(first.map(|name| format!("config.json implies no `{name}`, but it is saved; using the biases")));
        Ok(())
    }

    /// A tensor in a layer or a module that runs would change the answers, so none may be passed over.
    async fn refuse_unread(&self, tensors: &Tensors, source: &dyn Source) -> Result<()> {
        let Config { names, architecture, layers, .. } = &self.config;
        let Blueprint { mut recipes, tower, .. } = Blueprint::new(&self.config, 1);
        recipes.extend(tower.into_iter().flat_map(|tower| tower.constants));
        let read = HashSet::<&str>::from_iter(recipes.iter().flat_map(|recipe| &recipe.parts).map(|part| &*part.name));
        let in_layers = format!("{}{}.", names.prefix, names.layers);
        for tensor in tensors.sorted() {
            let (module, suffix) = tensor.name.rsplit_once('.').unwrap_or_default();
            let is_in_module = read.contains(&*format!("{module}.weight"));
            let in_layer = tensor.name.strip_prefix(&in_layers);
            let is_accounted_for = read.contains(&*tensor.name)
                || (is_in_module && SUFFIXES.contains(&suffix))
                || INERT.iter().any(|part| tensor.name.contains(part));
            if is_accounted_for || (!is_in_module && in_layer.is_none()) {
                continue;
            }
            // `follow_biases` has seen to those of the layers' matrices.
            if is_in_module && is_bias(tensor) {
                let is_matrix = |module: &str| names.linear_modules().concat().iter().any(|own| module.ends_with(own));
                if (in_layer.is_some() && is_matrix(module))
                    || unless_unreachable(source, is_zero(tensor, source).await)?.unwrap_or(true)
                {
                    continue;
                }
            }
            let index = in_layer.and_then(|rest| rest.split('.').next()?.parse::<usize>().ok());
            return Err(tensor.error(if index.is_some_and(|index| index >= layers.len()) {
                format!(
                    "lies beyond the {} layers of `num_hidden_layers`; check that both are of one model",
                    layers.len()
                )
            } else {
                format!(
                    "belongs to no layout that halfbyte reads, nor to config.json's `architectures` ({architecture}); \
                     use an AWQ, GPTQ, compressed-tensors or dense copy of the model"
                )
            }));
        }
        Ok(())
    }
}

/// Whether each set of [`Names::linear_modules`] has a bias, if the layer has that set.
fn bias_flags(Layer { mixer, mlp }: &mut Layer) -> [Option<&mut bool>; 3] {
    let of_mlp = if let Mlp::Dense(mlp) = mlp { Some(&mut mlp.bias) } else { None };
    match mixer {
        Mixer::Attention(attention) => [Some(&mut attention.qkv_bias), Some(&mut attention.output_bias), of_mlp],
        Mixer::DeltaNet(_) => [None, None, of_mlp],
    }
}

/// Samples are spread from the first row to the last. A fine-tune of only the chat's tokens shows at an end token.
fn compared_rows(
    rows: usize,
    end_tokens: &[TokenId],
    source: &dyn Source,
    comparison: Comparison,
) -> Vec<Range<usize>> {
    let from = |length: usize| move |start: usize| start..rows.min(start + length);
    if comparison == Comparison::Whole {
        return (0..rows).step_by(CHUNK_ROWS).map(from(CHUNK_ROWS)).collect();
    }
    let samples = if source.seeks_cheaply() { CHEAP_SAMPLES } else { COSTLY_SAMPLES };
    let spread = (0..samples).map(|index| index * rows.saturating_sub(SAMPLE_ROWS) / (samples - 1));
    let end_token = end_tokens.last().map(|token| token.index()).filter(|&row| row < rows);
    BTreeSet::from_iter(spread.chain(end_token)).into_iter().map(from(SAMPLE_ROWS)).collect()
}

async fn are_equal([table, head]: [&Tensor; 2], source: &dyn Source, rows: &[Range<usize>]) -> Result<bool> {
    for rows in rows {
        let read = async |tensor: &Tensor| tensor.read_floats(source, rows.clone(), 0..tensor.shape[1]).await;
        if read(table).await?.to_f32() != read(head).await?.to_f32() {
            return Ok(false);
        }
    }
    Ok(true)
}

fn is_bias(tensor: &Tensor) -> bool {
    tensor.name.ends_with(".bias")
}

async fn is_zero(bias: &Tensor, source: &dyn Source) -> Result<bool> {
    let [length] = bias.shape[..] else { return Ok(false) };
    Ok(bias.read_floats(source, 0..length, 0..1).await?.to_f32().iter().all(|&number| number == 0.0))
}
