//! Installs the browsers that test the npm package.

use std::ffi::OsString;
use std::path::Path;

use anyhow::Result;

use crate::shell::{Checked, command, conda};
use crate::web::tool;

/// Debian's Chromium where that can be installed, and else Playwright's own.
pub fn install_chromium() -> Result<()> {
    let is_root = command("id", "-u").read()?.trim() == "0";
    if command("chromium", "--version").read().is_ok() {
        Ok(())
    } else if is_root && Path::new("/etc/debian_version").exists() {
        command("apt-get", "update -qq").run()?;
        command("apt-get", "install -qq --yes --no-install-recommends chromium").read().map(drop)
    } else {
        tool("playwright-core", "install --no-shell chromium")?.run()
    }
}

/// Installs conda-forge's Firefox, and returns the variable that names it to the tests.
pub fn install_firefox() -> Result<(&'static str, OsString)> {
    // `bin/firefox` is a script, which would not pass on the signal that ends the browser.
    let program = conda("firefox", "firefox=157.0")?.join("bin/FirefoxApp/firefox");
    Ok(("HALFBYTE_FIREFOX", program.into()))
}
