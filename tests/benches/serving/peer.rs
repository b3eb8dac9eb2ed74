//! llama-server, built for this processor and set up for one kind of work.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use plimsoll_tests::eventually;
use plimsoll_tests::models::smollm2;
use plimsoll_tests::program::{root, run};
use plimsoll_tests::server::Process;

use crate::THREADS;
use crate::work::{Format, Work};

/// Where its programs and models are. The first call builds them, if the cache has none.
pub fn folder() -> &'static Path {
    static FOLDER: LazyLock<PathBuf> = LazyLock::new(|| {
        run(Command::new(root().join("scripts/peer")).arg(smollm2()).stderr(Stdio::inherit())).success().trim().into()
    });
    &FOLDER
}

pub struct Peer {
    pub process: Process,
    pub api: String,
}

impl Peer {
    /// Returns when it is ready.
    pub fn start(work: &Work) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let model = folder().join(if work.format == Format::Half { "f16.gguf" } else { "q8_0.gguf" });
        let mut command = Command::new(folder().join("bin/llama-server"));
        command.arg("--model").arg(model).args(["--host", "127.0.0.1", "--port", &address.port().to_string()]);
        let mut process = Process::start(command.args(settings(work).split_whitespace()).stdout(Stdio::null()));
        eventually("llama-server is ready", || {
            process.assert_alive();
            process.log().contains("listening on").then_some(())
        });
        Self { process, api: address.to_string() }
    }
}

/// The fastest of those tried. One cache for all slots, smaller steps and attention without flash are each slower.
fn settings(work: &Work) -> String {
    let context = work.clients * (work.prompt + work.output + 1).next_multiple_of(256);
    format!(
        "--threads {THREADS} --parallel {} --ctx-size {context} --flash-attn on --no-kv-unified --cache-ram 0",
        work.clients
    )
}
