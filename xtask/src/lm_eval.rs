//! `cargo xtask lm-eval`. It is apart from the tests because lm-eval is a large install.

use anyhow::Result;

use crate::listening::Listening;
use crate::shell::{Checked, build_release, cached, command};

const PACKAGES: &str = "lm-eval[api]==0.4.13 transformers==4.51.3";
const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

pub fn check() -> Result<()> {
    let environment = cached("lm-eval", PACKAGES, |folder| {
        command("python3", "-m venv").arg(folder).run()?;
        command(folder.join("bin/pip"), &format!("install --quiet --disable-pip-version-check {PACKAGES}")).run()
    })?;
    let binary = build_release("halfbyte-cli")?.join("halfbyte");
    let server = Listening::start(&mut command(&binary, &format!("serve {MODEL} --backend cpu")))?;
    command(environment.join("bin/python"), &format!("tests/lm_eval_check.py {MODEL} {}", server.port))
        .arg(binary)
        .run()
}
