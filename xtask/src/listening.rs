//! A server that runs for as long as a chore needs it.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

const START_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Listening {
    pub child: Child,
    pub port: u16,
}

impl Listening {
    /// Starts a server that takes `--port`, and waits until its `/health` is good.
    pub fn start(command: &mut Command) -> Result<Self> {
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port();
        let child = command.args(["--port", &port.to_string()]).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let mut server = Self { child, port };
        let start = Instant::now();
        while !server.is_healthy().unwrap_or(false) {
            ensure!(server.child.try_wait()?.is_none() && start.elapsed() < START_TIMEOUT, "{command:?} did not start");
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(server)
    }

    /// The JSON that the server answers `request` with.
    pub fn post(&self, path: &str, request: &Value) -> Result<Value> {
        let body = request.to_string();
        let headers = format!("Content-Type: application/json\r\nContent-Length: {}", body.len());
        let mut stream = TcpStream::connect(("127.0.0.1", self.port))?;
        stream.write_all(format!("POST {path} HTTP/1.0\r\n{headers}\r\n\r\n{body}").as_bytes())?;
        let reply = std::io::read_to_string(stream)?;
        Ok(serde_json::from_str(reply.split_once("\r\n\r\n").context("the reply has no body")?.1)?)
    }

    fn is_healthy(&self) -> std::io::Result<bool> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.port))?;
        let mut status = [0; 12];
        stream.write_all(b"GET /health HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")?;
        stream.read_exact(&mut status).map(|()| status.ends_with(b"200"))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}
