//! Time to the first token for one picture, beside `llama-server` and transformers.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::peer::{Peer, pull};
use super::report::{Row, median, number, spread};
use super::upstream;
use crate::listening::Listening;
use crate::shell::{Checked, cached, command};

const SMOLVLM: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";
const EXPECTED: &str = "../shared/models/expected/smolvlm-256m-instruct.json";
const GGUF_TYPES: [&str; 3] = ["f16", "bf16", "q8_0"];
const PEERS: [&str; 2] = ["llama.cpp", "transformers"];
/// The rows of one tile. Sides whose prompts differ by less than half of that differ only in the text around tiles.
const TILE_TOKENS: f64 = 64.0;

/// One of our sides.
struct Tower {
    side: &'static str,
    flags: &'static str,
    /// Of the faster peer's time.
    max_share: f64,
}

const TOWERS: [Tower; 2] = [
    Tower { side: "halfbyte, dense tower", flags: "", max_share: 1.0 },
    Tower { side: "halfbyte, int8 tower", flags: "--quantize-vision int8", max_share: 0.5 },
];

pub fn measure(binary: &Path, peer: &Peer, threads: usize, rounds: usize) -> Result<Vec<Row>> {
    let folder = pull(binary, SMOLVLM)?;
    let python = upstream::python()?;
    let ggufs = convert(&python, peer, &folder)?;
    let llama_server = peer.native("llama-server")?;

    let mut servers = Vec::new();
    let mut ports = json!({});
    for Tower { side, flags, .. } in TOWERS {
        let ours = format!("serve --backend cpu --threads {threads} {flags}");
        ports[side]["default"] = servers.push_mut(Listening::start(command(binary, &ours).arg(&folder))?).port.into();
    }
    for (kind, flash) in GGUF_TYPES.into_iter().flat_map(|kind| [(kind, "off"), (kind, "on")]) {
        let theirs = format!("-t {threads} -np 1 -c 2048 -fa {flash} -m {kind}.gguf --mmproj mmproj-{kind}.gguf");
        let server = servers.push_mut(Listening::start(command(&llama_server, &theirs).current_dir(&ggufs))?);
        ports["llama.cpp"][format!("{kind}, -fa {flash}")] = server.port.into();
    }

    let mut script = command(python, "xtask/python/vision_bench.py");
    script.arg(folder).args([EXPECTED, &threads.to_string(), &rounds.to_string(), &ports.to_string()]);
    rows(&serde_json::from_str(&script.stderr(Stdio::inherit()).read()?)?)
}

/// A folder with the language model and the tower in each of [`GGUF_TYPES`], from llama.cpp's own script.
fn convert(python: &Path, peer: &Peer, model: &Path) -> Result<PathBuf> {
    let script = peer.converter();
    cached(&SMOLVLM.replace('/', "--"), &format!("{} {} {GGUF_TYPES:?}", script.display(), model.display()), |folder| {
        for kind in GGUF_TYPES {
            for part in [format!("--outfile {kind}.gguf"), format!("--mmproj --outfile mmproj-{kind}.gguf")] {
                let mut convert = command(python, "");
                convert.arg(&script).arg(model).args(["--outtype", kind]).args(part.split(' '));
                convert.current_dir(folder).read()?;
            }
        }
        Ok(())
    })
}

/// What one side's fastest setting took.
struct Timing {
    name: String,
    seconds: Vec<f64>,
    prompt_tokens: f64,
}

impl Timing {
    fn of(found: &Value, side: &str) -> Result<Self> {
        Ok(Self {
            name: format!("{side} ({})", found[side]["setting"].as_str().unwrap_or_default()),
            seconds: serde_json::from_value(found[side]["seconds"].clone())?,
            prompt_tokens: number(&found[side], "prompt_tokens")?,
        })
    }

    fn figure(&self) -> String {
        format!("{:.2} s ({})", median(&self.seconds), spread(&self.seconds, 2))
    }
}

fn rows(found: &Value) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    for Tower { side, max_share, .. } in TOWERS {
        let ours = Timing::of(found, side)?;
        for peer in PEERS {
            let theirs = Timing::of(found, peer)?;
            let [our_tokens, their_tokens] = [ours.prompt_tokens, theirs.prompt_tokens];
            let has_same_tiles = (our_tokens - their_tokens).abs() < TILE_TOKENS / 2.0;
            ensure!(has_same_tiles, "{peer} cut other tiles: its prompt has {their_tokens} tokens, not {our_tokens}");
            let share = median(&ours.seconds) / median(&theirs.seconds);
            let cells = [
                format!("{}, {our_tokens}-token prompt, time to first token", side.replace("halfbyte", "SmolVLM-256M")),
                ours.figure(),
                format!("{} {}", theirs.name, theirs.figure()),
                format!("{:.0}% of it", 100.0 * share),
            ];
            rows.push(Row { cells, met: share <= max_share });
        }
    }
    rows.push(answers_row(found)?);
    Ok(rows)
}

fn answers_row(found: &Value) -> Result<Row> {
    let words = |holder: &Value| serde_json::from_value::<Vec<String>>(holder["answers"].clone());
    let dense = words(&found[TOWERS[0].side])?;
    let int8 = words(&found[TOWERS[1].side])?;
    let upstream = words(found)?;
    let met = int8 == dense && dense == upstream;
    let cells = [
        "SmolVLM-256M, int8 tower, one-word answers".into(),
        int8.join(" "),
        format!("dense tower: {} Upstream: {}", dense.join(" "), upstream.join(" ")),
        if met { "the same" } else { "not the same" }.into(),
    ];
    Ok(Row { cells, met })
}
