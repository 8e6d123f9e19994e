//! Web addresses: building them, resolving redirects, and telling which belong to the hub.

use std::fmt;

use ureq::http::Uri;

/// An absolute `http` or `https` address. It displays as its host and port alone, since the rest can hold a password
/// or a signature.
#[derive(Clone)]
pub(super) struct Url(Uri);

impl Url {
    pub(super) fn parse(text: &str) -> Option<Self> {
        let uri: Uri = text.parse().ok()?;
        (matches!(uri.scheme_str()?, "http" | "https") && !uri.host()?.is_empty()).then_some(Self(uri))
    }

    /// Appends `segments` to the path, escaping each, a `/` inside one included.
    pub(super) fn extend<'a>(&self, segments: impl IntoIterator<Item = &'a str>) -> Option<Self> {
        let mut path = self.0.path().trim_end_matches('/').to_owned();
        for segment in segments {
            path.push('/');
            for byte in segment.bytes() {
                if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
                    path.push(byte.into());
                } else {
                    path.push_str(&format!("%{byte:02X}"));
                }
            }
        }
        self.with_path(&path)
    }

    /// Where a `Location` header sent from this address points.
    pub(super) fn follow(&self, location: &str) -> Option<Self> {
        let path = self.0.path();
        if location.split(['/', '?']).next()?.contains(':') {
            Self::parse(location)
        } else if location.starts_with("//") {
            Self::parse(&format!("{}:{location}", self.0.scheme()?))
        } else if location.starts_with('/') {
            self.with_path(location)
        } else if location.starts_with('?') {
            self.with_path(&format!("{path}{location}"))
        } else {
            let mut folder = path.rsplit_once('/')?.0;
            let mut rest = location.trim_start_matches("./");
            while let Some(below) = rest.strip_prefix("../") {
                folder = folder.rsplit_once('/').map_or("", |(parent, _)| parent);
                rest = below;
            }
            self.with_path(&format!("{folder}/{rest}"))
        }
    }

    /// Whether a secret meant for `hub` may go here: the same scheme, host and port, or its upgrade to `https`.
    pub(super) fn belongs_to(&self, hub: &Self) -> bool {
        let same_service = self.is_https() == hub.is_https() && self.port() == hub.port();
        let is_upgrade = !hub.is_https() && hub.port() == 80 && self.is_https() && self.port() == 443;
        self.host().eq_ignore_ascii_case(hub.host()) && (same_service || is_upgrade)
    }

    pub(super) fn is_https(&self) -> bool {
        self.0.scheme_str() == Some("https")
    }

    pub(super) fn host(&self) -> &str {
        self.0.host().unwrap_or_default()
    }

    pub(super) fn port(&self) -> u16 {
        self.0.port_u16().unwrap_or(if self.is_https() { 443 } else { 80 })
    }

    pub(super) fn uri(&self) -> &Uri {
        &self.0
    }

    fn with_path(&self, path: &str) -> Option<Self> {
        Self::parse(&format!("{}://{}{path}", self.0.scheme()?, self.0.authority()?))
    }
}

impl fmt::Display for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.port() {
            Some(port) => write!(f, "{}:{port}", self.host()),
            None => f.write_str(self.host()),
        }
    }
}
