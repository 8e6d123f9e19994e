//! Redirects, retries, refusals, proxies and certificates.

use std::fs;
use std::io::read_to_string;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;

use super::fixture::*;
use super::server::{Response, Server};
use crate::hub::DatasetFile;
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

/// It cuts each reply after 20 bytes, and refuses the first request for the rest.
fn cdn_whose_link_expires() -> Server {
    let has_expired = AtomicBool::new(false);
    Server::start(None, move |request| {
        let expires_now = request.header("range") == Some("bytes=20-") && !has_expired.swap(true, Ordering::Relaxed);
        if expires_now { Response::new(403, "") } else { content(request, CONTENT).cut(20) }
    })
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
fn expired_link_is_resolved_again_and_keeps_its_place() {
    let hub = Fixture::new();
    let cdn = cdn_whose_link_expires();
    redirect_weights(&hub, &cdn);
    hub.assert_fetches();
    assert_eq!(hub.ranges(), ["all", "bytes=20-", "bytes=20-"]);
}

#[test]
fn expired_link_of_a_data_set_is_resolved_again() {
    let hub = Fixture::new();
    let location = format!("http://{}/blob", cdn_whose_link_expires().address);
    hub.intercept(move |_, _| Response::new(302, "").with("location", &location));
    let file = DatasetFile::with_settings(hub.model("owner/name").settings, "owner/texts", "train.json").unwrap();
    assert_eq!(read_to_string(file).unwrap(), CONTENT);
    assert_eq!(hub.server.take().len(), 3);
}

#[test]
fn gated_model_behind_a_mirror_is_not_retried() {
    let hub = Fixture::new();
    let upstream = Server::start(None, |_| Response::new(403, "").with("x-error-code", "GatedRepo"));
    redirect_weights(&hub, &upstream);
    hub.assert_fails(&["403"]);
    assert_eq!(upstream.take().len(), 1);
}

#[test]
fn outage_is_waited_out_with_one_notice_and_the_download_resumes() {
    let hub = Fixture::new();
    let mut hang_ups = 0..20;
    hub.intercept_weights(move |response| match response.status {
        200 => response.cut(10),
        _ if hang_ups.next().is_some() => Response::default(),
        _ => response,
    });
    hub.assert_fetches();
    assert_eq!(hub.ranges()[1..], ["bytes=10-"; 21]);
    assert!(hub.notices().ends_with("trying again for up to 20s"), "{}", hub.notices());
    assert_eq!(hub.notices().lines().count(), 1);
}

#[test]
fn outage_is_given_up_on_when_the_patience_is_spent() {
    let mut hub = Fixture::new();
    hub.patience = Duration::from_millis(100);
    hub.intercept_weights(|_| Response::default());
    hub.assert_fails(&[WEIGHTS, "check the network", "resume"]);
}

#[test]
fn host_that_never_answered_gets_only_five_retries() {
    let hub = Fixture::new();
    let cdn = Server::start(None, |_| Response::default());
    redirect_weights(&hub, &cdn);
    hub.assert_fails(&[&cdn.address.to_string()]);
    assert_eq!(cdn.take().len(), 1 + 5);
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
    let doubling = ["1ms", "2ms", "4ms", "8ms", "16ms"];
    for (rate_limit, retry_after, waits, advice) in [
        ("", "soon", &doubling[..], "try again later"),
        ("", "Wed, 21 Oct 2015 07:28:00 GMT", &doubling, "try again later"),
        ("", "70", &["70ms"; 5], "try again in 70 s"),
        ("\"api\";r=0;t=55", "20", &["56ms"; 5], "try again in 56 s"),
        ("\"api\"; r=7; t=55", "20", &["20ms"; 5], "try again in 20 s"),
        ("", "86400", &[], "try again in 86400 s"),
        ("", "Fri, 01 Jan 2100 00:00:00 GMT", &[], "as it asks"),
    ] {
        let hub = Fixture::new();
        hub.intercept(move |_, _| {
            Response::new(429, "").with("ratelimit", rate_limit).with("retry-after", retry_after)
        });
        hub.assert_fails(&["429", advice]);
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

#[test]
fn login_in_the_endpoint_is_sent_as_it_was_typed() {
    let mut hub = Fixture::new();
    hub.set("HF_TOKEN", "");
    hub.set("HF_ENDPOINT", format!("http://me:a=b;c@{}", hub.server.address));
    hub.assert_fetches();
    // It is what curl sends for that address.
    assert!(hub.server.take().iter().all(|request| request.header("authorization") == Some("Basic bWU6YT1iO2M=")));
}
