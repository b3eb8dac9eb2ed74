//! Clients with keys of their own, and a seeded mix of those that could hold a chat up.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use reqwest::blocking::{Body, Response};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::eventually;
use crate::models::merged;
use crate::server::{CHAT, COMPLETIONS, Server};

/// The keys of [`serve_with_keys`]. Each is its own name.
pub const KEYS: [&str; 3] = ["alice", "bob", "carol"];

/// Serves `model` to those who have one of [`KEYS`], for as long as the folder is kept.
pub fn serve_with_keys(model: &Path, flags: &str) -> (Server, TempDir) {
    let folder = tempfile::tempdir().unwrap();
    KEYS.iter().for_each(|key| fs::write(folder.path().join(key), key).unwrap());
    (Server::serve(model, &format!("{flags} --api-keys-dir {}", folder.path().display())), folder)
}

/// A short chat, with the fields of `changes`.
pub fn chat(changes: &Value) -> Value {
    merged(json!({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4}), changes)
}

/// A stream that soon fills its connection if it is not read.
pub fn bulky_stream(max_tokens: usize) -> Value {
    let bulk = json!({"logprobs": true, "top_logprobs": 20, "ignore_eos": true, "stream": true, "seed": 1});
    merged(chat(&bulk), &json!({"max_tokens": max_tokens}))
}

/// A request of `prompts` random ones, each of `length` tokens.
pub fn batch(random: &mut fastrand::Rng, prompts: usize, length: usize, max_tokens: usize) -> Value {
    let mut prompt = |_| Vec::from_iter((0..length).map(|_| random.u32(5..200)));
    json!({"prompt": Vec::from_iter((0..prompts).map(&mut prompt)), "max_tokens": max_tokens, "ignore_eos": true})
}

/// An answer, and what the server's log says of its wait for the first token.
pub struct Answered {
    /// The answer.
    pub answer: Value,
    /// The wait in the worker's steps.
    pub steps: u64,
    /// The wait in time.
    pub time: Duration,
}

/// One who sends `key` with each request. A server with no keys ignores it.
#[derive(Clone, Copy)]
pub struct Client<'a> {
    /// Where to.
    pub server: &'a Server,
    /// The key.
    pub key: &'a str,
}

impl Client<'_> {
    /// Posts any bytes.
    pub fn post(self, route: &str, body: impl Into<Body>) -> Response {
        self.server.request(route).bearer_auth(self.key).body(body).send().unwrap()
    }

    /// Sends a request that must succeed.
    #[track_caller]
    pub fn ask(self, route: &str, body: &Value) -> Answered {
        static ASKED: AtomicU64 = AtomicU64::new(0);
        let id = format!("asked-{}-", ASKED.fetch_add(1, Ordering::Relaxed));
        let request = self.server.request(route).bearer_auth(self.key).header("x-request-id", &id);
        let answer: Value = request.json(body).send().unwrap().json().unwrap();
        assert!(answer["error"].is_null(), "{answer}");
        let line = eventually("it is logged", || {
            let log = self.server.process.log();
            log.split_inclusive('\n').find(|line| line.contains(&id) && line.ends_with('\n')).map(str::to_owned)
        });
        let field = |name| line.split_whitespace().find_map(|word| word.strip_prefix(name)).unwrap();
        let time = Duration::from_secs_f64(field("first_token_seconds=").parse().unwrap());
        Answered { answer, steps: field("first_token_steps=").parse().unwrap(), time }
    }

    /// Sends a request on a connection of its own, and reads nothing. It is open until that is dropped.
    pub fn send_unread(self, route: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        self.send_part(route, &body, body.len())
    }

    /// The same, with only the start of a body of `length`.
    pub fn send_part(self, route: &str, start: &str, length: usize) -> TcpStream {
        plimsoll_host::raise_open_file_limit();
        let head = format!("POST {route} HTTP/1.1\r\nhost: test\r\nauthorization: Bearer {}\r\n", self.key);
        let mut connection = TcpStream::connect(&self.server.api).unwrap();
        connection.write_all(format!("{head}content-length: {length}\r\n\r\n{start}").as_bytes()).unwrap();
        connection
    }
}

/// Sends `count` short chats, one after another, while batches, slow readers and heavy schemas keep the server full.
/// The chats take turns with the keys, and so share each one's but the last with others. The context must be 8,192.
pub fn chats_in_a_mixed_load(server: &Server, seed: u64, count: usize) -> Vec<Answered> {
    let mut random = fastrand::Rng::with_seed(seed);
    let clients = KEYS.map(|key| Client { server, key });
    let mut requests = Vec::new();
    for number in 0..4 {
        let (length, max_tokens) = (random.usize(20..100), random.usize(100..250));
        requests.push((COMPLETIONS, batch(&mut random, 250, length, max_tokens)));
        requests.extend((0..25).map(|_| (COMPLETIONS, batch(&mut random, 1, 40, 4000))));
        let properties =
            Map::from_iter((0..100).map(|field| (format!("f{number}_{field}"), json!({"type": "string"}))));
        let schema = json!({"type": "object", "properties": properties, "additionalProperties": false});
        requests.push((CHAT, chat(&json!({"guided_json": schema, "max_tokens": 200, "n": 4}))));
    }
    random.shuffle(&mut requests);
    let mut send = |route, body: &Value| clients[random.usize(..2)].send_unread(route, body);
    let mut readers = Vec::from_iter((0..4).map(|_| send(CHAT, &bulky_stream(8000))));
    readers.iter().for_each(|reader| reader.set_nonblocking(true).unwrap());
    let _others = Vec::from_iter(requests.iter().map(|(route, body)| send(route, body)));

    let is_full = |report: &Value| report["requests"]["waiting"].as_u64() > Some(50);
    server.await_report("the server is full", is_full);
    let ask = |client: &Client| {
        readers.iter_mut().for_each(|reader| _ = reader.read(&mut [0; 4096]));
        client.ask(CHAT, &chat(&json!({})))
    };
    let chats = clients.iter().cycle().take(count).map(ask).collect();
    assert!(is_full(&server.report()), "the load has ended before the chats");
    chats
}
