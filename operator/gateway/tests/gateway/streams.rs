//! Streams, whose status is 200 even when they fail.

use std::io::{BufRead, BufReader};

use plimsoll_tests::models::merged;
use plimsoll_tests::server::{Server, Signal, signal};
use reqwest::blocking::Response;
use serde_json::{Value, json};

use crate::front::{COMPLETIONS, Front, id, question, real, send};
use crate::scripted::with_scripted;

const COMMENT: &str = ":\n\n";
const TOKEN: &str = "data: {\"choices\":[]}\n\n";
const DONE: &str = "data: [DONE]\n\n";

fn error(code: u16) -> String {
    format!("data: {}\n\n", json!({"error": {"message": "scripted", "type": "scripted", "code": code}}))
}

fn events(response: Response) -> Vec<Value> {
    Server::events(response).collect()
}

#[test]
fn a_stream_that_ends_in_an_error_is_counted_by_that_error_even_if_its_client_leaves_at_it() {
    let (front, replica) = with_scripted("");
    let asked = front.ask();
    replica.next().begin_events(&[TOKEN, &error(503), DONE, ""]);
    assert_eq!(asked.join().unwrap().text().unwrap(), [TOKEN, &error(503), DONE].concat());
    front.await_metric(r#"requests_total{code="503"} 1"#);

    let (asked, call) = (front.ask(), replica.next().begin_events(&[TOKEN, &error(500)]));
    assert!(Server::events(asked.join().unwrap()).any(|event| event["error"].is_object()));
    call.await_close();
    front.await_metric(r#"requests_total{code="500"} 1"#);
    front.await_metric(r#"requests_total{code="200"} 0"#);
}

#[test]
fn a_stream_that_fails_before_its_first_token_is_sent_again_if_its_status_would_have_been() {
    let (front, replica) = with_scripted("");
    let (asked, died) = (front.ask(), error(503));
    replica.next().begin_events(&[&died[..9], &died[9..], DONE, ""]);
    replica.next().begin_events(&[""]);
    replica.next().begin_events(&[TOKEN, DONE, ""]);
    assert_eq!(asked.join().unwrap().text().unwrap(), [TOKEN, DONE].concat());
    front.await_metric(r#"requests_total{code="200"} 1"#);

    for (code, times) in [(503, 3), (429, 1), (422, 1)] {
        let asked = front.ask();
        (0..times).for_each(|_| drop(replica.next().begin_events(&[&error(code), DONE, ""])));
        assert_eq!(asked.join().unwrap().text().unwrap(), error(code) + DONE);
        front.await_metric(&format!(r#"requests_total{{code="{code}"}} 1"#));
    }
}

#[test]
fn a_keep_alive_reaches_the_client_and_does_not_end_retries() {
    let (front, replica) = with_scripted("");
    let (asked, call) = (front.ask(), replica.next().begin_events(&[COMMENT]));
    let mut lines = BufReader::new(asked.join().unwrap()).lines().map(Result::unwrap).filter(|line| !line.is_empty());
    assert_eq!(lines.next().unwrap(), ":");
    front.gateway.directory.set_replica(&id("team/chat"), "only", None);
    drop(call);
    front.await_held(1);
    assert_eq!(lines.next().unwrap(), ":", "comments go on while it is held");

    front.add("next", replica.endpoint.clone());
    replica.next().begin_events(&[COMMENT, &error(503), DONE, ""]);
    replica.next().begin_events(&[COMMENT, TOKEN, DONE, ""]);
    assert_eq!(Vec::from_iter(lines.filter(|line| line != ":")), [TOKEN.trim(), DONE.trim()]);
    front.await_metric(r#"requests_total{code="200"} 1"#);
    front.await_metric("buffered_bytes 0");
}

#[test]
fn after_a_keep_alive_a_refusal_is_an_error_event_and_a_client_can_still_leave() {
    let (front, replica) = with_scripted("");
    let kept_alive = || {
        let (asked, call) = (front.ask(), replica.next().begin_events(&[COMMENT]));
        (asked.join().unwrap(), call)
    };
    let (response, _) = kept_alive();
    replica.next().answer(400, &json!({"error": {"code": 400}}));
    assert_eq!(events(response), [json!({"error": {"code": 400}})]);
    front.await_metric(r#"requests_total{code="400"} 1"#);

    let (response, _) = kept_alive();
    (0..2).for_each(|_| drop(replica.next()));
    assert_eq!(events(response)[0]["error"]["type"], "replica_failed");
    front.await_metric(r#"requests_total{code="502"} 1"#);

    let (response, call) = kept_alive();
    drop(response);
    call.await_close();
    front.await_metric(r#"requests_total{code="499"} 1"#);
}

#[test]
fn a_real_replica_that_stops_before_the_first_token_hands_its_stream_to_another() {
    let (front, (stopping, endpoint), (well, other)) = (Front::start(""), real("--stall-after 600"), real(""));
    stopping.allow_faults();
    let worker = stopping.worker();
    front.add("stopping", endpoint);
    signal(worker, Signal::STOP);
    let asked = send(front.request(COMPLETIONS, &merged(question(), &json!({"stream": true}))));
    let response = asked.join().unwrap();
    front.add("well", other);
    signal(stopping.process.pid(), Signal::TERM);
    stopping.await_report("it drains", |report| report["state"] == "Draining");
    signal(stopping.process.pid(), Signal::TERM);

    let text = String::from_iter(events(response).iter().map(|event| event["choices"][0]["text"].as_str().unwrap()));
    assert_eq!(text, well.complete(&question())["text"]);
    plimsoll_tests::server::try_signal(worker, Signal::CONT);
    front.await_metric(r#"requests_total{code="200"} 1"#);
}
