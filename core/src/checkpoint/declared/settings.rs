//! Every copy of the quantization settings in a folder, read as one. Tools write up to three, in several spellings.

use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::checkpoint::{Documents, Fields};
use crate::{Error, Result};

/// The files that hold nothing but quantization settings.
const OWN_FILES: [&str; 3] = ["quant_config.json", "quantize_config.json", "quantization_config.json"];

pub struct Settings<'a> {
    /// There is at least one. The first is the one that transformers reads.
    copies: Vec<Fields<'a>>,
    /// What [`Self::agreed`] found no agreement on.
    pub conflicts: Vec<String>,
}

impl<'a> Settings<'a> {
    pub fn find(config: &Fields<'a>, documents: &'a Documents) -> Result<Option<Self>> {
        let mut copies = Vec::new();
        for config in config.with_nested()? {
            copies.extend(config.child("quantization_config")?);
            copies.extend(config.child("compression_config")?);
        }
        for file in OWN_FILES {
            copies.extend(Fields::of(documents, file)?);
        }
        Ok((!copies.is_empty()).then_some(Self { copies, conflicts: Vec::new() }))
    }

    pub fn main(&self) -> &Fields<'a> {
        &self.copies[0]
    }

    /// Each place where a setting is given, under any of its spellings.
    fn places<'n>(&self, spellings: &[&'n str]) -> impl Iterator<Item = (&Fields<'a>, &'n str)> {
        let is_given = |(fields, name): &(&Fields, &str)| matches!(fields.optional::<Value>(name), Ok(Some(_)));
        self.copies.iter().flat_map(|fields| spellings.iter().map(move |&name| (fields, name))).filter(is_given)
    }

    pub fn first<'n>(&self, spellings: &[&'n str]) -> Option<(&Fields<'a>, &'n str)> {
        self.places(spellings).next()
    }

    pub fn first_value<T: DeserializeOwned>(&self, spellings: &[&str]) -> Result<Option<T>> {
        self.first(spellings).map_or(Ok(None), |(fields, name)| fields.optional(name))
    }

    pub fn first_word(&self, spellings: &[&str]) -> Result<Option<String>> {
        self.first(spellings).map_or(Ok(None), |(fields, name)| fields.word(name))
    }

    /// A setting's meaning, if every place that gives it means the same.
    pub fn agreed<T: PartialEq>(
        &mut self,
        spellings: &[&str],
        meaning: impl Fn(&Fields, &str) -> Result<Option<T>>,
    ) -> Result<Option<T>> {
        let places = Vec::from_iter(self.places(spellings));
        let [first, others @ ..] = &places[..] else { return Ok(None) };
        let meant = meaning(first.0, first.1)?;
        // Only the first place can refuse the folder. Another may be left over from an earlier conversion.
        let Some(other) = others.iter().find(|(fields, name)| meaning(fields, name).ok().as_ref() != Some(&meant))
        else {
            return Ok(meant);
        };
        let [first, other] =
            [first, other].map(|(fields, name)| format!("{} in {}", fields.quote(name), fields.file()));
        self.conflicts.push(format!("the settings have both {first} and {other}"));
        Ok(None)
    }

    /// The refusal of a setting's value.
    pub fn unsupported(&self, spellings: &[&str], supported: &str) -> Error {
        let (fields, name) = self.first(spellings).unwrap_or((self.main(), spellings[0]));
        fields.unsupported(fields.quote(name), supported)
    }
}
