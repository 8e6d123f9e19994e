//! Checks that the published crates build from their packages alone, with no features and with each by itself.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::{Checked, command, target_folder};

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// Each feature, with the dependencies that only it may bring into the binary.
const FEATURES: [(&str, &[&str]); 3] = [
    ("cuda", &["halfbyte-cuda", "cudarc"]),
    ("wgpu", &["halfbyte-wgpu", "wgpu", "naga"]),
    ("hub", &["ureq", "rustls", "parquet", "ruzstd", "url"]),
];

pub fn check() -> Result<()> {
    // The later steps are offline, because the registry has nothing to say about unpublished versions.
    command("cargo", "fetch --locked --target host-tuple").read()?;
    let workspace = unpack(&Members::read()?)?;
    let each_alone = FEATURES.map(|(feature, _)| Some(feature));
    for enabled in [None].into_iter().chain(each_alone) {
        let features = enabled.map(|feature| format!("--features halfbyte-cli/{feature}")).unwrap_or_default();
        check_dependencies(enabled, &features)?;
        // With `--workspace` the backends stay in the build, so that the feature sets share their dependencies.
        command("cargo", &format!("clippy --offline --workspace --no-default-features {features} -- --deny warnings"))
            .current_dir(&workspace)
            .env("CARGO_TARGET_DIR", target_folder()?)
            .run()?;
    }
    Ok(())
}

fn check_dependencies(enabled: Option<&str>, features: &str) -> Result<()> {
    let tree = "tree --locked --package halfbyte-cli --edges normal --prefix none --no-default-features";
    let tree = command("cargo", &format!("{tree} {features}")).read()?;
    let in_tree = Vec::from_iter(tree.lines().filter_map(|line| line.split(' ').next()));
    for (feature, dependencies) in FEATURES {
        for dependency in dependencies {
            ensure!(
                in_tree.contains(dependency) == (enabled == Some(feature)),
                "the binary must depend on {dependency} with the feature `{feature}`, and only with it"
            );
        }
    }
    Ok(())
}

/// The names of the workspace's crates.
#[derive(Default)]
struct Members {
    published: Vec<String>,
    private: Vec<String>,
}

impl Members {
    fn read() -> Result<Self> {
        let metadata: Value = serde_json::from_str(&command("cargo", "metadata --no-deps --format-version 1").read()?)?;
        let mut members = Self::default();
        for package in metadata["packages"].as_array().context("cargo lists no packages")? {
            let name = package["name"].as_str().context("a package has no name")?;
            let list = if package["publish"].is_null() { &mut members.published } else { &mut members.private };
            list.push(name.to_owned());
        }
        Ok(members)
    }
}

/// Packages the published crates, and returns a workspace of nothing but what those packages hold.
fn unpack(members: &Members) -> Result<PathBuf> {
    command("cargo", "package --offline --no-verify --exclude-lockfile --allow-dirty")
        .args(members.published.iter().map(|name| format!("--package={name}")))
        .read()?;
    let packages = target_folder()?.join("package");
    let workspace = packages.join("unpacked");
    if workspace.exists() {
        fs::remove_dir_all(&workspace)?;
    }
    fs::create_dir(&workspace)?;
    for name in &members.published {
        // Packaged files all have one old date, so without `-m` cargo would take changed files for unchanged ones.
        let package = packages.join(format!("{name}-{VERSION}.crate"));
        command("tar", "-xzmf").arg(package).current_dir(&workspace).read()?;
    }
    write_manifest(&workspace, members)?;
    fs::copy("Cargo.lock", workspace.join("Cargo.lock"))?;
    Ok(workspace)
}

/// A package asks crates.io for its siblings, so the manifest patches those with the unpacked ones.
fn write_manifest(workspace: &Path, members: &Members) -> Result<()> {
    let mut manifest = String::from("[workspace]\nresolver = \"3\"\nmembers = [\"halfbyte*\"]\n\n[patch.crates-io]\n");
    for name in &members.published {
        manifest += &format!("{name} = {{ path = \"{name}-{VERSION}\" }}\n");
    }
    // The same profiles let cargo reuse the dependencies that it has checked for the repository's own workspace.
    let own = fs::read_to_string("Cargo.toml")?;
    let profiles = own.lines().skip_while(|line| !line.starts_with("[profile."));
    for line in profiles.filter(|line| !members.private.iter().any(|name| line.starts_with(name))) {
        manifest += &format!("{line}\n");
    }
    Ok(fs::write(workspace.join("Cargo.toml"), manifest)?)
}
