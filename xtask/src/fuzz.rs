//! `cargo xtask fuzz`: runs the targets of `tests/fuzz` under libFuzzer, on the stable toolchain.

use std::fs;

use anyhow::{Context, Result};

use crate::shell::{Checked, command, target_folder};

const TARGETS: [&str; 5] = ["safetensors", "pickle", "zip", "tiktoken", "sentencepiece"];
/// An input that takes over `timeout` seconds is a hang. The heap's limit is in the fuzzer's `main.rs`.
const LIMITS: &str = "-timeout=5 -max_len=65536";

#[derive(clap::Args)]
pub struct Fuzz {
    /// The parser to fuzz [default: each in turn]
    #[arg(value_parser = TARGETS)]
    target: Option<String>,
    /// How long each target runs
    #[arg(long, default_value = "600", value_parser = clap::value_parser!(u32).range(1..))]
    seconds: u32,
}

impl Fuzz {
    pub fn run(&self) -> Result<()> {
        command("cargo", "build --locked --profile fuzz --package halfbyte-fuzz --features libfuzzer")
            .env("RUSTC_WORKSPACE_WRAPPER", std::path::absolute("tests/fuzz/instrument.sh")?)
            .run()?;
        let built = target_folder()?.join("fuzz");
        let chosen = self.target.as_deref();
        for target in TARGETS.into_iter().filter(|&target| chosen.is_none_or(|chosen| chosen == target)) {
            // libFuzzer saves a failing input in the folder that it runs in.
            let folder = built.join(target);
            fs::create_dir_all(folder.join("corpus"))?;
            let options = format!("{LIMITS} -max_total_time={} -print_final_stats=1 corpus", self.seconds);
            command(built.join("halfbyte-fuzz"), &options)
                .env("HALFBYTE_FUZZ_TARGET", target)
                .env("HALFBYTE_FUZZ_CORPUS", "corpus")
                .current_dir(&folder)
                .run()
                .with_context(|| format!("the {target} target failed on an input, which is in {}", folder.display()))?;
        }
        Ok(())
    }
}
