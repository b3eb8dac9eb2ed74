//! Workers that die, stall or run out of memory, from outside: real processes, signals and cgroups.
#![allow(clippy::unwrap_used)]

mod chaos;
mod device;
mod hang;
mod host;
mod kept_weights;
mod resume;
mod self_test;
mod watchdog;

use plimsoll_tests::metrics::metric;
use plimsoll_tests::server::Server;
use serde_json::{Value, json};

/// A request whose every token is a chunk of its stream.
fn request(prompt: impl Into<Value>, max_tokens: usize) -> Value {
    json!({"prompt": prompt.into(), "max_tokens": max_tokens, "ignore_eos": true, "return_token_ids": true, "temperature": 0})
}

/// The tokens in the chunks of a stream, or in a whole answer. It panics at an error.
fn tokens(chunks: impl IntoIterator<Item = Value>) -> Vec<u64> {
    let of = |chunk: Value| match chunk["choices"][0]["token_ids"].as_array() {
        Some(ids) => ids.iter().map(|id| id.as_u64().unwrap()).collect::<Vec<_>>(),
        None => panic!("{chunk}"),
    };
    chunks.into_iter().flat_map(of).collect()
}

/// Waits until the worker that follows `restarts` others serves.
#[track_caller]
fn await_worker(server: &Server, restarts: u64) -> Value {
    let is_there = |report: &Value| report["state"] == "Serving" && report["restarts"].as_u64() >= Some(restarts);
    server.await_report("another worker serves", is_there)
}

#[track_caller]
fn await_nothing_held(server: &Server) {
    server.await_report("nothing is held", |report| {
        report["kv"]["usedTokens"] == 0 && report["requests"] == json!({"running": 0, "waiting": 0})
    });
}
