//! One file of a data set on the hub. Only the parts that are read are fetched, and nothing is cached.

use std::io::{self, Read, Seek, SeekFrom};

use halfbyte_core::{Error, Result};
use ureq::BodyReader;

use super::failure::Failure;
use super::http::{Client, Reply, Request};
use super::retry::{Backoff, requested_wait};
use super::settings::Settings;
use super::url::Url;

/// A remote file. Reading on keeps one connection open, and a seek starts another.
pub struct DatasetFile {
    settings: Settings,
    url: Url,
    position: u64,
    /// The open response, which goes on from `position`.
    body: Option<BodyReader<'static>>,
}

impl DatasetFile {
    /// The file at `path` on the main branch of `repository`. Makes no request.
    pub fn new(repository: &str, path: &str) -> Result<Self> {
        Self::with_settings(Settings::from_env()?, repository, path)
    }

    pub(super) fn with_settings(settings: Settings, repository: &str, path: &str) -> Result<Self> {
        if settings.offline {
            return Err(Error::Download("HF_HUB_OFFLINE is set, and data sets are not cached".into()));
        }
        let segments = ["datasets"].into_iter().chain(repository.split('/')).chain(["resolve", "main"]);
        let url = settings.endpoint.extend(segments.chain(path.split('/')));
        let url = url.ok_or_else(|| Error::Download("HF_ENDPOINT is too long".into()))?;
        Ok(Self { settings, url, position: 0, body: None })
    }

    fn send(&self, request: &Request) -> Result<Reply, Failure> {
        let reply = Client::new(&self.settings)?.send(self.url.clone(), request, |_| true)?;
        let cause = format!("{} answered {}", reply.url, reply.response.status());
        match reply.status() {
            200 | 206 | 416 => Ok(reply),
            408 | 429 | 500..=599 => Err(Failure::Transient { cause, wait_seconds: requested_wait(&reply) }),
            _ if reply.may_be_expired_link(&self.settings.endpoint) => Err(Failure::expired_link(&cause)),
            _ => Err(Failure::fatal(format!("{cause}; check HF_ENDPOINT and HF_TOKEN"))),
        }
    }

    fn read_once(&mut self, into: &mut [u8]) -> Result<usize, Failure> {
        let position = self.position;
        let url = self.url.clone();
        let broke = |cause: io::Error| Failure::transient(format!("the connection to {url} broke ({cause})"));
        let mut body = match self.body.take() {
            Some(body) => body,
            None => {
                let reply = self.send(&Request::GetFrom(position))?;
                // A server that ignores the range sends the file from its start.
                let unwanted = match reply.status() {
                    416 => return Ok(0),
                    206 => 0,
                    _ => position,
                };
                let mut body = reply.response.into_body().into_reader();
                io::copy(&mut (&mut body).take(unwanted), &mut io::sink()).map_err(broke)?;
                body
            }
        };
        let count = body.read(into).map_err(broke)?;
        self.position += count as u64;
        self.body = Some(body);
        Ok(count)
    }

    /// Waits for a busy hub, but not for one that was never reached. A reader can give no notice, so an outage gets only
    /// the usual few retries.
    fn with_retries<T>(&mut self, mut attempt: impl FnMut(&mut Self) -> Result<T, Failure>) -> io::Result<T> {
        let mut backoff = Backoff::new(&self.settings);
        let give_up = |failure: Failure| io::Error::other(failure.with_advice());
        loop {
            let failure = match attempt(self) {
                Err(failure @ Failure::Transient { .. }) => failure,
                Err(Failure::Outage(cause)) => Failure::transient(cause),
                Err(failure @ Failure::Unreachable(_)) if self.position > 0 => failure,
                outcome => return outcome.map_err(give_up),
            };
            backoff.wait(failure, &mut |_| {}).map_err(give_up)?;
        }
    }
}

impl Read for DatasetFile {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.with_retries(|file| file.read_once(into))
    }
}

impl Seek for DatasetFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => {
                let reply = self.with_retries(|file| file.send(&Request::Head))?;
                reply.header("content-length").and_then(|size| size.parse::<u64>().ok()?.checked_add_signed(offset))
            }
        };
        let position = position.ok_or_else(|| io::Error::other(format!("{} gave no usable size", self.url)))?;
        if position != self.position {
            self.body = None;
        }
        self.position = position;
        Ok(position)
    }
}
