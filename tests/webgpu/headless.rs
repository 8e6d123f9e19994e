//! A distribution's Mesa on a machine with no desktop, where its device-selection layer looks for one.

use std::env::consts::ARCH;
use std::process::Command;

use halfbyte_test_kit::{FRANCE, binary, checkpoint};
use serde_json::json;

/// Runs the binary with only that Mesa's lavapipe and layers. `cargo xtask test` sets `HALFBYTE_MESA`.
fn stderr_of(arguments: &[&str], variables: &[(&str, &str)]) -> String {
    let prefix = std::env::var("HALFBYTE_MESA").unwrap();
    let libraries = format!("{prefix}/lib/{ARCH}-linux-gnu");
    let scratch = tempfile::tempdir().unwrap();
    let manifest = scratch.path().join("lavapipe.json");
    let driver = json!({ "library_path": format!("{libraries}/libvulkan_lvp.so"), "api_version": "1.3.0" });
    std::fs::write(&manifest, json!({ "file_format_version": "1.0.0", "ICD": driver }).to_string()).unwrap();

    let mut command = Command::new(binary());
    command.args(arguments).current_dir(&scratch).env_clear().envs(variables.iter().copied());
    command.env("LD_LIBRARY_PATH", libraries).env("XDG_DATA_DIRS", format!("{prefix}/share"));
    command.env("VK_DRIVER_FILES", manifest).env("CUDA_VISIBLE_DEVICES", "").env("HOME", scratch.path());
    String::from_utf8(command.output().unwrap().stderr).unwrap()
}

#[test]
fn probing_for_a_gpu_prints_nothing_but_our_own_lines() {
    let model = checkpoint("qwen2-f16");
    let model = model.to_str().unwrap();
    let run = ["run", model, FRANCE, "--max-tokens=1"];
    for variables in [&[][..], &[("XDG_RUNTIME_DIR", "")], &[("WAYLAND_DISPLAY", "wayland-0")]] {
        let stderr = stderr_of(&run, variables);
        assert!(stderr.starts_with("backend: cpu") && stderr.contains("because llvmpipe"), "{stderr}");
        assert!(!stderr.contains("error"), "{stderr}");
    }
    let stderr = stderr_of(&["quantize", model, "--w-bits=8"], &[]);
    assert!(stderr.contains("because llvmpipe") && !stderr.contains("error"), "{stderr}");
}

/// The layer lists the devices when asked to, and then ends the process, which spares `doctor` its op suite.
#[test]
fn the_layer_stays_on_and_may_still_speak() {
    let stderr = stderr_of(&["doctor", "--backend=wgpu"], &[("MESA_VK_DEVICE_SELECT", "list")]);
    assert!(stderr.contains("selectable devices") && !stderr.contains("XDG_RUNTIME_DIR"), "{stderr}");
}
