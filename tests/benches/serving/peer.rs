//! llama-server and OpenVINO GenAI, each set up for one kind of work.

use std::io::{BufRead, BufReader, Lines, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{ChildStdin, ChildStdout, Command, Stdio};

use plimsoll_tests::bench::{seconds, with_endpoint};
use plimsoll_tests::eventually;
use plimsoll_tests::models::{REAL_GRANITE_MOE, pulled};
use plimsoll_tests::program::{root, run};
use plimsoll_tests::server::{COMPLETIONS, Process};
use serde_json::{Value, json};

use crate::THREADS;
use crate::work::{Format, Work};

/// Its answer has no near tie for a peer's bf16 to flip.
const QUESTION: &str = "The twelve months are January, February, March, April,";

pub struct Peer {
    pub name: &'static str,
    pub process: Process,
    /// What it makes of [`QUESTION`].
    pub answer: Value,
    way_in: WayIn,
}

enum WayIn {
    Http(String),
    Pipes(ChildStdin, Lines<BufReader<ChildStdout>>),
}

/// The same of any server.
pub fn answer(api: &str) -> Value {
    let request = json!({"prompt": QUESTION, "max_tokens": 12, "temperature": 0});
    with_endpoint(api, async |endpoint| endpoint.post(COMPLETIONS, request).await.unwrap()["choices"][0]["text"].take())
}

impl Peer {
    /// Starts each of those that can do `work` as it is asked for. OpenVINO reads no experts from a GGUF, and the
    /// targets in 8 and 4 bits are against llama.cpp's formats.
    pub fn start_each(work: &Work) -> impl Iterator<Item = Self> {
        let (model, has_openvino) = (prepare(work), work.format == Format::Half && work.model != REAL_GRANITE_MOE);
        let starts = [Self::llama_server, Self::openvino].into_iter().take(1 + usize::from(has_openvino));
        starts.map(move |start| start(work, &model))
    }

    fn llama_server(work: &Work, model: &Path) -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let mut command = Command::new(model.with_file_name("bin/llama-server"));
        command.arg("--model").arg(model).args(["--host", "127.0.0.1", "--port", &address.port().to_string()]);
        let mut process = Process::start(command.args(settings(work).split_whitespace()).stdout(Stdio::null()));
        eventually("llama-server is ready", || {
            process.assert_alive();
            process.log().contains("listening on").then_some(())
        });
        let api = address.to_string();
        Self { name: "llama-server", process, answer: answer(&api), way_in: WayIn::Http(api) }
    }

    fn openvino(work: &Work, model: &Path) -> Self {
        let mut command = Command::new(model.with_file_name("tools/bin/python"));
        command.arg(root().join("tests/benches/serving/openvino_peer.py")).arg(model);
        command.args([THREADS, work.clients, work.prompt, work.output].map(|count| count.to_string())).arg(QUESTION);
        let mut process = Process::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()));
        let (input, output) = process.pipes();
        let mut lines = BufReader::new(output).lines();
        let answer = lines.next().expect("OpenVINO starts").unwrap().parse().unwrap();
        Self { name: "OpenVINO GenAI", process, answer, way_in: WayIn::Pipes(input, lines) }
    }

    /// How long it takes over the work that it was started for.
    pub fn seconds(&mut self, work: &Work) -> f64 {
        match &mut self.way_in {
            WayIn::Http(api) => seconds(api, work.clients, work.prompt, work.output),
            WayIn::Pipes(input, lines) => {
                writeln!(input).unwrap();
                lines.next().expect("OpenVINO answers").unwrap().parse().unwrap()
            }
        }
    }
}

/// The model's file for `work`, beside the peers' folders. All are made if the cache lacks them.
fn prepare(work: &Work) -> PathBuf {
    let format = match work.format {
        Format::Half => "F16",
        Format::Int8 => "Q8_0",
        Format::Int4 => "Q4_0",
    };
    let mut script = Command::new(root().join("scripts/peer"));
    run(script.arg(pulled(work.model)).arg(format).stderr(Stdio::inherit())).success().trim().into()
}

/// The fastest of those tried. One cache for all slots, smaller steps and attention without flash are each slower.
fn settings(work: &Work) -> String {
    let context = work.clients * (work.prompt + work.output + 1).next_multiple_of(256);
    format!(
        "--threads {THREADS} --parallel {} --ctx-size {context} --flash-attn on --no-kv-unified --cache-ram 0",
        work.clients
    )
}
