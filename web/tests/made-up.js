// Writes AWQ folders of any shape. Every weight is zero, so their files take no room on the disk.

import { copyFileSync, readFileSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { CHECKPOINTS, scratch } from "./rig.js";

export const QWEN_05B = { layers: 24, hidden: 896, intermediate: 4864, vocabulary: 151_936, heads: 14, kvHeads: 2 };
const TINY = join(CHECKPOINTS, "qwen2-awq");

/** As Qwen publishes it: tied, and yet saved with a head. Returns the folder, and where that head lies. */
export function madeUp({ layers, hidden, intermediate, vocabulary, heads, kvHeads }, { tokens = 0 } = {}) {
  const tensors = ["lm_head", "model.embed_tokens"].map((name) => [`${name}.weight`, "F16", [vocabulary, hidden]]);
  tensors.push(["model.norm.weight", "F16", [hidden]]);
  const kv = (hidden / heads) * kvHeads;
  for (let layer = 0; layer < layers; layer++) {
    const add = (name, ...rest) => tensors.push([`model.layers.${layer}.${name}`, ...rest]);
    const linear = (name, inputs, outputs) => {
      add(`${name}_proj.qweight`, "I32", [inputs, outputs / 8]);
      add(`${name}_proj.qzeros`, "I32", [inputs / 128, outputs / 8]);
      add(`${name}_proj.scales`, "F16", [inputs / 128, outputs]);
    };
    for (const [name, outputs] of Object.entries({ q: hidden, k: kv, v: kv, o: hidden })) {
      linear(`self_attn.${name}`, hidden, outputs);
      if (name !== "o") add(`self_attn.${name}_proj.bias`, "F16", [outputs]);
    }
    for (const name of ["gate", "up"]) linear(`mlp.${name}`, hidden, intermediate);
    linear("mlp.down", intermediate, hidden);
    for (const name of ["input", "post_attention"]) add(`${name}_layernorm.weight`, "F16", [hidden]);
  }
  // The order that safetensors writes them in.
  tensors.sort((a, b) => b[1].localeCompare(a[1]) || (a[0] < b[0] ? -1 : 1));
  let [header, end] = [{}, 0];
  for (const [name, dtype, shape] of tensors) {
    header[name] = {
      dtype,
      shape,
      data_offsets: [end, (end += shape.reduce((a, b) => a * b, dtype === "I32" ? 4 : 2))],
    };
  }

  const [folder, json, length] = [scratch(), Buffer.from(JSON.stringify(header)), Buffer.alloc(8)];
  length.writeUInt32LE(json.length);
  writeFileSync(join(folder, "model.safetensors"), Buffer.concat([length, json]));
  truncateSync(join(folder, "model.safetensors"), 8 + json.length + end);
  const config = {
    ...readJson("config.json"),
    num_hidden_layers: layers,
    hidden_size: hidden,
    intermediate_size: intermediate,
    vocab_size: vocabulary,
    num_attention_heads: heads,
    num_key_value_heads: kvHeads,
    max_position_embeddings: 32_768,
  };
  writeFileSync(join(folder, "config.json"), JSON.stringify(config));
  writeFileSync(join(folder, "tokenizer.json"), JSON.stringify(tokenizer(tokens)));
  copyFileSync(join(TINY, "tokenizer_config.json"), join(folder, "tokenizer_config.json"));
  const head = header["lm_head.weight"].data_offsets.map((offset) => 8 + json.length + offset);
  return { folder, head, neededBytes: end - (head[1] - head[0]) };
}

function readJson(file) {
  return JSON.parse(readFileSync(join(TINY, file), "utf8"));
}

/** The tiny tokenizer, with pairs of its tokens merged until it is as large as a real one. */
function tokenizer(tokens) {
  const file = readJson("tokenizer.json");
  const { vocab, merges } = file.model;
  const pieces = Object.keys(vocab).reverse();
  for (const { id, content } of file.added_tokens) vocab[content] = id;
  let count = Object.keys(vocab).length;
  for (const left of pieces) {
    for (const right of pieces.filter((right) => !Object.hasOwn(vocab, left + right))) {
      if (count >= tokens) return file;
      vocab[left + right] = count++;
      merges.push([left, right]);
    }
  }
  throw new Error(`only ${count} tokens can be made`);
}
