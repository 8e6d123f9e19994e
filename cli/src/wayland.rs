//! Keeps libwayland from printing an error on a machine with no desktop.
//!
//! wgpu always asks Vulkan for Wayland surfaces, so Mesa's device-selection layer asks the compositor for its GPU.
//! Without `XDG_RUNTIME_DIR`, libwayland cannot tell where that would listen, and says so on stderr.

use std::env;
use std::path::Path;

/// Where no compositor can be found, names a socket that is none, so that the same attempt fails in silence. The layer
/// stays on, and with it `MESA_VK_DEVICE_SELECT` and `DRI_PRIME`. `main` calls this before anything else.
pub fn rule_out_if_absent() {
    let is_absolute = |name| env::var_os(name).is_some_and(|path| Path::new(&path).is_absolute());
    if !is_absolute("XDG_RUNTIME_DIR") && !is_absolute("WAYLAND_DISPLAY") {
        // SAFETY: The process has no other thread yet, so nothing else reads the environment.
        unsafe { env::set_var("WAYLAND_DISPLAY", "/dev/null") };
    }
}
