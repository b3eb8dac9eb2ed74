//! Times the same requests to one real server, directly and through the gateway, in turn. Run it on a quiet machine.
#![allow(clippy::unwrap_used)]

#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/gateway/front.rs"]
mod front;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../tests/gateway/scripted.rs"]
mod scripted;

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Instant;

use serde_json::{Value, json};

use crate::front::{Front, real};
use crate::scripted::with_scripted;

const WARM_UP: usize = 200;
const RUNS: usize = 2000;
const STREAMS: usize = 256;
const TOKENS: usize = 400;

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
    let stream = with(json!({"max_tokens": TOKENS, "stream": true, "ignore_eos": true, "temperature": 1}));
    let mut rates = [(); 5].map(|()| relay_rate(&server.api, &stream));
    rates.sort_by(f64::total_cmp);
    println!("\n{STREAMS} streams at once: {:.0} tokens/s ({:.0} to {:.0})", rates[2], rates[0], rates[4]);
}

/// The replica plays back what the real `server` sent, with a write for each token, so that no model takes the cores.
fn relay_rate(server: &str, request: &Value) -> f64 {
    let (front, replica) = with_scripted("");
    let ask = || front.post(front::COMPLETIONS, request).error_for_status().unwrap().text().unwrap();
    thread::scope(|scope| {
        let first = scope.spawn(ask);
        let (call, mut socket) = (replica.next(), TcpStream::connect(server).unwrap());
        write!(socket, "{}\r\nconnection: close\r\n\r\n{}", call.head.trim_end(), call.body).unwrap();
        let recorded: &str = io::read_to_string(socket).unwrap().leak();
        call.write(recorded);
        let (whole, start) = (first.join().unwrap(), Instant::now());
        let clients = Vec::from_iter((0..STREAMS).map(|_| scope.spawn(ask)));
        let calls = Vec::from_iter((0..STREAMS).map(|_| replica.next()));
        recorded.split_inclusive("\n\n").for_each(|event| calls.iter().for_each(|call| call.write(event)));
        assert!(clients.into_iter().all(|client| client.join().unwrap() == whole));
        (STREAMS * TOKENS) as f64 / start.elapsed().as_secs_f64()
    })
}

fn milliseconds(front: &Front, url: &str, body: &str) -> f64 {
    let (request, start) = (front.client.post(url).body(body.to_owned()), Instant::now());
    let mut response = request.send().unwrap().error_for_status().unwrap();
    response.read_exact(&mut [0]).unwrap();
    let elapsed = start.elapsed();
    response.bytes().unwrap();
    elapsed.as_secs_f64() * 1e3
}
