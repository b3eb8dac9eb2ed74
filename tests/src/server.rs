//! A running server, and a client for it.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, ExitStatus};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use reqwest::blocking::{Body, Client, RequestBuilder, Response};
pub use rustix::process::Signal;
use rustix::process::{Pid, kill_process};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::gpu::is_real;
use crate::models::merged;
use crate::program::plimsoll;
use crate::{PATIENCE, eventually};

/// The route for completions.
pub const COMPLETIONS: &str = "/v1/completions";
/// The route for chat.
pub const CHAT: &str = "/v1/chat/completions";
/// The route of OpenAI's Responses API.
pub const RESPONSES: &str = "/v1/responses";
/// The route of Anthropic's Messages API.
pub const MESSAGES: &str = "/v1/messages";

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

    /// Its standard input and output, which its command must have piped.
    pub fn pipes(&mut self) -> (std::process::ChildStdin, std::process::ChildStdout) {
        (self.child.stdin.take().unwrap(), self.child.stdout.take().unwrap())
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

/// Opens connections that have sent nothing, or half a request's head.
pub fn idle_connections(address: &str, count: usize) -> Vec<TcpStream> {
    plimsoll_host::raise_open_file_limit();
    let open = |sent: &str| {
        let mut client = TcpStream::connect(address).unwrap();
        client.write_all(sent.as_bytes()).unwrap();
        client
    };
    ["", "GET /health HTTP/1.1\r\n"].into_iter().cycle().take(count).map(open).collect()
}

/// The status of a GET on a new connection, as the kubelet sends it. It does not wait for idle connections to time out.
pub fn probe(address: &str, route: &str) -> u16 {
    let mut client = TcpStream::connect(address).unwrap();
    client.set_read_timeout(Some(PATIENCE / 3)).unwrap();
    write!(client, "GET {route} HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n").unwrap();
    std::io::read_to_string(client).unwrap().split(' ').nth(1).unwrap().parse().unwrap()
}

/// The word after `key` in a process's status.
fn field<'a>(status: &'a str, key: &str) -> Option<&'a str> {
    status.lines().find_map(|line| line.strip_prefix(key))?.split_whitespace().next()
}

/// gVisor gives only `VmRSS`, so that stands in for a missing `key`.
fn memory_in(status: &str, key: &str) -> u64 {
    let size = field(status, key).or(field(status, "VmRSS:")).expect("/proc gives no resident size");
    size.parse::<u64>().unwrap() << 10
}

fn status(pid: u32) -> std::io::Result<String> {
    fs::read_to_string(format!("/proc/{pid}/status"))
}

/// The most memory that a process has had resident, in bytes. Where the kernel keeps no peak, what it has now.
pub fn peak_memory(pid: u32) -> u64 {
    memory_in(&status(pid).unwrap(), "VmHWM:")
}

/// The memory of a process that no file backs, in bytes. Where the kernel does not tell, all that is resident.
pub fn anonymous_memory(pid: u32) -> u64 {
    plimsoll_host::process_usage(pid).unwrap().anonymous.0
}

/// A GPU's memory comes back only when the last thread has closed the process's files.
fn await_gone(worker: u32) {
    let is_zombie = |status: String| {
        field(&status, "State:") == Some("Z") && matches!(field(&status, "Threads:"), None | Some("0" | "1"))
    };
    eventually("the worker is gone", || status(worker).map_or(true, is_zombie).then_some(()));
}

/// `plimsoll serve` or `plimsoll sidecar`, on free ports.
///
/// The product hides a fault well: the worker restarts and the request goes on, or a slower kernel takes over.
/// So stopping or dropping this panics if either has happened, unless the test has called [`Self::allow_faults`].
pub struct Server {
    /// The sidecar's process.
    pub process: Process,
    /// The API's address.
    pub api: String,
    /// The admin port's address.
    pub admin: String,
    client: Client,
    /// A pod's worker may be dropped before its sidecar, which is no fault.
    has_own_worker: bool,
    allows_faults: AtomicBool,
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
        let client = crate::plain_http().timeout(PATIENCE).build().unwrap();
        let has_own_worker = command.get_args().any(|argument| argument == "serve");
        Self { process, api, admin, client, has_own_worker, allows_faults: AtomicBool::new(false) }
    }

    /// For a test that restarts the worker, or fails a kernel's self-test, on purpose.
    pub fn allow_faults(&self) {
        self.allows_faults.store(true, Ordering::Relaxed);
    }

    fn assert_no_fault_in(&self, report: &Value) {
        if self.allows_faults.load(Ordering::Relaxed) {
            return;
        }
        let (exit, warnings) = (&report["lastExit"], &report["kernels"]["warnings"]);
        let has_restarted = report["restarts"] != 0 || (self.has_own_worker && !exit.is_null());
        assert!(!has_restarted, "the worker restarted, and the test did not call allow_faults: {exit}");
        let has_warned = warnings.as_array().is_some_and(|warnings| !warnings.is_empty());
        assert!(!has_warned, "a kernel failed its self-test, and the test did not call allow_faults: {warnings}");
    }

    /// Waits until it takes requests.
    pub fn ready(mut self) -> Self {
        let start = Instant::now();
        eventually("the server is ready", || {
            // A start that compiles kernels is long, and asking all the time would slow it down.
            std::thread::sleep((start.elapsed() / 20).min(Duration::from_millis(200)));
            self.process.assert_alive();
            (self.get("/health").0 == 200).then_some(())
        });
        self
    }

    /// Stops it, and waits until its worker has given its memory back.
    pub fn stop(&mut self) {
        self.assert_no_fault_in(&self.report());
        let worker = self.worker();
        signal(self.process.pid(), Signal::TERM);
        self.await_end(worker);
    }

    /// Waits until it has exited with success, and `worker` has gone too.
    pub fn await_end(&mut self, worker: u32) {
        assert!(self.process.exit().success());
        await_gone(worker);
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

    /// A POST that is yet to be sent.
    pub fn request(&self, route: &str) -> RequestBuilder {
        self.client.post(format!("http://{}{route}", self.api))
    }

    /// Posts any bytes.
    pub fn post_raw(&self, route: &str, body: impl Into<Body>) -> Response {
        self.request(route).body(body).send().unwrap()
    }

    /// Sends `count` copies of a request, each on a connection of its own. They are open until those are dropped.
    pub fn send_unread(&self, route: &str, body: &Value, count: u64) -> Vec<TcpStream> {
        (0..count).map(|_| crate::clients::Client { server: self, key: "none" }.send_unread(route, body)).collect()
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

    /// The events of a stream that names each by the `type` of its data, as they come.
    pub fn named_events(response: Response) -> impl Iterator<Item = Value> {
        assert_eq!(response.headers()["content-type"], "text/event-stream", "{}", response.status());
        let mut lines = BufReader::new(response).lines().map(Result::unwrap).filter(|line| line.len() > 1);
        std::iter::from_fn(move || {
            let name = lines.next()?;
            let data: Value = lines.next().unwrap().strip_prefix("data: ").unwrap().parse().unwrap();
            assert_eq!(name.strip_prefix("event: "), data["type"].as_str());
            Some(data)
        })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if std::thread::panicking() || !matches!(self.process.child.try_wait(), Ok(None)) {
            return;
        }
        // One that was told to stop may be on its way out.
        let asked = self.client.get(format!("http://{}/report", self.admin)).send();
        let Ok(report) = asked.and_then(Response::json::<Value>) else { return };
        self.assert_no_fault_in(&report);
        // On a real card, the next server would count this worker's memory as a neighbour's.
        if let Some(worker @ 1..) = report["workerPid"].as_u64().filter(|_| self.has_own_worker && is_real()) {
            _ = self.process.child.kill();
            await_gone(worker as u32);
        }
    }
}

#[test]
fn resident_memory_stands_in_where_proc_has_no_peak() {
    let linux = "VmHWM:\t    9 kB\nVmRSS:\t    7 kB\nRssAnon:\t    5 kB\n";
    let gvisor = "VmSize:\t20 kB\nVmRSS:\t7 kB\nVmData:\t3 kB\n";
    let sizes = |status| ["VmHWM:", "RssAnon:"].map(|key| memory_in(status, key) >> 10);
    assert_eq!([sizes(linux), sizes(gvisor)], [[9, 5], [7, 7]]);
}
