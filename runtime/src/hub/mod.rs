//! Downloads models from the Hugging Face hub into its standard cache, and lists and removes them.

mod api;
mod cache;
mod dataset;
mod disk;
mod download;
mod failure;
mod http;
mod id;
mod integrity;
mod inventory;
mod locks;
mod media;
mod model;
mod names;
mod proxy;
mod removal;
mod retry;
mod settings;
mod shared_blobs;
mod snapshot;
mod store;
#[cfg(test)]
mod tests;
mod url;
mod weights;

pub use dataset::DatasetFile;
pub use media::fetch_media;
pub use model::HubModel;
pub use store::HubCache;
