//! SeaweedFS, with one bucket.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::{ObjectStoreExt, RetryConfig};
use serde_json::json;
use tempfile::TempDir;
use tokio::runtime::Runtime;

use super::{LOOPBACK, Link, files_of, free_ports, tool};
use crate::eventually;
use crate::server::Process;

const KEY_ID: &str = "plimsoll";
const KEY: &str = "sesame";

/// The bucket `models`. Dropping it stops its server.
pub struct Bucket {
    /// The way to it.
    pub link: Link,
    client: AmazonS3,
    runtime: Runtime,
    _server: Process,
    _folder: TempDir,
}

impl Bucket {
    /// Clients reach it on `host`.
    pub fn start(host: IpAddr) -> Self {
        let (folder, ports) = (tempfile::tempdir().unwrap(), free_ports::<8>());
        let credentials = json!([{"accessKey": KEY_ID, "secretKey": KEY}]);
        let identity =
            json!({"name": "admin", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]});
        fs::write(folder.path().join("s3.json"), json!({"identities": [identity]}).to_string()).unwrap();
        let mut command = tool("weed");
        command.current_dir(folder.path()).args(["server", "-dir=.", "-ip=127.0.0.1", "-s3", "-s3.config=s3.json"]);
        command.args(["-s3.port.iceberg=0", "-master.telemetry=false", "-master.raftHashicorp", "-volume.max=64"]);
        command.args(["-master.volumeSizeLimitMB=512", "-volume.minFreeSpace=0", "-master.electionTimeout=1s"]);
        for (part, ports) in ["s3", "master", "volume", "filer"].iter().zip(ports.chunks(2)) {
            command.args([format!("-{part}.port={}", ports[0]), format!("-{part}.port.grpc={}", ports[1])]);
        }
        let mut server = Process::start(&mut command);
        crate::use_ring();
        let client = AmazonS3Builder::new()
            .with_endpoint(format!("http://127.0.0.1:{}", ports[0]))
            .with_allow_http(true)
            .with_bucket_name("models")
            .with_access_key_id(KEY_ID)
            .with_secret_access_key(KEY)
            .with_unsigned_payload(true)
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() });
        let (client, runtime) = (client.build().unwrap(), Runtime::new().unwrap());
        // An administrator's first object makes the bucket.
        eventually("the bucket takes an object", || {
            server.assert_alive();
            runtime.block_on(client.put(&"first".into(), "1".into())).ok()
        });
        Self { link: Link::new(host, (LOOPBACK, ports[0]).into()), client, runtime, _server: server, _folder: folder }
    }

    /// The variables with which a client reads it.
    pub fn env(&self) -> [(&'static str, String); 3] {
        let endpoint = format!("http://{}", self.link.address);
        [("AWS_ENDPOINT_URL", endpoint), ("AWS_ACCESS_KEY_ID", KEY_ID.into()), ("AWS_SECRET_ACCESS_KEY", KEY.into())]
    }

    /// Writes one object.
    pub fn put(&self, key: &str, contents: impl Into<Vec<u8>>) {
        let key = object_store::path::Path::parse(key).unwrap();
        self.runtime.block_on(self.client.put(&key, contents.into().into())).unwrap();
    }

    /// Deletes one.
    pub fn delete(&self, key: &str) {
        self.runtime.block_on(self.client.delete(&object_store::path::Path::parse(key).unwrap())).unwrap();
    }

    /// Copies a folder, and returns its uri.
    pub fn upload(&self, prefix: &str, folder: &Path) -> String {
        files_of(folder).into_iter().for_each(|(name, contents)| self.put(&format!("{prefix}/{name}"), contents));
        format!("s3://models/{prefix}")
    }
}
