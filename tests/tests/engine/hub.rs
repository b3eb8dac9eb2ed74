//! Downloads, against a stand-in for the hub.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use plimsoll_tests::hub::{Faults, StandInHub};
use plimsoll_tests::models::{RAGGED, TIED, copy_of, tiny};
use plimsoll_tests::program::{Outcome, plimsoll, run};
use plimsoll_tests::server::{CHAT, Server};
use serde_json::{Value, json};
use tempfile::TempDir;

/// A hub, and a user with an empty cache.
struct Setting {
    hub: StandInHub,
    home: TempDir,
    model: PathBuf,
}

impl Setting {
    fn new(model: &Path) -> Self {
        let hub = StandInHub::serve(Ipv4Addr::LOCALHOST.into(), "org/tiny", model);
        Self { hub, home: tempfile::tempdir().unwrap(), model: model.into() }
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = plimsoll(arguments);
        command.env("HF_ENDPOINT", self.hub.url()).env("HF_HOME", self.home.path());
        command.env_remove("HF_TOKEN").env_remove("HF_HUB_CACHE").env_remove("HF_HUB_OFFLINE");
        command
    }

    fn run(&self, arguments: &str) -> Outcome {
        run(&mut self.command(arguments))
    }

    /// Pulls the model, and checks that the standard cache then has every file of it.
    fn assert_pulls(&self, command: &mut Command) {
        let snapshot = self.home.path().join("hub/models--org--tiny/snapshots").join(self.hub.commit());
        assert_eq!(run(command).success().trim(), snapshot.to_str().unwrap());
        for original in fs::read_dir(&self.model).unwrap().flatten() {
            let copy = snapshot.join(original.file_name());
            assert!(fs::read_link(&copy).unwrap().starts_with("../../blobs"));
            assert!(fs::read(&copy).unwrap() == fs::read(original.path()).unwrap(), "{copy:?} differs");
        }
        assert_eq!(fs::read_to_string(snapshot.join("../../refs/main")).unwrap(), self.hub.commit());
    }

    fn pull(&self) -> Command {
        self.command("pull org/tiny")
    }
}

#[test]
fn a_sharded_model_is_served_from_the_hub_and_then_from_the_cache_alone() {
    let setting = Setting::new(&tiny(RAGGED));
    run(setting.pull().env("HF_HUB_OFFLINE", "1")).assert_refused(2, "HF_HUB_OFFLINE is set");
    assert_eq!(setting.hub.requests(), 0);
    let server = Server::start(&mut setting.command("serve hf://org/tiny")).ready();
    server.complete(&json!({"model": "org/tiny", "prompt": "a"}));

    let requests = setting.hub.requests();
    setting.assert_pulls(setting.pull().env("HF_HUB_OFFLINE", "1"));
    setting.assert_pulls(&mut setting.command(&format!("pull hf://org/tiny@{}", setting.hub.commit())));
    assert_eq!(setting.hub.requests(), requests);
    setting.assert_pulls(&mut setting.pull());
    assert_eq!(setting.hub.requests(), requests + 1, "only the revision is checked");

    let mut with_the_hub_down = setting.pull();
    let Setting { hub, home: _home, .. } = setting;
    drop(hub);
    run(&mut with_the_hub_down).assert_refused(0, "using the cached copy");
}

#[test]
fn planning_inspecting_and_refusing_download_no_weights() {
    let setting = Setting::new(&tiny(TIED));
    setting.run("plan org/tiny").success();
    let size: u64 = fs::read_dir(tiny(TIED)).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    let found = &setting.run("inspect org/tiny").success().parse::<Value>().unwrap()["found"];
    assert_eq!((&found["commit"], &found["diskBytes"]), (&json!(setting.hub.commit()), &json!(size)));
    setting.run("serve org/tiny --host-memory 8Mi").assert_refused(3, "too little");
    assert_eq!(setting.hub.take_download_starts(), [0u64; 0]);
}

#[test]
fn random_weights_need_only_the_config() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(tiny(RAGGED).join("config.json"), folder.path().join("config.json")).unwrap();
    let setting = Setting::new(folder.path());
    let server = Server::start(&mut setting.command("serve org/tiny --random-weights")).ready();
    let echoed = server.complete(&json!({"prompt": [104, 105, 300], "echo": true, "max_tokens": 0}));
    assert_eq!(echoed["text"], "hi t300");

    let chat =
        json!({"messages": [{"role": "user", "content": "é"}], "max_tokens": 30, "ignore_eos": true, "logprobs": true});
    let answer = server.answer(CHAT, &chat);
    assert_eq!(answer["usage"]["prompt_tokens"], "user: é\nassistant:".len());
    let scores = answer["choices"][0]["logprobs"]["content"].as_array().unwrap();
    assert!(scores.len() == 30 && scores.iter().any(|score| score["logprob"] != scores[0]["logprob"]));
}

#[test]
fn a_download_resumes_within_a_run_and_across_runs() {
    let setting = Setting::new(&tiny(TIED));
    setting.hub.inject(Faults { cut_after: Some(40_000), refuse_from: Some(80_000), ..Faults::default() });
    assert_ne!(run(&mut setting.pull()).code, 0);
    assert_eq!(setting.hub.take_download_starts(), [0, 40_000]);
    setting.hub.inject(Faults::default());
    setting.assert_pulls(&mut setting.pull());
    assert_eq!(setting.hub.take_download_starts(), [80_000]);
}

#[test]
fn a_download_that_stalls_is_reported_and_then_resumed() {
    let setting = Setting::new(&tiny(TIED));
    setting.hub.inject(Faults { cut_after: Some(40_000), stall: true, ..Faults::default() });
    let server = Server::start(setting.command("serve org/tiny --stall-after 1").env("HF_HUB_DOWNLOAD_TIMEOUT", "5"));
    server.await_report("it says so", |report| report["failure"]["reason"] == "HubUnavailable");
    setting.hub.inject(Faults::default());
    assert!(server.ready().report()["failure"].is_null());
    assert_eq!(setting.hub.take_download_starts()[..2], [0, 40_000]);
}

#[test]
fn a_mirror_that_ignores_ranges_or_corrupts_bytes_cannot_spoil_the_cache() {
    let setting = Setting::new(&tiny(TIED));
    setting.hub.inject(Faults { corrupt: true, ..Faults::default() });
    run(&mut setting.pull()).assert_refused(1, "SHA-256");
    setting.hub.inject(Faults { cut_after: Some(1000), refuse_from: Some(1000), ..Faults::default() });
    assert_ne!(run(&mut setting.pull()).code, 0);
    setting.hub.inject(Faults { ignore_ranges: true, ..Faults::default() });
    setting.assert_pulls(&mut setting.pull());
}

#[test]
fn a_cache_that_another_client_filled_in_part_is_completed_or_else_used_as_it_is() {
    let setting = Setting::new(&tiny(TIED));
    let snapshot = PathBuf::from(setting.run("pull org/tiny").success().trim());
    fs::remove_file(snapshot.join("chat_template.jinja")).unwrap();
    let mut pinned = setting.command(&format!("pull org/tiny@{}", setting.hub.commit()));
    setting.assert_pulls(pinned.env("HOME", setting.home.path()).env("HF_HOME", "~"));

    // The cache has an older commit, and the newer one's weights cannot be had.
    let older = "0".repeat(40);
    fs::write(snapshot.join("../../refs/main"), &older).unwrap();
    fs::rename(snapshot.join("model.safetensors").canonicalize().unwrap(), snapshot.join("model.safetensors")).unwrap();
    fs::rename(&snapshot, snapshot.with_file_name(&older)).unwrap();
    setting.hub.inject(Faults { refuse_from: Some(0), ..Faults::default() });
    assert!(setting.run("pull org/tiny").success().trim().ends_with(&older));
}

#[test]
fn several_pulls_at_once_download_each_file_once() {
    let setting = Setting::new(&tiny(RAGGED));
    std::thread::scope(|scope| (0..4).for_each(|_| _ = scope.spawn(|| setting.assert_pulls(&mut setting.pull()))));
    assert_eq!(setting.hub.take_download_starts(), [0; 3]);
}

#[test]
fn a_gated_model_needs_its_token_which_goes_to_the_hub_alone() {
    let setting = Setting::new(&tiny(TIED));
    setting.hub.require_token("right");
    run(&mut setting.pull()).assert_refused(2, "is gated: accept its terms, and set HF_TOKEN");
    let failed = &setting.run("inspect org/tiny").stdout.parse::<Value>().unwrap()["failed"];
    assert!(failed["reason"] == "ModelAccessDenied" && failed["message"].as_str().unwrap().contains("is gated"));
    run(setting.pull().env("HF_TOKEN", "wrong")).assert_refused(2, "check that HF_TOKEN has access");
    // As `kubectl create secret --from-file` stores it.
    setting.assert_pulls(setting.pull().env("HF_TOKEN", "right\n"));
}

#[test]
fn what_is_not_there_is_named() {
    let model = copy_of(TIED);
    fs::rename(model.path().join("model.safetensors"), model.path().join("pytorch_model.bin")).unwrap();
    let setting = Setting::new(model.path());
    setting.run("pull org/other").assert_refused(2, "hf://org/other@main was not found");
    setting.run("pull hf://org/tiny@v9").assert_refused(2, "no such revision");
    setting.run("pull org/tiny").assert_refused(2, "has no safetensors weights: its weights are in pickle files");
    setting.run("pull ./org/tiny").assert_refused(2, "cannot open the model's folder");
    setting.run("pull hf://tiny").assert_refused(2, "write hf://org/name");

    let only_gguf = tempfile::tempdir().unwrap();
    fs::write(only_gguf.path().join("tiny.Q4_K_M.gguf"), "GGUF").unwrap();
    for command in ["pull", "plan", "inspect"] {
        let refused = Setting::new(only_gguf.path()).run(&format!("{command} org/tiny"));
        refused.assert_refused(2, "has no config.json: its weights are in GGUF files");
    }
}

#[test]
fn the_template_for_tools_is_pulled_into_its_own_folder() {
    let (model, name) = (copy_of(TIED), "additional_chat_templates/tool_use.jinja");
    fs::create_dir(model.path().join("additional_chat_templates")).unwrap();
    fs::write(model.path().join(name), "{{ tools }}").unwrap();
    let setting = Setting::new(model.path());
    let snapshot = setting.run("pull org/tiny").success();
    assert_eq!(fs::read_to_string(Path::new(snapshot.trim()).join(name)).unwrap(), "{{ tools }}");
}
