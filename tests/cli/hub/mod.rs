//! Downloads and the cache, against a stand-in for the hub.

mod adapter;
mod gguf;
mod stand_in;

use std::fs::{self, File};
use std::path::PathBuf;
use std::thread;

use samebits::checkpoint::{DEFAULT_MODEL, DEFAULT_REVISION};
use serde_json::{Value, json};

use self::stand_in::{COMMIT, Fault, Hub, TOKEN, etag, original};
use crate::{LLAMA, assert_refused, json_lines, run, text};

const OPEN: &str = "--model test/open";
const TEMPLATE: &str = "chat_template.jinja";
const SHARD: &str = "model-00003-of-00004.safetensors";

fn cached(hub: &Hub, file: &str) -> PathBuf {
    hub.cache.path().join(format!("hub/models--test--open/snapshots/{COMMIT}/{file}"))
}

/// Runs the hub's model, which must give the result of the folder that the hub serves.
#[track_caller]
fn assert_runs(hub: &Hub) -> Value {
    let receipt = json_lines(&run(&mut hub.generate(OPEN), 0).stdout).remove(0);
    let local = json_lines(&run(&mut hub.generate(&format!("--model {LLAMA}3")), 0).stdout).remove(0);
    assert_eq!((&receipt["digest"], receipt["model"]["revision"].as_str()), (&local["digest"], Some(COMMIT)));
    receipt
}

#[test]
fn a_download_goes_on_where_it_broke_or_stalled_and_a_cached_model_makes_no_request() {
    for fault in [Fault::Break, Fault::Stall] {
        let hub = Hub::start();
        hub.set_fault(Some((SHARD, fault)));
        assert_refused(hub.generate(OPEN).env("HF_HUB_DOWNLOAD_TIMEOUT", "3"), SHARD);
        let is_pinned = |request: &String| request.contains(COMMIT) || request.contains("/storage/");
        assert!(hub.take_requests().iter().skip(1).all(is_pinned));

        hub.set_fault(None);
        assert_runs(&hub);
        let requests = hub.take_requests();
        assert!(requests.iter().all(|request| request.contains("model-00003") || request.contains("model-00004")));
        assert!(requests.contains(&format!("GET /storage/{SHARD} from {}", original(SHARD).unwrap().len() / 2)));

        run(&mut hub.generate(OPEN), 0);
        run(&mut hub.generate(&format!("{OPEN} --revision {COMMIT}")), 0);
        assert_eq!(hub.take_requests(), [""; 0]);
    }
}

#[test]
fn only_a_file_with_the_hubs_hash_is_cached() {
    for (file, fault, cause) in [
        (TEMPLATE, Fault::Page(503), "503"),
        (TEMPLATE, Fault::Page(403), "403"),
        (TEMPLATE, Fault::Page(404), "404"),
        (TEMPLATE, Fault::Page(200), "hash"),
        (TEMPLATE, Fault::WrongByte, "hash"),
        (SHARD, Fault::WrongByte, "hash"),
    ] {
        let hub = Hub::start();
        hub.set_fault(Some((file, fault)));
        assert_refused(&mut hub.generate(OPEN), cause);
        assert!(!cached(&hub, file).exists(), "{fault:?}");
        hub.set_fault(None);
        assert_runs(&hub);
    }
}

#[test]
fn a_hub_that_lacks_the_model_says_nothing_of_its_files() {
    let hub = Hub::start();
    assert_runs(&hub);
    fs::remove_file(cached(&hub, TEMPLATE)).unwrap();
    hub.refuse_all(Some(404));
    run(&mut hub.generate(OPEN), 2);
    hub.refuse_all(None);
    assert_runs(&hub);
}

#[test]
fn a_spoilt_cache_is_noticed_and_mended() {
    let hub = Hub::start();
    assert_runs(&hub);
    for file in [TEMPLATE, SHARD, "config.json"] {
        fs::write(cached(&hub, file), "<html>Sorry</html>").unwrap();
        assert_refused(hub.generate(OPEN).env("HF_HUB_OFFLINE", "1"), "doesn't have the hub's hash");
        assert_runs(&hub);
        assert_eq!(fs::read(cached(&hub, file)).unwrap(), original(file).unwrap());
    }
}

#[test]
fn a_process_waits_for_anothers_download_and_takes_its_file() {
    let hub = Hub::start();
    let (locks, blobs) = (".locks/models--test--open", "models--test--open/blobs");
    let [locks, blobs] = [locks, blobs].map(|folder| hub.cache.path().join("hub").join(folder));
    fs::create_dir_all(&locks).unwrap();
    let lock = File::create(locks.join(format!("{}.lock", etag(SHARD)))).unwrap();
    lock.lock().unwrap();
    thread::scope(|scope| {
        let waiter = scope.spawn(|| assert_runs(&hub));
        while !hub.take_requests().iter().any(|request| request.ends_with(SHARD)) {
            assert!(!waiter.is_finished());
            thread::yield_now();
        }
        hub.set_fault(Some((SHARD, Fault::Page(403))));
        fs::write(blobs.join(etag(SHARD)), original(SHARD).unwrap()).unwrap();
        drop(lock);
    });
}

#[test]
fn offline_a_file_that_is_not_known_to_be_absent_is_an_error() {
    let hub = Hub::start();
    for file in [TEMPLATE, "generation_config.json", "tokenizer_config.json"] {
        assert_runs(&hub);
        run(hub.generate(OPEN).env("HF_HUB_OFFLINE", "1"), 0);
        fs::remove_file(cached(&hub, file)).unwrap();
        assert_refused(hub.generate(OPEN).env("HF_HUB_OFFLINE", "1"), file);
    }
}

#[test]
fn offline_a_cache_that_was_never_asked_for_rare_files_still_runs() {
    let hub = Hub::start();
    assert_runs(&hub);
    fs::remove_dir_all(hub.cache.path().join("hub/models--test--open/.no_exist")).unwrap();
    hub.refuse_all(Some(401));
    assert_refused(&mut hub.generate(OPEN), "HF_HUB_OFFLINE=1 runs what is cached");
    run(hub.generate(OPEN).env("HF_HUB_OFFLINE", "1"), 0);
}

#[test]
fn verify_asks_the_hub_for_no_folder_and_for_no_weights_of_another_config() {
    let mut receipt = assert_runs(&Hub::start());
    let hub = Hub::start();
    receipt["model"]["config"] = json!("00");
    assert!(text(&run(hub.command("verify -").write_stdin(receipt.to_string()), 2).stdout).contains("model.config"));
    assert!(hub.take_requests().iter().all(|request| !request.contains("safetensors")));

    (receipt["model"]["name"], receipt["model"]["revision"]) = (json!("clients/acme"), Value::Null);
    assert!(text(&run(hub.command("verify -").write_stdin(receipt.to_string()), 2).stderr).contains("--model"));
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[cfg(unix)]
#[test]
fn the_caches_path_is_expanded_as_in_python() {
    for path in ["~/hf", "$HOME/hf"] {
        let hub = Hub::start();
        let home = hub.cache.path();
        run(hub.generate(OPEN).current_dir(home).env("HOME", home).env("HF_HOME", path), 0);
        assert_eq!(fs::read_dir(home).unwrap().map(|entry| entry.unwrap().file_name()).collect::<Vec<_>>(), ["hf"]);
    }
}

#[test]
fn the_default_model_is_pinned() {
    let hub = Hub::start();
    assert_refused(&mut hub.generate("--seed 1"), DEFAULT_REVISION);
    assert_eq!(hub.take_requests()[0], format!("HEAD /{DEFAULT_MODEL}/resolve/{DEFAULT_REVISION}/config.json"));
}

#[test]
fn offline_nothing_is_requested() {
    let hub = Hub::start();
    assert_refused(hub.generate("--model test/open").env("HF_HUB_OFFLINE", "1"), "HF_HUB_OFFLINE");
    assert_eq!(hub.take_requests(), [""; 0]);
}

#[test]
fn a_revision_is_asked_for_by_name() {
    let hub = Hub::start();
    assert_refused(&mut hub.generate("--model test/open --revision v2"), "revision v2");
    assert_refused(&mut hub.generate("--model test/open --revision ../../x"), "not a branch");
    run(&mut hub.generate("--model test/open --revision v1"), 0);
    assert!(hub.take_requests().contains(&"HEAD /test/open/resolve/v1/config.json".into()));
}

#[test]
fn a_gated_model_says_how_to_get_access() {
    let hub = Hub::start();
    assert_refused(&mut hub.generate("--model test/gated"), "request access on its page and set HF_TOKEN");
    run(hub.generate("--model test/gated").env("HF_TOKEN", TOKEN), 0);
}
