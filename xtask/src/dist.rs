//! `cargo xtask dist`: the Linux archive, the Python wheel and the npm tarball, in `target/dist`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::old_system::{GLIBC, OldSystem, dotted};
use crate::shell::{Checked, command, target_folder};
use crate::wheel;

const MAX_BYTES: u64 = 32_000_000;
/// Each shell, with the file name under which it looks for completions.
pub const COMPLETIONS: [(&str, &str); 3] = [("bash", "halfbyte.bash"), ("zsh", "_halfbyte"), ("fish", "halfbyte.fish")];
/// The archive's name, and that of the one folder in it.
pub const NAME: &str = concat!("halfbyte-", env!("CARGO_PKG_VERSION"), "-x86_64-linux");

pub fn archive_path() -> Result<PathBuf> {
    Ok(target_folder()?.join("dist").join(format!("{NAME}.tar.gz")))
}

pub fn build() -> Result<()> {
    ensure!(cfg!(all(target_os = "linux", target_arch = "x86_64")), "a release is built on Linux on x86-64");
    let folder = target_folder()?.join("dist");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;

    // npm packs first, because it also rebuilds the page that the binary embeds.
    command("npm", "pack --loglevel=error --pack-destination").arg(&folder).current_dir("web").run()?;
    build_archive()?;
    wheel::build(&folder)?;
    for file in fs::read_dir(&folder)? {
        let file = file?;
        println!("{}: {:.1} MB", file.path().display(), file.metadata()?.len() as f64 / 1e6);
    }
    Ok(())
}

/// Writes [`archive_path`].
pub fn build_archive() -> Result<()> {
    let binary = build_binary()?;
    let bytes = check_size(&binary)?;
    let glibc = check_glibc(&binary)?;
    println!("halfbyte: {:.1} MB, needing glibc {glibc}", bytes as f64 / 1e6);
    fs::create_dir_all(target_folder()?.join("dist"))?;
    pack(&binary)
}

/// Fails unless the binary is under [`MAX_BYTES`]. Returns its size.
pub fn check_size(binary: &Path) -> Result<u64> {
    let bytes = fs::metadata(binary)?.len();
    ensure!(bytes < MAX_BYTES, "{} has {bytes} bytes, and must have fewer than {MAX_BYTES}", binary.display());
    Ok(bytes)
}

/// Only the last link differs from a plain release build, so the two share every library that cargo has compiled.
fn build_binary() -> Result<PathBuf> {
    command("cargo", "rustc --locked --release --package halfbyte-cli --bin halfbyte --")
        .args(OldSystem::install()?.link_flags())
        .run()?;
    Ok(target_folder()?.join("release/halfbyte"))
}

/// Fails if the binary needs a glibc newer than [`GLIBC`]. Returns the version that it needs.
fn check_glibc(binary: &Path) -> Result<String> {
    let needed = newest_glibc(&command("readelf", "--version-info --wide").arg(binary).read()?)?;
    ensure!(needed[..] <= GLIBC[..], "the binary needs glibc {}, and must run on {}", dotted(&needed), dotted(&GLIBC));
    Ok(dotted(&needed))
}

/// The greatest of the symbol versions that readelf lists as `Name: GLIBC_2.3.4`.
fn newest_glibc(listing: &str) -> Result<Vec<u32>> {
    let names = listing.split("Name: GLIBC_").skip(1).filter_map(|rest| rest.split_whitespace().next());
    let versions = names.map(|name| {
        let numbers: Result<Vec<u32>, _> = name.split('.').map(str::parse).collect();
        numbers.with_context(|| format!("the binary needs GLIBC_{name}, which is no numbered version"))
    });
    versions.collect::<Result<Vec<_>>>()?.into_iter().max().context("readelf lists no version of glibc")
}

fn pack(binary: &Path) -> Result<()> {
    let stage = tempfile::tempdir()?;
    let folder = stage.path().join(NAME);
    fs::create_dir_all(folder.join("completions"))?;
    fs::copy(binary, folder.join("halfbyte"))?;
    for file in ["README.md", "LICENSE"] {
        fs::copy(file, folder.join(file))?;
    }
    fs::copy("deploy/halfbyte.service", folder.join("halfbyte.service"))?;
    for (shell, file) in COMPLETIONS {
        fs::write(folder.join("completions").join(file), command(binary, "completions").arg(shell).read()?)?;
    }
    command("tar", "--create --gzip --sort=name --owner=0 --group=0 --numeric-owner --file")
        .args([archive_path()?.as_path(), Path::new(NAME)])
        .current_dir(&stage)
        .run()
}

#[test]
fn glibc_versions_are_compared_as_numbers() {
    for (listing, newest) in [
        ("Name: GLIBC_2.9  Flags: none\nName: GLIBC_2.28  Flags: none\nName: GCC_4.2.0", Some(vec![2, 28])),
        ("Name: GLIBC_2.34  Flags: WEAK\nName: GLIBC_2.3.4  Flags: none", Some(vec![2, 34])),
        ("Name: GLIBC_2.2.5  Flags: none\nName: GLIBC_ABI_DT_RELR  Flags: none", None),
        ("No version information found in this file.", None),
    ] {
        assert_eq!(newest_glibc(listing).ok(), newest, "{listing}");
    }
}
