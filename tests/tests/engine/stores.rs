//! Models and adapters from a real S3 server and a real registry.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use plimsoll_tests::adapters::{self, MIXED};
use plimsoll_tests::eventually;
use plimsoll_tests::models::{MISTRAL, RAGGED, TIED, tiny};
use plimsoll_tests::program::{Outcome, plimsoll, run};
use plimsoll_tests::retrieval::{BERT, pooler};
use plimsoll_tests::server::{COMPLETIONS, Process, Server, peak_memory};
use plimsoll_tests::stores::{Bucket, LOOPBACK, Layer, Link, Registry, files_of};
use serde_json::{Value, json};
use tempfile::TempDir;

const WEIGHTS: &str = "model.safetensors";
const MIB: u64 = 1 << 20;

type Files = Vec<(String, Vec<u8>)>;

/// Someone with an empty cache, and credentials.
struct User {
    home: TempDir,
    env: Vec<(&'static str, String)>,
}

impl User {
    fn of_bucket(bucket: &Bucket) -> Self {
        Self { home: tempfile::tempdir().unwrap(), env: bucket.env().into() }
    }

    fn of_registry(registry: &Registry) -> Self {
        Self { home: tempfile::tempdir().unwrap(), env: vec![("DOCKER_AUTH_CONFIG", registry.docker_config())] }
    }

    fn command(&self, verb: &str, uri: &str) -> Command {
        let mut command = plimsoll(verb);
        command.env_clear().env("CUDA_VISIBLE_DEVICES", "").env("HF_HOME", self.home.path());
        command.envs(self.env.clone()).arg(uri);
        command
    }

    fn run(&self, verb: &str, uri: &str) -> Outcome {
        run(&mut self.command(verb, uri))
    }

    #[track_caller]
    fn inspect(&self, uri: &str) -> Value {
        self.run("inspect", uri).success().parse::<Value>().unwrap()["found"].take()
    }

    #[track_caller]
    fn assert_pulls(&self, uri: &str, files: &Files) {
        let pulled = files_of(&PathBuf::from(self.run("pull", uri).success().trim()));
        let names = |files: &Files| Vec::from_iter(files.iter().map(|(name, _)| name.clone()));
        assert_eq!(names(&pulled), names(files), "{uri}");
        assert!(pulled == *files, "{uri}");
    }
}

/// A tiny model, whose weights are so many bytes of noise. Nothing reads them before it is served.
fn with_weights(size: u64) -> Files {
    let (mut files, mut random) = (files_of(&tiny(TIED)), fastrand::Rng::with_seed(1));
    let block = Vec::from_iter((0..100_003).map(|_| random.u8(..)));
    let weights = &mut files.iter_mut().find(|(name, _)| name == WEIGHTS).unwrap().1;
    *weights = block.repeat(size as usize / block.len());
    files
}

fn config_of(folder: &Path) -> Value {
    run(plimsoll("inspect").arg(folder)).success().parse::<Value>().unwrap()["found"]["config"].take()
}

/// `uri` has `files`, of which the weights are an object of 9 ranges.
fn assert_large_download_is_resumed(user: &User, link: &Link, uri: &str, files: &Files) {
    let (size, start) = (files.iter().map(|(_, contents)| contents.len() as u64).sum::<u64>(), link.sent());
    assert_eq!(user.inspect(uri)["diskBytes"], size);
    assert!(link.sent() - start < MIB, "no weights are read");

    // The ninth range begins only once another is on disk.
    link.go_down_after(size - 2 * MIB);
    let first = Process::start(&mut user.command("pull", uri));
    eventually("it breaks off", || first.log().contains("trying again").then_some(()));
    assert!(peak_memory(first.pid()) < 100 * MIB);
    drop(first);
    let start = link.sent();
    link.cut_after(MIB);
    user.assert_pulls(uri, files);
    assert!(!link.mend() && link.sent() - start < size - 30 * MIB, "{} of {size} came again", link.sent() - start);
}

fn assert_serves_with_its_adapter(user: &User, model: &str, adapter: &str) {
    let text = |server: &Server, name: &str| {
        let request = json!({"model": name, "prompt": "The tide", "max_tokens": 8, "temperature": 0, "logprobs": 0});
        server.answer(COMPLETIONS, &request)["choices"].take()
    };
    let (local, name) =
        (Server::serve(&tiny(MISTRAL), &format!("--served-name m{}", adapters::flags(&MIXED[..1]))), MIXED[0]);
    let server = Server::start(&mut user.command(&format!("serve --adapter {name}={adapter}"), model)).ready();
    assert_eq!([text(&server, model), text(&server, name)], [text(&local, "m"), text(&local, name)]);
}

#[test]
fn a_bucket_serves_is_pinned_and_names_what_is_wrong() {
    let bucket = Bucket::start(LOOPBACK);
    let (user, adapter) = (User::of_bucket(&bucket), bucket.upload("tuned", &adapters::adapter(MIXED[0])));
    assert_serves_with_its_adapter(&user, &bucket.upload("base", &tiny(MISTRAL)), &adapter);
    assert_eq!(user.inspect(&bucket.upload("embedder", &pooler(BERT)))["config"], config_of(&pooler(BERT)));

    let (uri, files) = (bucket.upload("team a/v1+é", &tiny(RAGGED)), files_of(&tiny(RAGGED)));
    bucket.upload("team a/v1+é-other", &tiny(TIED));
    let pinned = format!("{uri}@{}", user.inspect(&uri)["commit"].as_str().unwrap());
    ["README.md", "checkpoint-5/config.json"].iter().for_each(|name| bucket.put(&format!("team a/v1+é/{name}"), "x"));
    user.assert_pulls(&pinned, &files);

    let shard = &files.iter().find(|(name, _)| name.ends_with(".safetensors")).unwrap().0;
    std::thread::sleep(std::time::Duration::from_millis(1100));
    bucket.put(&format!("team a/v1+é/{shard}"), "new");
    User::of_bucket(&bucket).run("pull", &pinned).assert_refused(2, &format!("The last to be written was {shard}"));
    let before = bucket.link.sent();
    user.assert_pulls(&pinned, &files);
    assert_eq!(bucket.link.sent(), before, "a pinned model that is cached needs no store");

    bucket.delete(&format!("team a/v1+é/{shard}"));
    user.run("pull", &uri).assert_refused(2, &format!("has no {shard}"));
    user.run("pull", "s3://models/base-2").assert_refused(2, "no object is under that prefix");
    user.run("pull", &adapter).assert_refused(2, "it is a LoRA adapter");
    user.run("pull", "s3://other/base").assert_refused(2, "was not found");
    ["config.json", "model.gguf"].iter().for_each(|name| bucket.put(&format!("gguf/{name}"), "{}"));
    user.run("pull", "s3://models/gguf").assert_refused(2, "GGUF");
    let with_key = |key: &str| run(user.command("pull", "s3://models/base").env("AWS_SECRET_ACCESS_KEY", key));
    with_key("wrong").assert_refused(2, "was denied (SignatureDoesNotMatch)");
    with_key("sesame\n").success();

    let files = with_weights(288 * MIB);
    files.iter().for_each(|(name, contents)| bucket.put(&format!("large/{name}"), contents.clone()));
    assert_large_download_is_resumed(&user, &bucket.link, "s3://models/large", &files);

    // An upload in the middle of a download is not mixed into it.
    bucket.link.go_down_after(MIB);
    let late = User::of_bucket(&bucket);
    let mut pull = Process::start(&mut late.command("pull", "s3://models/large"));
    eventually("it breaks off", || pull.log().contains("trying again").then_some(()));
    bucket.put(&format!("large/{WEIGHTS}"), vec![0; 2 * MIB as usize]);
    bucket.link.mend();
    assert!(!pull.exit().success() && pull.log().contains(&format!("{WEIGHTS} of s3://models/large changed")));
}

fn model_pack(files: &Files, format: &str) -> Vec<Layer> {
    files.iter().map(|file| Layer::of_model_pack(file, format)).collect()
}

#[test]
fn a_model_pack_serves_is_pinned_and_names_what_is_wrong() {
    let registry = Registry::start(LOOPBACK);
    let user = User::of_registry(&registry);
    let push = |name, folder: &Path, format| registry.push(name, "v1", &model_pack(&files_of(folder), format));
    let adapter = push("tuned", &adapters::adapter(MIXED[0]), "tar").0;
    assert_serves_with_its_adapter(&user, &push("base", &tiny(MISTRAL), "raw").0, &adapter);

    let files = files_of(&tiny(RAGGED));
    for format in ["raw", "tar", "tar+gzip", "tar+zstd"] {
        let (uri, digest) = push("team/model", &tiny(RAGGED), format);
        let found = user.inspect(&uri);
        assert_eq!((&found["commit"], &found["config"]), (&json!(digest), &config_of(&tiny(RAGGED))));
        push("team/model", &tiny(TIED), "raw");
        user.assert_pulls(&format!("{uri}@{digest}"), &files);
        user.assert_pulls(&uri, &files_of(&tiny(TIED)));
    }

    let (uri, _) = registry.push("partial", "v1", &model_pack(&files[..files.len() - 2].to_vec(), "tar"));
    user.run("pull", &uri).assert_refused(2, "has no tokenizer.json");
    user.run("pull", &uri.replace(":v1", ":v2")).assert_refused(2, "was not found");
    run(user.command("pull", &uri).env_remove("DOCKER_AUTH_CONFIG")).assert_refused(2, "denied, with no credentials");
    let wrong = registry.docker_config().replace("sesame", "wrong");
    run(user.command("pull", &uri).env("DOCKER_AUTH_CONFIG", wrong)).assert_refused(2, "denied, with the credentials");

    let files = with_weights(288 * MIB);
    let (uri, _) = registry.push("large", "v1", &model_pack(&files, "raw"));
    assert_large_download_is_resumed(&user, &registry.link, &uri, &files);
}

#[test]
fn a_layer_that_is_damaged_never_reaches_the_cache() {
    let (registry, files) = (Registry::start(LOOPBACK), files_of(&tiny(TIED)));
    for format in ["raw", "tar", "tar+gzip"] {
        let (user, layers) = (User::of_registry(&registry), model_pack(&files, format));
        let (uri, _) = registry.push("model", "v1", &layers);
        let weights = &layers[files.iter().position(|(name, _)| name == WEIGHTS).unwrap()];
        let mut damaged = weights.bytes.clone();
        damaged[weights.bytes.len() / 2] ^= 1;
        fs::write(registry.file_of(weights), damaged).unwrap();
        user.run("pull", &uri).assert_refused(1, "SHA-256");
        fs::write(registry.file_of(weights), &weights.bytes).unwrap();
        user.assert_pulls(&uri, &files);
    }
}

#[test]
fn a_modelcar_is_what_its_layers_leave_in_models() {
    let (registry, files) = (Registry::start(LOOPBACK), with_weights(24 * MIB));
    let (user, link) = (User::of_registry(&registry), &registry.link);
    let named = |names: &[&str]| Files::from_iter(names.iter().map(|name| (name.to_string(), b"old".into())));
    let layers = [
        Layer::of_image("", &named(&["bin/sh", "config.json", "models/special_tokens_map.json"]), "tar+zstd"),
        Layer::of_image("models/", &named(&[".wh..wh..opq", "config.json", "hf_quant_config.json"]), "tar+gzip"),
        Layer::of_image("./models/", &[named(&[".wh.hf_quant_config.json"]), files.clone()].concat(), "tar"),
    ];
    let (uri, _) = registry.push("car", "v1", &layers);
    assert_eq!(user.inspect(&uri)["config"], config_of(&tiny(TIED)));
    assert!(link.sent() < 12 * MIB, "only what was in flight of the weights is sent");
    let start = link.sent();
    link.cut_after(12 * MIB);
    user.assert_pulls(&uri, &files);
    assert!(!link.mend() && link.sent() - start < 30 * MIB, "it goes on from where it was cut");

    for whiteout in [".wh.models", ".wh..wh..opq"] {
        let [old, new] = [TIED, RAGGED].map(|name| Layer::of_image("models/", &files_of(&tiny(name)), "tar"));
        let (uri, _) = registry.push("refilled", "v1", &[old, Layer::of_image("", &named(&[whiteout]), "tar"), new]);
        user.assert_pulls(&uri, &files_of(&tiny(RAGGED)));
    }
    let unsorted = Files::from_iter(files.into_iter().rev());
    let [old, new] = [&files_of(&tiny(RAGGED)), &unsorted].map(|files| Layer::of_image("models/", files, "tar"));
    assert_eq!(user.inspect(&registry.push("unsorted", "v1", &[old, new]).0)["config"], config_of(&tiny(TIED)));
    for (name, refusal) in
        [("a".repeat(2 << 20), "headers are over"), ("granite/config.json".into(), "it has granite/")]
    {
        let (uri, _) = registry.push("odd", "v1", &[Layer::of_image("models/", &named(&[&name]), "tar+zstd")]);
        user.run("pull", &uri).assert_refused(2, refusal);
    }

    // Its list of modules comes after its weights, in a layer that is not small.
    let padded = [files_of(&pooler(BERT)), vec![("zeros".into(), vec![0; 17 << 20])]].concat();
    let (uri, _) = registry.push("embedder", "v1", &[Layer::of_image("models/", &padded, "tar")]);
    assert_eq!(user.inspect(&uri)["config"], config_of(&pooler(BERT)));
    let (uri, _) = registry.push("program", "v1", &[Layer::of_image("app/", &files_of(&tiny(TIED)), "tar+gzip")]);
    user.run("pull", &uri).assert_refused(2, "has no config.json");
}
