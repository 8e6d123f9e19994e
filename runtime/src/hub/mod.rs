//! Downloads models from the Hugging Face hub into its standard cache.

mod api;
mod cache;
mod dataset;
mod disk;
mod download;
mod failure;
mod http;
mod id;
mod integrity;
mod media;
mod model;
mod names;
mod proxy;
mod retry;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;
mod url;
mod weights;

pub use dataset::DatasetFile;
pub use media::fetch_media;
pub use model::HubModel;
