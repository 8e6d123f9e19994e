//! Installs the browsers that test the npm package.

use std::ffi::OsString;

use anyhow::Result;

use crate::shell::{conda, debian};

/// Installs Debian's Chromium, unless there is a `chromium`.
pub fn install_chromium() -> Result<()> {
    debian("chromium", "chromium")
}

/// Installs conda-forge's Firefox, and returns the variable that names it to the tests.
pub fn install_firefox() -> Result<(&'static str, OsString)> {
    // `bin/firefox` is a script, which would not pass on the signal that ends the browser.
    let program = conda("firefox", "firefox=157.0")?.join("bin/FirefoxApp/firefox");
    Ok(("HALFBYTE_FIREFOX", program.into()))
}
