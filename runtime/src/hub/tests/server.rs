//! A loopback HTTP server that can misbehave in ways a library would prevent: cut a body short, stall, hang up.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    pub path: String,
    headers: HashMap<String, String>,
}

impl Request {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn gets(&self, file: &str) -> bool {
        self.method == "GET" && self.path.ends_with(file)
    }
}

#[derive(Default)]
pub struct Response {
    /// Zero sends nothing at all.
    pub status: u16,
    pub headers: HashMap<&'static str, String>,
    pub body: Vec<u8>,
    /// Keeps the connection open and silent after the body, until the client leaves.
    pub stalls: bool,
}

impl Response {
    pub fn new(status: u16, body: impl Into<Vec<u8>>) -> Self {
        let body = body.into();
        let length = body.len();
        Self { status, body, ..Self::default() }.with("content-length", length)
    }

    pub fn with(mut self, name: &'static str, value: impl ToString) -> Self {
        self.headers.insert(name, value.to_string());
        self
    }

    /// Sends less than `content-length` promises.
    pub fn cut(mut self, length: usize) -> Self {
        self.body.truncate(length);
        self
    }

    pub fn stall(self) -> Self {
        Self { stalls: true, ..self }
    }
}

pub struct Server {
    pub address: SocketAddr,
    log: Arc<Mutex<Vec<Request>>>,
}

impl Server {
    pub fn start(
        tls: Option<Arc<ServerConfig>>,
        respond: impl Fn(&Request) -> Response + Send + Sync + 'static,
    ) -> Self {
        Self::listen(move |stream, log| match &tls {
            Some(tls) => serve(StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), stream), log, &respond),
            None => serve(stream, log, &respond),
        })
    }

    /// A proxy that tunnels every `CONNECT` to `target`.
    pub fn proxy(target: SocketAddr) -> Self {
        Self::listen(move |mut client, log| {
            read_request(&mut client, log)?;
            let mut server = TcpStream::connect(target)?;
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            let mut from_client = client.try_clone()?;
            let mut to_server = server.try_clone()?;
            thread::spawn(move || io::copy(&mut from_client, &mut to_server));
            io::copy(&mut server, &mut client).map(drop)
        })
    }

    /// The requests since the last call.
    pub fn take(&self) -> Vec<Request> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    fn listen(handle: impl Fn(TcpStream, &Mutex<Vec<Request>>) -> io::Result<()> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: listener.local_addr().unwrap(), log: Arc::default() };
        let log = server.log.clone();
        let handle = Arc::new(handle);
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let log = log.clone();
                let handle = handle.clone();
                thread::spawn(move || handle(stream, &log));
            }
        });
        server
    }
}

fn read_request(stream: &mut impl Read, log: &Mutex<Vec<Request>>) -> io::Result<Request> {
    let mut head = String::new();
    let mut byte = [0];
    while !head.ends_with("\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.push(byte[0].into());
    }
    let mut words = head.split(' ').map(str::to_owned);
    let headers = head.lines().filter_map(|line| line.split_once(": "));
    let headers = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let request = Request { method: words.next().unwrap(), path: words.next().unwrap(), headers };
    log.lock().unwrap().push(request.clone());
    Ok(request)
}

fn serve(
    mut stream: impl Read + Write,
    log: &Mutex<Vec<Request>>,
    respond: &impl Fn(&Request) -> Response,
) -> io::Result<()> {
    let request = read_request(&mut stream, log)?;
    let response = respond(&request);
    if response.status != 0 {
        let headers: String = response.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("HTTP/1.1 {} X\r\nconnection: close\r\n{headers}\r\n", response.status);
        let body = if request.method == "HEAD" { &[][..] } else { &response.body };
        stream.write_all(&[head.as_bytes(), body].concat())?;
        stream.flush()?;
    }
    if response.stalls {
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}
