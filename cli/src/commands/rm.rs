//! `halfbyte rm`: removes models from the hub cache.

use anyhow::Result;
use halfbyte::internal::readable_bytes;

use crate::console;
use crate::flags::CacheFlags;

#[derive(clap::Args)]
pub struct Rm {
    /// An id from `halfbyte list`; with @REVISION, only that branch, tag or commit
    #[arg(value_name = "MODEL", required = true)]
    models: Vec<String>,
    #[command(flatten)]
    cache: CacheFlags,
}

impl Rm {
    pub fn execute(self) -> Result<()> {
        let cache = self.cache.open()?;
        for model in &self.models {
            let freed = cache.remove(model, &mut console::reporter())?;
            // A closed pipe must not end the command with models left.
            console::emit(format_args!("removed {model}, which freed {}\n", readable_bytes(freed))).ok();
        }
        Ok(())
    }
}
