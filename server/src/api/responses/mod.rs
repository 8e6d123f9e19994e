//! OpenAI's Responses API: `/v1/responses`, and the responses that it keeps.

mod answer;
mod input;
mod output;
mod request;
mod stored;
mod tools;

pub use answer::Responses;
pub use stored::{delete_response, get_response};
