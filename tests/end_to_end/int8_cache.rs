//! The int8 KV cache on the reference and the CPU, and its flags.

use halfbyte::Backend;
use halfbyte::internal::{Weights, Workload, compile};
use halfbyte_core::load::{CacheSize, Host, LoadPlan};
use halfbyte_core::reference::Reference;
use halfbyte_test_kit::{
    BASIC_SET, Expected, F32_TOLERANCE, FRANCE, HostBackend, INT8_TOLERANCE, VISION_SET, checkpoint, halfbyte,
    int8_cache, open,
};
use serde_json::json;

const HOSTS: [Backend; 2] = [Backend::Reference, Backend::Cpu];

#[test]
fn logits_stay_near_upstreams_on_every_kernel_family() {
    for (name, backend) in BASIC_SET.into_iter().zip(HostBackend::all().collect::<Vec<_>>().into_iter().cycle()) {
        let eval = halfbyte("eval", checkpoint(name)).args(backend.flags()).args(["--kv-cache=int8"]);
        let error = Expected::of(name).worst_error_of(eval);
        assert!(F32_TOLERANCE < error && error <= INT8_TOLERANCE, "{name} on {backend:?}: {error}");
    }
}

#[test]
fn windows_and_prefix_hits_work_on_one_rank_and_on_two() {
    for backend in HOSTS {
        for ranks in [1, 2] {
            int8_cache::assert_windowed_logits(backend, ranks);
        }
    }
}

#[test]
fn a_batch_with_drafts_gives_upstreams_answers() {
    HOSTS.into_iter().for_each(int8_cache::an_int8_cache_gives_upstreams_answers_in_a_batch_with_drafts);
}

#[test]
fn a_nan_is_not_lost() {
    HOSTS.into_iter().for_each(int8_cache::a_nan_is_not_lost_in_an_int8_cache);
}

#[test]
fn the_same_memory_holds_1_85_times_the_tokens() {
    HOSTS.into_iter().for_each(int8_cache::an_int8_cache_holds_1_85_times_the_tokens);

    let folder = open("qwen2-awq");
    let tokens = |options: halfbyte::LoadOptions| {
        let plan = LoadPlan::new(folder.source(), &folder.checkpoint, Weights::Stored);
        let mut plan = pollster::block_on(plan).unwrap().unwrap();
        plan.set_kv_format(options.kv_format());
        let shared_cache = Some(CacheSize::Percent(80.0));
        let workload = Workload { shared_cache, output_rows: Some(256), ..Workload::default() };
        let host = Host { free_bytes: Some(250_000_000), ..Host::default() };
        let compiled = pollster::block_on(plan.compile(Box::new(Reference::default()), workload, host)).unwrap();
        compiled.summary.limits.kv_tokens() as f64
    };
    let ratio = tokens(int8_cache::options(Backend::Reference, 1)) / tokens(Default::default());
    assert!((1.85..2.0).contains(&ratio), "{ratio}");
}

#[test]
fn a_vision_tower_keeps_f16() {
    for name in VISION_SET {
        let compiled = compile(&open(name), &int8_cache::options(Backend::Cpu, 1), Workload::default()).unwrap();
        let attentions = compiled.summary.kernels.iter().filter_map(|kernel| kernel.split_once(" paged "));
        let formats = attentions.filter_map(|(_, kind)| Some(kind.split_once(" attention")?.0));
        assert_eq!(Vec::from_iter(formats), ["int8", "f16"], "{name}");
    }
}

#[test]
fn either_flag_picks_the_cache_and_every_command_names_it() {
    // Keys and values, of 2 layers of 2 heads of 64. An int8 head also has two f16.
    let f16 = ("f16", 2 * 2 * 2 * 64 * 2);
    let int8 = ("int8", 2 * 2 * 2 * (64 + 2 * 2));
    let cases = [
        (&[][..], f16),
        (&["--quant-policy=0", "--kv-cache=f16"], f16),
        (&["--kv-cache=int8"], int8),
        (&["--quant_policy=8"], int8),
        (&["--quant-policy=8", "--kv-cache=int8"], int8),
    ];
    for (flags, (format, bytes)) in cases {
        let tiny = |command| halfbyte(command, checkpoint("qwen2-awq")).args(flags);
        let bench = tiny("bench").args(["--prompt-tokens=2", "--new-tokens=1", "--runs=1"]);
        let bench = bench.json();
        // x86 keeps f16 as int16, with a scale of 2 bytes for each head's 128.
        let stored = if bench["kernels"].to_string().contains("int16") { bytes + bytes / 64 } else { bytes };
        for (found, bytes) in [(tiny("inspect").json(), bytes), (bench, stored)] {
            assert_eq!(json!([found["kv_cache"], found["kv_bytes_per_token"]]), json!([format, bytes]), "{flags:?}");
        }
        let log = tiny("run").args([FRANCE, "--max-tokens=1", "--session-len=64"]).succeeds().stderr;
        let size = format!("{format} KV cache up to {:.1} kB", f64::from(64 * stored) / 1e3);
        assert!(log.contains(&size) && log.contains(&format!("{format} attention")), "{log}");
    }
}

#[test]
fn other_formats_and_contradictions_are_refused_by_name() {
    let cases = [
        (&["--quant-policy=4"][..], "--quant-policy 4 is not supported"),
        (&["--kv-cache=int4"], "f16, int8"),
        (&["--quant-policy=8", "--kv-cache=f16"], "--quant-policy 8 contradicts --kv-cache"),
        (&["--quant-policy=0", "--kv-cache=int8"], "--quant-policy 0 contradicts --kv-cache"),
    ];
    for (flags, words) in cases {
        halfbyte("run", checkpoint("qwen2-awq")).args([FRANCE]).args(flags).fails(2, &[words]);
    }
}
