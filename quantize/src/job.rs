//! What every stage of a conversion needs: the dense model, the resolved settings and the threads.

use halfbyte::internal::{Folder, thread_allowance};
use halfbyte_core::checkpoint::{Recipe, Tensors, WeightPlan};
use halfbyte_core::graph::Op;
use halfbyte_core::load::no_weights;
use halfbyte_core::models::{Blueprint, Comparison, Config, Saved};
use halfbyte_core::{Error, Result};
use pollster::block_on;

use crate::licence::Licence;
use crate::report::Version;
use crate::settings::{Layout, Listener, Progress, Settings, context};

pub struct Job<'a> {
    pub folder: &'a Folder,
    /// The config as the tensors have it.
    config: Config,
    /// The same, as the result's tensors have it.
    pub saved_config: Config,
    pub tensors: Tensors,
    pub blueprint: Blueprint,
    pub settings: Settings,
    pub licence: Licence,
    /// The latest, unless the output folder was begun in another.
    pub version: Version,
    pub threads: rayon::ThreadPool,
}

impl<'a> Job<'a> {
    pub fn new(folder: &'a Folder, settings: Settings, listener: Listener) -> Result<Self> {
        let source = folder.source();
        let found = block_on(folder.checkpoint.tensors(source, Comparison::Whole))?;
        let (tensors, Saved { mut config, mut notices }) = found.ok_or_else(|| no_weights(source))?;
        if !config.has_head {
            let problem = "is an embedding model with no head, and the quantizer writes only language models; \
                           round it as it loads, with `serve --quantize int8`";
            return Err(Error::file(source.name(), problem));
        }
        if let Ok(Some(_)) = std::mem::replace(&mut config.embedding, Ok(None)) {
            notices.push("modules.json and its pooling are not copied, so the result only generates text".into());
        }
        let blueprint = Blueprint::new(&config, context(&config));
        if let Some(method) = block_on(WeightPlan::new(&blueprint.recipes, None, &tensors, source))?.method() {
            let problem = format!("is already quantized, as {method}; give the model's dense folder");
            return Err(Error::file(source.name(), problem));
        }
        let licence = Licence::of(folder).unwrap_or_else(|error| {
            notices.push(format!("{error}; the new model card will name no licence"));
            Licence::default()
        });
        for notice in &notices {
            listener(Progress::Notice(notice));
        }
        let count = settings.load.threads.unwrap_or_else(thread_allowance).get();
        let threads = rayon::ThreadPoolBuilder::new()
            .num_threads(count)
            .build()
            .map_err(|cause| Error::Backend(format!("cannot start {count} threads: {cause}; lower --threads")))?;
        let settings = Settings { scheme: settings.scheme.resolve(&config, listener)?, ..settings };
        let saved_config = config.clone().with_experts_apart();
        Ok(Self {
            folder,
            config,
            saved_config,
            tensors,
            blueprint,
            settings,
            licence,
            version: Version::LATEST,
            threads,
        })
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn layout(&self) -> Layout {
        self.settings.scheme.layout(&self.config)
    }

    pub fn embedding(&self) -> Result<&Recipe> {
        match self.blueprint.graph.ops.first() {
            Some(Op::Embed { table, .. }) => Ok(&self.blueprint.recipes[table.0]),
            _ => Err(Error::Request("the model has no embedding table".into())),
        }
    }
}
