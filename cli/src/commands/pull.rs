//! `halfbyte pull`: downloads what `run` would, and prints where it is.

use std::path::PathBuf;

use anyhow::Result;
use halfbyte::internal::expand_home;

use crate::console;
use crate::flags::HubFlags;

#[derive(clap::Args)]
pub struct Pull {
    /// A hub id: owner/name[@revision]
    model: PathBuf,
    #[command(flatten)]
    hub: HubFlags,
}

impl Pull {
    pub fn execute(self) -> Result<()> {
        let folder = self.hub.open(self.model.clone())?;
        if expand_home(&self.model).is_dir() {
            console::notice("nothing was downloaded: the model is a folder");
        }
        console::emit(format_args!("{}\n", folder.path().display()))
    }
}
