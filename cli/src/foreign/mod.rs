//! The flags that people bring from vLLM, lmdeploy, TensorRT-LLM and Ollama. They are not in `--help`.
//!
//! A flag that we have under another name is respelled before parsing. One that changes nothing here gets a notice,
//! and one that cannot be ignored without changing the result is refused by name.

mod spellings;
mod tables;

use std::marker::PhantomData;

use anyhow::{Result, bail};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

pub use spellings::respell;
pub use tables::{ForBatch, ForChat, ForQuantize, ForServe};

use crate::console;
use crate::flags::Usage;

/// What is done about a flag that was given.
pub enum Handling {
    /// Tells the user why the flag changes nothing.
    Notice(&'static str),
    /// Refuses any value but the harmless ones, and says why.
    Refuse(&'static [&'static str], &'static str),
}

/// Flags that are handled alike, with spaces between. `name=` takes a value, and `name=*` a list.
pub type Row = (&'static str, Handling);

/// One command's flags.
pub trait Table {
    const ROWS: &[&[Row]];

    /// Each flag's name, what follows that in its row, and its handling.
    fn flags() -> impl Iterator<Item = (&'static str, &'static str, &'static Handling)> {
        Self::ROWS.iter().copied().flatten().flat_map(|(flags, handling)| {
            flags.split_whitespace().map(move |flag| {
                let (name, values) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
                (name, values, handling)
            })
        })
    }
}

/// Those of the flags that were given, with their values.
pub struct ForeignFlags<T>(Vec<(&'static str, Vec<String>, &'static Handling)>, PhantomData<T>);

impl<T: Table> ForeignFlags<T> {
    /// Shows a notice for each flag that does nothing, and refuses any that cannot be honoured.
    pub fn check(&self) -> Result<()> {
        for (name, values, handling) in &self.0 {
            match handling {
                Handling::Notice(why) => console::notice(format_args!("--{name} changes nothing: {why}")),
                Handling::Refuse(harmless, why) => {
                    if let Some(value) = values.iter().find(|value| !harmless.contains(&value.as_str())) {
                        let given = format!("--{name} {value}");
                        bail!(Usage(format!("{} is not supported: {why}", given.trim_end())));
                    }
                }
            }
        }
        Ok(())
    }
}

impl<T: Table> Args for ForeignFlags<T> {
    fn augment_args(command: Command) -> Command {
        command.args(T::flags().map(|(name, values, _)| {
            let flag = Arg::new(name).long(name).hide(true).action(ArgAction::Append);
            match values {
                "" => flag.num_args(0).default_missing_value(""),
                "=" => flag.allow_negative_numbers(true),
                _ => flag.num_args(1..),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<T: Table> FromArgMatches for ForeignFlags<T> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = T::flags()
            .filter_map(|(name, _, handling)| Some((name, matches.get_many(name)?.cloned().collect(), handling)));
        Ok(Self(given.collect(), PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}
