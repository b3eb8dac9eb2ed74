//! Requests with many choices: `n`, and lists of prompts.

use std::io::{BufRead, BufReader};
use std::thread;

use plimsoll_tests::cgroup::Cgroup;
use plimsoll_tests::models::{RAGGED, TIED, merged, tiny, with_context};
use plimsoll_tests::program::plimsoll;
use plimsoll_tests::server::{CHAT, COMPLETIONS, Server, Signal, peak_memory, signal};
use serde_json::{Value, json};

use crate::{column, items, text};

#[test]
fn each_choice_is_what_its_prompt_and_seed_give_alone_though_few_run_at_once() {
    let server = Server::serve(&tiny(RAGGED), "--max-sequences 2");
    let prompts = ["the tide", "is in", "the tide"];
    let base = json!({"max_tokens": 20, "stop": "e", "echo": true, "logprobs": 1});
    let request = merged(base.clone(), &json!({"prompt": prompts, "n": 5, "seed": 10}));
    let whole = server.answer(COMPLETIONS, &request);
    let events: Vec<Value> = server.stream(COMPLETIONS, &request).collect();

    let (mut prompt_tokens, mut completion_tokens) = (0, 0);
    assert_eq!(items(&whole["choices"]).len(), 15);
    for (index, choice) in items(&whole["choices"]).iter().enumerate() {
        let alone = merged(base.clone(), &json!({"prompt": prompts[index / 5], "seed": 10 + index % 5}));
        let mut alone = server.answer(COMPLETIONS, &alone);
        assert_eq!(*choice, merged(alone["choices"][0].take(), &json!({"index": index})));
        let pieces = events.iter().map(|event| &event["choices"][0]).filter(|piece| piece["index"] == index);
        assert_eq!(pieces.map(|piece| text(&piece["text"])).collect::<String>(), choice["text"]);
        prompt_tokens += alone["usage"]["prompt_tokens"].as_u64().unwrap() * u64::from(index % 5 == 0);
        completion_tokens += alone["usage"]["completion_tokens"].as_u64().unwrap();
    }
    assert_eq!(whole["usage"]["prompt_tokens"], prompt_tokens);
    assert_eq!(whole["usage"]["completion_tokens"], completion_tokens);
    assert!(server.admin("/metrics").1.contains("plimsoll_generations_total{outcome=\"ok\"} 17\n"));
}

#[test]
fn choices_with_no_seed_differ_and_each_stream_opens_with_its_role() {
    let server = Server::serve(&tiny(TIED), "");
    let twice = server.answer(COMPLETIONS, &json!({"prompt": [[5], [5]], "temperature": 9, "ignore_eos": true}));
    assert_ne!(twice["choices"][0]["text"], twice["choices"][1]["text"]);

    let options = json!({"include_usage": true, "continuous_usage_stats": true});
    let chat = json!({"messages": [{"role": "user", "content": "hi"}], "n": 3, "max_tokens": 4, "ignore_eos": true});
    let events: Vec<Value> = server.stream(CHAT, &merged(chat, &json!({"stream_options": options}))).collect();
    for index in 0..3 {
        let own: Vec<Value> = events.iter().filter(|event| event["choices"][0]["index"] == index).cloned().collect();
        let roles = column(&own, "/choices/0/delta/role");
        assert!(roles[0] == "assistant" && roles[1..].iter().all(Value::is_null));
        assert_eq!(own[own.len() - 1]["usage"]["completion_tokens"], 4);
    }
    assert_eq!(events[events.len() - 1]["usage"]["completion_tokens"], 12);
}

#[test]
fn a_burst_of_large_n_is_answered_within_the_plan() {
    let Some(cgroup) = Cgroup::memory(768) else { return };
    let server = Server::start(&mut cgroup.wrap(plimsoll("serve").arg(tiny(TIED)))).ready();
    // Together they want the output pool several times over, and more places than the worker has.
    let request = json!({"prompt": vec![5; 17], "n": 1500, "max_tokens": 2, "logprobs": 10, "ignore_eos": true});
    thread::scope(|scope| {
        for _ in 0..6 {
            scope.spawn(|| assert_eq!(server.answer(COMPLETIONS, &request)["usage"]["completion_tokens"], 3000));
            scope.spawn(|| {
                let few = merged(request.clone(), &json!({"n": 300, "max_tokens": 1}));
                assert_eq!(server.stream(COMPLETIONS, &few).count(), 300);
            });
        }
    });
    let report = server.report();
    assert_eq!(report["restarts"], 0);
    assert!(peak_memory(server.process.pid()) <= report["plan"]["host"]["items"]["sidecar"].as_u64().unwrap());
}

#[test]
fn a_stream_that_waits_for_room_is_kept_alive_and_those_that_leave_free_theirs() {
    let model = with_context(4096);
    let server = Server::serve(model.path(), "--stall-after 600");
    signal(server.worker(), Signal::STOP);
    let filling = json!({"prompt": [5], "n": 1000, "max_tokens": 400, "ignore_eos": true});
    let clients = server.send_unread(COMPLETIONS, &filling, 2);
    let lanes = server.report()["plan"]["limits"]["maxSequences"].as_u64().unwrap();
    server.await_report("one has the pool, and one waits", |report| report["requests"]["waiting"] == lanes + 1);

    // Far more than is left of the pool, for its prompt's scores.
    let large = json!({"prompt": vec![5; 4000], "max_tokens": 1, "echo": true, "logprobs": 20, "stream": true});
    let waiting = server.post_raw(COMPLETIONS, large.to_string());
    let mut lines = BufReader::new(waiting).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), ":", "it has its headers, and a comment keeps the connection open");
    drop(clients);
    server.await_report("the others have left", |report| report["requests"]["waiting"] == 1);
    signal(server.worker(), Signal::CONT);
    let data: Vec<String> = lines.filter(|line| line.starts_with("data: ")).collect();
    assert!(data.len() == 2 && data[0].contains("finish_reason") && data[1] == "data: [DONE]", "{data:?}");
    let is_counted = || server.admin("/metrics").1.contains("plimsoll_generations_total{outcome=\"cancelled\"} 2\n");
    plimsoll_tests::eventually("the one that left while it waited is counted too", || is_counted().then_some(()));
}
