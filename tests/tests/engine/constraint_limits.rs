//! A constraint that has been accepted is finished: whatever its length, its neighbours, and its process's fate.

use std::{fs, thread};

use plimsoll_tests::eventually;
use plimsoll_tests::metrics::metric;
use plimsoll_tests::models::{TIED, copy_of, merged, patch, smollm2, tiny};
use plimsoll_tests::server::{CHAT, COMPLETIONS, Server, Signal, peak_memory, signal, try_signal};
use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::structured::{constrained, finished_text, guide_of};

/// A tiny model with SmolLM2's 49,152 tokens, since it is the vocabulary that makes a constraint costly.
fn with_real_vocabulary() -> TempDir {
    const VOCAB: usize = 49_152;
    let model = copy_of(TIED);
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(smollm2().join(name), model.path().join(name)).unwrap();
    }
    patch(&model.path().join("config.json"), &json!({"vocab_size": VOCAB, "max_position_embeddings": 8192}));

    // The embeddings, repeated. They come first in the file.
    let file = model.path().join("model.safetensors");
    let old = fs::read(&file).unwrap();
    let (header, data) = old[8..].split_at(u64::from_le_bytes(old[..8].try_into().unwrap()) as usize);
    let mut header: Map<String, Value> = serde_json::from_slice(header).unwrap();
    let embeddings = &mut header["model.embed_tokens.weight"];
    let size = embeddings["data_offsets"][1].as_u64().unwrap() as usize;
    let added = size / embeddings["shape"][0].as_u64().unwrap() as usize * VOCAB - size;
    embeddings["shape"][0] = VOCAB.into();
    let offsets = header.values_mut().filter_map(|tensor| tensor.get_mut("data_offsets")?.as_array_mut()).flatten();
    offsets.filter(|offset| **offset != 0).for_each(|offset| *offset = json!(offset.as_u64().unwrap() + added as u64));
    let (header, repeated) = (json!(header).to_string(), data[..size].repeat(added.div_ceil(size) + 1));
    let length = (header.len() as u64).to_le_bytes();
    fs::write(file, [&length, header.as_bytes(), &repeated[..size + added], &data[size..]].concat()).unwrap();
    model
}

fn deaths(server: &Server, process: &str, cause: &str) -> u64 {
    metric(server, &format!(r#"grammar_deaths_total{{cause="{cause}",process="{process}"}}"#))
}

/// No grammar process has died, and the worker's has kept to its plan.
pub fn assert_within_plan(server: &Server) {
    assert!(!server.process.log().contains("grammar process"));
    // The program's own pages are shared with the worker, and are counted there.
    let guide = guide_of(server.worker()).unwrap();
    let status = fs::read_to_string(format!("/proc/{guide}/status")).unwrap();
    let shared: u64 = status.split_once("RssFile:").unwrap().1.split_whitespace().next().unwrap().parse().unwrap();
    let planned = server.report()["plan"]["host"]["items"]["grammar"].as_u64().unwrap();
    let peak = peak_memory(guide) - (shared << 10);
    println!("the guide's peak is {peak} bytes, and its plan {planned}");
    assert!(peak <= planned);
}

fn optional_strings(prefix: &str, count: usize) -> Value {
    let string = json!({"type": "string", "description": "What the harbour master has to be told about this."});
    let properties: Map<_, _> = (0..count).map(|index| (format!("{prefix}_{index}"), string.clone())).collect();
    json!({"type": "object", "properties": properties})
}

#[test]
fn with_256_requests_for_large_schemas_at_once_all_finish_and_no_process_dies() {
    let model = with_real_vocabulary();
    let server = &Server::serve(model.path(), "--threads 1 --max-sequences 256 --max-context 256");
    thread::scope(|scope| {
        for seed in 0..256 {
            // Half have one schema between them, and each of the rest its own.
            let schema = optional_strings(&format!("field{}", seed.max(127)), 100);
            let request = merged(constrained(json!({"json": schema})), &json!({"seed": seed, "max_tokens": 12}));
            scope.spawn(move || assert!(server.complete(&request)["text"].as_str().unwrap().starts_with('{')));
        }
    });
    assert_within_plan(server);
}

#[test]
fn long_strings_and_long_repeats_run_to_their_ends() {
    let model = with_real_vocabulary();
    let server = Server::serve(model.path(), "--threads 1");
    let text = |outputs| finished_text(&server, &merged(constrained(outputs), &json!({"max_tokens": 8000})));
    thread::scope(|scope| {
        scope.spawn(|| {
            let string = text(json!({"json": {"type": "string", "minLength": 10_000, "maxLength": 10_000}}));
            assert_eq!(serde_json::from_str::<String>(&string).unwrap().chars().count(), 10_000);
        });
        scope.spawn(|| assert_eq!(text(json!({"regex": ".{10000}"})).chars().count(), 10_000));
        assert_eq!(text(json!({"regex": r"(\w+ ){500}\w{1,9}"})).split(' ').count(), 501);
    });
    assert_within_plan(&server);
}

#[test]
fn a_call_can_be_required_of_128_tools() {
    let model = with_real_vocabulary();
    // Or the prompt would be longer than the context.
    fs::write(model.path().join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    let server = &Server::serve(model.path(), "--threads 1");
    let tool = |index| {
        let mut parameters = optional_strings(&format!("tool{index}"), 12);
        parameters["properties"]["title"] = json!({"const": index});
        parameters["properties"].as_object_mut().unwrap().values_mut().for_each(|it| it["maxLength"] = 4.into());
        let parameters = merged(parameters, &json!({"required": ["title"], "additionalProperties": false}));
        json!({"type": "function", "function": {"name": format!("tool{index}"), "parameters": parameters}})
    };
    let (messages, tools) = (json!([{"role": "user", "content": "a"}]), (0..128).map(tool).collect::<Vec<_>>());
    let request = json!({"messages": messages, "tools": tools, "tool_choice": "required", "temperature": 9, "n": 16});
    for choice in server.answer(CHAT, &merged(request, &json!({"seed": 1})))["choices"].as_array().unwrap() {
        assert_eq!(choice["finish_reason"], "tool_calls");
        for call in choice["message"]["tool_calls"].as_array().unwrap() {
            let arguments: Value = call["function"]["arguments"].as_str().unwrap().parse().unwrap();
            assert_eq!(call["function"]["name"], format!("tool{}", arguments["title"]));
        }
    }
    assert_within_plan(server);
}

/// Sends `sent` to the grammar process of `parent`, and to each of the next that `parent` starts as soon as it is seen.
fn harass(parent: u32, sent: &[Signal]) {
    let mut last = None;
    for &sent in sent {
        last = Some(eventually("there is another process", || guide_of(parent).filter(|&next| Some(next) != last)));
        try_signal(last.unwrap(), sent);
    }
}

#[test]
fn a_process_that_is_killed_or_stopped_is_counted_and_logged_and_costs_no_request_anything() {
    let model = with_real_vocabulary();
    let server = Server::serve(model.path(), "--threads 1");
    let request = merged(constrained(json!({"regex": r"(\d[a-z]){100}"})), &json!({"max_tokens": 300}));
    let undisturbed = finished_text(&server, &request);
    // Until it is killed it holds up the requests, so that they cannot be over too soon.
    signal(guide_of(server.worker()).unwrap(), Signal::STOP);
    thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| assert_eq!(finished_text(&server, &request), undisturbed)));
    });
    assert_eq!(eventually("it is counted", || Some(deaths(&server, "masks", "stalled")).filter(|&it| it > 0)), 1);

    // A replacement has the tokenizer to read, so it is mostly caught as it starts. One that is missed is kept in work.
    let worker = server.worker();
    thread::scope(|scope| {
        let killer = scope.spawn(|| harass(worker, &[Signal::KILL, Signal::KILL, Signal::TERM]));
        while !killer.is_finished() {
            assert_eq!(finished_text(&server, &request), undisturbed);
        }
    });
    eventually("all are counted", || (deaths(&server, "masks", "killed") == 3).then_some(()));

    for (sent, cause) in [(Signal::STOP, "stalled"), (Signal::KILL, "killed")] {
        signal(guide_of(server.process.pid()).unwrap(), sent);
        assert_eq!(finished_text(&server, &constrained(json!({"choice": [cause]}))), cause);
        assert_eq!(deaths(&server, "checks", cause), 1);
    }
    let log = server.process.log();
    let lines = |cause| log.lines().filter(|line| line.contains("grammar process") && line.contains(cause)).count();
    assert_eq!([lines("stalled"), lines("killed"), lines("SIGTERM")], [2, 4, 1]);
}

#[test]
fn a_process_that_never_starts_is_the_servers_fault() {
    let model = copy_of(TIED);
    let server = Server::serve(model.path(), "");
    let (tokenizer, request) = (model.path().join("tokenizer.json"), constrained(json!({"regex": "a"})));
    fs::remove_file(&tokenizer).unwrap();
    let (status, answer) = server.post(COMPLETIONS, &request);
    assert!(status == 503 && answer.to_string().contains("died 21 times in a row"), "{answer}");
    fs::copy(tiny(TIED).join("tokenizer.json"), tokenizer).unwrap();
    assert_eq!(finished_text(&server, &request), "a");
    assert_eq!(deaths(&server, "masks", "failed"), 21);
}
