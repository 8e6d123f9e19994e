//! Safetensors headers. An input is a whole file, or only a header: most changes to a header change its length too.

use halfbyte_core::Result;
use serde_json::{Map, Value, json};

use crate::{checkpoints, tensors};

/// The bytes of tensors that follow an input that is only a header.
const DATA_BYTES: usize = 256;

pub fn run(input: &[u8]) -> Result<usize> {
    let is_header = input.starts_with(b"{");
    let file = if is_header { &file_with(input) } else { input };
    tensors::read_all("model.safetensors", file)
}

pub fn seeds() -> Vec<Vec<u8>> {
    let headers = ["qwen2-awq", "qwen2-w4a16", "qwen2-yarn-f32", "qwen2-f16"].map(small_header);
    headers.into_iter().flat_map(|header| [file_with(&header), header]).collect()
}

fn file_with(header: &[u8]) -> Vec<u8> {
    [&(header.len() as u64).to_le_bytes()[..], header, &[0; DATA_BYTES]].concat()
}

/// The first entries of a checkpoint's header, with every dimension cut to 2.
fn small_header(checkpoint: &str) -> Vec<u8> {
    let file = checkpoints::read(&format!("{checkpoint}/model.safetensors"));
    let whole: Map<String, Value> =
        serde_json::Deserializer::from_slice(&file[8..]).into_iter().next().unwrap().unwrap();
    let mut header = Map::from_iter(whole.into_iter().take(4));
    let mut offset = 0;
    for entry in header.values_mut().filter(|entry| entry["shape"].is_array()) {
        let shape: Vec<u64> = serde_json::from_value(entry["shape"].take()).unwrap();
        let (start, end): (u64, u64) = serde_json::from_value(entry["data_offsets"].take()).unwrap();
        let element_bytes = (end - start) / shape.iter().product::<u64>();
        let small_end = offset + (element_bytes << shape.len());
        entry["shape"] = json!(vec![2; shape.len()]);
        entry["data_offsets"] = json!([offset, small_end]);
        offset = small_end;
    }
    serde_json::to_vec(&header).unwrap()
}
