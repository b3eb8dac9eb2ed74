//! Times answers with drafts and without, on SmolLM2-135M-Instruct and 2 threads. Run it on a quiet machine.
//! Words on the command line choose the works whose names have them, and `RUNS` says how often to time each.
#![allow(clippy::unwrap_used)]

use std::time::Instant;
use std::{env, thread};

use plimsoll_tests::bench::Spread;
use plimsoll_tests::metrics::metric;
use plimsoll_tests::models::{SMOLLM2, smollm2};
use plimsoll_tests::server::{CHAT, Server};
use serde_json::{Value, json};

const PASSAGE: &str = "The harbour master walks the quay at six each morning. She reads the mark on every hull, and \
    writes the depth in a green notebook. A ship that sits too low may not sail until some of its cargo is back on \
    shore. The captains grumble, but none of them has lost a vessel in eleven winters, and the insurers in the city \
    have lowered their rates twice.";

const CODE: &str = "def total_weight(crates, limit):
    total = 0
    for crate in crates:
        if crate.is_empty():
            continue
        total += crate.weight + crate.packing
        if total > limit:
            raise ValueError(\"the cargo is too heavy for this ship\")
    return total";

const TOPICS: [&str; 16] = [
    "a lighthouse keeper",
    "a lost dog",
    "the first snow",
    "a night train",
    "an old violin",
    "a desert well",
    "two rival bakers",
    "a paper boat",
    "a broken clock",
    "a mountain guide",
    "a rainy wedding",
    "a shy robot",
    "the last ferry",
    "a secret garden",
    "a chess game",
    "a letter from home",
];

/// Requests that are sent at once.
struct Work {
    name: &'static str,
    prompts: Vec<String>,
    temperature: f64,
    max_tokens: usize,
}

fn works() -> Vec<Work> {
    let repeat = |_| format!("Repeat this text exactly, word for word:\n\n{PASSAGE}");
    let correct = |_| format!("Correct the spelling in this text:\n\n{}", PASSAGE.replace("ship", "shipp"));
    let rename = |_| format!("Rename the function to cargo_weight, and show the whole code:\n\n```python\n{CODE}\n```");
    let story = |index: usize| format!("Write a story about {}.", TOPICS[index]);
    let explain = |_| "Explain why the sea has tides.".to_owned();
    let mixed = |index: usize| if index.is_multiple_of(2) { repeat(index) } else { story(index) };
    let work = |name, count: usize, prompt: &dyn Fn(usize) -> String, temperature| Work {
        name,
        prompts: (0..count).map(prompt).collect(),
        temperature,
        max_tokens: if count == 1 { 128 } else { 64 },
    };
    vec![
        work("copy: repeat a passage", 1, &repeat, 0.0),
        work("copy: correct a passage", 1, &correct, 0.0),
        work("copy: edit code", 1, &rename, 0.0),
        work("copy: 4 at once", 4, &repeat, 0.0),
        work("open: a story", 1, &story, 0.0),
        work("open: an explanation", 1, &explain, 0.0),
        work("open: a story at 0.8", 1, &story, 0.8),
        work("busy: 16 stories at 0.8", 16, &story, 0.8),
        work("busy: 16, half copying", 16, &mixed, 0.0),
    ]
}

impl Work {
    /// The answers, and the output tokens each second.
    fn run(&self, server: &Server) -> (Vec<Value>, f64) {
        let ask = |prompt| {
            let (messages, Self { temperature, max_tokens, .. }) = (json!([{"role": "user", "content": prompt}]), self);
            let request =
                json!({"messages": messages, "temperature": temperature, "max_tokens": max_tokens, "seed": 1});
            server.answer(CHAT, &request)
        };
        let start = Instant::now();
        let answers: Vec<Value> = thread::scope(|scope| {
            let clients: Vec<_> = self.prompts.iter().map(|prompt| scope.spawn(move || ask(prompt))).collect();
            clients.into_iter().map(|client| client.join().unwrap()).collect()
        });
        let tokens: f64 = answers.iter().map(|answer| answer["usage"]["completion_tokens"].as_f64().unwrap()).sum();
        let rate = tokens / start.elapsed().as_secs_f64();
        (answers.into_iter().map(|mut answer| answer["choices"].take()).collect(), rate)
    }
}

fn main() {
    let runs: usize = env::var("RUNS").map_or(5, |runs| runs.parse().expect("RUNS is a count"));
    let words: Vec<String> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let is_chosen = |work: &Work| words.is_empty() || words.iter().any(|word| work.name.contains(word));
    let servers @ [_, drafting] = &["--draft-tokens 0", ""]
        .map(|flags| Server::serve(smollm2(), &format!("--device cpu --threads 2 --kv-tokens 4096 {flags}")));
    let counts = || ["draft_tokens_total", "draft_tokens_accepted_total"].map(|name| metric(drafting, name));

    println!("{SMOLLM2}, 2 threads: output tokens/s, the median of {runs} runs in turn");
    println!("{:<26}{:>8}{:>8}{:>8}{:>9}{:>10}", "", "off", "on", "ratio", "drafted", "accepted");
    for work in works().into_iter().filter(is_chosen) {
        let in_turn = |_| {
            let [(expected, off), (answers, on)] = servers.each_ref().map(|server| work.run(server));
            assert_eq!(answers, expected, "drafts changed the answer to {}", work.name);
            [off, on, on / off]
        };
        // An untimed run puts the prompts in the prefix cache, so that the rest time their decoding.
        in_turn(0);
        let before = counts();
        let figures: Vec<_> = (0..runs).map(in_turn).collect();
        let [off, on, ratio] = [0, 1, 2].map(|column| Spread::from_iter(figures.iter().map(|run| run[column])).median);
        let [drafted, accepted] = [0, 1].map(|column| (counts()[column] - before[column]) / runs as u64);
        println!("{:<26}{off:>8.0}{on:>8.0}{ratio:>8.2}{drafted:>9}{accepted:>10}", work.name);
    }
}
