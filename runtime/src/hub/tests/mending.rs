//! Damage to files that are already in the cache.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde_json::json;

use super::fixture::*;
use super::server::Response;

const SHARD: &str = "a.safetensors";
type Damage = fn(&Path);
const DAMAGES: [(&str, Damage); 4] = [
    ("cut short", |path| fs::write(path, &read(path)[..1]).unwrap()),
    ("emptied", |path| fs::write(path, "").unwrap()),
    ("garbled", |path| fs::write(path, "#".repeat(read(path).len())).unwrap()),
    ("lengthened", |path| fs::write(path, read(path) + "#").unwrap()),
];

fn in_snapshot(hub: &Fixture, file: &str) -> PathBuf {
    hub.cached("snapshots").join(FIRST).join(file)
}

/// Leaves the cache as `huggingface_hub` would have written it.
fn forget_verdicts(hub: &Fixture) {
    fs::remove_dir_all(hub.cached(".halfbyte")).unwrap();
}

/// The names of the files that were downloaded since the log was last taken.
fn downloads(hub: &Fixture) -> Vec<String> {
    let requests =
        hub.server.take().into_iter().filter(|request| request.gets("") && request.path.contains("/resolve/"));
    requests.map(|request| request.path.rsplit('/').next().unwrap().to_owned()).collect()
}

/// Changes the last byte, and puts the file's time back.
fn garble_end(path: &Path) {
    let modified = fs::metadata(path).unwrap().modified().unwrap();
    let mut bytes = fs::read(path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(path, bytes).unwrap();
    File::options().write(true).open(path).unwrap().set_modified(modified).unwrap();
}

#[test]
fn a_damaged_file_alone_is_fetched_again_with_a_notice() {
    let index = json!({"weight_map": {"x": SHARD}}).to_string();
    let files = [(CONFIG, "{}"), (INDEX, &index), (SHARD, CONTENT)];
    let pinned = format!("owner/name@{FIRST}");
    for (disable_links, is_foreign, id) in
        [(0, false, "owner/name"), (1, false, &pinned), (0, true, &pinned), (1, true, "owner/name"), (1, true, &pinned)]
    {
        let mut hub = Fixture::new();
        hub.set("HF_HUB_DISABLE_SYMLINKS", disable_links);
        hub.push(FIRST, &files);
        hub.fetch_as(id, true).unwrap();
        hub.server.take();
        for (kind, damage) in DAMAGES {
            for (file, text) in files {
                let case = format!("{file} {kind}, links off: {disable_links}, foreign: {is_foreign}, {id}");
                if is_foreign {
                    forget_verdicts(&hub);
                }
                damage(&in_snapshot(&hub, file));
                let earlier = hub.notices().len();
                assert_eq!(read(hub.fetch_as(id, true).unwrap().join(file)), text, "{case}");
                assert_eq!(downloads(&hub), [file], "{case}");
                assert!(hub.notices()[earlier..].contains(&format!("{file} is damaged")), "{case}");
                hub.fetch_as(id, true).unwrap();
                assert_eq!(hub.server.take().len(), usize::from(id != pinned), "{case}");
            }
        }
    }
}

#[test]
fn without_the_hub_a_damaged_file_is_an_error_that_names_it() {
    for (_, damage) in DAMAGES {
        for (file, disable_links) in [(CONFIG, 0), (CONFIG, 1), (WEIGHTS, 0), (WEIGHTS, 1)] {
            let mut hub = Fixture::new();
            hub.set("HF_HUB_DISABLE_SYMLINKS", disable_links);
            hub.assert_fetches();
            damage(&in_snapshot(&hub, file));
            hub.intercept(|_, _| Response::default());
            hub.assert_fails(&["damaged", file, "127.0.0.1"]);
            hub.set("HF_HUB_OFFLINE", 1);
            hub.assert_fails(&["damaged", file, "HF_HUB_OFFLINE"]);
        }
    }
}

#[cfg(unix)]
#[test]
fn a_lost_blob_is_named_offline_and_fetched_online() {
    for file in [CONFIG, WEIGHTS] {
        let mut hub = Fixture::new();
        hub.assert_fetches();
        hub.server.take();
        fs::remove_file(in_snapshot(&hub, file).canonicalize().unwrap()).unwrap();
        hub.set("HF_HUB_OFFLINE", 1);
        hub.assert_fails(&["damaged", file]);
        hub.set("HF_HUB_OFFLINE", 0);
        hub.assert_fetches();
        assert_eq!(downloads(&hub), [file]);
        assert!(hub.notices().contains(&format!("{file} is damaged")));
    }
}

#[cfg(unix)]
#[test]
fn a_new_commit_does_not_inherit_a_garbled_blob() {
    let hub = Fixture::new();
    hub.assert_fetches();
    garble_end(&in_snapshot(&hub, WEIGHTS));
    hub.push(SECOND, &[(CONFIG, "[]"), (WEIGHTS, CONTENT)]);
    hub.assert_fetches();
    assert!(hub.notices().contains("damaged"));
}

#[cfg(unix)]
#[test]
fn edited_settings_are_used_with_a_notice_until_they_are_deleted() {
    let mut hub = Fixture::new();
    hub.assert_fetches();
    fs::write(in_snapshot(&hub, CONFIG), r#"{"mine": 1}"#).unwrap();
    for is_offline in [1, 0] {
        hub.set("HF_HUB_OFFLINE", is_offline);
        assert_eq!(read(hub.fetch().unwrap().join(CONFIG)), r#"{"mine": 1}"#);
    }
    assert_eq!(hub.notices().matches("config.json of owner/name has been edited").count(), 2);
    fs::remove_file(in_snapshot(&hub, CONFIG)).unwrap();
    hub.assert_fetches();
    assert_eq!(read(hub.notices().split_once("held as ").unwrap().1), r#"{"mine": 1}"#);
}

/// A change that leaves no trace in a file's size, time or start goes unseen, which shows that the rest is not read.
#[test]
fn weights_are_hashed_again_only_once_they_have_been_written_to() {
    let long = CONTENT.repeat(40_000);
    for (disable_links, is_foreign) in [(0, false), (0, true), (1, false), (1, true)] {
        let mut hub = Fixture::new();
        hub.set("HF_HUB_DISABLE_SYMLINKS", disable_links);
        hub.push(FIRST, &[(CONFIG, "{}"), (WEIGHTS, &long)]);
        let path = hub.fetch().unwrap().join(WEIGHTS);
        hub.server.take();
        if is_foreign {
            forget_verdicts(&hub);
            hub.fetch().unwrap();
        }
        garble_end(&path);
        hub.fetch().unwrap();
        assert!(downloads(&hub).is_empty());

        File::options()
            .write(true)
            .open(&path)
            .unwrap()
            .set_modified(SystemTime::now() + Duration::from_secs(9))
            .unwrap();
        assert!(read(hub.fetch().unwrap().join(WEIGHTS)) == long);
    }
}

#[test]
fn another_programs_copy_is_used_when_the_hub_will_not_give_its_hashes() {
    let mut hub = Fixture::new();
    hub.set("HF_HUB_DISABLE_SYMLINKS", 1);
    hub.assert_fetches();
    forget_verdicts(&hub);
    hub.intercept(|request, response| if request.method == "HEAD" { Response::new(401, "") } else { response });
    hub.assert_fetches();
    assert!(hub.notices().contains("unchecked"));
    hub.intercept(|_, _| Response::new(401, ""));
    hub.fetch_as(&format!("owner/name@{FIRST}"), true).unwrap();
}

#[test]
fn a_cache_that_can_keep_no_verdicts_serves_at_no_more_cost() {
    for disable_links in [0, 1] {
        let mut hub = Fixture::new();
        hub.set("HF_HUB_DISABLE_SYMLINKS", disable_links);
        hub.plant(".halfbyte", "a file in the way");
        hub.assert_fetches();
        hub.server.take();
        hub.assert_fetches();
        assert_eq!((hub.server.take().len(), hub.notices().as_str()), (1, ""));
    }
}
