//! Installs the browsers that test the npm package.

use std::ffi::OsString;

use anyhow::{Context, Result};

use crate::shell::{Checked, command, conda};

/// Installs Debian's Chromium, unless there is a `chromium`.
pub fn install_chromium() -> Result<()> {
    if command("chromium", "--version").read().is_ok() {
        return Ok(());
    }
    let advice = "put a `chromium` on the PATH, or on Debian run this once as root";
    command("apt-get", "update -qq").run().context(advice)?;
    command("apt-get", "install -qq --yes --no-install-recommends chromium").read().context(advice).map(drop)
}

/// Installs conda-forge's Firefox, and returns the variable that names it to the tests.
pub fn install_firefox() -> Result<(&'static str, OsString)> {
    // `bin/firefox` is a script, which would not pass on the signal that ends the browser.
    let program = conda("firefox", "firefox=157.0")?.join("bin/FirefoxApp/firefox");
    Ok(("HALFBYTE_FIREFOX", program.into()))
}
