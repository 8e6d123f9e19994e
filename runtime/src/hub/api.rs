//! The hub's protocol: what to ask about a repository, and what the answers mean.

use std::collections::HashSet;
use std::io::Read;
use std::time::Instant;

use halfbyte_core::{Error, Result};
use serde::Deserialize;

use super::failure::Failure;
use super::http::{Client, Reply, Request};
use super::id::ModelId;
use super::names::{Commit, Etag, FileName};
use super::retry::{Backoff, requested_wait};
use super::settings::Settings;
use super::url::Url;
use crate::report::Reporter;

const MAX_LISTING_BYTES: u64 = 64 << 20;

/// The commit that a revision stands for, and its files.
pub(super) struct Listing {
    pub commit: Commit,
    /// The names are unchecked, so they are compared but never made into paths.
    pub files: HashSet<String>,
}

impl Listing {
    pub(super) fn has(&self, file: &FileName) -> bool {
        self.files.contains(file.as_str())
    }
}

/// What a file's content has to match.
pub(super) struct Blob {
    pub etag: Etag,
    pub size: u64,
}

/// What the hub says of a file. It says so on its redirect, and a CDN's own etag is not a hash of the content.
#[derive(Default)]
struct FileHeaders {
    etag: Option<String>,
    size: Option<String>,
    commit: Option<String>,
}

impl FileHeaders {
    /// The first reply to have a header wins.
    fn fill_from(&mut self, reply: &Reply) {
        let header = |name| reply.header(name).map(str::to_owned);
        self.etag = self.etag.take().or_else(|| header("x-linked-etag"));
        self.size = self.size.take().or_else(|| header("x-linked-size"));
        self.commit = self.commit.take().or_else(|| header("x-repo-commit"));
    }

    fn describe_content(&self) -> bool {
        self.etag.is_some() && self.size.is_some()
    }
}

pub(super) struct Api<'a> {
    settings: &'a Settings,
    id: &'a ModelId,
    client: Client<'a>,
}

impl<'a> Api<'a> {
    pub(super) fn new(settings: &'a Settings, id: &'a ModelId) -> Result<Self> {
        Ok(Self { settings, id, client: Client::new(settings)? })
    }

    pub(super) fn backoff(&self) -> Backoff {
        Backoff::new(self.settings)
    }

    /// Waits for a busy hub, but not for one that was never reached: that is nearly always a missing network.
    pub(super) fn listing(&self, report: Reporter) -> Result<Listing, Failure> {
        let mut backoff = self.backoff();
        loop {
            match self.list(&Request::Get) {
                Err(failure @ (Failure::Transient { .. } | Failure::Outage(_))) => backoff.wait(failure, report)?,
                outcome => return outcome,
            }
        }
    }

    /// One short attempt, for a caller that has something to fall back on.
    pub(super) fn probe_listing(&self) -> Result<Listing, Failure> {
        self.list(&Request::GetBy(Instant::now() + self.settings.probe_timeout))
    }

    fn list(&self, request: &Request) -> Result<Listing, Failure> {
        #[derive(Deserialize)]
        struct Info {
            sha: String,
            siblings: Vec<Sibling>,
        }
        #[derive(Deserialize)]
        struct Sibling {
            rfilename: String,
        }

        let path = ["api", "models"].into_iter().chain(self.id.repo().split('/'));
        let url = self.url(path.chain(["revision", self.id.revision()]))?;
        let Reply { url, response } = self.accept(self.client.send(url, request, |_| true)?, None)?;
        let mut json = Vec::new();
        let mut body = response.into_body().into_reader().take(MAX_LISTING_BYTES);
        body.read_to_end(&mut json).map_err(|error| Failure::network(&url, error.into()))?;
        // A captive portal answers everything with its own page, which is as good as having no network.
        let info: Info = serde_json::from_slice(&json)
            .map_err(|_| Failure::Unreachable(format!("{url} answered with something other than a list of files")))?;
        let commit = Commit::parse(&info.sha)
            .filter(|commit| self.id.commit().is_none_or(|asked| asked == *commit))
            .ok_or_else(|| self.malformed(None, "a wrong commit hash"))?;
        Ok(Listing { commit, files: info.siblings.into_iter().map(|sibling| sibling.rfilename).collect() })
    }

    pub(super) fn describe(&self, commit: &Commit, file: &FileName) -> Result<Blob, Failure> {
        let mut headers = FileHeaders::default();
        let reply = self.client.send(self.file_url(commit, file)?, &Request::Head, |redirect| {
            headers.fill_from(redirect);
            !headers.describe_content()
        })?;
        let reply = if reply.is_redirect() { reply } else { self.accept(reply, Some(file))? };
        headers.fill_from(&reply);
        if headers.commit.is_some_and(|served| Commit::parse(&served).as_ref() != Some(commit)) {
            return Err(self.malformed(Some(file), "the file of another commit"));
        }
        let etag = headers.etag.as_deref().or(reply.header("etag")).and_then(Etag::parse);
        let size = headers.size.as_deref().or(reply.header("content-length")).and_then(|size| size.parse().ok());
        Ok(Blob {
            etag: etag.ok_or_else(|| self.malformed(Some(file), "no etag that is a hash of the content"))?,
            size: size.ok_or_else(|| self.malformed(Some(file), "no size"))?,
        })
    }

    /// Asks for the content from `offset` on, and returns the reply with the offset at which it really starts.
    ///
    /// Every attempt starts at the hub, because the signed addresses that it redirects to expire.
    pub(super) fn open(&self, commit: &Commit, file: &FileName, offset: u64) -> Result<(Reply, u64), Failure> {
        let send = |request| self.client.send(self.file_url(commit, file)?, &request, |_| true);
        if offset > 0 {
            let reply = send(Request::GetFrom(offset))?;
            let range = reply.header("content-range").unwrap_or_default();
            match reply.status() {
                206 if range.starts_with(&format!("bytes {offset}-")) => return Ok((reply, offset)),
                206 | 416 => {}
                _ => return Ok((self.accept(reply, Some(file))?, 0)),
            }
        }
        Ok((self.accept(send(Request::Get)?, Some(file))?, 0))
    }

    /// The error for a file that will not be attempted again.
    pub(super) fn give_up(&self, file: &FileName, failure: Failure) -> Error {
        match failure {
            Failure::Fatal(error) => error,
            other => Error::Download(format!("{}: {}", self.subject(Some(file)), other.with_advice())),
        }
    }

    fn file_url(&self, commit: &Commit, file: &FileName) -> Result<Url, Failure> {
        self.url(self.id.repo().split('/').chain(["resolve", commit.as_str()]).chain(file.as_str().split('/')))
    }

    fn url<'s>(&self, segments: impl Iterator<Item = &'s str>) -> Result<Url, Failure> {
        let url = self.settings.endpoint.extend(segments);
        url.ok_or_else(|| Failure::fatal(format!("{}: the address is too long; check the name", self.id)))
    }

    /// Passes a success through. The server's own wording is never repeated, as it could quote the token.
    fn accept(&self, reply: Reply, file: Option<&FileName>) -> Result<Reply, Failure> {
        let status = reply.status();
        let cause = format!("{} answered {}", reply.url, reply.response.status());
        match status {
            200 => Ok(reply),
            408 | 429 | 500..=599 => Err(Failure::Transient { cause, wait_seconds: requested_wait(&reply) }),
            _ if reply.may_be_expired_link(&self.settings.endpoint) => Err(Failure::expired_link(&cause)),
            _ => Err(Failure::fatal(format!("{}: {cause}; {}", self.subject(file), self.advice(&reply, file)))),
        }
    }

    fn advice(&self, reply: &Reply, file: Option<&FileName>) -> String {
        let token = match self.settings.token {
            Some(_) => "check that your token (HF_TOKEN or the saved login) is valid and may read it",
            None => "set HF_TOKEN to a token that may read it",
        };
        if !reply.url.belongs_to(&self.settings.endpoint) {
            return "the hub redirected there, so check that no firewall or proxy blocks that host".to_owned();
        }
        match (reply.status(), reply.header("x-error-code")) {
            (_, Some("GatedRepo")) => format!("the model is gated, so accept its terms on its hub page and {token}"),
            (_, Some("RevisionNotFound")) => {
                "there is no such branch, tag or commit, so check what follows the @".to_owned()
            }
            (404, _) if file.is_some() => "the file is listed but not served, so try another revision".to_owned(),
            // The hub does not tell a stranger whether a repository is private or missing.
            (401 | 403 | 404, _) => format!("check the name for a typo, and if the model is private or gated, {token}"),
            _ => "check HF_ENDPOINT and the proxy settings".to_owned(),
        }
    }

    pub(super) fn malformed(&self, file: Option<&FileName>, what: &str) -> Failure {
        Failure::fatal(format!(
            "{}: {} sent {what}; check HF_ENDPOINT and any proxy",
            self.subject(file),
            self.settings.endpoint
        ))
    }

    fn subject(&self, file: Option<&FileName>) -> String {
        file.map_or_else(|| self.id.to_string(), |file| format!("{file} of {}", self.id))
    }
}
