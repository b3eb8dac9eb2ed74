//! How long a stream has to wait while another request's long prompt is taken in.

use std::thread;
use std::time::{Duration, Instant};

use plimsoll_tests::models::smollm2;
use plimsoll_tests::server::{COMPLETIONS, Server};
use serde_json::json;

use crate::stand_in::Manner;
use crate::streams::{PACE, Replica, text};
use crate::{Target, print};

const PROMPT: usize = 4000;

pub fn measure() {
    tokenizing();
    prefill();
}

fn tokenizing() {
    println!("A stream with a step every {PACE:?}, while the sidecar tokenizes 20,000 tokens");
    let (replica, request) = (Replica::start(Manner::Paced(PACE)), json!({"prompt": text(20_000)}));
    let (gap, took) = longest_gap(replica.sidecar(), || _ = replica.sidecar().answer("/tokenize", &request));
    print("tokenizing", milliseconds(took), "ms", Target::None);
    print("the stream's longest gap", milliseconds(gap), "ms", Target::None);
}

fn prefill() {
    println!("A stream of the real SmolLM2 on 2 threads, during a prefill of 4,000 tokens");
    let server = Server::serve(smollm2(), "--device cpu --threads 2");
    let step = server.report()["plan"]["limits"]["maxStepTokens"].as_u64().unwrap() as usize;
    let prefill =
        |prompt: &str| server.answer(COMPLETIONS, &json!({"prompt": prompt, "max_tokens": 1}))["usage"].take();
    let start = text(PROMPT - step);
    let (gap, took) =
        longest_gap(&server, || assert_eq!(prefill(&(start.clone() + &text(step)))["prompt_tokens"], PROMPT));

    // The deepest step is the slowest. With all before it in the prefix cache, it runs alone.
    let (_, one_step) = longest_gap(&server, || {
        let usage = prefill(&(start + " and" + &text(step - 2)));
        assert_eq!(usage["prompt_tokens_details"]["cached_tokens"], PROMPT - step);
    });
    print("the prefill", milliseconds(took), "ms", Target::None);
    print(&format!("one full step of {step} tokens, at its end"), milliseconds(one_step), "ms", Target::None);
    print("the stream's longest gap", milliseconds(gap), "ms", Target::AtMost(milliseconds(one_step)));
}

/// The longest that a stream waits for a token while `work` runs, and how long that takes.
fn longest_gap(server: &Server, work: impl FnOnce() + Send) -> (Duration, Duration) {
    // With its ids, even a token that has no text is an event.
    let request = json!({"prompt": "Once", "max_tokens": 4000, "ignore_eos": true, "return_token_ids": true});
    let mut stream = server.stream(COMPLETIONS, &request);
    stream.next().unwrap();
    thread::scope(|scope| {
        let (mut longest, mut last) = (Duration::ZERO, Instant::now());
        let working = scope.spawn(move || {
            work();
            last.elapsed()
        });
        while !working.is_finished() {
            stream.next().unwrap();
            longest = longest.max(std::mem::replace(&mut last, Instant::now()).elapsed());
        }
        (longest, working.join().unwrap())
    })
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}
