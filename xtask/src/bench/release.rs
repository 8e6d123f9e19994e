//! The last release, built from its commit.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::shell::{Checked, cached, command};

const COMMIT: &str = "900f554";

/// Its binary, with the CPU backend alone.
pub fn binary() -> Result<PathBuf> {
    let words = "build --locked --release --package halfbyte-cli --no-default-features";
    built("release", words, "target/release/halfbyte")
}

/// The `dist` folder of its npm package.
pub fn package() -> Result<PathBuf> {
    built("npm-release", "xtask web", "web/dist")
}

/// Runs cargo in its source, and keeps only `product`.
fn built(name: &str, cargo_words: &str, product: &str) -> Result<PathBuf> {
    let kept = Path::new(product).file_name().unwrap_or_default();
    let folder = cached(name, COMMIT, |folder| {
        let source = folder.join("source");
        fs::create_dir(&source)?;
        command("git", &format!("archive {COMMIT} --output")).arg(source.join("source.tar")).run()?;
        command("tar", "--extract --file source.tar").current_dir(&source).run()?;
        command("cargo", cargo_words).current_dir(&source).env("CARGO_TARGET_DIR", source.join("target")).run()?;
        fs::rename(source.join(product), folder.join(kept))?;
        Ok(fs::remove_dir_all(source)?)
    })?;
    Ok(folder.join(kept))
}
