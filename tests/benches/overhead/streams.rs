//! Streams through the real sidecar, with SmolLM2's tokenizer, to a client that parses every event.

use std::time::{Duration, Instant};

use futures::future::join_all;
use plimsoll_client::Endpoint;
use plimsoll_tests::PATIENCE;
use plimsoll_tests::models::{merged, smollm2};
use plimsoll_tests::pod::Pod;
use plimsoll_tests::server::{CHAT, COMPLETIONS, Process, Server};
use serde_json::{Value, json};

use crate::stand_in::{CARD, Manner};
use crate::usage::Meter;
use crate::{Target, medians, print};

/// A step of a fast GPU, or of a small model on the CPU. With 256 streams it offers 64,000 tokens/s.
pub const PACE: Duration = Duration::from_millis(4);

/// The real sidecar and keeper, and a worker with the stand-in.
pub struct Replica {
    _engine: Process,
    pod: Pod,
}

impl Replica {
    pub fn start(manner: Manner) -> Self {
        let pod = Pod::start(smollm2(), &format!("--gpu-type {CARD} --max-sequences 2560"));
        let engine = Process::start(manner.command().args(pod.engine().get_args()));
        pod.await_state("Serving");
        Self { _engine: engine, pod }
    }

    pub fn sidecar(&self) -> &Server {
        &self.pod.sidecar
    }

    /// Tokens each second, and the sidecar's microseconds for each, from the first request to the last token.
    fn run(&self, route: &str, streams: usize, prompt: usize, output: usize) -> [f64; 2] {
        let request = request(route, prompt, output);
        medians(|| {
            let (meter, start) = (Meter::start(self.sidecar().process.pid()), Instant::now());
            self.stream(route, &request, streams);
            [(streams * output) as f64 / start.elapsed().as_secs_f64(), meter.each(streams * output).microseconds]
        })
    }

    fn stream(&self, route: &str, request: &Value, streams: usize) {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let endpoint = Endpoint::open(self.sidecar().api.parse().unwrap(), None, None, PATIENCE).await.unwrap();
            let read = async |_| {
                let (mut events, mut last) = (endpoint.stream(route, request.clone()).await.unwrap(), Value::Null);
                while let Some(event) = events.next().await.unwrap() {
                    last = event;
                }
                assert_eq!(last["usage"]["completion_tokens"], request["max_tokens"]);
            };
            join_all((0..streams).map(read)).await;
        });
    }
}

/// Text of about `tokens` tokens.
pub fn text(tokens: usize) -> String {
    const WORDS: [&str; 8] = [" the", " ship", " carries", " a", " heavy", " load", " of", " grain"];
    std::iter::repeat_with(|| WORDS[fastrand::usize(..WORDS.len())]).take(tokens).collect()
}

fn request(route: &str, prompt: usize, output: usize) -> Value {
    let input = match route {
        CHAT => json!({"messages": [{"role": "user", "content": text(prompt)}]}),
        _ => json!({"prompt": text(prompt)}),
    };
    let stop = ["\nQuestion:", "\nObservation:"];
    merged(
        input,
        &json!({"max_tokens": output, "ignore_eos": true, "stop": stop, "stream_options": {"include_usage": true}}),
    )
}

pub fn measure() {
    plimsoll_host::raise_open_file_limit();
    let (wanted, tenfold) = (Target::AtLeast(50_000.0), Target::AtMost(10.0));
    let report = |what: &str, [rate, microseconds]: [f64; 2]| {
        print(what, rate, "tokens/s", wanted);
        print("  the sidecar's CPU time for a token", microseconds, "µs", Target::None);
    };

    println!("256 streams through the sidecar, as fast as it takes them");
    let replica = Replica::start(Manner::Instant);
    report("completions", replica.run(COMPLETIONS, 256, 32, 256));
    report("chat", replica.run(CHAT, 256, 32, 256));
    let [few, many] = [256, 2560].map(|streams| replica.run(COMPLETIONS, streams, 32, 64)[1]);
    print("CPU time for ten times the streams", 10.0 * many / few, "times", tenfold);
    let [short, long] = [400, 4000].map(|prompt| replica.run(COMPLETIONS, 32, prompt, 256)[1]);
    print("CPU time for ten times the prompt, from 400", long / short, "times", tenfold);

    println!("The same with a step every {PACE:?}, which offers 64,000 tokens/s and leaves few to share a write");
    let replica = Replica::start(Manner::Paced(PACE));
    report("chat", replica.run(CHAT, 256, 32, 256));

    println!("One stream with a step every {PACE:?}, as on the CPU: what a step takes from the kernels' cores");
    let (request, steps) = (request(CHAT, 32, 150), 150);
    let [microseconds, sidecar, worker] = medians(|| {
        let meters = [replica.sidecar().process.pid(), replica.sidecar().worker()].map(Meter::start);
        replica.stream(CHAT, &request, 1);
        let [sidecar, worker] = meters.map(|meter| meter.each(steps));
        // The stand-in's own sleep is one.
        [sidecar.microseconds, sidecar.wake_ups, worker.wake_ups - 1.0]
    });
    print("the sidecar's CPU time", microseconds, "µs", Target::None);
    print("the sidecar's wake-ups", sidecar, "", Target::None);
    print("the worker's wake-ups", worker, "", Target::None);
}
