//! The layout on disk, and sharing it.

use std::fs::{self, File};
use std::thread;

use super::fixture::*;
use super::server::Response;
use crate::report::Report;

#[cfg(unix)]
#[test]
fn layout_is_that_of_huggingface_hub() {
    let hub = Fixture::new();
    let folder = hub.fetch().unwrap();
    assert_eq!(folder, hub.cached("snapshots").join(FIRST));
    // The hash is what `git hash-object` gives for `{}`.
    let target = fs::read_link(folder.join(CONFIG)).unwrap();
    assert_eq!(target.to_str(), Some("../../blobs/9e26dfeeb6e641a33dae4961196235bdb965b21b"));
    assert_eq!(list(hub.cached("blobs")).len(), 2);
    assert_eq!(read(hub.cached("refs/main")), FIRST);
    assert_eq!(list(hub.cached(".no_exist").join(FIRST)), [DOCUMENTS[1]]);
}

#[test]
fn cached_model_costs_one_request_or_none_by_commit_hash() {
    let hub = Fixture::new();
    hub.assert_fetches();
    hub.server.take();
    hub.assert_fetches();
    assert_eq!(hub.server.take().len(), 1);
    hub.fetch_as(&format!("owner/name@{FIRST}"), true).unwrap();
    assert_eq!(hub.server.take().len(), 0);
    assert_eq!(list(hub.cached("refs")), ["main"]);
}

#[cfg(unix)]
#[test]
fn new_commit_reuses_unchanged_blobs_unless_they_are_lost_or_cut_short() {
    for (blob, downloads) in [(Some(CONTENT), 0), (Some("012"), 1), (None, 1)] {
        let hub = Fixture::new();
        hub.assert_fetches();
        hub.server.take();
        let path = hub.cached("blobs").join(etag(WEIGHTS, CONTENT));
        blob.map_or_else(|| fs::remove_file(&path), |text| fs::write(&path, text)).unwrap();
        hub.push(SECOND, &[(CONFIG, "[]"), (WEIGHTS, CONTENT)]);
        hub.assert_fetches();
        assert_eq!(hub.ranges().len(), downloads);
        assert_eq!(read(hub.cached("refs/main")), SECOND);
    }
}

#[cfg(unix)]
#[test]
fn dangling_link_is_not_served_offline_and_is_repaired_online() {
    let mut hub = Fixture::new();
    hub.assert_fetches();
    fs::remove_file(hub.cached("blobs").join(etag(CONFIG, "{}"))).unwrap();
    hub.set("HF_HUB_OFFLINE", 1);
    hub.assert_fails(&["no whole copy"]);
    hub.set("HF_HUB_OFFLINE", 0);
    assert_eq!(read(hub.fetch().unwrap().join(CONFIG)), "{}");
}

#[test]
fn ref_stays_on_the_old_commit_until_the_new_one_has_its_weights() {
    let hub = Fixture::new();
    hub.assert_fetches();
    hub.push(SECOND, &[(CONFIG, "[]"), (WEIGHTS, "newer")]);
    hub.intercept_weights(|_| Response::new(500, ""));
    hub.assert_fails(&["500"]);
    assert!(hub.fetch_as("owner/name", false).unwrap().ends_with(SECOND));
    assert_eq!(read(hub.cached("refs/main")), FIRST);
}

#[test]
fn without_links_new_blobs_are_moved_and_old_ones_copied() {
    let mut hub = Fixture::new();
    hub.set("HF_HUB_DISABLE_SYMLINKS", 1);
    hub.plant(&format!("blobs/{}", etag(CONFIG, "{}")), "{}");
    hub.assert_fetches();
    let folder = hub.cached("snapshots").join(FIRST);
    assert!(!folder.join(WEIGHTS).is_symlink() && !folder.join(CONFIG).is_symlink());
    assert_eq!(read(folder.join(CONFIG)), "{}");
    assert_eq!(list(hub.cached("blobs")), [etag(CONFIG, "{}")]);
}

#[test]
fn concurrent_fetches_download_each_file_once() {
    for disable_links in [0, 1] {
        let mut hub = Fixture::new();
        hub.set("HF_HUB_DISABLE_SYMLINKS", disable_links);
        thread::scope(|scope| {
            for _ in 0..6 {
                scope.spawn(|| hub.assert_fetches());
            }
        });
        assert_eq!(hub.ranges(), ["all"]);
    }
}

#[test]
fn lock_held_by_another_program_is_waited_for_and_its_blob_used() {
    let hub = Fixture::new();
    let hash = etag(WEIGHTS, CONTENT);
    let locks = hub.home.path().join("hub/.locks/models--owner--name");
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(format!("{hash}.lock"))).unwrap();
    lock.lock().unwrap();
    let folder = hub.model("owner/name").fetch(&[], true, &mut |report| {
        assert_eq!(report, Report::Notice("waiting for another download of model.safetensors"));
        hub.plant(&format!("blobs/{hash}"), CONTENT);
        lock.unlock().unwrap();
    });
    assert_eq!(read(folder.unwrap().join(WEIGHTS)), CONTENT);
    assert!(hub.ranges().is_empty());
}

#[test]
fn unwritable_cache_is_an_error_that_names_the_folder() {
    let hub = Fixture::new();
    hub.plant("snapshots", "a file in the way");
    hub.assert_fails(&["snapshots", "HF_HUB_CACHE"]);
}
