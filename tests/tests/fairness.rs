//! No client holds up another, or sees its cache. Waits are counted in the worker's steps.
#![allow(clippy::unwrap_used)]

use std::thread;

use plimsoll_tests::clients::{Client, KEYS, batch, bulky_stream, chat, chats_in_a_mixed_load, serve_with_keys};
use plimsoll_tests::eventually;
use plimsoll_tests::metrics::metric;
use plimsoll_tests::models::{TIED, merged, tiny, with_context};
use plimsoll_tests::server::{CHAT, COMPLETIONS, Server, Signal, signal};
use serde_json::{Value, json};

const A_FEW_STEPS: u64 = 4;
/// So little that the pools are a quarter of their usual size.
const THRIFTY: &str = "--host-memory 110Mi";

fn clients(server: &Server) -> [Client<'_>; 3] {
    KEYS.map(|key| Client { server, key })
}

fn planned(server: &Server, limit: &str) -> usize {
    server.report()["plan"]["requests"][limit].as_u64().unwrap() as usize
}

fn await_none_in_the_worker(server: &Server) {
    server.await_report("the worker holds nothing", |report| {
        report["requests"] == json!({"running": 0, "waiting": 0}) && report["kv"]["usedTokens"] == 0
    });
}

#[test]
fn slow_readers_are_paused_with_no_slot_and_no_blocks_and_go_on_unchanged_though_the_worker_dies() {
    /// Over twice what the connection's buffers and the sidecar hold.
    const COMPARED: usize = 800;
    let model = with_context(8192);
    let server = Server::serve(model.path(), "--max-sequences 1 --threads 1");
    let [client, ..] = clients(&server);
    let [first, second] = [(); 2].map(|()| client.post(CHAT, bulky_stream(8000).to_string()));
    await_none_in_the_worker(&server);
    assert_eq!(metric(&server, "generations_total"), 0, "both are paused, not over");
    assert_eq!(client.ask(CHAT, &chat(&json!({}))).steps, 1);

    server.allow_faults();
    signal(server.worker(), Signal::KILL);
    drop(second);
    let scores = |events: &mut dyn Iterator<Item = Value>| {
        let scores = events.filter_map(|event| event["choices"][0]["logprobs"]["content"].as_array().cloned());
        Vec::from_iter(scores.flatten().take(COMPARED).map(|score| score["logprob"].as_f64().unwrap().to_bits()))
    };
    let paused = scores(&mut Server::events(first));
    let whole = server.answer(CHAT, &merged(bulky_stream(COMPARED), &json!({"stream": false, "top_logprobs": 0})));
    assert!(paused.len() == COMPARED && paused == scores(&mut [whole].into_iter()));
}

#[test]
fn a_scored_prompt_does_not_pass_for_unread_output_and_cost_its_stream_the_slot() {
    let model = with_context(8192);
    let server = Server::serve(model.path(), "--max-sequences 1 --max-step-tokens 512 --threads 1 --stall-after 600");
    let [client, ..] = clients(&server);
    let await_waiting = |count| server.await_report("it waits", |report| report["requests"]["waiting"] == count);
    let scored = json!({"prompt": vec![7; 500], "echo": true, "logprobs": 0, "max_tokens": 100, "ignore_eos": true});
    signal(server.worker(), Signal::STOP);
    let stream = server.stream(COMPLETIONS, &scored);
    await_waiting(1);
    let _long = client.send_unread(COMPLETIONS, &json!({"prompt": [7], "max_tokens": 8000, "ignore_eos": true}));
    await_waiting(2);
    signal(server.worker(), Signal::CONT);
    assert_eq!(stream.last().unwrap()["choices"][0]["finish_reason"], "length");
    assert_eq!(metric(&server, "generations_total"), 1);
}

#[test]
fn a_chat_behind_a_thousand_prompts_waits_for_a_few_steps_however_they_are_sent_and_whatever_its_key() {
    let model = with_context(8192);
    let (server, _keys) = serve_with_keys(model.path(), "--threads 1 --max-sequences 64 --kv-tokens 8192");
    let ([alice, bob, _], mut random) = (clients(&server), fastrand::Rng::with_seed(1));
    // Long prompts, then long generations in every slot, and then those as separate requests that fill the cache.
    for (requests, length, max_tokens) in [(4, 150, 1), (4, 4, 200), (900, 130, 4000)] {
        let send = |_| alice.send_unread(COMPLETIONS, &batch(&mut random, 1000 / requests, length, max_tokens));
        let batches = Vec::from_iter((0..requests).map(send));
        let is_full = |report: &Value| report["requests"]["waiting"].as_u64() > Some(128);
        server.await_report("the batch has begun", |report| is_full(report) && report["requests"]["running"] != 0);
        let waits = [alice, bob].map(|client| client.ask(CHAT, &chat(&json!({}))).steps);
        assert!(waits.iter().all(|&steps| steps <= A_FEW_STEPS), "{waits:?} behind {requests} of {length}");
        drop(batches);
        await_none_in_the_worker(&server);
    }
}

#[test]
fn in_a_mixed_load_every_chat_has_its_first_token_within_a_few_steps() {
    let model = with_context(8192);
    let (server, _keys) = serve_with_keys(model.path(), "--threads 1 --max-sequences 64");
    let waits = Vec::from_iter(chats_in_a_mixed_load(&server, 1, 100).iter().map(|chat| chat.steps));
    assert!(waits.iter().all(|&steps| steps <= A_FEW_STEPS), "{waits:?}");
}

#[test]
fn a_key_that_fills_the_open_requests_or_the_queue_is_the_only_one_refused() {
    let (server, _keys) = serve_with_keys(&tiny(TIED), THRIFTY);
    let [alice, bob, _] = clients(&server);
    let (max_open, max_body) = (planned(&server, "maxOpen"), planned(&server, "maxBodyBytes"));
    let bodies = planned(&server, "queueBytes") / max_body;
    for (count, length, words) in [(max_open, 100, "requests open"), (bodies + 1, max_body, "share of the queue")] {
        let body = chat(&json!({})).to_string();
        let body = " ".repeat(length - body.len()) + &body;
        let mut unfinished = Vec::new();
        let refusal = eventually("the key is refused", || {
            let more = if unfinished.is_empty() { count } else { 1 };
            unfinished.extend((0..more).map(|_| alice.send_part(CHAT, &body[..length - 1], length)));
            Some(alice.post(CHAT, body.clone())).filter(|response| response.status() == 429)
        });
        assert!(refusal.text().unwrap().contains(words));
        assert_eq!(bob.post(CHAT, body.clone()).status(), 200);
        drop(unfinished);
        eventually("the key is served again", || (alice.post(CHAT, body.clone()).status() == 200).then_some(()));
    }
}

fn scored_chat(max_tokens: Option<usize>) -> Value {
    merged(bulky_stream(0), &json!({"max_tokens": max_tokens, "stream": false}))
}

#[test]
fn a_lone_answer_with_no_limit_runs_to_the_end_of_the_context_or_of_the_plan_and_never_gets_429() {
    let model = with_context(4096);
    let server = Server::serve(model.path(), THRIFTY);
    let (context, pool) = (server.report()["plan"]["limits"]["maxContext"].take(), planned(&server, "outputBytes"));
    let counted = merged(scored_chat(None), &json!({"stream_options": {"include_usage": true}}));
    let usage = server.stream(CHAT, &counted).last().unwrap()["usage"].take();
    assert_eq!(usage["total_tokens"], context);
    let held_if_kept = |usage: &Value| usage["completion_tokens"].as_u64().unwrap() as usize * (64 + 21 * 160);
    assert!(held_if_kept(&usage) > pool * 3 / 2, "a stream gives back what it has sent");

    let whole = server.answer(CHAT, &scored_chat(None));
    assert_eq!(whole["choices"][0]["finish_reason"], "length");
    assert!((pool..pool * 3 / 2).contains(&held_if_kept(&whole["usage"])), "{}", whole["usage"]);
    let (status, refusal) = server.post(CHAT, &scored_chat(Some(4000)));
    assert!(status == 400 && refusal.to_string().contains("fewer logprobs"), "{refusal}");
}

#[test]
fn answers_that_outgrow_the_pool_together_wait_for_each_other_and_all_finish() {
    let model = with_context(4096);
    let server = Server::serve(model.path(), THRIFTY);
    let max_tokens = planned(&server, "outputBytes") * 2 / 5 / (64 + 21 * 160);
    let ask = || server.answer(CHAT, &scored_chat(Some(max_tokens)));
    let answers = thread::scope(|scope| [(); 4].map(|()| scope.spawn(ask)).map(|asked| asked.join().unwrap()));
    assert_eq!(answers[0]["usage"]["completion_tokens"], max_tokens);
    assert!(answers.iter().all(|answer| answer["choices"] == answers[0]["choices"]));
}

#[test]
fn neither_cached_tokens_nor_the_work_done_crosses_keys() {
    let (server, _keys) = serve_with_keys(&tiny(TIED), "--max-step-tokens 16");
    let [alice, bob, carol] = clients(&server);
    let ask = |client: Client, salt: Option<&str>| {
        let asked = client.ask(COMPLETIONS, &json!({"prompt": vec![7; 161], "max_tokens": 1, "cache_salt": salt}));
        (asked.answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap(), asked.steps)
    };
    let (cold, warm) = ((0, 11), (160, 1));
    assert_eq!([alice, bob, alice, bob].map(|client| ask(client, None)), [cold, cold, warm, warm]);
    assert_eq!([alice, carol, carol].map(|client| ask(client, Some("bob"))), [cold, cold, warm]);
}
