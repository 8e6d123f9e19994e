//! The Python wheel: building it, and `cargo xtask wheel`, which installs it in each way that a user can and tests it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf, absolute};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::old_system::{GLIBC, OldSystem};
use crate::shell::{Checked, command, conda, copy_compiled_dependencies, python_tools};

const MAX_BYTES: u64 = 15_000_000;
/// The oldest that the wheel is for.
const OLDEST_PYTHON: &str = "python=3.10";
const TESTS: &str = "tests/python";

/// Writes the wheel into `folder`, which has no other. maturin fails if it needs a newer glibc than its name says.
pub fn build(folder: &Path) -> Result<PathBuf> {
    let [major, minor] = GLIBC;
    let words = format!("build --release --compatibility manylinux_{major}_{minor} --manifest-path python/Cargo.toml");
    let mut maturin = command(python_tools()?.join("maturin"), &words);
    maturin.arg("--out").arg(folder).arg("--").args(OldSystem::install()?.link_flags()).run()?;

    let mut files = fs::read_dir(folder)?.flatten().map(|file| file.path());
    let wheel = files.find(|file| file.extension() == Some("whl".as_ref())).context("maturin wrote no wheel")?;
    let bytes = fs::metadata(&wheel)?.len();
    ensure!(bytes < MAX_BYTES, "{} has {bytes} bytes, and must have fewer than {MAX_BYTES}", wheel.display());
    Ok(wheel)
}

/// A fresh virtual environment, in a folder outside the checkout.
pub struct Environment(PathBuf);

impl Environment {
    pub fn new(python: impl AsRef<OsStr>, folder: PathBuf) -> Result<Self> {
        command(python, "-m venv").arg(&folder).run()?;
        Ok(Self(folder))
    }

    pub fn python(&self, words: &str) -> Command {
        let mut python = command(self.0.join("bin/python"), words);
        python.current_dir(&self.0);
        python
    }

    /// With no index, a wheel that required anything would not install.
    pub fn install_alone(&self, wheel: &Path) -> Result<()> {
        self.pip_install().arg("--no-index").arg(wheel).run()
    }

    fn pip_install(&self) -> Command {
        self.python("-m pip install --quiet --disable-pip-version-check")
    }
}

pub fn test(with_real_models: bool) -> Result<()> {
    let home = tempfile::tempdir()?;
    let home = home.path();
    let tests = absolute(TESTS)?;
    let alone = tests.join("alone.py");

    let from_wheel = Environment::new(conda("oldest-python", OLDEST_PYTHON)?.join("bin/python"), home.join("wheel"))?;
    from_wheel.install_alone(&build(home)?)?;
    from_wheel.python("").arg(&alone).run()?;
    from_wheel.pip_install().arg("--requirement").arg(tests.join("requirements.txt")).run()?;
    from_wheel.python("-m mypy.stubtest halfbyte._native").run()?;
    let marks = if with_real_models { "" } else { "not real_model" };
    from_wheel.python("-m pytest -m").arg(marks).arg(&tests).run()?;

    let from_git = Environment::new("python3", home.join("git"))?;
    let address = format!("git+file://{}#subdirectory=python", commit_working_tree(home)?.display());
    let target = home.join("target");
    copy_compiled_dependencies(&target)?;
    from_git.pip_install().arg(address).env("CARGO_TARGET_DIR", target).run()?;
    from_git.python("").arg(&alone).run()
}

/// A repository with the working tree as its one commit, so that pip builds what the other tests have seen.
fn commit_working_tree(home: &Path) -> Result<PathBuf> {
    let repository = home.join("halfbyte.git");
    command("git", "init --quiet --bare").arg(&repository).run()?;
    for words in ["add --all", "-c user.name=xtask -c user.email= commit --quiet --no-gpg-sign --message=Snapshot"] {
        command("git", words).env("GIT_DIR", &repository).env("GIT_WORK_TREE", ".").read()?;
    }
    Ok(repository)
}
