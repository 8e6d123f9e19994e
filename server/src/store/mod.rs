//! The responses that later requests may refer to.

mod bounded;
mod response;

pub use bounded::Owner;
pub use response::{Item, StoredResponse};

pub type ResponseStore = bounded::Store<StoredResponse>;
