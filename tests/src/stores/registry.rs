//! Docker's registry, which wants a password.

use std::fs;
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;

use reqwest::Method;
use reqwest::blocking::{Client, RequestBuilder};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::{LOOPBACK, Link, free_ports, tool};
use crate::eventually;
use crate::server::Process;

const USER: &str = "plimsoll";
const PASSWORD: &str = "sesame";
const BCRYPT: &str = "$2b$04$plimsollplimsollplimseWxZ1MOjZE5HWVAfo3ckR7AprS2LmLAy";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";

/// Dropping it stops its server.
pub struct Registry {
    /// The way to it.
    pub link: Link,
    address: SocketAddr,
    client: Client,
    _server: Process,
    folder: TempDir,
}

/// A layer of an image.
pub struct Layer {
    media_type: String,
    annotations: Value,
    /// As it is stored.
    pub bytes: Vec<u8>,
}

fn digest(bytes: &[u8]) -> String {
    format!("sha256:{:x}", Sha256::digest(bytes))
}

impl Layer {
    /// A file of a ModelPack. `format` is `raw`, `tar`, `tar+gzip` or `tar+zstd`.
    pub fn of_model_pack(file: &(String, Vec<u8>), format: &str) -> Self {
        let part = if file.0.ends_with(".safetensors") { "weight" } else { "weight.config" };
        let bytes = if format == "raw" { file.1.clone() } else { pack("", std::slice::from_ref(file), format) };
        let media_type = format!("application/vnd.cncf.model.{part}.v1.{format}");
        Self { media_type, annotations: json!({"org.cncf.model.filepath": file.0}), bytes }
    }

    /// A layer of a container's image, with `files` under `root`.
    pub fn of_image(root: &str, files: &[(String, Vec<u8>)], format: &str) -> Self {
        let media_type = format!("application/vnd.oci.image.layer.v1.{format}");
        Self { media_type, annotations: json!({}), bytes: pack(root, files, format) }
    }
}

fn pack(root: &str, files: &[(String, Vec<u8>)], format: &str) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.set_size(contents.len() as u64);
        archive.append_data(&mut header, format!("{root}{name}"), &contents[..]).unwrap();
    }
    let plain = archive.into_inner().unwrap();
    match format {
        "tar" => plain,
        // In several frames, as Podman's zstd:chunked has.
        "tar+zstd" => plain.chunks(50_000).flat_map(|part| zstd::encode_all(part, 1).unwrap()).collect(),
        _ => {
            let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            encoder.write_all(&plain).and_then(|()| encoder.finish()).unwrap()
        }
    }
}

impl Registry {
    /// Clients reach it on `host`.
    pub fn start(host: IpAddr) -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), SocketAddr::new(LOOPBACK, free_ports::<1>()[0]));
        let config = json!({
            "version": "0.1",
            "log": {"level": "warn", "accesslog": {"disabled": true}},
            "storage": {"filesystem": {"rootdirectory": folder.path()}},
            "auth": {"htpasswd": {"realm": "tests", "path": "passwords"}},
            "http": {"addr": address},
        });
        fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        fs::write(folder.path().join("passwords"), format!("{USER}:{BCRYPT}\n")).unwrap();
        let mut server = Process::start(tool("docker-registry").current_dir(&folder).args(["serve", "config.json"]));
        let client = crate::plain_http().build().unwrap();
        eventually("the registry answers", || {
            server.assert_alive();
            client.get(format!("http://{address}/v2/")).send().ok()
        });
        Self { link: Link::new(host, address), address, client, _server: server, folder }
    }

    /// The text of a pull secret for it.
    pub fn docker_config(&self) -> String {
        json!({"auths": {self.link.address.to_string(): {"username": USER, "password": PASSWORD}}}).to_string()
    }

    fn request(&self, method: Method, url: String) -> RequestBuilder {
        self.client.request(method, url).basic_auth(USER, Some(PASSWORD))
    }

    /// Pushes the image `repository:tag`, with its lowest layer first, and returns its uri and its digest.
    pub fn push(&self, repository: &str, tag: &str, layers: &[Layer]) -> (String, String) {
        let base = format!("http://{}/v2/{repository}", self.address);
        let send = |request: RequestBuilder| request.send().unwrap().error_for_status().unwrap();
        let upload = |Layer { media_type, annotations, bytes }: &Layer| {
            let (begun, digest) = (send(self.request(Method::POST, format!("{base}/blobs/uploads/"))), digest(bytes));
            let url = format!("{}&digest={digest}", begun.headers()["location"].to_str().unwrap());
            send(self.request(Method::PUT, url).body(bytes.clone()));
            json!({"mediaType": media_type, "digest": digest, "size": bytes.len(), "annotations": annotations})
        };
        let media_type = "application/vnd.oci.image.config.v1+json".into();
        let config = upload(&Layer { media_type, annotations: json!({}), bytes: b"{}".into() });
        let layers = Vec::from_iter(layers.iter().map(upload));
        let manifest =
            json!({"schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers}).to_string();
        let put = self.request(Method::PUT, format!("{base}/manifests/{tag}")).header("content-type", MANIFEST);
        send(put.body(manifest.clone()));
        (format!("oci://{}/{repository}:{tag}", self.link.address), digest(manifest.as_bytes()))
    }

    /// The file in which it keeps a layer.
    pub fn file_of(&self, layer: &Layer) -> PathBuf {
        let hex = digest(&layer.bytes).split_off("sha256:".len());
        self.folder.path().join(format!("docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }
}
