//! Redirects, retries, refusals, proxies and certificates.

use std::fs;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;

use super::fixture::*;
use super::server::{Response, Server};
use crate::hub::http::crypto;

/// A hub behind TLS, and the certificate that a client has to trust.
fn secure_hub() -> (Fixture, String) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = PrivateKeyDer::Pkcs8(made.signing_key.serialize_der().into());
    let tls = ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions().unwrap();
    let tls = tls.with_no_client_auth();
    let hub = Fixture::with_tls(Some(Arc::new(tls.with_single_cert(vec![made.cert.der().clone()], key).unwrap())));
    let path = hub.home.path().join("roots.pem");
    fs::write(&path, made.cert.pem()).unwrap();
    (hub, path.display().to_string())
}

fn redirect_weights(hub: &Fixture, cdn: &Server) {
    let location = format!("http://{}/blob?signature={TOKEN}", cdn.address);
    hub.intercept(move |request, response| {
        if !request.path.ends_with(WEIGHTS) {
            return response;
        }
        let redirect = Response::new(302, "Found").with("location", &location);
        redirect.with("x-linked-etag", &response.headers["etag"]).with("x-linked-size", CONTENT.len())
    });
}

#[test]
fn redirect_to_another_host_keeps_the_range_and_drops_the_token() {
    let hub = Fixture::new();
    let cdn = Server::start(None, |request| content(request, CONTENT).with("etag", "\"not-a-hash\"").cut(20));
    redirect_weights(&hub, &cdn);
    hub.assert_fetches();
    assert!(hub.server.take().iter().all(|request| request.header("authorization") == Some("Bearer hf_secret")));
    let requests = cdn.take();
    assert_eq!(requests.iter().map(|request| request.header("range")).collect::<Vec<_>>(), [None, Some("bytes=20-")]);
    assert!(requests.iter().all(|request| request.header("authorization").is_none()));
}

#[test]
fn refusal_by_another_host_names_it_without_the_signed_address() {
    let hub = Fixture::new();
    let cdn = Server::start(None, |_| Response::new(403, ""));
    redirect_weights(&hub, &cdn);
    hub.assert_fails(&[&cdn.address.to_string(), "firewall"]);
}

#[test]
fn relative_and_same_host_redirects_keep_the_token() {
    for absolute in [false, true] {
        let hub = Fixture::new();
        let origin = if absolute { format!("http://{}", hub.server.address) } else { String::new() };
        hub.intercept(move |request, response| {
            if !request.path.starts_with("/owner") {
                return response;
            }
            let redirect = Response::new(307, "Moved").with("location", format!("{origin}/moved{}", request.path));
            redirect.with("x-linked-etag", &response.headers["etag"])
        });
        hub.assert_fetches();
        assert!(hub.server.take().iter().all(|request| request.header("authorization").is_some()));
    }
}

#[test]
fn redirect_loop_is_an_error() {
    let hub = Fixture::new();
    hub.intercept(|_, _| Response::new(302, "").with("location", "/again"));
    hub.assert_fails(&["redirected more than"]);
}

#[test]
fn busy_hub_is_retried_at_every_step() {
    for status in [429, 500, 503] {
        let hub = Fixture::new();
        let mut busy = false;
        hub.intercept(move |_, response| {
            busy = !busy;
            if busy { Response::new(status, "") } else { response }
        });
        hub.assert_fetches();
        assert_eq!(hub.server.take().len(), 2 * 5);
    }
}

#[test]
fn waits_double_or_follow_the_server_and_are_bounded() {
    for (name, value, waits) in [
        ("retry-after", "soon", ["1ms", "2ms", "4ms", "8ms", "16ms"]),
        ("retry-after", "86400", ["60ms"; 5]),
        ("ratelimit", "\"api\";r=0;t=55", ["60ms"; 5]),
    ] {
        let hub = Fixture::new();
        hub.intercept(move |_, _| Response::new(429, "").with(name, value));
        hub.assert_fails(&["429", "try again later"]);
        assert_eq!(hub.notices().lines().filter_map(|line| line.rsplit(' ').next()).collect::<Vec<_>>(), waits);
    }
}

#[test]
fn refusals_say_what_to_try_and_are_not_retried() {
    for (status, code, token, words) in [
        (401, "", "", ["typo", "set HF_TOKEN"]),
        (401, "", TOKEN, ["typo", "is valid"]),
        (401, "GatedRepo", "", ["accept its terms", "set HF_TOKEN"]),
        (403, "GatedRepo", TOKEN, ["accept its terms", "HF_TOKEN"]),
        (404, "RepoNotFound", TOKEN, ["owner/name", "typo"]),
        (404, "RevisionNotFound", TOKEN, ["owner/name", "no such branch"]),
    ] {
        let mut hub = Fixture::new();
        hub.set("HF_TOKEN", token);
        hub.intercept(move |_, _| {
            Response::new(status, TOKEN).with("x-error-code", code).with("x-error-message", TOKEN)
        });
        hub.assert_fails(&words);
        assert_eq!(hub.server.take().len(), 1);
    }
}

#[test]
fn certificate_is_refused_until_ssl_cert_file_names_it() {
    let (mut hub, roots) = secure_hub();
    hub.assert_fails(&["certificate", "SSL_CERT_FILE"]);
    assert!(hub.server.take().is_empty());
    hub.set("SSL_CERT_FILE", format!("{roots}.missing"));
    hub.assert_fails(&["roots.pem.missing", "SSL_CERT_FILE"]);
    hub.set("SSL_CERT_FILE", roots);
    hub.assert_fetches();
}

#[test]
fn https_proxy_carries_every_request_unless_no_proxy_exempts_the_host() {
    let (mut hub, roots) = secure_hub();
    let proxy = Server::proxy(hub.server.address);
    hub.set("SSL_CERT_FILE", roots);
    hub.set("HTTPS_PROXY", format!("http://user:pass@{}", proxy.address));
    hub.assert_fetches();
    let tunnels = proxy.take();
    assert_eq!(tunnels.len(), hub.server.take().len());
    assert_eq!(tunnels[0].path, hub.server.address.to_string());
    assert_eq!(tunnels[0].header("proxy-authorization"), Some("Basic dXNlcjpwYXNz"));
    assert_eq!(tunnels[0].header("authorization"), None);

    hub.set("NO_PROXY", "127.0.0.1");
    hub.assert_fetches();
    assert_eq!((proxy.take().len(), hub.server.take().len()), (0, 1));
}

#[test]
fn socks_proxy_is_refused_without_showing_its_password() {
    let mut hub = Fixture::new();
    hub.set("HTTP_PROXY", format!("socks5://user:{TOKEN}@{}", hub.server.address));
    hub.assert_fails(&["SOCKS", "HTTP_PROXY"]);
}
