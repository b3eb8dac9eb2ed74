//! Compares a server with what transformers computes, as `tests/reference` records it.

use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::metrics::metric;
use crate::models::{DEEPSEEK_FP8, MINIMAX_FP8, NEMOTRON_H, NEMOTRON_LATENT, merged};
use crate::server::{CHAT, COMPLETIONS, Server, Signal, signal};

/// One prompt, and its greedy continuation.
#[derive(Deserialize)]
pub struct Case {
    /// The adapter that it is for, if any.
    model: Option<String>,
    prompt: Option<String>,
    repeat: Option<usize>,
    messages: Option<Value>,
    /// The prompt's tokens.
    pub prompt_ids: Vec<u32>,
    prompt_logprobs: Vec<f64>,
    output_ids: Vec<u32>,
    output_text: String,
    output_logprobs: Vec<f64>,
    margin: Vec<f64>,
}

/// The cases in a file that `record.py` wrote.
pub fn cases(file: &Path) -> Vec<Case> {
    let mut recorded: Value = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
    serde_json::from_value(recorded["cases"].take()).unwrap()
}

/// How close a server must come.
#[derive(Clone, Copy)]
pub struct Tolerance {
    /// In each case, on the mean error of the log probabilities.
    pub mean: f64,
    /// On any one of them.
    pub worst: f64,
    /// Where the best token leads by more than this, it must be chosen.
    pub margin: f64,
    /// The share of a case's tokens that may be further off than all that.
    pub outliers: f64,
}

impl Tolerance {
    /// No difference at all.
    pub const NONE: Self = Self { mean: 0.0, worst: 0.0, margin: 0.0, outliers: 0.0 };
    /// For the CPU back end.
    pub const CPU: Self = Self { mean: 0.01, worst: 0.2, margin: 0.15, ..Self::NONE };
    /// For the CUDA back end, whose activations are in 16 bits.
    pub const CUDA: Self = Self { mean: 0.06, worst: 0.6, margin: 0.6, ..Self::NONE };
    /// For weights that are rounded to 8 bits, on either.
    pub const INT8: Self = Self { mean: 0.06, worst: 0.6, margin: 0.6, ..Self::NONE };
    /// For a KV cache in 8 bits, on either.
    pub const FP8: Self = Self { mean: 0.15, worst: 1.5, margin: 1.0, ..Self::NONE };

    /// The same for the tiny checkpoint `name`, with activations in 16 bits. Behind a sigmoid router the last expert
    /// weighs as much as the first, so a token is far off if rounding breaks a tie the other way.
    pub fn for_routing_of(self, name: &str) -> Self {
        let is_sigmoid = [NEMOTRON_H, NEMOTRON_LATENT, MINIMAX_FP8, DEEPSEEK_FP8].contains(&name);
        if is_sigmoid { Self { margin: f64::INFINITY, outliers: 0.05, ..self } } else { self }
    }

    /// The mean and the worst of `errors`, but for the outliers, and whether they are within it.
    pub fn judge(self, errors: &[f64]) -> (f64, f64, bool) {
        let mut sorted = errors.to_vec();
        sorted.sort_by(f64::total_cmp);
        let (mean, worst) = mean_and_worst(&sorted[..errors.len() - (self.outliers * errors.len() as f64) as usize]);
        (mean, worst, mean <= self.mean && worst <= self.worst)
    }
}

/// Asserts that `server` tokenizes, scores and continues each case as transformers does. Prints the errors.
pub fn assert_agrees(server: &Server, cases: &[Case], tolerance: Tolerance) {
    compare(server, cases, tolerance, true);
}

/// The same for the scores alone, which take a step for each case and not one for each token.
pub fn assert_scores_agree(server: &Server, cases: &[Case], tolerance: Tolerance) {
    compare(server, cases, tolerance, false);
}

/// The mean and the worst error of the scores of all the cases together.
pub fn score_errors(server: &Server, cases: &[Case], margin: f64) -> (f64, f64) {
    mean_and_worst(&Vec::from_iter(cases.iter().flat_map(|case| case.teacher_forced_errors(server, margin))))
}

fn compare(server: &Server, cases: &[Case], tolerance: Tolerance, generates: bool) {
    let check = |case: &Case| {
        let mut errors = case.teacher_forced_errors(server, tolerance.margin);
        let (mean, worst, agrees) = tolerance.judge(&errors);
        assert!(agrees, "{:?} differs from transformers by {mean} in the mean, {worst} at worst", case.output_text);
        if generates {
            errors.extend(case.continuation_errors(server, tolerance.margin));
        }
        errors
    };
    // All at once, so that steps mix prompts and decoding.
    let all: Vec<f64> = thread::scope(|scope| {
        let checks: Vec<_> = cases.iter().map(|case| scope.spawn(move || check(case))).collect();
        checks.into_iter().flat_map(|check| check.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
    });
    let (mean, worst) = mean_and_worst(&all);
    println!("{} log probabilities: mean error {mean:.5}, worst {worst:.4}", all.len());
    assert!(tolerance.judge(&all).2);
}

/// Asserts that an answer from the prefix cache, with drafts, after pre-emption and across a kill, scores as its tokens
/// do in a plain prefill. The server must have a cache of 512 tokens.
pub fn assert_consistent_however_it_is_computed(server: &Server, tolerance: Tolerance) {
    assert_consistent_for(server, None, tolerance);
}

/// The same for a `model` such as an adapter.
pub fn assert_consistent_for(server: &Server, model: Option<&str>, tolerance: Tolerance) {
    const PROMPT: usize = 100;
    server.allow_faults();
    let prompt: Vec<u64> = (0..PROMPT as u64).map(|index| 5 + index * index % 200).collect();
    server.complete(&json!({"model": model, "prompt": prompt, "max_tokens": 1}));
    // With two tokens to choose from, some drafts are right and some are wrong.
    let request = json!({"prompt": prompt, "max_tokens": 300, "temperature": 0, "logit_bias": {"70": 100, "71": 100},
        "logprobs": 0, "return_token_ids": true, "model": model});
    let once = server.answer(COMPLETIONS, &merged(request.clone(), &json!({"max_tokens": 60})));
    // A state is copied a block before the prompt's end, and allows no drafts.
    let has_state = server.report()["plan"]["limits"]["stateSlots"] != 0;
    assert_eq!(once["usage"]["prompt_tokens_details"]["cached_tokens"], if has_state { 80 } else { 96 });
    assert_eq!(metric(server, "draft_tokens_accepted_total") == 0, has_state);

    // Both fit at first, and either outgrows the cache even if drafts take it far ahead of the other.
    let preempted = thread::scope(|scope| {
        signal(server.worker(), Signal::STOP);
        let clients = [1, 2].map(|first| {
            let changes =
                json!({"prompt": ([&[first][..], &prompt, &prompt, &prompt[..29]].concat()), "max_tokens": 60});
            let request = merged(request.clone(), &changes);
            scope.spawn(move || vec![server.answer(COMPLETIONS, &request)])
        });
        server.await_report("both wait", |report| report["requests"]["waiting"] == 2);
        signal(server.worker(), Signal::CONT);
        clients.map(|client| client.join().unwrap())
    });
    assert!(metric(server, "preemptions_total") > 0);

    // So small a model can be done before the signal arrives.
    let killed = (1..=10).find_map(|restarts| {
        let (worker, mut stream) = (server.worker(), server.stream(COMPLETIONS, &request));
        let mut chunks: Vec<Value> = stream.by_ref().take(3).collect();
        signal(worker, Signal::KILL);
        chunks.extend(stream);
        server.await_report("it serves again", |report| report["restarts"] == restarts && report["state"] == "Serving");
        (metric(server, "resumes_total") > 0).then_some(chunks)
    });
    for chunks in [vec![once], killed.expect("no kill fell within the answer")].into_iter().chain(preempted) {
        let column = |path: &str| -> Vec<Value> {
            chunks.iter().filter_map(|chunk| chunk["choices"][0].pointer(path)?.as_array()).flatten().cloned().collect()
        };
        let (prompt, logprobs) = (column("/prompt_token_ids"), column("/logprobs/token_logprobs"));
        let tokens = [&prompt[..], &column("/token_ids")].concat();
        let scored =
            server.complete(&json!({"model": model, "prompt": tokens, "echo": true, "logprobs": 0, "max_tokens": 0}));
        let wanted = &scored["logprobs"]["token_logprobs"].as_array().unwrap()[prompt.len()..];
        let errors: Vec<f64> = logprobs
            .iter()
            .zip(wanted)
            .map(|(got, wanted)| (got.as_f64().unwrap() - wanted.as_f64().unwrap()).abs())
            .collect();
        let (mean, worst, agrees) = tolerance.judge(&errors);
        assert!([60, 300].contains(&errors.len()) && agrees, "{mean}, {worst}");
    }
}

/// The mean of `errors`, and the largest.
pub fn mean_and_worst(errors: &[f64]) -> (f64, f64) {
    (errors.iter().sum::<f64>() / errors.len() as f64, errors.iter().copied().fold(0.0, f64::max))
}

impl Case {
    fn teacher_forced_errors(&self, server: &Server, margin: f64) -> Vec<f64> {
        let ids = [&self.prompt_ids[..], &self.output_ids].concat();
        let scored =
            server.complete(&json!({"model": self.model, "prompt": ids, "echo": true, "logprobs": 1, "max_tokens": 0}));
        let column = |name: &str| scored["logprobs"][name].as_array().unwrap();
        let (logprobs, top) = (column("token_logprobs"), column("top_logprobs"));
        assert!(logprobs.len() == ids.len() && logprobs[0].is_null());

        // The token itself is listed beside the best one, unless it is the best one.
        for (top, _) in top[self.prompt_ids.len()..].iter().zip(&self.margin).filter(|(_, lead)| **lead > margin) {
            assert_eq!(top.as_object().unwrap().len(), 1, "{top} differs from transformers in {:?}", self.output_text);
        }
        let wanted = self.prompt_logprobs.iter().chain(&self.output_logprobs);
        logprobs[1..].iter().zip(wanted).map(|(got, wanted)| (got.as_f64().unwrap() - wanted).abs()).collect()
    }

    /// The errors of the tokens that it generates, for as long as they are the recorded ones.
    fn continuation_errors(&self, server: &Server, margin: f64) -> Vec<f64> {
        let text = || self.prompt.as_ref().unwrap().repeat(self.repeat.unwrap_or(1));
        let (route, prompt) = match &self.messages {
            Some(messages) => (CHAT, json!({"messages": messages, "logprobs": true})),
            None => (COMPLETIONS, json!({"prompt": text(), "logprobs": 0})),
        };
        let settings = json!({"model": self.model, "temperature": 0, "max_tokens": self.output_ids.len(), "return_token_ids": true});
        let choice = &server.answer(route, &merged(prompt, &settings))["choices"][0];
        assert_eq!(choice["prompt_token_ids"], json!(self.prompt_ids));

        let same = (0..).zip(&self.output_ids).take_while(|(step, id)| choice["token_ids"][step] == **id).count();
        if let Some(&lead) = self.margin.get(same) {
            assert!(lead <= margin, "{choice} parts from {:?}", self.output_text);
        } else if !self.output_text.contains(char::REPLACEMENT_CHARACTER) {
            // Decoders differ in how they replace broken characters, and in a space that opens the text.
            let text = choice["text"].as_str().or(choice["message"]["content"].as_str()).unwrap();
            assert!(text == self.output_text || text.strip_prefix(' ') == Some(&self.output_text), "{choice}");
        }
        let logprobs = &choice["logprobs"];
        let got = |step| logprobs["token_logprobs"][step].as_f64().or(logprobs["content"][step]["logprob"].as_f64());
        (0..same).map(|step| (got(step).unwrap() - self.output_logprobs[step]).abs()).collect()
    }
}
