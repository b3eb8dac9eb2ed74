//! Requests outlast their worker.

use std::io::{BufRead, BufReader};
use std::thread;

use plimsoll_tests::models::{TIED, merged, smollm2, tiny};
use plimsoll_tests::pod::Pod;
use plimsoll_tests::server::{CHAT, COMPLETIONS, MESSAGES, RESPONSES, Server, Signal, signal};
use serde_json::{Value, json};

use crate::{await_nothing_held, await_worker, metric, request, tokens};

/// A pod that has served, and whose engine's container has then been killed.
fn pod_between_engines(flags: &str) -> Pod {
    let pod = Pod::start(&tiny(TIED), flags);
    pod.sidecar.allow_faults();
    let engine = pod.start_engine();
    pod.await_state("Serving");
    drop(engine);
    pod.await_state("Recovering");
    pod
}

#[test]
fn streams_go_on_through_two_kills_exactly_as_they_would_have() {
    let server = Server::serve(smollm2(), "--kv-tokens 1024 --max-step-tokens 32");
    server.allow_faults();
    let requests = [
        json!({"logprobs": 2}),
        json!({"temperature": 1.2, "top_p": 0.95, "seed": 7, "repetition_penalty": 1.3, "frequency_penalty": 0.5}),
        json!({"prompt": "The tide comes in twice a day. ".repeat(30), "echo": true, "logprobs": 1, "max_tokens": 9}),
    ]
    .map(|changes| merged(request("Once upon a time", 60), &changes));
    let choices = |chunks: Vec<Value>| chunks.into_iter().map(|mut chunk| chunk["choices"].take()).collect::<Vec<_>>();
    let start = || requests.each_ref().map(|request| server.stream(COMPLETIONS, request));
    let undisturbed = start().map(|stream| choices(stream.collect()));

    let (mut streams, mut chunks) = (start(), [const { Vec::new() }; 3]);
    for restarts in 1..=2 {
        // The first kill falls while the third prompt is being scored.
        while chunks[1].len() < 3 + 20 * (restarts - 1) {
            chunks[1].extend(streams[1].next());
        }
        signal(server.worker(), Signal::KILL);
        await_worker(&server, restarts as u64);
    }
    chunks.iter_mut().zip(streams).for_each(|(chunks, stream)| chunks.extend(stream));
    assert_eq!(chunks.map(choices), undisturbed);
    assert!(metric(&server, "resumes_total") >= 3);
    assert_eq!(server.report()["ooms"], json!([]));
    await_nothing_held(&server);
}

#[test]
fn so_do_the_streams_of_the_agents_apis() {
    let server = Server::serve(smollm2(), "--kv-tokens 1024");
    server.allow_faults();
    let messages = json!([{"role": "user", "content": "Tell a long story."}]);
    let shared = json!({"input": messages, "messages": messages, "temperature": 0, "stream": true});
    let request = merged(shared, &json!({"max_tokens": 40, "max_output_tokens": 40})).to_string();
    let start = || [RESPONSES, MESSAGES].map(|route| Server::named_events(server.post_raw(route, request.clone())));
    let gist = |event: Value| json!([event["type"], event["delta"], event["sequence_number"]]);
    let undisturbed = start().map(|stream| Vec::from_iter(stream.map(gist)));

    let mut streams = start().map(|stream| stream.map(gist));
    let mut events = streams.each_mut().map(|stream| Vec::from_iter(stream.take(6)));
    signal(server.worker(), Signal::KILL);
    events.iter_mut().zip(streams).for_each(|(events, stream)| events.extend(stream));
    assert_eq!((events, metric(&server, "resumes_total")), (undisturbed, 2));
}

#[test]
fn a_request_that_comes_while_there_is_no_worker_is_held_and_kept_alive() {
    let pod = pod_between_engines("");
    let (status, why) = pod.sidecar.admin("/readyz");
    assert!(status == 503 && why.contains("is being restarted"), "{why}");

    let response = pod.sidecar.post_raw(COMPLETIONS, merged(request("a", 5), &json!({"stream": true})).to_string());
    let mut lines = BufReader::new(response).lines().map(Result::unwrap);
    assert!(lines.next().unwrap().starts_with(':'), "a comment keeps the connection open");
    assert_eq!(pod.sidecar.report()["heldRequests"], 1);
    let _engine = pod.start_engine();
    let chunks = lines.filter_map(|line| line.strip_prefix("data: ")?.parse().ok());
    assert_eq!(tokens(chunks), tokens([pod.sidecar.answer(COMPLETIONS, &request("a", 5))]));
}

#[test]
fn a_resumed_request_keeps_its_cache_salt() {
    let server = Server::serve(smollm2(), "--kv-tokens 1024");
    server.allow_faults();
    let salted = |max_tokens, salt: Value| merged(request(vec![9; 40], max_tokens), &json!({"cache_salt": salt}));
    let mut stream = server.stream(COMPLETIONS, &salted(60, json!("owner")));
    stream.next().unwrap();
    signal(server.worker(), Signal::KILL);
    assert_eq!((stream.count(), metric(&server, "resumes_total")), (59, 1));

    let cached = [Value::Null, json!("guesser"), json!("owner")].map(|salt| {
        server.answer(COMPLETIONS, &salted(1, salt))["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    });
    assert_eq!(cached, [0, 0, 32]);
}

#[test]
fn holding_ends_in_a_typed_503_and_a_later_worker_still_serves() {
    let pod = Pod::start(&tiny(TIED), "--hold-for 1 --stall-after 600");
    pod.sidecar.allow_faults();
    let engine = pod.start_engine();
    pod.await_state("Serving");
    signal(pod.sidecar.worker(), Signal::STOP);
    thread::scope(|scope| {
        let held = scope.spawn(|| pod.sidecar.post(COMPLETIONS, &request("a", 5)));
        pod.sidecar.await_report("it waits", |report| report["requests"]["waiting"] == 1);
        drop(engine);
        let (status, answer) = held.join().unwrap();
        assert_eq!((status, &answer["error"]["type"]), (503, &json!("worker_died")), "{answer}");
    });
    assert_eq!(pod.sidecar.post(COMPLETIONS, &request("a", 5)).1["error"]["type"], "not_ready");
    let _engine = pod.start_engine();
    pod.await_state("Serving");
    pod.sidecar.complete(&request("a", 5));
}

#[test]
fn under_a_smaller_plan_a_held_request_is_refused_with_the_numbers_unless_it_gave_no_limit() {
    let steps = tempfile::NamedTempFile::new().unwrap();
    let pod = pod_between_engines(&format!("--max-sequences 1 --step-down-file {}", steps.path().display()));
    let open_ended = json!({"messages": [{"role": "user", "content": "hi"}], "ignore_eos": true});
    thread::scope(|scope| {
        let limited = scope.spawn(|| pod.sidecar.post(COMPLETIONS, &request(vec![1; 10], 500)));
        let clipped = scope.spawn(|| pod.sidecar.answer(CHAT, &open_ended));
        pod.sidecar.await_report("both are held", |report| report["heldRequests"] == 2);
        std::fs::write(steps.path(), "1\n").unwrap();
        let _engine = pod.start_engine();

        let (status, refusal) = limited.join().unwrap();
        assert_eq!((status, &refusal["error"]["type"]), (400, &json!("context_length_exceeded")));
        assert!(refusal["error"]["message"].as_str().unwrap().contains("maximum context length is 448"), "{refusal}");
        let answer = clipped.join().unwrap();
        assert_eq!(
            (&answer["usage"]["total_tokens"], &answer["choices"][0]["finish_reason"]),
            (&json!(448), &json!("length"))
        );

        std::fs::write(steps.path(), "2").unwrap();
        let report = await_worker(&pod.sidecar, 2);
        assert_eq!((&report["stepsDown"], &report["kv"]["totalTokens"]), (&json!(2), &json!(384)));
    });
}

#[test]
fn an_answer_that_a_smaller_plan_cuts_short_gives_the_text_that_it_held_back() {
    let steps = tempfile::NamedTempFile::new().unwrap();
    let pod = pod_between_engines(&format!("--max-sequences 1 --step-down-file {}", steps.path().display()));
    // Each byte is a token, so one of the first two ends within a character. The last may always go on to its stop.
    let streams = [("é{600}", "x"), ("aé{600}", "x"), ("~{600}", "~x")].map(|(regex, stop)| {
        let messages = json!([{"role": "user", "content": "hi"}]);
        pod.sidecar.stream(CHAT, &json!({"messages": messages, "regex": regex, "stop": stop, "logprobs": true}))
    });
    pod.sidecar.await_report("all are held", |report| report["heldRequests"] == 3);
    std::fs::write(steps.path(), "1").unwrap();
    let _engine = pod.start_engine();

    let last_texts = streams.map(|stream| {
        let choices: Vec<Value> = stream.map(|mut chunk| chunk["choices"][0].take()).collect();
        let entries = choices.iter().flat_map(|choice| choice["logprobs"]["content"].as_array().unwrap());
        let bytes = entries.flat_map(|entry| serde_json::from_value::<Vec<u8>>(entry["bytes"].clone()).unwrap());
        let texts: Vec<&str> = choices.iter().map(|choice| choice["delta"]["content"].as_str().unwrap()).collect();
        assert_eq!(texts.concat(), String::from_utf8_lossy(&bytes.collect::<Vec<_>>()));
        let last = choices.last().unwrap();
        assert_eq!((&last["finish_reason"], &last["logprobs"]["content"]), (&json!("length"), &json!([])));
        texts[texts.len() - 1].to_owned()
    });
    assert_eq!([last_texts[..2].concat(), last_texts[2].clone()], ["\u{fffd}", "~"]);
}

#[test]
fn only_the_request_that_kills_the_worker_fails_and_only_at_the_third_time() {
    let server = Server::serve(smollm2(), "--kv-tokens 8192 --max-step-tokens 16");
    server.allow_faults();
    let innocent = request("Once upon a time", 50);
    let undisturbed = tokens([server.answer(COMPLETIONS, &innocent)]);
    let mut stream = server.stream(COMPLETIONS, &innocent);
    let first = stream.next().unwrap();
    thread::scope(|scope| {
        let fatal = scope.spawn(|| server.post(COMPLETIONS, &request(vec![9; 8000], 1)));
        for restarts in 0..3 {
            let report = server.await_report("the long prompt runs", |report| {
                report["restarts"] == restarts && report["kv"]["usedTokens"].as_u64() >= Some(8000)
            });
            assert!(restarts < 2 || report["requests"]["running"] == 1, "a suspect runs alone: {report}");
            signal(server.worker(), Signal::KILL);
        }
        let (status, answer) = fatal.join().unwrap();
        assert_eq!((status, &answer["error"]["type"]), (422, &json!("request_killed_worker")), "{answer}");
    });
    assert_eq!(tokens([first].into_iter().chain(stream)), undisturbed);
    await_nothing_held(&server);
}

#[test]
fn a_drain_outlasts_the_worker_but_not_its_deadline() {
    for (drain_for, is_finished) in [(170, true), (1, false)] {
        let pod = Pod::start(&tiny(TIED), &format!("--drain-for {drain_for} --stall-after 600"));
        pod.sidecar.allow_faults();
        let mut engine = pod.start_engine();
        pod.await_state("Serving");
        let worker = pod.sidecar.worker();
        signal(worker, Signal::STOP);
        let stream = pod.sidecar.stream(COMPLETIONS, &request("a", 5));
        signal(engine.pid(), Signal::TERM);
        pod.await_state("Draining");
        assert_eq!((pod.sidecar.get("/health").0, pod.sidecar.post(COMPLETIONS, &request("a", 1)).0), (503, 503));
        if is_finished {
            signal(worker, Signal::KILL);
            assert_eq!(tokens(stream).len(), 5);
        } else {
            assert_eq!(stream.last().unwrap()["error"]["type"], "worker_died");
        }
        assert!(engine.exit().success());
    }
}

#[test]
fn a_thousand_requests_wait_by_default_and_those_that_do_not_read_hold_up_nobody() {
    let server = Server::serve(&tiny(TIED), "--stall-after 600");
    server.allow_faults();
    signal(server.worker(), Signal::STOP);
    let unread = merged(request("a", 4), &json!({"stream": true, "logprobs": 20}));
    let _clients = server.send_unread(COMPLETIONS, &unread, 1000);
    server.await_report("all are waiting", |report| report["requests"]["waiting"] == 1000);
    assert_eq!((server.admin("/readyz").0, metric(&server, "refusals_total")), (200, 0));
    signal(server.worker(), Signal::KILL);
    server.complete(&request("a", 4));
    await_nothing_held(&server);
}
