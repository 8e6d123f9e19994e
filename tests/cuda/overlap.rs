//! The driver's trace shows that the next step is queued before the host waits for one.

use halfbyte_test_kit::{Altered, Expected, Halfbyte, halfbyte};
use serde_json::json;

/// One step's place in the trace.
#[derive(Debug, Default)]
struct Traced {
    output_rows: u64,
    /// The steps that had been submitted after it when it was read.
    ahead: usize,
}

/// Each step ends by recording an event, and is read by querying it. The stand-in answers the first query.
fn steps(run: Halfbyte) -> Vec<Traced> {
    let mut steps: Vec<Traced> = Vec::new();
    let mut read = 0;
    for event in run.traced().1 {
        let submitted = steps.len();
        match event["call"].as_str() {
            Some("cuEventRecord") => steps.push(Traced::default()),
            Some("cuEventQuery") => {
                steps[read].ahead = submitted - read - 1;
                read += 1;
            }
            Some("cuStreamQuery") => assert_eq!(read, submitted, "the host waited for the whole stream"),
            _ if event["kernel"] == "sample_token" => steps[read - 1].output_rows = event["blocks"].as_u64().unwrap(),
            _ => {}
        }
    }
    steps
}

#[test]
fn with_default_flags_only_a_step_with_a_draft_is_read_before_the_next_is_submitted() {
    let question = Expected::of("qwen2-awq").chats[0].arguments().unwrap();
    let qwen2_5 = json!({"do_sample": true, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1});
    let repetitive = json!({"repetition_penalty": 0.5});
    let mut drafts = 0;
    for defaults in [json!({}), qwen2_5, repetitive] {
        let folder = Altered::of("qwen2-awq").json("generation_config.json", |settings| *settings = defaults);
        let steps =
            steps(halfbyte("run", &folder.path).args(&question).args(["--ignore-eos", "--max-tokens=40", "--seed=1"]));
        let (last, others) = steps.split_last().unwrap();
        assert_eq!(last.ahead, 0);
        assert!(others.iter().all(|step| step.ahead == usize::from(step.output_rows == 1)), "{steps:?}");
        assert!(others.iter().filter(|step| step.ahead == 1).count() >= 10, "{steps:?}");
        drafts += others.iter().filter(|step| step.output_rows > 1).count();
    }
    assert!(drafts > 0);
}
