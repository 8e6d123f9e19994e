//! The oldest Linux that the binary and the wheel run on.

use std::path::PathBuf;

use anyhow::Result;

use crate::shell::conda;

/// The newest glibc that they may need: that of RHEL 8 and Debian 10.
pub const GLIBC: [u32; 2] = [2, 28];

pub struct OldSystem {
    pub root: PathBuf,
    /// The folders of glibc, and of a libgcc that runs on it.
    pub libraries: [PathBuf; 2],
}

impl OldSystem {
    pub fn install() -> Result<Self> {
        let prefix = conda("sysroot", &format!("sysroot_linux-64={} libgcc", dotted(&GLIBC)))?;
        let root = prefix.join("x86_64-conda-linux-gnu/sysroot");
        Ok(Self { libraries: [root.join("usr/lib64"), prefix.join("lib")], root })
    }

    /// Has rustc link against it.
    pub fn link_flags(&self) -> [String; 4] {
        let root = self.root.display();
        let [glibc, libgcc] = self.libraries.each_ref().map(|folder| folder.display());
        // gcc tries its own system's folders before a sysroot's, so they are named outright too. `-B` finds `crt1.o`.
        [format!("--sysroot={root}"), format!("-B{glibc}"), format!("-L{glibc}"), format!("-L{libgcc}")]
            .map(|argument| format!("-Clink-arg={argument}"))
    }
}

pub fn dotted(version: &[u32]) -> String {
    version.iter().map(u32::to_string).collect::<Vec<_>>().join(".")
}
