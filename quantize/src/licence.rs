//! The licence that the front matter of the source's model card declares.

use halfbyte::internal::Folder;
use halfbyte_core::Result;
use halfbyte_core::checkpoint::read_documents;
use halfbyte_core::text::with_plain_newlines;
use pollster::block_on;
use serde::{Deserialize, Serialize};

pub const CARD: &str = "README.md";
/// The files of a hub model that a conversion uses, though running the model does not.
pub const LICENCE_FILES: &[&str] = &[CARD, "LICENSE"];
const MAX_FRONT_MATTER_BYTES: usize = 64 << 10;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Licence {
    #[serde(skip_serializing_if = "Option::is_none")]
    license: Option<Identifiers>,
    #[serde(skip_serializing_if = "Option::is_none")]
    license_name: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub license_link: Option<String>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged, expecting = "`license` must be a name or a list of names")]
enum Identifiers {
    One(String),
    Several(Vec<String>),
}

impl Licence {
    /// Empty if there is no card, or it declares none.
    pub fn of(folder: &Folder) -> Result<Self> {
        let documents = block_on(read_documents(folder.source(), &[CARD]))?;
        let Some(card) = documents.get(CARD) else { return Ok(Self::default()) };
        let yaml = front_matter(&with_plain_newlines(card.text())).unwrap_or_default();
        if yaml.len() > MAX_FRONT_MATTER_BYTES {
            return Err(card.error(format!("has front matter over the limit of {MAX_FRONT_MATTER_BYTES} bytes")));
        }
        let licence = serde_yaml_ng::from_str::<Option<Self>>(&yaml);
        Ok(licence.map_err(|cause| card.error(format!("has bad front matter: {cause}")))?.unwrap_or_default())
    }
}

/// What lies between a card's opening `---` and the next.
fn front_matter(card: &str) -> Option<String> {
    let is_fence = |line: &str| line.trim_end() == "---";
    let mut lines = card.trim_start().lines();
    lines.next().filter(|first| is_fence(first))?;
    let length = lines.clone().position(is_fence)?;
    Some(Vec::from_iter(lines.take(length)).join("\n"))
}
