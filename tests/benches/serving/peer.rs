//! llama-server, built for this processor and set up for one kind of work.

use std::net::TcpListener;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use plimsoll_tests::eventually;
use plimsoll_tests::models::pulled;
use plimsoll_tests::program::{root, run};
use plimsoll_tests::server::Process;

use crate::THREADS;
use crate::work::{Format, Work};

/// The model's file for `work`, beside the folder `bin`. Both are made if the cache lacks them.
fn prepare(work: &Work) -> PathBuf {
    let format = match work.format {
        Format::Half => "F16",
        Format::Int8 => "Q8_0",
        Format::Int4 => "Q4_0",
    };
    let mut script = Command::new(root().join("scripts/peer"));
    run(script.arg(pulled(work.model)).arg(format).stderr(Stdio::inherit())).success().trim().into()
}

pub struct Peer {
    pub process: Process,
    pub api: String,
}

impl Peer {
    /// Returns when it is ready.
    pub fn start(work: &Work) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let model = prepare(work);
        let mut command = Command::new(model.with_file_name("bin/llama-server"));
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
