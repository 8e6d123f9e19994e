//! Turns a compiled wasm module into what the package ships: its bindings, and its bytes as a JavaScript value.

use std::fs;
use std::io::Write;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use lzma_rust2::{LzmaOptions, LzmaWriter};
use serde_json::{Value, json};
use wasmparser::{FunctionBody, ImportSectionReader, Parser, Payload, TypeRef};

use super::tool;
use crate::shell::{Checked, command, conda};

const RELAXED_MADD: [u8; 3] = [0xFD, 0x85, 0x02];
const RELAXED_DOT: [u8; 3] = [0xFD, 0x93, 0x02];
const RELAXED_MIN: [u8; 3] = [0xFD, 0x8D, 0x02];
const RELAXED_MAX: [u8; 3] = [0xFD, 0x8E, 0x02];
const PMIN: [u8; 3] = [0xFD, 0xEA, 0x01];
const PMAX: [u8; 3] = [0xFD, 0xEB, 0x01];
/// `unreachable`, for each byte of a relaxed instruction.
const TRAPS: [u8; 3] = [0x00; 3];
/// The flags of a memory that is shared and has a maximum, and of one that has neither.
const SHARED_LIMITS: u8 = 0x03;
const PLAIN_LIMITS: u8 = 0x00;

/// Writes `web/build/NAME.js`, and returns the module as `Wasm` in `web/src/protocol.ts` describes it.
pub fn prepare(name: &str, compiled: &Path) -> Result<Value> {
    describe(bind(name, compiled)?, lzma)
}

/// The same for the module that unpacks the others, which must be in a form that a browser unpacks by itself.
pub fn prepare_unpacker(compiled: &Path) -> Result<Value> {
    describe(bind("unpacker", compiled)?, gzip)
}

fn lzma(wasm: &[u8]) -> std::io::Result<Vec<u8>> {
    // Instructions are not aligned, so a byte's position says nothing about it.
    let options = LzmaOptions { dict_size: 1 << 22, pb: 0, nice_len: 273, ..LzmaOptions::with_preset(9) };
    let mut packer = LzmaWriter::new_use_header(Vec::new(), &options, None)?;
    packer.write_all(wasm)?;
    packer.finish()
}

/// Zopfli is a few percent smaller than gzip's best.
fn gzip(wasm: &[u8]) -> std::io::Result<Vec<u8>> {
    let mut gzipped = Vec::new();
    zopfli::compress(zopfli::Options::default(), zopfli::Format::Gzip, wasm, &mut gzipped)?;
    Ok(gzipped)
}

fn bind(name: &str, compiled: &Path) -> Result<Vec<u8>> {
    wasm_bindgen_cli_support::Bindgen::new()
        .input_path(compiled)
        .out_name(&format!("{name}_bindings"))
        .web(true)?
        .typescript(true)
        .remove_producers_section(true)
        .omit_default_module_path(true)
        .generate("web/build")?;
    write_factory(name)?;
    let bound = format!("web/build/{name}_bindings_bg.wasm");
    shrink(&bound)?;
    Ok(fs::read(bound)?)
}

/// Sorting by name puts the copies of a generic function side by side, where they pack best.
fn shrink(wasm: &str) -> Result<()> {
    let wasm_opt = conda("binaryen", "binaryen=121")?.join("bin/wasm-opt");
    command(wasm_opt, "-O1 --reorder-functions-by-name --strip-debug").args([wasm, "--output", wasm]).run()
}

/// wasm-bindgen's module holds a single instance. This wraps it in a function that makes new bindings for each, with
/// the caller's stand-ins for two globals: see `web/src/worker/instance.ts`.
fn write_factory(name: &str) -> Result<()> {
    let bindings = tool("esbuild", &format!("build/{name}_bindings.js --bundle --global-name=bindings"))?.read()?;
    let body = bindings.replacen("\"use strict\";", "", 1).replace("globalThis.crypto", "crypto");
    fs::write(
        format!("web/build/{name}.js"),
        format!("export default function ({{ queueMicrotask, crypto }}) {{\n{body}return bindings;\n}}\n"),
    )?;
    let declaration = format!("export default function (globals: object): typeof import(\"./{name}_bindings.js\");\n");
    Ok(fs::write(format!("web/build/{name}.d.ts"), declaration)?)
}

fn describe(mut wasm: Vec<u8>, pack: fn(&[u8]) -> std::io::Result<Vec<u8>>) -> Result<Value> {
    let mut memory = None;
    let mut relaxed = Vec::new();
    for section in Parser::new(0).parse_all(&wasm) {
        match section? {
            Payload::ImportSection(imports) => memory = find_memory(imports)?,
            Payload::CodeSectionEntry(body) => relaxed.extend(find_relaxed(&wasm, &body)?),
            _ => {}
        }
    }
    let (pages, limits) = memory.context("the wasm imports no memory")?;
    ensure!(wasm[limits.start] == SHARED_LIMITS, "the wasm's memory is not shared");
    let relaxed = restore_min_and_max(&mut wasm, relaxed)?;
    Ok(json!({
        "pages": pages,
        "unshare": { "bytes": plain_limits(pages, limits.len()), "offsets": [limits.start] },
        "unrelax": { "bytes": TRAPS, "offsets": relaxed },
        "length": wasm.len(),
        "packed": base64::prelude::BASE64_STANDARD.encode(pack(&wasm)?),
    }))
}

/// The imported memory's initial pages, and where its limits are written.
fn find_memory(imports: ImportSectionReader) -> Result<Option<(u64, Range<usize>)>> {
    let section_end = imports.range().end;
    let imports = imports.into_imports_with_offsets().collect::<Result<Vec<_>, _>>()?;
    let ends = imports.iter().skip(1).map(|(start, _)| *start).chain([section_end]);
    Ok(imports.iter().zip(ends).find_map(|((_, import), end)| {
        let TypeRef::Memory(memory) = import.ty else { return None };
        let length = 1 + leb128_length(memory.initial) + leb128_length(memory.maximum?);
        Some((memory.initial, end - length..end))
    }))
}

fn leb128_length(number: u64) -> usize {
    number.max(1).ilog2() as usize / 7 + 1
}

/// Limits of `length` bytes with no maximum, which a phone may refuse to reserve. LEB128 lets `pages` fill the room.
fn plain_limits(pages: u64, length: usize) -> Vec<u8> {
    let digits = length - 1;
    let digit = |index: usize| (pages >> (7 * index)) as u8 & 0x7F | if index + 1 < digits { 0x80 } else { 0 };
    [PLAIN_LIMITS].into_iter().chain((0..digits).map(digit)).collect()
}

/// Where a function's relaxed SIMD instructions start.
fn find_relaxed(wasm: &[u8], body: &FunctionBody) -> Result<Vec<usize>> {
    let mut offsets = Vec::new();
    for operator in body.get_operators_reader()?.into_iter_with_offsets() {
        let (_, offset) = operator?;
        // The SIMD prefix, and then a number from 0x100.
        if matches!(wasm[offset..], [0xFD, 0x80..=0xFF, 0x02, ..]) {
            offsets.push(offset);
        }
    }
    Ok(offsets)
}

/// Once any function has relaxed SIMD, LLVM relaxes every `pmin` and `pmax` of the module, which loses what they do with
/// a NaN. This undoes that, and returns the offsets of the instructions that the kernels did ask for.
fn restore_min_and_max(wasm: &mut [u8], relaxed: Vec<usize>) -> Result<Vec<usize>> {
    let mut asked_for = Vec::new();
    for offset in relaxed {
        let instruction: &mut [u8; 3] = wasm[offset..].first_chunk_mut().context("the wasm is cut short")?;
        match *instruction {
            RELAXED_MIN => *instruction = PMIN,
            RELAXED_MAX => *instruction = PMAX,
            RELAXED_MADD | RELAXED_DOT => asked_for.push(offset),
            other => bail!("the compiler chose {other:02X?}, perhaps in code that must run without relaxed SIMD"),
        }
    }
    Ok(asked_for)
}
