//! Chooses the proxy for an address. ureq's own choice ignores the scheme and reads `NO_PROXY` differently from curl.

use std::net::IpAddr;

use halfbyte_core::{Error, Result};
use ureq::{Proxy, ProxyProtocol};

use super::url::Url;

/// The variables as given. They are parsed on use, so that one which does not apply cannot fail a run.
pub(super) struct Proxies {
    pub https: Option<String>,
    pub http: Option<String>,
    /// `NO_PROXY`: a comma-separated list of `*`, domains, `host:port` pairs, addresses and CIDR ranges.
    pub exempt: String,
}

impl Proxies {
    pub(super) fn choose(&self, url: &Url) -> Result<Option<Proxy>> {
        let (address, variable) =
            if url.is_https() { (&self.https, "HTTPS_PROXY") } else { (&self.http, "HTTP_PROXY") };
        let Some(address) = address else { return Ok(None) };
        if self.exempt.split(',').any(|entry| exempts(entry.trim(), url)) {
            return Ok(None);
        }
        match Proxy::new(address) {
            Ok(proxy) if matches!(proxy.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) => Ok(Some(proxy)),
            _ => Err(Error::Download(format!(
                "the proxy for {url} is not HTTP (SOCKS is not supported); set {variable} like http://host:port"
            ))),
        }
    }
}

fn exempts(entry: &str, url: &Url) -> bool {
    let host = url.host().trim_matches(['[', ']']).to_ascii_lowercase();
    if entry == "*" || in_range(entry, &host) == Some(true) {
        return true;
    }
    let domain = entry.strip_suffix(&format!(":{}", url.port())).unwrap_or(entry);
    let domain = domain.trim_start_matches(['*', '.']).trim_matches(['[', ']']).to_ascii_lowercase();
    !domain.is_empty() && (host == domain || host.ends_with(&format!(".{domain}")))
}

fn in_range(range: &str, host: &str) -> Option<bool> {
    let (network, prefix) = range.split_once('/')?;
    let shared_bits = match (network.parse().ok()?, host.parse().ok()?) {
        (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(shared_bits >= prefix.parse().ok()?)
}
