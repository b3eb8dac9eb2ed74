//! A running server, and a client for it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};

use reqwest::blocking::{Body, Client, Response};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::models::merged;
use crate::program::plimsoll;
use crate::{PATIENCE, eventually};

/// The route for completions.
pub const COMPLETIONS: &str = "/v1/completions";
/// The route for chat.
pub const CHAT: &str = "/v1/chat/completions";

/// A process with its log. Dropping it kills it.
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    /// Starts `command`.
    pub fn start(command: &mut Command) -> Self {
        let log = NamedTempFile::new().unwrap();
        Self { child: command.stderr(log.as_file().try_clone().unwrap()).spawn().unwrap(), log }
    }

    /// Its id.
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Its standard error so far.
    pub fn log(&self) -> String {
        fs::read_to_string(self.log.path()).unwrap()
    }

    /// Waits for it to end by itself.
    pub fn exit(&mut self) -> ExitStatus {
        eventually("the process ends", || self.child.try_wait().unwrap())
    }

    /// Panics if it has ended.
    pub fn assert_alive(&mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "the process has ended");
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- log of process {} ---\n{}", self.pid(), self.log());
        }
    }
}

/// Sends a signal to a process that the test started, or to that one's worker.
pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal).unwrap();
}

/// The same, for one that may have just gone.
pub fn try_signal(pid: u32, signal: Signal) {
    _ = kill_process(Pid::from_raw(pid.try_into().unwrap()).unwrap(), signal);
}

fn memory(pid: u32, key: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.split_whitespace().next().unwrap().parse::<u64>().unwrap() << 10
}

/// The most memory that a process has had resident, in bytes.
pub fn peak_memory(pid: u32) -> u64 {
    memory(pid, "VmHWM:")
}

/// The memory of a process that no file backs, in bytes.
pub fn anonymous_memory(pid: u32) -> u64 {
    memory(pid, "RssAnon:")
}

/// `plimsoll serve` or `plimsoll sidecar`, on free ports.
pub struct Server {
    /// The sidecar's process.
    pub process: Process,
    /// The API's address.
    pub api: String,
    /// The admin port's address.
    pub admin: String,
    client: Client,
}

impl Server {
    /// Serves `model`, and returns when it is ready.
    pub fn serve(model: &Path, flags: &str) -> Self {
        Self::start(plimsoll(&format!("serve {flags}")).arg(model)).ready()
    }

    /// Returns as soon as `command` listens.
    pub fn start(command: &mut Command) -> Self {
        let mut process = Process::start(command.args(["--port", "0", "--admin-port", "0"]));
        let (api, admin) = eventually("the server listens", || {
            process.assert_alive();
            let log = process.log();
            let (api, admin) = log.split_once("listening api=")?.1.split_once('\n')?.0.split_once(" admin=")?;
            Some((api.to_owned(), admin.to_owned()))
        });
        #[allow(deprecated, reason = "the provider that the product uses")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = Client::builder().tls_certs_only([]).no_proxy().timeout(PATIENCE).build().unwrap();
        Self { process, api, admin, client }
    }

    /// Waits until it takes requests.
    pub fn ready(mut self) -> Self {
        eventually("the server is ready", || {
            self.process.assert_alive();
            (self.get("/health").0 == 200).then_some(())
        });
        self
    }

    /// Stops it, and waits until its worker has given its memory back.
    pub fn stop(&mut self) {
        let worker = self.worker();
        signal(self.process.pid(), Signal::TERM);
        self.await_end(worker);
    }

    /// Waits until it has exited with success, and `worker` has gone too.
    pub fn await_end(&mut self, worker: u32) {
        assert!(self.process.exit().success());
        eventually("the worker is gone", || fs::read_link(format!("/proc/{worker}/exe")).err());
    }

    fn fetch(&self, address: &str, route: &str) -> (u16, String) {
        let response = self.client.get(format!("http://{address}{route}")).send().unwrap();
        (response.status().as_u16(), response.text().unwrap())
    }

    /// The status and body of a route of the API's port.
    pub fn get(&self, route: &str) -> (u16, String) {
        self.fetch(&self.api, route)
    }

    /// The status and body of a route of the admin port.
    pub fn admin(&self, route: &str) -> (u16, String) {
        self.fetch(&self.admin, route)
    }

    /// `/report`.
    pub fn report(&self) -> Value {
        self.admin("/report").1.parse().unwrap()
    }

    /// Waits for a report that `is_wanted`.
    #[track_caller]
    pub fn await_report(&self, what: &str, is_wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(what, || Some(self.report()).filter(&is_wanted))
    }

    /// The worker's process id.
    pub fn worker(&self) -> u32 {
        serde_json::from_value(self.report()["workerPid"].take()).unwrap()
    }

    /// Posts any bytes.
    pub fn post_raw(&self, route: &str, body: impl Into<Body>) -> Response {
        self.client.post(format!("http://{}{route}", self.api)).body(body).send().unwrap()
    }

    /// Sends `count` copies of a request, each on a connection of its own. They are open until those are dropped.
    pub fn send_unread(&self, route: &str, body: &Value, count: u64) -> Vec<TcpStream> {
        plimsoll_host::raise_open_file_limit();
        let body = body.to_string();
        let request = format!("POST {route} HTTP/1.1\r\nhost: test\r\ncontent-length: {}\r\n\r\n{body}", body.len());
        let clients: Vec<TcpStream> = (0..count).map(|_| TcpStream::connect(&self.api).unwrap()).collect();
        clients.iter().for_each(|mut client| client.write_all(request.as_bytes()).unwrap());
        clients
    }

    /// Posts JSON, and returns the status and the JSON that come back.
    pub fn post(&self, route: &str, body: &Value) -> (u16, Value) {
        let response = self.post_raw(route, body.to_string());
        (response.status().as_u16(), response.json().unwrap())
    }

    /// The answer to a request that must succeed.
    #[track_caller]
    pub fn answer(&self, route: &str, body: &Value) -> Value {
        let (status, answer) = self.post(route, body);
        assert_eq!(status, 200, "{answer}");
        answer
    }

    /// The only choice of a completion.
    #[track_caller]
    pub fn complete(&self, body: &Value) -> Value {
        self.answer(COMPLETIONS, body)["choices"][0].take()
    }

    /// The events of a streamed answer, as they come. It panics if they end without `[DONE]`.
    pub fn stream(&self, route: &str, body: &Value) -> impl Iterator<Item = Value> + use<> {
        Self::events(self.post_raw(route, merged(body.clone(), &json!({"stream": true})).to_string()))
    }

    /// The same, for a response that has begun.
    pub fn events(response: Response) -> impl Iterator<Item = Value> {
        assert_eq!(response.headers()["content-type"], "text/event-stream", "{}", response.status());
        let lines = BufReader::new(response).lines().map(Result::unwrap);
        let mut data = lines.filter_map(|line| line.strip_prefix("data: ").map(str::to_owned));
        std::iter::from_fn(move || Some(data.next().expect("the stream broke off")).filter(|data| data != "[DONE]"))
            .fuse()
            .map(|data| data.parse().unwrap())
    }
}
