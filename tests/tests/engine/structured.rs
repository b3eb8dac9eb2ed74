//! Structured output, biases and least lengths, on both back ends.

use std::{fs, thread};

use plimsoll_tests::cgroup::Cgroup;
use plimsoll_tests::eventually;
use plimsoll_tests::gpu::Gpu;
use plimsoll_tests::metrics::metric;
use plimsoll_tests::models::{LLAMA3_ROPE, RAGGED, TIED, merged, smollm2, tiny};
use plimsoll_tests::program::plimsoll;
use plimsoll_tests::server::{CHAT, COMPLETIONS, Server, Signal, signal};
use serde_json::{Value, json};

use crate::constraint_limits::assert_within_plan;

pub fn constrained(outputs: Value) -> Value {
    json!({"prompt": "a", "max_tokens": 400, "temperature": 1.5, "seed": 1, "structured_outputs": outputs})
}

fn ship() -> Value {
    let port = json!({"enum": ["Åland", "Hull"]});
    json!({"type": "object", "required": ["name", "tons", "ports"], "additionalProperties": false, "properties": {
        "name": {"type": "string", "maxLength": 12},
        "tons": {"type": "integer", "minimum": 1, "maximum": 999},
        "ports": {"type": "array", "items": port, "minItems": 1, "maxItems": 2},
    }})
}

#[track_caller]
fn assert_is_ship(text: &str) {
    let ship: Value = text.parse().unwrap_or_else(|error| panic!("{error}: {text:?}"));
    let ports = ship["ports"].as_array().unwrap();
    assert!(ship.as_object().unwrap().len() == 3 && ship["name"].as_str().unwrap().chars().count() <= 12, "{ship}");
    assert!((1..=999).contains(&ship["tons"].as_u64().unwrap()) && (1..=2).contains(&ports.len()), "{ship}");
    assert!(ports.iter().all(|port| port == "Åland" || port == "Hull"), "{ship}");
}

#[track_caller]
pub fn finished_text(server: &Server, request: &Value) -> String {
    let choice = server.complete(request);
    assert_eq!(choice["finish_reason"], "stop", "{choice}");
    choice["text"].as_str().unwrap().into()
}

/// The process that runs grammars for `parent`.
pub fn guide_of(parent: u32) -> Option<u32> {
    fs::read_dir("/proc").unwrap().flatten().find_map(|entry| {
        let read = |name| fs::read_to_string(entry.path().join(name)).ok();
        let is_it = read("cmdline")? == "plimsoll\0guide\0" && read("status")?.contains(&format!("PPid:\t{parent}\n"));
        entry.file_name().to_str()?.parse().ok().filter(|_| is_it)
    })
}

/// A random model at a high temperature obeys nothing but its masks. All of these run at once.
fn assert_obeys(server: &Server) {
    thread::scope(|scope| {
        for seed in 0..3 {
            let text = move |outputs, ignore_eos: bool| {
                finished_text(server, &merged(constrained(outputs), &json!({"seed": seed, "ignore_eos": ignore_eos})))
            };
            scope.spawn(move || assert_is_ship(&text(json!({"json": ship()}), seed == 0)));
            scope.spawn(move || {
                let choices = [" né 🙂", "a.b", "a"];
                assert!(choices.contains(&text(json!({"choice": choices}), false).as_str()));
                let digits = text(json!({"regex": r"\d{40}"}), false);
                assert!(digits.len() == 40 && digits.bytes().all(|byte| byte.is_ascii_digit()), "{digits}");
            });
        }
        let eager =
            json!({"prompt": "a", "logit_bias": {"70": 100}, "stop_token_ids": [70], "logprobs": 1, "temperature": 0});
        let lengths = [0, 6].map(|least| {
            server.answer(COMPLETIONS, &merged(eager.clone(), &json!({"min_tokens": least})))["usage"]["completion_tokens"].take()
        });
        assert_eq!(lengths, [1, 7]);
    });
}

#[test]
fn output_has_its_form_with_each_kind_of_tokenizer() {
    // The cache holds one request of full length, so the others are pre-empted.
    for (model, flags) in [(TIED, ""), (RAGGED, "--kv-tokens 416"), (TIED, "--random-weights")] {
        let server = Server::serve(&tiny(model), &format!("--threads 1 {flags}"));
        assert_eq!(guide_of(server.worker()), None, "it starts only when it is needed");
        assert_obeys(&server);
    }
}

#[test]
fn on_the_gpu_output_has_its_form_and_nothing_is_allocated() {
    let gpu = Gpu::new("");
    let server = gpu.serve(&tiny(LLAMA3_ROPE), "--max-sequences 8 --max-step-tokens 32");
    let allocations = gpu.count("allocations");
    assert_obeys(&server);
    assert!(gpu.count("allocations") == allocations && gpu.count("graphLaunches") > 40);
}

#[test]
fn log_probabilities_are_the_models_own() {
    let server = Server::serve(&tiny(TIED), "");
    let request = json!({"prompt": "a", "max_tokens": 1, "logprobs": 5, "temperature": 0});
    let masked = merged(request.clone(), &json!({"structured_outputs": {"regex": "7+"}, "logit_bias": {"70": -9}}));
    let [free, masked] = [request, masked].map(|request| server.complete(&request)["logprobs"].take());
    assert!(masked["tokens"][0] == "7" && masked["token_logprobs"][0].as_f64() < free["token_logprobs"][0].as_f64());
    for (token, logprob) in free["top_logprobs"][0].as_object().unwrap() {
        assert_eq!(&masked["top_logprobs"][0][token], logprob);
    }
}

#[test]
fn in_chat_a_sentencepiece_model_keeps_the_space_that_a_constraint_opens_with() {
    let server = Server::serve(&tiny(RAGGED), "");
    let chat = json!({"messages": [{"role": "user", "content": "hi"}], "structured_outputs": {"choice": [" a b"]}});
    assert_eq!(server.answer(CHAT, &chat)["choices"][0]["message"]["content"], " a b");
}

#[test]
fn slow_grammar_checks_hold_up_neither_plain_requests_nor_other_constraints() {
    let server = Server::serve(&tiny(TIED), "");
    let known = constrained(json!({"regex": "a"}));
    finished_text(&server, &known);
    let slow = |index| server.send_unread(COMPLETIONS, &constrained(ambiguous(&format!("{index}"))), 1);
    let _clients: Vec<_> = (0..200).map(slow).collect();
    let refused = || metric(&server, r#"refusals_total{reason="invalid_request_error"}"#);
    eventually("the checks have begun", || (refused() > 0).then_some(()));
    server.complete(&json!({"prompt": "a", "max_tokens": 1}));
    assert_eq!(finished_text(&server, &known), "a");
    assert_eq!(finished_text(&server, &constrained(json!({"regex": "b"}))), "b");
    assert!(refused() < 100);
}

/// After its opening it is so ambiguous that each byte costs far more than the one before.
fn ambiguous(opening: &str) -> Value {
    let splits: Vec<String> = (2..30).map(|parts| "part ".repeat(parts)).collect();
    json!({"grammar": format!("start: \"{opening}\" part\npart: \"7\" | {}", splits.join("| "))})
}

/// Its text is small, but each part doubles the schema that it stands for.
fn exploding_schema() -> Value {
    let either = |part| json!({"anyOf": [{"required": [format!("a{part}")]}, {"required": [format!("b{part}")]}]});
    json!({"type": "object", "allOf": (0..40).map(either).collect::<Vec<_>>()})
}

#[test]
fn a_constraint_that_is_bad_or_too_costly_gets_400_and_harms_nobody() {
    let server = Server::serve(&tiny(TIED), "");
    // These two overflow the stack and the heap.
    let chain: String = (0..9000).map(|link| format!("T{link}: T{}\n", link + 1)).collect();
    let lexemes: Vec<String> = (0..6000).map(|index| format!("\"<\" \"{index}\"")).collect();
    for (outputs, words) in [
        (json!({"regex": "(a"}), "unclosed group"),
        (json!({"json": {"type": "array", "maxItems": "many"}}), "maxItems"),
        (json!({"regex": "a".repeat(200_000)}), "the limit is 131072"),
        (json!({"grammar": format!("start: T0\n{chain}T9000: \"a\"")}), "the limit of"),
        (json!({"json": exploding_schema()}), "schema too large"),
        (json!({"grammar": format!("start: {}", lexemes.join(" | "))}), "the limit of"),
        (ambiguous("1 2 3"), "the grammar cannot be used"),
    ] {
        let (status, answer) = server.post(COMPLETIONS, &constrained(outputs));
        assert!(status == 400 && answer["error"]["message"].as_str().unwrap().contains(words), "{answer}");
    }
    assert_eq!(guide_of(server.worker()), None, "none of them reached the worker");

    // No check can see all of a grammar, and this one turns ambiguous only after the text that a check makes up.
    let late = merged(constrained(ambiguous(&"1".repeat(300))), &json!({"ignore_eos": true}));
    thread::scope(|scope| {
        scope.spawn(|| assert_is_ship(&finished_text(&server, &constrained(json!({"json": ship()})))));
        let (status, answer) = server.post(COMPLETIONS, &late);
        assert!(status == 400 && answer.to_string().contains("constraint_failed"), "{answer}");
    });
    assert_eq!(server.report()["restarts"], 0);
}

#[test]
fn a_real_model_keeps_to_its_schema_and_its_plan_and_outlasts_kills() {
    let Some(cgroup) = Cgroup::memory(768) else { return };
    let server = Server::start(&mut cgroup.wrap(plimsoll("serve").arg(smollm2()))).ready();
    server.allow_faults();
    let plan = server.report()["plan"].take();
    assert_eq!(plan["limits"]["maxContext"], 8192);

    let format = json!({"type": "json_schema", "json_schema": {"name": "ship", "schema": ship()}});
    let messages = json!([{"role": "user", "content": "Describe a ship in JSON."}]);
    let answer = server.answer(CHAT, &json!({"messages": messages, "response_format": format, "temperature": 0}));
    assert_is_ship(answer["choices"][0]["message"]["content"].as_str().unwrap());
    assert_within_plan(&server);

    let request = constrained(json!({"regex": r"(\d[a-z]){30}"}));
    let undisturbed = finished_text(&server, &request);
    let mut text = String::new();
    for (index, chunk) in server.stream(COMPLETIONS, &request).enumerate() {
        text += chunk["choices"][0]["text"].as_str().unwrap();
        match index {
            3 => signal(guide_of(server.worker()).unwrap(), Signal::KILL),
            25 => signal(server.worker(), Signal::KILL),
            _ => {}
        }
    }
    assert_eq!((text.len(), &text), (60, &undisturbed));
    let report = server.report();
    assert_eq!((&report["restarts"], &report["ooms"]), (&json!(1), &json!([])));
}
