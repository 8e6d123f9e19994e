//! WGSL kernels in int4 with groups of 128, as RADV compiles them for RDNA2.

use anyhow::Result;
use halfbyte_shaders::wgsl::{Module, Shader, Variant};

use crate::counts::radv::Radv;
use crate::counts::rdna::Kernel;
use crate::counts::table::{Table, Target};

/// What a thread of `gemv` multiplies in one turn of its main loop, in units of 128 weights.
const TURN: f64 = 2.0;
const LOAD: &str = "buffer_load_dwordx4";

/// One way for `gemv` to multiply.
struct Products {
    dot4: bool,
    multiply: &'static str,
    /// The turns of the loop that squares or rounds activations, for each turn of the main loop.
    preparing_turns: f64,
    most_instructions: f64,
}

const FLOATS: Products = Products { dot4: false, multiply: "v_fma", preparing_turns: 0.5, most_instructions: 320.0 };
const DOT4: Products = Products { dot4: true, multiply: "v_dot4", preparing_turns: 0.25, most_instructions: 160.0 };

pub fn count(radv: &Radv, table: &mut Table) {
    table.section("WGSL `gemv` in f32: without a norm, and with one", |table| gemv(radv, table, &FLOATS));
    table.section("WGSL `gemv` with `dot4I8Packed`: the same two", |table| gemv(radv, table, &DOT4));
    table.section("Other WGSL kernels", |table| others(radv, table));
}

fn matmul(module: Module, variant: Variant, is_normed: bool) -> Shader {
    Shader::new(module).in_variant(variant).for_weights(4, false, Some(128)).with("NORMED", is_normed)
}

fn gemv(radv: &Radv, table: &mut Table, products: &Products) -> Result<()> {
    let variant = Variant { dot4: products.dot4, ..Variant::default() };
    let compile =
        |is_normed, rows: usize| radv.compile(&matmul(Module::Gemv, variant, is_normed).with("ROWS", rows), "gemv");
    let kernels = [compile(false, 1)?, compile(true, 1)?];
    let per_128_weights = |prefix, preparing_turns: f64| -> Result<Vec<f64>> {
        let count = |kernel: &Kernel| {
            let main = kernel.loop_with_most(products.multiply)?;
            let preparing = kernel.count(kernel.other_loops_with(LOAD, &main), prefix);
            Ok((kernel.count(main, prefix) + preparing_turns * preparing) / TURN)
        };
        kernels.iter().map(count).collect()
    };
    table.row("Vector instructions for 128 weights: the main loop", per_128_weights("v_", 0.0)?, Target::None);
    let all = per_128_weights("v_", products.preparing_turns)?;
    table.row("The same, with its share of preparing activations", all, Target::AtMost(products.most_instructions));
    table.row("Loads for 128 weights in the main loop", per_128_weights("buffer_load", 0.0)?, Target::AtMost(13.0));
    resources(table, "One row", &kernels)?;
    resources(table, "Four rows", &[compile(false, 4)?, compile(true, 4)?])
}

fn others(radv: &Radv, table: &mut Table) -> Result<()> {
    let gemm = |f16, dot4| radv.compile(&matmul(Module::Gemm, Variant { f16, dot4, subgroups: false }, true), "gemm");
    resources(table, "`gemm` in f32, f16 and int8", &[gemm(false, false)?, gemm(true, false)?, gemm(false, true)?])?;
    let attention = |head_dim: usize, teams: usize| {
        let shader = Shader::new(Module::Attention).with("HEAD_DIM", head_dim).with("KV_BITS", 16).with("TEAMS", teams);
        radv.compile(&shader.with("NORMED", true).with("FUSES_ROPE", true), "attention")
    };
    resources(
        table,
        "`attention` with heads of 64, 128 and 256",
        &[attention(64, 4)?, attention(128, 4)?, attention(256, 2)?],
    )
}

fn resources(table: &mut Table, subject: &str, kernels: &[Kernel]) -> Result<()> {
    let rows = [
        ("registers", "VGPRs", Target::None),
        ("spilled registers", "Spilled VGPRs", Target::AtMost(0.0)),
        ("bytes of scratch", "Scratch size", Target::AtMost(0.0)),
    ];
    for (what, statistic, target) in rows {
        let counts = kernels.iter().map(|kernel| kernel.statistic(statistic)).collect::<Result<Vec<_>>>()?;
        table.row(&format!("{subject}: {what}"), counts, target);
    }
    Ok(())
}
