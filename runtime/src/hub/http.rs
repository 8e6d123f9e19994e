//! Sends requests. Redirects are followed here rather than by ureq, so that each hop gets its own decision on the token
//! and the proxy, and its headers can be read.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use halfbyte_core::{Error, Result};
use rustls::crypto::CryptoProvider;
use ureq::http::Response;
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::failure::Failure;
use super::settings::Settings;
use super::url::Url;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REDIRECTS: usize = 10;

pub(super) enum Request {
    Head,
    Get,
    /// A `GET` of everything from this byte on.
    GetFrom(u64),
    /// A `GET` that must be over, redirects and body included, by this time.
    GetBy(Instant),
}

pub(super) struct Reply {
    /// Who answered, after any redirects.
    pub url: Url,
    pub response: Response<Body>,
}

impl Reply {
    pub(super) fn status(&self) -> u16 {
        self.response.status().as_u16()
    }

    pub(super) fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok()
    }

    /// The hub redirects to signed links, and each attempt gets a new one. Its own refusals carry an error code.
    pub(super) fn may_be_expired_link(&self, hub: &Url) -> bool {
        self.status() == 403 && !self.url.belongs_to(hub) && self.header("x-error-code").is_none()
    }

    pub(super) fn is_redirect(&self) -> bool {
        matches!(self.status(), 301..=303 | 307 | 308)
    }
}

pub(super) struct Client<'a> {
    settings: &'a Settings,
    tls: TlsConfig,
    /// One pool of connections for each proxy, and one for direct connections.
    agents: RefCell<HashMap<Option<Proxy>, Agent>>,
    /// The host and port of each server that has answered.
    reached: RefCell<HashSet<(String, u16)>>,
}

impl<'a> Client<'a> {
    pub(super) fn new(settings: &'a Settings) -> Result<Self> {
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(crypto())
            .root_certs(settings.certificates.as_deref().map_or(Ok(RootCerts::PlatformVerifier), read_roots)?)
            .build();
        Ok(Self { settings, tls, agents: RefCell::default(), reached: RefCell::default() })
    }

    /// Returns the first reply that is not a redirect, or for which `follow`, shown each redirect, says no.
    pub(super) fn send(
        &self,
        mut url: Url,
        request: &Request,
        mut follow: impl FnMut(&Reply) -> bool,
    ) -> Result<Reply, Failure> {
        for _ in 0..=MAX_REDIRECTS {
            let reply = self.hop(url, request)?;
            if !reply.is_redirect() || !follow(&reply) {
                return Ok(reply);
            }
            url = reply.header("location").and_then(|location| reply.url.follow(location)).ok_or_else(|| {
                Failure::fatal(format!("{} redirected to an invalid address; check HF_ENDPOINT", reply.url))
            })?;
        }
        Err(Failure::fatal(format!("{url} redirected more than {MAX_REDIRECTS} times; check HF_ENDPOINT")))
    }

    fn hop(&self, url: Url, request: &Request) -> Result<Reply, Failure> {
        let agent = self.agent(self.settings.proxies.choose(&url)?);
        let mut builder = match request {
            Request::Head => agent.head(url.uri()),
            Request::Get => agent.get(url.uri()),
            Request::GetFrom(start) => agent.get(url.uri()).header("range", format!("bytes={start}-")),
            Request::GetBy(deadline) => {
                let left = deadline.saturating_duration_since(Instant::now());
                agent.get(url.uri()).config().timeout_global(Some(left)).build()
            }
        };
        if let Some(token) = &self.settings.token
            && url.belongs_to(&self.settings.endpoint)
        {
            builder = builder.header("authorization", format!("Bearer {token}"));
        } else if let Some(login) = url.login() {
            builder = builder.header("authorization", format!("Basic {}", BASE64_STANDARD.encode(login)));
        }
        // Sizes and ranges must count the file's own bytes, not compressed ones.
        let response = builder.header("accept-encoding", "identity").call();
        let server = (url.host().to_owned(), url.port());
        let response = response.map_err(|error| {
            let failure = Failure::network(&url, error);
            if self.reached.borrow().contains(&server) { failure.into_outage() } else { failure }
        })?;
        self.reached.borrow_mut().insert(server);
        Ok(Reply { response, url })
    }

    fn agent(&self, proxy: Option<Proxy>) -> Agent {
        let mut agents = self.agents.borrow_mut();
        let agent = agents.entry(proxy).or_insert_with_key(|proxy| {
            Agent::config_builder()
                .proxy(proxy.clone())
                .tls_config(self.tls.clone())
                .user_agent(concat!("halfbyte/", env!("CARGO_PKG_VERSION")))
                .http_status_as_error(false)
                .max_redirects(0)
                .timeout_resolve(Some(CONNECT_TIMEOUT))
                .timeout_connect(Some(CONNECT_TIMEOUT))
                .timeout_per_read(Some(self.settings.stall_timeout))
                .timeout_per_write(Some(self.settings.stall_timeout))
                .build()
                .into()
        });
        agent.clone()
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but the alternative is a large C build")]
pub(super) fn crypto() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The platform verifier reads `SSL_CERT_FILE` on Linux but not on macOS or Windows.
fn read_roots(path: &Path) -> Result<RootCerts> {
    let unusable = |cause: &str| Error::file(path.display(), format!("{cause}; correct or unset SSL_CERT_FILE"));
    let pem = fs::read(path).map_err(|error| unusable(&error.to_string()))?;
    let roots: Vec<_> = ureq::tls::parse_pem(&pem)
        .map_while(Result::ok)
        .filter_map(|item| if let PemItem::Certificate(root) = item { Some(root) } else { None })
        .collect();
    if roots.is_empty() {
        return Err(unusable("has no PEM certificates"));
    }
    Ok(RootCerts::new_with_certs(&roots))
}
