//! Web addresses: building them, resolving redirects, and telling which belong to the hub.

use std::fmt;

use percent_encoding::percent_decode_str;
use ureq::http::Uri;
use url::{Host, Position};

/// An absolute `http` or `https` address. It displays as its host and port alone, since the rest can hold a password
/// or a signature.
#[derive(Clone)]
pub(super) struct Url {
    parsed: url::Url,
    /// The same address for ureq, whose limit on its length is thereby checked before any request.
    uri: Uri,
}

impl Url {
    pub(super) fn parse(text: &str) -> Option<Self> {
        Self::new(text.parse().ok()?)
    }

    fn new(parsed: url::Url) -> Option<Self> {
        let uri =
            Uri::try_from([&parsed[..Position::BeforeUsername], &parsed[Position::BeforeHost..]].concat()).ok()?;
        matches!(parsed.scheme(), "http" | "https").then_some(Self { parsed, uri })
    }

    /// Appends `segments` to the path, escaping each, a `/` inside one included.
    pub(super) fn extend<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let mut longer = self.parsed.clone();
        longer.set_query(None);
        longer.set_path(self.parsed.path().trim_end_matches('/'));
        longer.path_segments_mut().ok()?.pop_if_empty().extend(segments);
        Self::new(longer)
    }

    /// Where a `Location` header sent from this address points.
    pub(super) fn follow(&self, location: &str) -> Option<Self> {
        Self::new(self.parsed.join(location).ok()?)
    }

    /// Whether `name`, a host with or without a port, is this address's.
    pub(super) fn is_on(&self, name: &str) -> bool {
        let host = name.strip_suffix(&format!(":{}", self.port())).unwrap_or(name);
        Host::parse(host).is_ok_and(|host| host.to_string() == self.host())
    }

    /// The `user:password` before the host, if there is one. It is kept from ureq, which would send it still escaped.
    pub(super) fn login(&self) -> Option<Vec<u8>> {
        let password = self.parsed.password();
        let escaped = format!("{}:{}", self.parsed.username(), password.unwrap_or_default());
        (escaped != ":").then(|| percent_decode_str(&escaped).collect())
    }

    /// Whether a secret meant for `hub` may go here: the same scheme, host and port, or its upgrade to `https`.
    pub(super) fn belongs_to(&self, hub: &Self) -> bool {
        let same_service = self.is_https() == hub.is_https() && self.port() == hub.port();
        let is_upgrade = !hub.is_https() && hub.port() == 80 && self.is_https() && self.port() == 443;
        self.host() == hub.host() && (same_service || is_upgrade)
    }

    pub(super) fn is_https(&self) -> bool {
        self.parsed.scheme() == "https"
    }

    pub(super) fn host(&self) -> &str {
        self.parsed.host_str().unwrap_or_default()
    }

    pub(super) fn port(&self) -> u16 {
        self.parsed.port_or_known_default().unwrap_or_default()
    }

    pub(super) fn uri(&self) -> &Uri {
        &self.uri
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.parsed[Position::BeforeHost..Position::AfterPort])
    }
}
