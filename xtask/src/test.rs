//! `cargo xtask test`: every linter and test, or with `--quick` those that need only a Rust toolchain.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::clients::Clients;
use crate::cuda::{self, Simulation};
use crate::mesa::Mesa;
use crate::shell::{Checked, command, conda, debian, python_tools};
use crate::{browsers, counts, dist, install, lavapipe, web, wheel};

pub const REAL_MODEL: &str = "../shared/models/smollm2-135m-awq";

/// Its commands are those of [`run_all`], so the two share one build. Suites that need more are marked `test = false`
/// in their manifests, which leaves them out of `cargo test`.
pub fn run_quick() -> Result<()> {
    check_format()?;
    clippy()?;
    plain_tests()?;
    eprintln!(
        "note: the CUDA, WebGPU, server, client, quantizer, wheel, browser and real-model suites need `cargo xtask test`"
    );
    Ok(())
}

/// The fastest checks come first. Many stages use one core or wait for downloads, so two run at once.
pub fn run_all() -> Result<()> {
    check_format()?;
    let (simulation, (python, clients, mut environment)) = side_by_side(lint_and_build, || {
        let python = python_tools()?;
        command(python.join("ruff"), "check --no-cache").run()?;
        command(python.join("ruff"), "format --no-cache --check").run()?;
        command(python.join("mypy"), "--strict --cache-dir target/mypy xtask/python")
            .env("MYPYPATH", "python")
            .run()?;
        command(python.join("mypy"), "--strict --cache-dir target/mypy --python-version 3.10 python/halfbyte").run()?;
        command(conda("actionlint", "actionlint")?.join("bin/actionlint"), "").args(workflows()?).run()?;
        cuda::ptx("check")?;
        lint_web()?;
        browsers::install_chromium()?;
        debian("systemd-analyze", "systemd")?;
        let mut environment = lavapipe::environment()?;
        environment.push(("HALFBYTE_MESA", Mesa::install()?.prefix.into()));
        environment.push(browsers::install_firefox()?);
        Ok((python, Clients::install()?, environment))
    })?;

    environment.push(("HALFBYTE_BINARY", simulation.binary.clone().into()));
    environment.push(("HALFBYTE_STAND_IN_DRIVER", simulation.drivers.clone().into()));
    let on_lavapipe = |test: &str| {
        command("cargo", &format!("test --locked --workspace --test {test}")).envs(environment.clone()).run()
    };
    let in_rust = || {
        plain_tests()?;
        // The simulator proves itself on another compiler's kernels before it judges ours.
        command("cargo", "test --locked --workspace --test triton")
            .env("HALFBYTE_PYTHON", python.join("python"))
            .run()?;
        // The newest target has dependent launch, so it runs everything. The others differ only in their kernels, and
        // run on the cards with the least shared memory.
        simulation.tests("").env("HALFBYTE_SIM_SM", "90").run()?;
        for card in ["75", "89"] {
            simulation.tests("op_suite:: models::logits models::vision").env("HALFBYTE_SIM_SM", card).run()?;
        }
        on_lavapipe("webgpu")?;
        // The wheel and the archive share this build, which takes only what time the browser tests leave.
        command("nice", "-n 19 cargo build --locked --release --package halfbyte-cli --lib").run()
    };
    side_by_side(in_rust, || {
        counts::check(&simulation)?;
        command(python.join("pytest"), "").envs(environment.clone()).run()?;
        clients.test(&simulation.binary, "not real_model")?;
        command("npm", "test").current_dir("web").envs(environment.clone()).run()
    })?;

    // Alone, because its tests wait for a process to fall idle.
    wheel::test(has_real_models())?;
    dist::build_archive()?;
    install::check_archive()?;
    if has_real_models() {
        clients.test(&simulation.binary, "real_model")?;
        // One at a time, because each uses every core.
        on_lavapipe("real_models -- --test-threads 1")
    } else {
        ensure!(std::env::var_os("CI").is_none(), "{REAL_MODEL} is missing, and CI must run the real-model tests");
        eprintln!("note: the real-model tests did not run, because there is no {REAL_MODEL}");
        Ok(())
    }
}

pub fn has_real_models() -> bool {
    Path::new(REAL_MODEL).exists()
}

pub fn run_webgpu_variants() -> Result<()> {
    let test = "test --locked --workspace --test real_models -- --ignored --nocapture webgpu_variants";
    command("cargo", test).envs(lavapipe::environment()?).run()
}

/// actionlint finds them by itself only in a git checkout.
fn workflows() -> Result<Vec<PathBuf>> {
    std::fs::read_dir(".github/workflows")?.map(|file| Ok(file?.path())).collect()
}

fn check_format() -> Result<()> {
    command("cargo", "fmt --all --check").run()
}

fn clippy() -> Result<()> {
    command("cargo", "clippy --locked --workspace --all-targets -- --deny warnings").run()?;
    // Targets that run only by name are not among "all".
    command("cargo", "clippy --locked --workspace --test * -- --deny warnings").run()
}

fn plain_tests() -> Result<()> {
    command("cargo", "test --locked --workspace").run()
}

fn side_by_side<A, B: Send>(
    one: impl FnOnce() -> Result<A>,
    other: impl FnOnce() -> Result<B> + Send,
) -> Result<(A, B)> {
    std::thread::scope(|scope| {
        let other = scope.spawn(other);
        let one = one();
        let other = other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok((one?, other?))
    })
}

fn lint_and_build() -> Result<Simulation> {
    clippy()?;
    crate::package::check()?;
    Simulation::build()
}

/// The package is built first, because TypeScript is checked against the declarations of its wasm.
fn lint_web() -> Result<()> {
    for package in web::PACKAGES {
        web::cargo("clippy", package)?.args(["--profile", "wasm", "--", "--deny", "warnings"]).run()?;
    }
    web::package()?;
    web::site()?;
    web::check_server_script()?;
    web::tool("prettier", "--check src demo tests bench eslint.config.js")?.run()?;
    web::tool("tsc", "")?.run()?;
    web::tool("eslint", "--max-warnings 0")?.run()
}
