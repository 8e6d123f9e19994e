//! A loopback HTTP server that can misbehave in ways a library would prevent: cut a body short, stall, hang up.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

#[derive(Clone, Debug)]
pub struct Seen {
    pub method: String,
    pub path: String,
    headers: HashMap<String, String>,
}

impl Seen {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }

    pub fn gets(&self, file: &str) -> bool {
        self.method == "GET" && self.path.ends_with(file)
    }
}

#[derive(Default)]
pub struct Answer {
    /// Zero sends nothing at all.
    pub status: u16,
    pub headers: HashMap<&'static str, String>,
    pub body: Vec<u8>,
    /// Keeps the connection open and silent after the body, until the client leaves.
    pub stalls: bool,
}

impl Answer {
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
    log: Arc<Mutex<Vec<Seen>>>,
}

impl Server {
    pub fn start(tls: Option<Arc<ServerConfig>>, answer: impl Fn(&Seen) -> Answer + Send + Sync + 'static) -> Self {
        Self::listen(move |stream, log| match &tls {
            Some(tls) => serve(StreamOwned::new(ServerConnection::new(tls.clone()).unwrap(), stream), log, &answer),
            None => serve(stream, log, &answer),
        })
    }

    /// A proxy that tunnels every `CONNECT` to `target`.
    pub fn proxy(target: SocketAddr) -> Self {
        Self::listen(move |mut client, log| {
            read_request(&mut client, log)?;
            let mut server = TcpStream::connect(target)?;
            client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
            let (mut from_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
            thread::spawn(move || io::copy(&mut from_client, &mut to_server));
            io::copy(&mut server, &mut client).map(drop)
        })
    }

    /// The requests since the last call.
    pub fn take(&self) -> Vec<Seen> {
        std::mem::take(&mut self.log.lock().unwrap())
    }

    fn listen(handle: impl Fn(TcpStream, &Mutex<Vec<Seen>>) -> io::Result<()> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self { address: listener.local_addr().unwrap(), log: Arc::default() };
        let (log, handle) = (server.log.clone(), Arc::new(handle));
        thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let (log, handle) = (log.clone(), handle.clone());
                thread::spawn(move || handle(stream, &log));
            }
        });
        server
    }
}

fn read_request(stream: &mut impl Read, log: &Mutex<Vec<Seen>>) -> io::Result<Seen> {
    let (mut head, mut byte) = (String::new(), [0]);
    while !head.ends_with("\r\n\r\n") {
        stream.read_exact(&mut byte)?;
        head.push(byte[0].into());
    }
    let mut words = head.split(' ').map(str::to_owned);
    let headers = head.lines().filter_map(|line| line.split_once(": "));
    let headers = headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())).collect();
    let seen = Seen { method: words.next().unwrap(), path: words.next().unwrap(), headers };
    log.lock().unwrap().push(seen.clone());
    Ok(seen)
}

fn serve(mut stream: impl Read + Write, log: &Mutex<Vec<Seen>>, answer: &impl Fn(&Seen) -> Answer) -> io::Result<()> {
    let seen = read_request(&mut stream, log)?;
    let answer = answer(&seen);
    if answer.status != 0 {
        let headers: String = answer.headers.iter().map(|(name, value)| format!("{name}: {value}\r\n")).collect();
        let head = format!("HTTP/1.1 {} X\r\nconnection: close\r\n{headers}\r\n", answer.status);
        let body = if seen.method == "HEAD" { &[][..] } else { &answer.body };
        stream.write_all(&[head.as_bytes(), body].concat())?;
        stream.flush()?;
    }
    if answer.stalls {
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}
