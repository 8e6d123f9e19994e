//! Resuming and verifying.

use std::time::Duration;

use super::fixture::*;
use super::server::Response;
use crate::report::Report;

fn partial() -> String {
    format!("blobs/{}.incomplete", etag(WEIGHTS, CONTENT))
}

#[test]
fn interrupted_download_stays_invisible_and_the_next_run_resumes_it() {
    let hub = Fixture::new();
    hub.intercept_weights(|response| if response.status == 200 { response.cut(10) } else { Response::new(503, "") });
    hub.assert_fails(&[WEIGHTS, "503", "resume"]);
    assert_eq!(list(hub.cached("snapshots").join(FIRST)), [CONFIG]);
    assert!(!hub.cached("refs/main").exists());

    hub.server.take();
    hub.intercept_weights(|response| response);
    let mut progress = Vec::new();
    let folder = hub.model("owner/name").fetch(&DOCUMENTS, true, &mut |report| {
        if let Report::Progress { file, done, total } = report {
            progress.push(format!("{file} {done}/{total}"));
        }
    });
    assert_eq!(read(folder.unwrap().join(WEIGHTS)), CONTENT);
    assert_eq!(hub.ranges(), ["bytes=10-"]);
    assert_eq!(progress.first().unwrap(), "model.safetensors 10/36");
    assert_eq!(progress.last().unwrap(), "model.safetensors 36/36");
}

#[test]
fn link_that_keeps_dropping_gets_through_while_it_advances() {
    let hub = Fixture::new();
    hub.intercept_weights(|response| response.cut(3));
    hub.assert_fetches();
    assert_eq!(hub.ranges().len(), 12);
}

#[test]
fn stalled_download_times_out_and_resumes() {
    let mut hub = Fixture::new();
    hub.timeout = Duration::from_millis(300);
    hub.intercept_weights(|response| if response.status == 200 { response.cut(10).stall() } else { response });
    hub.assert_fetches();
    assert!(hub.notices().contains("stopped answering"), "{}", hub.notices());
}

#[test]
fn server_that_mishandles_range_gets_a_fresh_start() {
    let replies: [fn() -> Response; 3] = [
        || Response::new(200, CONTENT),
        || Response::new(416, ""),
        || Response::new(206, &CONTENT[2..]).with("content-range", "bytes 2-35/36"),
    ];
    for reply in replies {
        let hub = Fixture::new();
        hub.plant(&partial(), &CONTENT[..10]);
        hub.intercept_weights(move |response| if response.status == 206 { reply() } else { response });
        hub.assert_fetches();
        assert_eq!(hub.notices(), "");
    }
}

#[test]
fn server_that_never_gets_further_is_given_up_on() {
    let hub = Fixture::new();
    hub.intercept_weights(|_| Response::new(200, &CONTENT[..10]));
    hub.assert_fails(&[WEIGHTS, "ended early"]);
}

#[test]
fn leftover_bytes_are_kept_only_if_they_verify() {
    let long = CONTENT.repeat(2);
    for (leftover, ranges) in [(CONTENT, &[][..]), ("wrong", &["bytes=5-", "all"]), (&long, &["all"])] {
        let hub = Fixture::new();
        hub.plant(&partial(), leftover);
        hub.assert_fetches();
        assert_eq!(hub.ranges(), ranges);
    }
}

#[test]
fn corrupt_content_never_becomes_visible() {
    for (file, text, sent) in
        [(WEIGHTS, CONTENT, CONTENT.to_uppercase()), (WEIGHTS, CONTENT, CONTENT.repeat(2)), (CONFIG, "{}", "[]".into())]
    {
        let hub = Fixture::new();
        hub.intercept(move |request, response| if request.gets(file) { Response::new(200, &*sent) } else { response });
        hub.assert_fails(&[file, "checksum"]);
        assert!(!hub.cached("snapshots").join(FIRST).join(file).exists());
        assert!(!list(hub.cached("blobs")).iter().any(|name| name.starts_with(&etag(file, text))));
    }
}
