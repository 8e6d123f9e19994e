//! Fetches a file that a client named, with the same proxies and certificates as the hub, and never its token.

use std::fmt::Display;
use std::io::Read;
use std::time::Instant;

use halfbyte_core::{Error, Result};

use super::http::{Client, Reply, Request};
use super::settings::Settings;
use super::url::Url;

const MAX_REDIRECTS: usize = 5;
/// How much is read before asking again whether the file is wanted.
const PIECE_BYTES: u64 = 16 << 10;

/// Every address on the way must have one of `hosts`, each `name` or `name:port`, unless that is `None`. At most
/// `max_bytes + 1` bytes are read, and only while `is_wanted`.
pub fn fetch_media(
    address: &str,
    hosts: Option<&[String]>,
    max_bytes: usize,
    deadline: Instant,
    is_wanted: impl Fn() -> bool,
) -> Result<Vec<u8>> {
    let refuse = |problem: String| Error::Request(format!("the image {problem}"));
    let is_allowed = |url: &Url| hosts.is_none_or(|hosts| hosts.iter().any(|host| url.is_on(host)));
    let url = Url::parse(address).ok_or_else(|| refuse("must be a data:, http: or https: URL".into()))?;
    if !is_allowed(&url) {
        return Err(refuse(format!("is on {url}, which is not among the --allowed-media-domains; send a data: URL")));
    }
    let settings = Settings { token: None, ..Settings::from_env()? };
    let mut redirects = 0;
    let may_follow = |reply: &Reply| {
        redirects += 1;
        let to = reply.header("location").and_then(|to| reply.url.follow(to));
        redirects <= MAX_REDIRECTS && to.is_some_and(|to| is_allowed(&to))
    };
    let failed = |cause: &dyn Display| match Instant::now() < deadline {
        true => refuse(format!("cannot be fetched: {cause}")),
        false => refuse("took too long to fetch; send a data: URL".into()),
    };
    let reply = Client::new(&settings)?.send(url, &Request::GetBy(deadline), may_follow);
    let reply = reply.map_err(|failure| failed(&failure))?;
    match reply.status() {
        200 => {}
        _ if redirects > MAX_REDIRECTS => return Err(refuse(format!("redirects more than {MAX_REDIRECTS} times"))),
        _ if reply.is_redirect() => return Err(refuse("redirects to a host outside --allowed-media-domains".into())),
        _ => return Err(refuse(format!("cannot be fetched: {} answered {}", reply.url, reply.response.status()))),
    }
    let mut body = reply.response.into_body().into_reader().take(max_bytes as u64 + 1);
    let mut bytes = Vec::new();
    while is_wanted() {
        if (&mut body).take(PIECE_BYTES).read_to_end(&mut bytes).map_err(|cause| failed(&cause))? == 0 {
            return Ok(bytes);
        }
    }
    Err(refuse("is no longer wanted".into()))
}
