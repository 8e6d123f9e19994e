//! The check on dependencies between crates.

/// Reports a package that no layer lists, and each of its dependencies that is not in an earlier layer.
pub fn check_dependencies(layers: &[&[&str]], manifest: &str, package: &str, dependencies: &[&str]) -> Vec<String> {
    let Some(own_layer) = layers.iter().position(|layer| layer.contains(&package)) else {
        return vec![format!("{manifest}: `{package}` has no place in the order of crates")];
    };
    let allowed = layers[..own_layer].concat();
    let refused = dependencies.iter().filter(|dependency| !allowed.contains(dependency));
    refused.map(|dependency| format!("{manifest}: `{package}` may not use `{dependency}`, only {allowed:?}")).collect()
}
