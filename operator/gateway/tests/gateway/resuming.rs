//! Streams that outlive their replica.

use std::io::{BufRead, BufReader};
use std::path::Path;

use plimsoll_tests::models::{MISTRAL, TIED, merged, tiny};
use plimsoll_tests::server::{Signal, signal, try_signal};
use plimsoll_tests::{adapters, eventually, scripted};
use reqwest::blocking::Response;
use serde_json::{Value, json};

use crate::front::{COMPLETIONS, Front, id, question, real, real_of, send};
use crate::scripted::with_scripted;
use crate::wire::{Fault, Wire};

/// The data of each event, with `[DONE]` as a string.
pub fn events(response: Response) -> Vec<Value> {
    assert_eq!(response.status(), 200, "{}", response.text().unwrap());
    assert!(response.headers().keys().all(|name| !name.as_str().contains("journal")));
    let lines = BufReader::new(response).lines().map(Result::unwrap).inspect(|line| assert!(!line.starts_with(": ~")));
    lines.filter_map(|line| line.strip_prefix("data: ").map(|data| data.parse().unwrap_or(data.into()))).collect()
}

/// Each choice's events together, with ids and times as the order in which they first came.
fn comparable(mut events: Vec<Value>) -> Vec<Value> {
    fn rename(value: &mut Value, seen: &mut Vec<Value>) {
        value.as_array_mut().into_iter().flatten().for_each(|item| rename(item, seen));
        for (name, field) in value.as_object_mut().into_iter().flatten() {
            match &**name {
                "e2e_latency" => *field = Value::Null,
                "id" | "item_id" | "call_id" if field.is_number() => {}
                "id" | "item_id" | "call_id" | "created" | "created_at" => {
                    let place = seen.iter().position(|it| it == field).unwrap_or(seen.len());
                    seen.push(std::mem::replace(field, place.into()));
                }
                _ => rename(field, seen),
            }
        }
    }
    let choice = |event: &Value| {
        event["choices"][0]["index"].as_u64().or(event["meta_info"].as_object().and(event["index"].as_u64()))
    };
    events.sort_by_key(|event| choice(event).unwrap_or(u64::MAX));
    let mut seen = Vec::new();
    events.iter_mut().for_each(|event| rename(event, &mut seen));
    events
}

/// Cuts each request's stream after each of `cuts` more tokens.
fn assert_resumed(model: &Path, flags: &str, cuts: &[usize], requests: &[(&str, Value)]) {
    let (front, (_server, endpoint)) = (Front::start(""), real_of(model, flags));
    let wire = Wire::to(&endpoint);
    // Enough that none need be waited for while it rests.
    (0..16).for_each(|name| front.add(&name.to_string(), wire.endpoint.clone()));
    for (route, request) in requests {
        let ask = |salt: &str| {
            let request = merged(request.clone(), &json!({"stream": true, "cache_salt": format!("{route}{salt}")}));
            comparable(events(front.post(&format!("/team/chat{route}"), &request)))
        };
        let undisturbed = ask("a");
        cuts.iter().for_each(|&records| wire.fail_after(records, Fault::Cut));
        assert_eq!(ask("b"), undisturbed, "{route}");
        assert!(wire.has_had_its_faults() && undisturbed.iter().all(|it| it["error"].is_null()), "{undisturbed:?}");
    }
    front.await_metric(&format!(r#"resumes_total{{outcome="ok"}} {}"#, cuts.len() * requests.len()));
    front.await_metric("resumable_bytes 0");
}

#[test]
fn every_event_is_as_it_would_have_been_with_seeds_choices_constraints_and_adapters() {
    let usage = json!({"include_usage": true});
    let sampled =
        json!({"max_tokens": 30, "ignore_eos": true, "seed": 5, "repetition_penalty": 1.3, "stream_options": usage});
    let completion =
        json!({"prompt": ["The tide", "is in"], "n": 3, "echo": true, "logprobs": 2, "stop": ["e t", "zz"]});
    let constrained = json!({"model": adapters::MIXED[0], "prompt": "The tide", "guided_regex": "(ab|cd){40}"});
    let tgi = json!({"max_new_tokens": 30, "seed": 1, "do_sample": true, "details": true, "top_n_tokens": 2});
    let sampling = json!({"max_new_tokens": 20, "n": 2, "sampling_seed": 1, "ignore_eos": true});
    let scores = json!({"return_logprob": true, "logprob_start_len": 0, "top_logprobs_num": 2});
    assert_resumed(
        &tiny(MISTRAL),
        &adapters::flags(&adapters::MIXED[..1]),
        &[1, 3, 9],
        &[
            ("/v1/completions", merged(sampled.clone(), &completion)),
            ("/v1/completions", merged(sampled, &constrained)),
            ("/generate_stream", json!({"inputs": "The tide", "parameters": tgi})),
            ("/generate", merged(json!({"text": "The tide", "sampling_params": sampling}), &scores)),
        ],
    );
}

#[test]
fn so_is_every_event_of_reasoning_and_a_tool_call_in_each_api() {
    let (model, messages) = (scripted::agent(), json!([{"role": "user", "content": "Tide?"}]));
    let tool = json!({"type": "function", "name": "tide", "parameters": {"type": "object"}});
    let thinking = json!({"type": "enabled", "budget_tokens": 1024});
    let own_tool = json!({"name": "tide", "input_schema": {"type": "object"}});
    // The last cut comes after the last token, and before the stream's end.
    assert_resumed(
        model.path(),
        "",
        &[2, 3, 1, 1, 2],
        &[
            ("/v1/chat/completions", json!({"messages": messages, "tools": [{"type": "function", "function": tool}]})),
            ("/v1/responses", json!({"input": "Tide?", "tools": [tool]})),
            (
                "/v1/messages",
                json!({"messages": messages, "tools": [own_tool], "max_tokens": 99, "thinking": thinking}),
            ),
        ],
    );
}

fn long() -> Value {
    merged(question(), &json!({"stream": true, "max_tokens": 400, "n": 4, "temperature": 1}))
}

fn texts(events: &[Value]) -> [String; 4] {
    let choices = events.iter().map(|event| &event["choices"][0]);
    [0, 1, 2, 3]
        .map(|index| choices.clone().filter(|it| it["index"] == index).filter_map(|it| it["text"].as_str()).collect())
}

#[test]
fn a_stream_outlasts_a_drain_and_then_a_kill_and_waits_for_the_next_replica() {
    let (front, (last, endpoint)) = (Front::start(""), real(""));
    let request = merged(long(), &json!({"seed": 1}));
    let wanted = texts(&Vec::from_iter(last.stream("/v1/completions", &request)));
    let asked = send(front.request(COMPLETIONS, &request));
    let reader = std::thread::spawn(move || events(asked.join().unwrap()));
    for (name, fault) in [("drained", Signal::TERM), ("killed", Signal::KILL)] {
        // Its choices take turns, so that it has many steps to be stopped at.
        let (server, endpoint) = real("--max-sequences 1 --drain-for 1 --stall-after 600");
        server.allow_faults();
        let worker = server.worker();
        front.await_held(1);
        front.add(name, endpoint);
        while !server.admin("/metrics").1.contains("time_to_first_token_seconds_count 1") {}
        signal(worker, Signal::STOP);
        signal(server.process.pid(), fault);
        front.await_held(1);
        front.gateway.directory.set_replica(&id("team/chat"), name, None);
        try_signal(worker, Signal::KILL);
    }
    front.add("last", endpoint);
    assert_eq!(texts(&reader.join().unwrap()), wanted);
    front.await_metric(r#"resumes_total{outcome="ok"} 2"#);
    front.await_metric(r#"requests_total{code="200"} 1"#);
}

#[test]
fn a_replica_that_falls_silent_is_left() {
    let (front, (_server, endpoint)) = (Front::start(""), real(""));
    let wire = Wire::to(&endpoint);
    front.add("lost", wire.endpoint.clone());
    // Only one that has given a report is expected to give more.
    assert_eq!(front.post(COMPLETIONS, &question()).status(), 200);
    eventually("it has reported", || wire.has_passed_a_report().then_some(()));
    wire.fail_after(5, Fault::Silence);
    let response = front.post(COMPLETIONS, &long());
    front.add("well", endpoint);
    let all = events(response);
    assert_eq!(all.iter().filter(|event| event["choices"][0]["finish_reason"] == "length").count(), 4);
    front.await_metric(r#"resumes_total{outcome="ok"} 1"#);
}

#[test]
fn a_stream_waits_out_replicas_that_do_not_have_its_adapter_yet() {
    let ((front, loading), (_server, endpoint)) = (with_scripted(""), real(""));
    let (wire, directory) = (Wire::to(&endpoint), &front.gateway.directory);
    directory.set_replica(&id("team/chat"), "only", Some(wire.endpoint.clone()));
    wire.fail_after(5, Fault::Cut);
    let response = front.post(COMPLETIONS, &long());
    directory.set_replica(&id("team/chat"), "only", None);
    front.add("loading", loading.endpoint.clone());
    (0..4).for_each(|_| loading.next().answer(503, &json!({})));
    let last = loading.next();
    front.add("well", endpoint);
    last.answer(424, &json!({}));
    assert_eq!(events(response).iter().filter(|event| event["choices"][0]["finish_reason"] == "length").count(), 4);
}

#[test]
fn one_that_cannot_be_resumed_ends_in_a_typed_event() {
    for (gateway, model, flags, kind) in [
        ("", MISTRAL, "", "cannot_resume"),
        ("", TIED, "--quantize int8", "cannot_resume"),
        ("--max-resumable 1Mi", TIED, "", "replica_failed"),
    ] {
        let (front, (_first, endpoint), (_next, other)) =
            (Front::start(gateway), real(""), real_of(&tiny(model), flags));
        let wire = Wire::to(&endpoint);
        front.add("first", wire.endpoint.clone());
        wire.fail_after(5, Fault::Cut);
        // The first has a second's rest after its fault, and is then gone.
        let response = front.post(COMPLETIONS, &merged(long(), &json!({"user": "a".repeat(1 << 20)})));
        front.gateway.directory.set_replica(&id("team/chat"), "first", None);
        front.add("next", other);
        let all = events(response);
        assert!(
            all.len() > 2 && all[all.len() - 2]["error"]["type"] == kind && all[all.len() - 1] == "[DONE]",
            "{all:?}"
        );
        front.await_metric(r#"resumes_total{outcome="failed"} 1"#);
    }
}

#[test]
fn a_request_that_kills_each_replica_is_stopped_whether_or_not_it_gets_further() {
    for (records, replicas) in [(0, 4), (1, 9)] {
        let (front, (_server, endpoint)) = (Front::start(""), real(""));
        let wire = Wire::to(&endpoint);
        (0..9).for_each(|name| front.add(&name.to_string(), wire.endpoint.clone()));
        (0..replicas).for_each(|replica| wire.fail_after(if replica == 0 { 1 } else { records }, Fault::Cut));
        let all = events(front.post(COMPLETIONS, &long()));
        assert!(wire.has_had_its_faults() && all[all.len() - 2]["error"]["type"] == "replica_failed", "{all:?}");
    }
}

#[test]
fn a_stream_of_an_earlier_engine_ends_in_a_typed_event_and_not_in_half_of_one() {
    let (front, replica) = with_scripted("");
    let asked = front.ask();
    drop(replica.next().begin_events(&["data: 1\n\n", "data: {\"half"]));
    let all = events(asked.join().unwrap());
    assert!(all.len() == 3 && all[1]["error"]["type"] == "replica_failed", "{all:?}");
    front.await_metric(r#"requests_total{code="502"} 1"#);
}
