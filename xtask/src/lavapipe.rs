//! Mesa's software Vulkan driver, which runs the WebGPU backend where there is no GPU.

use std::ffi::OsString;
use std::fs;
use std::path::PathBuf;

use anyhow::Result;

use crate::shell::conda;

/// Variables under which lavapipe is a program's only Vulkan driver.
pub fn environment() -> Result<Vec<(&'static str, OsString)>> {
    let prefix = conda("lavapipe", "mesa-lavapipe=26.2.3 libvulkan-loader")?;
    // The loader gets a folder to itself, or programs would take all their libraries from this prefix.
    let loader: PathBuf = prefix.with_file_name("loader");
    if !loader.exists() {
        fs::create_dir(&loader)?;
        fs::copy(prefix.join("lib/libvulkan.so.1"), loader.join("libvulkan.so.1"))?;
    }
    let driver = prefix.join(format!("share/vulkan/icd.d/lvp_icd.{}.json", std::env::consts::ARCH));
    Ok(vec![("LD_LIBRARY_PATH", loader.into()), ("VK_DRIVER_FILES", driver.into()), ("HALFBYTE_LAVAPIPE", "1".into())])
}
