//! A panic in the middle of a step, with a real model, engine and server.
//!
//! No client can cause one. The test gives the engine an image tile without pixels, which decoding never makes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use halfbyte::internal::{Fetch, Folder, RequestHandle, Workload};
use halfbyte::{Backend, LoadOptions, Model};
use halfbyte_core::TokenId;
use halfbyte_core::engine::Request;
use halfbyte_core::image::Tile;
use halfbyte_core::load::CacheSize;
use halfbyte_server::{Server, Settings};
use serde_json::{Value, json};

const PATIENCE: Duration = Duration::from_secs(120);
/// An answer that fills it takes many minutes.
const CONTEXT: usize = 200_000;
const BUG: &str = "the engine has a bug, and stopped";

fn model() -> Model {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/checkpoints/internvl2-awq");
    let folder = Folder::open(path.as_ref(), Fetch::Everything, &mut |_| {}).unwrap();
    let mut options = LoadOptions::default();
    options.backend = Backend::Cpu;
    options.threads = Some(1.try_into().unwrap());
    options.session_len = Some(CONTEXT.try_into().unwrap());
    let workload = Workload { shared_cache: Some(CacheSize::Tokens(CONTEXT)), ..Workload::default() };
    Model::from_folder(&folder, &options, workload, |_| {}).unwrap()
}

/// A request whose step panics. It sits out every step until it is given a mask.
fn submit_broken_request(model: &Model) -> RequestHandle {
    let tiles = vec![(0, Tile::new(Vec::new(), [56; 2], 1))];
    let request = Request { prompt: vec![TokenId(0)], tiles, guided: true, ..Request::default() };
    model.engine().submit(request, |_| {}).unwrap()
}

/// Sends a request in HTTP/1.0, whose reply ends with the connection.
fn send(address: SocketAddr, route: &str, body: Option<Value>) -> TcpStream {
    let body = body.map(|body| body.to_string()).unwrap_or_default();
    let mut stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(format!("{route} HTTP/1.0\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes()).unwrap();
    stream
}

fn reply(stream: impl Read) -> String {
    std::io::read_to_string(stream).unwrap()
}

#[test]
fn requests_get_an_error_and_the_server_fails_after_two_seconds_of_503() {
    let model = model();
    let broken = submit_broken_request(&model);
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let server = thread::spawn(move || Server::listen(listener, Settings::new("tiny".into()))?.serve(model));
    let get = |path: &str| reply(send(address, &format!("GET {path}"), None));
    let chat = |stream: bool| {
        let endless = json!({ "messages": "Hello", "ignore_eos": true, "stream": stream });
        send(address, "POST /v1/chat/completions", Some(endless))
    };

    // The first waits for the warm-up, during which the probe would be 503.
    for path in ["/version", "/health"] {
        assert!(get(path).starts_with("HTTP/1.0 200"), "{path}");
    }
    let whole = chat(false);
    let streamed = BufReader::new(chat(true));
    let start = Instant::now();
    while !get("/metrics").contains("halfbyte_sequences_running 3") {
        assert!(start.elapsed() < PATIENCE);
    }
    let before_panic = Instant::now();
    broken.guide([TokenId(0)].into_iter().collect());

    let whole = reply(whole);
    assert!(whole.starts_with("HTTP/1.0 500") && whole.contains(BUG), "{whole}");
    for later in [get("/health"), reply(chat(false)), reply(chat(true))] {
        assert!(later.starts_with("HTTP/1.0 503") && later.contains(BUG), "{later}");
    }
    let last_event = streamed.lines().map(Result::unwrap).filter(|line| !line.is_empty()).last().unwrap();
    assert!(last_event.starts_with(r#"data: {"error":"#) && last_event.contains(BUG), "{last_event}");
    // The command line exits 1 with this error.
    assert_eq!(server.join().unwrap().unwrap_err().to_string(), BUG);
    assert!(before_panic.elapsed() >= Duration::from_secs(2));
}
