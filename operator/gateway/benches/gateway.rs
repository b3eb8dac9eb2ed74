//! Times the same requests to one real server, directly and through the gateway, in turn. Run it on a quiet machine.
#![allow(clippy::unwrap_used)]

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/gateway/front.rs"]
mod front;

use std::io::Read;
use std::time::Instant;

use serde_json::{Value, json};

use crate::front::{Front, real};

const WARM_UP: usize = 200;
const RUNS: usize = 2000;

fn main() {
    // As in a pod, each request is logged.
    let log = tracing_subscriber::fmt().json().with_writer(tempfile::tempfile().unwrap());
    log.init();
    let (front, (server, endpoint)) = (Front::start(""), real("--served-name chat"));
    front.add("only", endpoint);
    let direct = format!("http://{}/v1/completions", server.api);
    let relayed = format!("http://{}/team/v1/completions", front.address);

    println!("{RUNS} requests each way, one at a time: milliseconds to the first byte of the answer");
    println!("{:<26}{:>9}{:>9}{:>9}{:>14}", "", "direct", "gateway", "added", "added at p99");
    let short = json!({"model": "chat", "prompt": "The tide", "max_tokens": 1});
    let with = |changes: Value| plimsoll_tests::models::merged(short.clone(), &changes);
    for (what, body) in [
        ("one token", with(json!({}))),
        ("one token, streamed", with(json!({"stream": true}))),
        ("one token, 32 KiB body", with(json!({"user": "a".repeat(32 << 10)}))),
    ] {
        let body = body.to_string();
        let pairs = std::iter::repeat_with(|| [&direct, &relayed].map(|url| milliseconds(&front, url, &body)));
        let pairs: Vec<_> = pairs.take(WARM_UP + RUNS).collect();
        let percentile = |way: usize, percent: usize| {
            let mut times: Vec<f64> = pairs[WARM_UP..].iter().map(|pair| pair[way]).collect();
            *times.select_nth_unstable_by(RUNS * percent / 100, f64::total_cmp).1
        };
        let (without, through, tail) = (percentile(0, 50), percentile(1, 50), percentile(1, 99) - percentile(0, 99));
        println!("{what:<26}{without:>9.3}{through:>9.3}{:>9.3}{tail:>14.3}", through - without);
    }
}

fn milliseconds(front: &Front, url: &str, body: &str) -> f64 {
    let (request, start) = (front.client.post(url).body(body.to_owned()), Instant::now());
    let mut response = request.send().unwrap().error_for_status().unwrap();
    response.read_exact(&mut [0]).unwrap();
    let elapsed = start.elapsed();
    response.bytes().unwrap();
    elapsed.as_secs_f64() * 1e3
}
