//! The tiny checkpoints, upstream's results for them, and copies to alter.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use half::f16;
use halfbyte::internal::{Compiled, Fetch, Folder, Workload, compile};
use halfbyte::{Backend, LoadOptions};
use halfbyte_core::TokenId;
use halfbyte_core::conformance::row_error;
use halfbyte_cpu::Kernels;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::Value;
use tempfile::TempDir;

use crate::program::{Halfbyte, halfbyte};

pub const BASIC_SET: [&str; 7] =
    ["qwen2-awq", "qwen2-awq-odd", "qwen2-awq-overflow", "qwen3-awq", "llama3-bf16", "qwen2-yarn-f32", "qwen2-f16"];
pub const OTHER_FORMATS: [&str; 5] = ["qwen2-w8a16", "qwen2-w4a16", "qwen2-gptq-int4", "qwen2-gptq-int8", "qwen2-bin"];
pub const OTHER_FAMILIES: [&str; 4] = ["internlm2-awq", "internvl2-awq", "qwen1-bf16", "qwen-vl-gptq"];
pub const VISION_SET: [&str; 2] = ["internvl2-awq", "qwen-vl-gptq"];
pub const FRANCE: &str = "What is the capital of France?";
pub const PARIS: &str = "The capital of France is Paris.";

/// The limits on a row's error, for f32 activations and for int8 ones.
pub const TIGHT: f64 = 0.004;
pub const INT8: f64 = 0.06;

pub fn checkpoint(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/checkpoints").join(name)
}

pub fn every_checkpoint() -> impl Iterator<Item = &'static str> {
    BASIC_SET.into_iter().chain(OTHER_FORMATS).chain(OTHER_FAMILIES)
}

pub fn open(name: &str) -> Folder {
    Folder::open(&checkpoint(name), Fetch::Everything, &mut |_| {}).unwrap()
}

pub fn compiled(name: &str, backend: Backend, ranks: usize) -> Compiled {
    let mut options = LoadOptions::default();
    (options.backend, options.tensor_parallel) = (backend, ranks.try_into().ok());
    compile(&open(name), &options, Workload::default()).unwrap()
}

/// Every checkpoint with each of these counts of ranks that it has the heads for.
pub fn splits(counts: &[usize]) -> impl Iterator<Item = (&'static str, usize)> {
    every_checkpoint().flat_map(move |name| {
        let heads = open(name).checkpoint.config.heads;
        counts.iter().filter(move |&&ranks| ranks <= heads).map(move |&ranks| (name, ranks))
    })
}

/// The reference, or one family of CPU kernels.
#[derive(Clone, Copy, Debug)]
pub struct Route(pub Option<Kernels>);

impl Route {
    pub fn all() -> impl Iterator<Item = Self> {
        std::iter::once(Self(None)).chain(Self::cpu())
    }

    pub fn cpu() -> impl Iterator<Item = Self> {
        Kernels::available().map(Some).map(Self)
    }

    pub fn flags(self) -> [&'static str; 2] {
        self.0.map_or(["--backend", "reference"], |kernels| ["--cpu-kernels", kernels.name()])
    }

    pub fn tolerance(self, name: &str) -> f64 {
        let is_quantized = ["awq", "gptq", "a16"].iter().any(|method| name.contains(method));
        if self.0.is_some() && is_quantized { INT8 } else { TIGHT }
    }

    pub fn compile(self, name: &str, threads: usize, workload: Workload) -> Compiled {
        let mut options = LoadOptions::default();
        options.backend = if self.0.is_some() { Backend::Cpu } else { Backend::Reference };
        (options.cpu_kernels, options.threads) = (self.0, threads.try_into().ok());
        compile(&open(name), &options, workload).unwrap()
    }
}

#[derive(serde::Deserialize)]
pub struct Expected {
    pub flags: Vec<String>,
    pub ids: Vec<u32>,
    pub rows: Vec<usize>,
    pub chats: Vec<ExpectedChat>,
    #[serde(skip)]
    pub tensors: Tensors,
}

#[derive(serde::Deserialize)]
pub struct ExpectedChat {
    pub messages: Vec<Value>,
    pub tools: Option<Value>,
    pub chat_template_kwargs: Option<Value>,
    pub prompt: String,
    pub prompt_ids: Vec<TokenId>,
    pub output_ids: Vec<TokenId>,
    pub text: String,
}

impl ExpectedChat {
    /// The same chat as arguments of `run`, if it has flags for it.
    pub fn arguments(&self) -> Option<Vec<String>> {
        let ([message], None, None) = (&self.messages[..], &self.tools, &self.chat_template_kwargs) else {
            return None;
        };
        let argument = |part: &Value| match part["image"].as_str() {
            Some(image) => format!("--image={}", checkpoint(image).display()),
            None => part["text"].as_str().unwrap().into(),
        };
        Some(match &message["content"] {
            Value::Array(parts) => parts.iter().map(argument).collect(),
            text => vec![text.as_str().unwrap().into()],
        })
    }
}

impl Expected {
    pub fn of(name: &str) -> Self {
        let file = checkpoint("expected").join(name);
        let tensors = read_tensors(&file.with_extension("safetensors"));
        Self { tensors, ..serde_json::from_slice(&fs::read(file.with_extension("json")).unwrap()).unwrap() }
    }

    /// The worst row's error when `folder` runs these ids.
    pub fn worst_error(&self, folder: &Path, flags: &[&str]) -> f64 {
        self.worst_error_of(halfbyte("eval", folder).args(flags))
    }

    pub fn worst_error_of(&self, eval: Halfbyte) -> f64 {
        let scratch = TempDir::new().unwrap();
        let (file, ids) =
            (scratch.path().join("logits"), Vec::from_iter(self.ids.iter().map(u32::to_string)).join(","));
        eval.args(&self.flags).args(["--ids", &ids, "--save-logits"]).args([&file]).succeeds();
        let (ours, theirs) = (&read_tensors(&file)["logits"], &self.tensors["logits"]);
        let vocabulary = theirs.shape[1];
        assert_eq!(ours.shape, [self.ids.len(), vocabulary]);
        let (ours, theirs) = (ours.floats(), theirs.floats());
        let rows = self.rows.iter().zip(theirs.chunks(vocabulary));
        rows.map(|(row, theirs)| row_error(&ours[row * vocabulary..][..vocabulary], theirs)).reduce(f64::max).unwrap()
    }
}

pub type Tensors = BTreeMap<String, Tensor>;

#[derive(Clone)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Vec<u8>,
}

impl Tensor {
    pub fn f32(shape: &[usize], numbers: &[f32]) -> Self {
        Self { dtype: Dtype::F32, shape: shape.into(), bytes: bytemuck::cast_slice(numbers).into() }
    }

    pub fn floats(&self) -> Vec<f32> {
        match self.dtype {
            Dtype::F32 => bytemuck::pod_collect_to_vec(&self.bytes),
            Dtype::F16 => bytemuck::pod_collect_to_vec::<u8, f16>(&self.bytes).into_iter().map(f32::from).collect(),
            other => panic!("{other}"),
        }
    }
}

fn read_tensors(file: &Path) -> Tensors {
    let bytes = fs::read(file).unwrap();
    let own = |view: TensorView| Tensor { dtype: view.dtype(), shape: view.shape().into(), bytes: view.data().into() };
    SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(|(name, view)| (name, own(view))).collect()
}

/// A copy of a checkpoint that a test may alter.
pub struct Altered {
    pub home: TempDir,
    pub path: PathBuf,
}

impl Altered {
    pub fn of(name: &str) -> Self {
        let home = TempDir::new().unwrap();
        let path = home.path().join("my model");
        fs::create_dir(&path).unwrap();
        for file in fs::read_dir(checkpoint(name)).unwrap().map(Result::unwrap) {
            fs::write(path.join(file.file_name()), fs::read(file.path()).unwrap()).unwrap();
        }
        Self { home, path }
    }

    pub fn bytes(self, file: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.path.join(file)).unwrap_or_default();
        edit(&mut bytes);
        fs::write(self.path.join(file), bytes).unwrap();
        self
    }

    pub fn without(self, file: &str) -> Self {
        fs::remove_file(self.path.join(file)).unwrap();
        self
    }

    pub fn json(self, file: &str, edit: impl FnOnce(&mut Value)) -> Self {
        self.bytes(file, |bytes| {
            let mut value = serde_json::from_slice(bytes).unwrap_or_default();
            edit(&mut value);
            *bytes = value.to_string().into_bytes();
        })
    }

    pub fn config(self, edit: impl FnOnce(&mut Value)) -> Self {
        self.json("config.json", edit)
    }

    pub fn tensors(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        let mut tensors = read_tensors(&self.path.join("model.safetensors"));
        edit(&mut tensors);
        let views =
            tensors.iter().map(|(name, t)| (name, TensorView::new(t.dtype, t.shape.clone(), &t.bytes).unwrap()));
        let saved = safetensors::serialize(views, None).unwrap();
        self.bytes("model.safetensors", |bytes| *bytes = saved)
    }

    /// Changes one tensor's numbers, and saves it as f32.
    pub fn numbers(self, name: &str, edit: impl FnOnce(&mut [f32])) -> Self {
        self.tensors(|tensors| {
            let mut numbers = tensors[name].floats();
            edit(&mut numbers);
            tensors.insert(name.into(), Tensor::f32(&tensors[name].shape.clone(), &numbers));
        })
    }
}
