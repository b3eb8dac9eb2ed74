//! The first worker loads shards while later ones are still being downloaded.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::PathBuf;

use plimsoll_tests::eventually;
use plimsoll_tests::hub::StandInHub;
use plimsoll_tests::models::{RAGGED, copy_of, tiny};
use plimsoll_tests::program::plimsoll;
use plimsoll_tests::reference::{Tolerance, assert_scores_agree, cases};
use plimsoll_tests::server::{Server, Signal, signal};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

/// A tiny model in shards, with one more that makes the download large. The last shard waits for a lock.
struct HeldUp {
    hub: StandInHub,
    home: TempDir,
    _model: TempDir,
    /// The model's own, as the hub has them, each with its blob's name.
    shards: Vec<(PathBuf, String)>,
    lock: File,
}

impl HeldUp {
    fn new() -> Self {
        let (model, home, size) = (copy_of(RAGGED), tempfile::tempdir().unwrap(), 128 << 20);
        let paths = fs::read_dir(model.path()).unwrap().map(|entry| entry.unwrap().path());
        let with_blob = |path: PathBuf| (path.clone(), format!("{:x}", Sha256::digest(fs::read(path).unwrap())));
        let mut shards = Vec::from_iter(paths.filter(|it| it.extension().unwrap() == "safetensors").map(with_blob));
        shards.sort();

        let header = json!({"unused": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).to_string();
        let large = [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &vec![0; size]].concat();
        fs::write(model.path().join("large.safetensors"), large).unwrap();
        let path = model.path().join("model.safetensors.index.json");
        let mut index: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        index["weight_map"]["unused"] = "large.safetensors".into();
        fs::write(path, index.to_string()).unwrap();

        let locks = home.path().join("hub/.locks/models--org--tiny");
        fs::create_dir_all(&locks).unwrap();
        let lock = File::create(locks.join(format!("{}.lock", shards.last().unwrap().1))).unwrap();
        lock.lock().unwrap();
        let hub = StandInHub::serve(Ipv4Addr::LOCALHOST.into(), "org/tiny", model.path());
        Self { hub, home, _model: model, shards, lock }
    }

    fn start(&self) -> Server {
        let mut command = plimsoll("serve org/tiny");
        command.env("HF_ENDPOINT", self.hub.url()).env("HF_HOME", self.home.path());
        Server::start(command.env_remove("HF_HUB_CACHE").env_remove("HF_HUB_OFFLINE"))
    }

    /// Returns when the worker has begun to read the first shard.
    fn serve(&self) -> Server {
        let server = self.start();
        eventually("the worker reads the first shard", || {
            let files = fs::read_dir(format!("/proc/{}/fd", child_of(&server)?)).ok()?.flatten();
            files.flat_map(|it| fs::read_link(it.path())).find(|path| path.ends_with(&self.shards[0].1))
        });
        assert_eq!(server.report()["state"], "Downloading");
        server
    }

    fn assert_goes_on(&self, server: Server) -> Server {
        self.lock.unlock().unwrap();
        let server = server.ready();
        assert_scores_agree(&server, &cases(&tiny(RAGGED).with_extension("json")), Tolerance::CPU);
        let snapshot = self.home.path().join("hub/models--org--tiny/snapshots").join(self.hub.commit());
        assert!(fs::read_dir(snapshot).unwrap().all(|entry| entry.unwrap().path().is_symlink()));
        server
    }
}

/// The report names a worker only once the download is over.
fn child_of(server: &Server) -> Option<u32> {
    let threads = fs::read_dir(format!("/proc/{}/task", server.process.pid())).ok()?.flatten();
    threads.flat_map(|it| fs::read_to_string(it.path().join("children"))).find_map(|it| it.trim().parse().ok())
}

#[test]
fn the_worker_that_began_during_the_download_serves_and_leaves_its_weights_to_the_next() {
    let held_up = HeldUp::new();
    let server = held_up.serve();
    let early = child_of(&server).unwrap();
    let server = held_up.assert_goes_on(server);
    assert_eq!(server.worker(), early);

    server.allow_faults();
    signal(early, Signal::KILL);
    server.await_report("the next serves", |it| it["restarts"] == 1 && it["state"] == "Serving");
    assert!(server.process.log().contains("took up the weights"));
}

#[test]
fn a_header_that_was_spoilt_on_its_way_is_never_served_from() {
    let held_up = HeldUp::new();
    let last = &held_up.shards.last().unwrap().0;
    let sound = fs::read(last).unwrap();
    let format = sound.windows(4).position(|bytes| bytes == b"\"pt\"").unwrap();
    fs::write(last, [&sound[..format], b"\"tf\"", &sound[format + 4..]].concat()).unwrap();
    let server = held_up.serve();
    server.allow_faults();
    fs::write(last, sound).unwrap();
    assert!(held_up.assert_goes_on(server).process.log().contains("not the one that was downloaded ahead"));
}

#[test]
fn a_stop_during_the_download_ends_the_worker_too_and_the_next_run_clears_up() {
    let held_up = HeldUp::new();
    let mut server = held_up.serve();
    let worker = child_of(&server).unwrap();
    signal(server.process.pid(), Signal::TERM);
    server.await_end(worker);
    held_up.assert_goes_on(held_up.start());
}

#[test]
fn a_worker_that_dies_during_the_download_is_replaced_after_it() {
    let held_up = HeldUp::new();
    let server = held_up.serve();
    server.allow_faults();
    signal(child_of(&server).unwrap(), Signal::KILL);
    held_up.assert_goes_on(server);
}
