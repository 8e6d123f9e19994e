//! Which hub model a folder is, going by its place in the cache: `models--OWNER--NAME/snapshots/COMMIT`.

use std::path::Path;

use halfbyte_core::Result;

use crate::folder::Folder;
use crate::hub::HubModel;
use crate::report::Reporter;

impl Folder {
    /// The repository and commit, if the folder is a snapshot in a hub cache. Both are safe in a URL.
    pub fn hub_origin(&self) -> Option<(String, &str)> {
        let mut names = self.path().iter().rev().map(|name| name.to_str());
        let [commit, parent, model] = [names.next()??, names.next()??, names.next()??];
        let (owner, name) = model.strip_prefix("models--")?.split_once("--")?;
        let is_plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        (parent == "snapshots" && is_plain(model) && is_plain(commit)).then(|| (format!("{owner}/{name}"), commit))
    }

    /// Adds to a snapshot those of `documents` that its commit has.
    pub fn fetch_also(&self, documents: &[&str], report: Reporter) -> Result<()> {
        let Some((repository, commit)) = self.hub_origin() else { return Ok(()) };
        let cache = self.path().ancestors().nth(3).map(Path::to_owned);
        if let Some(model) = HubModel::find(format!("{repository}@{commit}").as_ref(), cache)? {
            // Offline, a snapshot is only taken for the model if it has some file that is asked for.
            model.fetch(&[&["config.json"], documents].concat(), false, report)?;
        }
        Ok(())
    }
}
