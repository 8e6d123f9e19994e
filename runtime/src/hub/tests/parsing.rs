//! Ids, names, addresses and variables. Nothing here opens a connection.

use std::fs;
use std::path::Path;

use halfbyte_core::random::Random;

use super::fixture::{FIRST, TOKEN, settings};
use crate::hub::id::{ModelId, repo_of_folder};
use crate::hub::names::{Etag, FileName};
use crate::hub::url::Url;

fn url(text: &str) -> Url {
    Url::parse(text).unwrap()
}

#[test]
fn valid_ids_display_as_written() {
    for text in ["Qwen/Qwen2.5-0.5B-Instruct-AWQ", "a/_", "a/b@main", "a/b@v1.0+x", "a/b@refs/pr/1"] {
        assert_eq!(ModelId::parse(text).unwrap().to_string(), text);
    }
}

#[test]
fn paths_and_names_that_the_hub_forbids_are_not_ids() {
    let repos = ["", "a", "a/", "/a", "./a", "../a", "~/a", "a/b/c", "a/b--c", "a/b..c", "a/-b", "a/b.git", "a/é"];
    let revisions = ["", "..", "../x", "/x", "x/", "x//y", "x/./y", "x\\y", "c:x", "x y", "x\n"];
    let others =
        revisions.map(|revision| format!("a/b@{revision}")).into_iter().chain([format!("a/{}", "b".repeat(97))]);
    for text in repos.map(String::from).into_iter().chain(others) {
        assert_eq!(ModelId::parse(&text), None, "{text:?}");
    }
}

#[test]
fn no_two_ids_share_a_folder() {
    let mut random = Random::new(1);
    let mut text =
        || String::from_iter((0..3 + random.below(6)).map(|_| ['a', 'A', '_', '-', '-', '.', '/'][random.below(7)]));
    let ids = Vec::from_iter((0..20_000).filter_map(|_| ModelId::parse(&text())));
    assert!(ids.len() > 100);
    for id in ids {
        assert_eq!(repo_of_folder(&id.folder()).as_deref(), Some(id.repo()));
    }
}

#[test]
fn file_names_stay_inside_their_folder() {
    for text in ["", "/a", "../a", "a/../b", "a/.. /b", "..\\a", "C:a", "a\0"] {
        assert!(FileName::parse(text).is_none(), "{text:?}");
    }
}

#[test]
fn weak_etag_is_still_a_hash() {
    assert_eq!(Etag::parse(&format!("W/\"{FIRST}\"")).unwrap().as_str(), FIRST);
}

#[test]
fn locations_resolve_against_the_address_that_sent_them() {
    for (location, expected) in [
        ("/x?u=http://y", Some("https://hub.test/x?u=http://y")),
        ("x", Some("https://hub.test/a/b/x")),
        ("../x", Some("https://hub.test/a/x")),
        ("?x", Some("https://hub.test/a/b/c?x")),
        ("//cdn.test/x", Some("https://cdn.test/x")),
        ("http://cdn.test/x", Some("http://cdn.test/x")),
        ("ftp://cdn.test/x", None),
    ] {
        let found = url("https://hub.test/a/b/c?q").follow(location).map(|url| url.uri().to_string());
        assert_eq!(found.as_deref(), expected);
    }
}

#[test]
fn endpoints_in_every_spelling_get_the_same_path() {
    for (endpoint, start) in [
        ("https://hub.test", "https://hub.test"),
        ("HTTPS://Hub.Test:443//", "https://hub.test"),
        ("http://my_mirror:8080/hf/?x#y", "http://my_mirror:8080/hf"),
        ("http://user:pass@[::1]:81/a%20b", "http://[::1]:81/a%20b"),
        ("https://xn--bcher-kva.test", "https://xn--bcher-kva.test"),
    ] {
        // The escapes are those of Python's `urllib.parse.quote`.
        let found = url(endpoint).extend(["refs/pr/1", "a b#c?%é"]).unwrap();
        assert_eq!(found.uri().to_string(), format!("{start}/refs%2Fpr%2F1/a%20b%23c%3F%25%C3%A9"));
    }
    assert!(url("https://hub.test").extend(["a".repeat(70_000).as_str()]).is_none());
}

#[test]
fn a_signed_link_is_followed_unchanged_and_shown_without_its_secrets() {
    let signed = "https://cdn.test:8443/a+b/%2F?name*%3DUTF-8%27%27x&Policy=e~J_-=&Key=a%2Bb|c";
    let found = url("https://hub.test").follow(&signed.replace("//cdn", "//user:pass@cdn")).unwrap();
    assert_eq!(found.uri().to_string(), signed);
    assert_eq!(found.to_string(), "cdn.test:8443");
}

#[test]
fn an_allowed_host_is_known_in_any_spelling_and_no_other_is() {
    for (name, address, expected) in [
        ("IMG.test", "https://img.TEST:8443/x", true),
        ("img.test:443", "https://img.test", true),
        ("img.test:80", "https://img.test", false),
        ("img.test", "https://img.test@other.test", false),
        ("img.test", "https://other.test\\@img.test", false),
        ("[0:0:0:0:0:0:0:1]:81", "http://[0:0:0:0:0:0:0:1]:81", true),
    ] {
        assert_eq!(url(address).is_on(name), expected, "{name} {address}");
    }
}

#[cfg(unix)]
#[test]
fn only_a_leading_tilde_is_the_home_folder_and_a_path_need_not_be_text() {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    let cases: [(&[u8], &[u8]); 5] =
        [(b"~", b"/h\xFF"), (b"~/\xE9", b"/h\xFF/\xE9"), (b"~x/a", b"~x/a"), (b"a/~", b"a/~"), (b"$HOME", b"$HOME")];
    for (given, expected) in cases {
        let variables: [(&str, &[u8]); 2] = [("HF_HUB_CACHE", given), ("HOME", b"/h\xFF")];
        let lookup = |name: &str| Some(OsStr::from_bytes(variables.iter().find(|(key, _)| *key == name)?.1).into());
        assert_eq!(crate::hub::settings::Settings::read(&lookup).unwrap().cache, OsStr::from_bytes(expected));
    }
}

#[test]
fn token_goes_only_to_the_same_origin_or_its_upgrade() {
    for (hub, other, expected) in [
        ("https://hub.test", "https://HUB.test:443/x", true),
        ("http://hub.test", "https://hub.test", true),
        ("https://hub.test", "http://hub.test", false),
        ("https://hub.test", "https://hub.test:8443", false),
        ("https://hub.test", "https://cdn.hub.test", false),
        ("https://hub.test", "https://hub.test@cdn.test", false),
    ] {
        assert_eq!(url(other).belongs_to(&url(hub)), expected, "{other}");
    }
}

#[test]
fn proxy_depends_on_the_scheme_and_no_proxy() {
    for (no_proxy, address, proxied) in [
        ("", "https://hub.test", true),
        ("", "http://hub.test", false),
        ("*", "https://hub.test", false),
        ("x.test, HUB.test", "https://cdn.hub.test", false),
        (".hub.test", "https://hub.test", false),
        ("hub.test", "https://myhub.test", true),
        ("hub.test:443", "https://hub.test", false),
        ("hub.test:8443", "https://hub.test", true),
        ("192.0.2.0/25", "https://192.0.2.127", false),
        ("192.0.2.0/25", "https://192.0.2.128", true),
        ("::1", "https://[::1]", false),
    ] {
        let settings = settings(&[("HF_HUB_CACHE", "c"), ("HTTPS_PROXY", "proxy.test:3128"), ("no_proxy", no_proxy)]);
        assert_eq!(settings.unwrap().proxies.choose(&url(address)).unwrap().is_some(), proxied, "{no_proxy} {address}");
    }
}

#[test]
fn cache_folder_comes_from_the_most_specific_variable() {
    let variables =
        [("HF_HOME", ""), ("HF_HUB_CACHE", "~/a"), ("HF_HOME", "/b"), ("XDG_CACHE_HOME", "/c"), ("HOME", "/d")];
    for (first, expected) in
        ["/d/a", "/d/a", "/b/hub", "/c/huggingface/hub", "/d/.cache/huggingface/hub"].iter().enumerate()
    {
        assert_eq!(settings(&variables[first..]).unwrap().cache, Path::new(expected));
    }
}

#[test]
fn token_variable_wins_over_the_saved_login() {
    let home = tempfile::tempdir().unwrap();
    let token = |value| settings(&[("HF_HOME", home.path().to_str().unwrap()), ("HF_TOKEN", value)]).unwrap().token;
    assert_eq!(token(""), None);
    fs::write(home.path().join("token"), "saved\n").unwrap();
    assert_eq!(token("").as_deref(), Some("saved"));
    assert_eq!(token(" given\n").as_deref(), Some("given"));
}

#[test]
fn bad_variable_is_named_but_not_shown() {
    for name in ["HF_TOKEN", "HF_ENDPOINT", "HF_HUB_DOWNLOAD_TIMEOUT"] {
        let message = settings(&[("HF_HUB_CACHE", "c"), (name, &format!("{TOKEN}\nx"))]).err().unwrap().to_string();
        assert!(message.contains(name) && !message.contains(TOKEN), "{message}");
    }
}
