//! The AWQ model's perplexity in every WebGPU variant. That takes minutes, so only `cargo xtask webgpu-variants` runs it.

use std::path::Path;

use halfbyte::internal::{Fetch, Folder, WgpuKernels, Workload, compile};
use halfbyte::{Backend, LoadOptions};
use halfbyte_core::engine::{Event, Request, RequestId};

use super::{awq, text};

const WINDOW: usize = 512;
/// Steps of so many rows run on `gemv`, and on `gemm`.
const HEIGHTS: [usize; 2] = [16, 256];

fn perplexity(choose: impl FnOnce(&mut LoadOptions), rows: usize) -> f64 {
    let folder = Folder::open(Path::new(&awq()), Fetch::Everything, &mut |_| {}).unwrap();
    let tokens = folder.tokenizer().unwrap().encode(&text()).unwrap()[..WINDOW].to_vec();
    let mut options = LoadOptions::default();
    choose(&mut options);
    let workload = Workload { rows: Some(rows), output_rows: Some(rows), ..Workload::default() };
    let (mut engine, _) = compile(&folder, &options, workload).unwrap().into_engine();
    engine.add(RequestId(0), Request { prompt: tokens.clone(), logits_from: Some(0), ..Request::default() }).unwrap();
    let mut rows = Vec::new();
    while rows.len() < WINDOW - 1 {
        let events = pollster::block_on(engine.step()).unwrap().into_iter();
        rows.extend(
            events.filter_map(|(_, event)| if let Event::Logits(logits) = event { Some(logits) } else { None }),
        );
        assert!(!engine.is_idle());
    }
    let losses = rows.iter().zip(&tokens[1..]).map(|(logits, target)| {
        logits.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln() - f64::from(logits[target.index()])
    });
    (losses.sum::<f64>() / (WINDOW - 1) as f64).exp()
}

#[test]
#[ignore = "slow"]
fn each_stays_within_half_a_percent_of_the_reference() {
    let reference = perplexity(|options| options.backend = Backend::Reference, WINDOW);
    let check = |name: &str, found: f64| {
        println!("{name}: {found:.4}, beside {reference:.4}");
        assert!((found / reference - 1.0).abs() <= 0.005);
    };
    for rows in HEIGHTS {
        for variant in WgpuKernels::ALL {
            check(
                &format!("{}, {rows} rows", variant.name()),
                perplexity(|options| options.wgpu_kernels = Some(variant), rows),
            );
        }
    }
    let with_int8_embedding = |options: &mut LoadOptions| {
        options.backend = Backend::Wgpu;
        options.int8_embedding = true;
    };
    check("int8 embedding", perplexity(with_int8_embedding, HEIGHTS[0]));
}
