//! Mistral: Llama, with attention that slides.

use super::Config;
use crate::Result;
use crate::checkpoint::Fields;

pub fn parse(fields: &Fields) -> Result<Config> {
    Ok(Config { sliding_window: Config::window(fields)?, ..Config::standard(fields, 131_072, None)? })
}
