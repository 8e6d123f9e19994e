//! Shrinks the kernels that the crate embeds: it strips the files of `wgsl/`, and compresses and lists those of `ptx/`.

use std::fs;
use std::path::{Path, PathBuf};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    let out = PathBuf::from(std::env::var("OUT_DIR")?);
    strip_wgsl(&out)?;
    #[cfg(feature = "ptx")]
    compress_ptx(&out)?;
    Ok(())
}

/// Comments and indentation would be a third of what a browser downloads of them.
fn strip_wgsl(out: &Path) -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=wgsl");
    for entry in fs::read_dir("wgsl")?.chain(fs::read_dir("wgsl/variants")?) {
        let entry = entry?;
        if entry.file_type()?.is_file() {
            let source = fs::read_to_string(entry.path())?;
            let code = source.lines().flat_map(|line| [line.split("//").next().unwrap_or_default().trim(), "\n"]);
            fs::write(out.join(entry.file_name()), String::from_iter(code))?;
        }
    }
    Ok(())
}

#[cfg(feature = "ptx")]
fn compress_ptx(out: &Path) -> Result<(), Box<dyn std::error::Error>> {
    use std::fmt::Write as _;
    use std::io::Write as _;

    use lzma_rust2::{LzmaOptions, LzmaWriter};

    println!("cargo::rerun-if-changed=ptx");
    // The fastest preset is for debug builds, which run this after every change to a kernel.
    let preset = if std::env::var("PROFILE")? == "release" { 6 } else { 0 };
    // Unrolled loops repeat from further back than deflate's 32 KB, but no module is longer than this.
    let options = LzmaOptions { dict_size: 1 << 19, pb: 0, ..LzmaOptions::with_preset(preset) };
    let mut files: Vec<_> = fs::read_dir("ptx")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<_>>()?;
    files.sort();
    let mut table = String::new();
    for file in files {
        let stem = file.file_stem().unwrap_or_default().to_string_lossy();
        let (module, target) = stem.split_once(".sm").ok_or("a PTX file is not named MODULE.smNN.ptx")?;
        let mut packer = LzmaWriter::new_use_header(Vec::new(), &options, None)?;
        packer.write_all(&fs::read(&file)?)?;
        fs::write(out.join(&*stem), packer.finish()?)?;
        writeln!(table, r#"("{module}", {target}, include_bytes!("{stem}")),"#)?;
    }
    Ok(fs::write(out.join("modules.rs"), format!("&[{table}]"))?)
}
