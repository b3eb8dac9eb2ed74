//! The Responses and Messages APIs, whose errors and events have shapes of their own, and calls from web pages.

use plimsoll_tests::models::merged;
use plimsoll_tests::server::{MESSAGES, RESPONSES, Server};
use serde_json::{Value, json};

use crate::front::{Front, real, send};
use crate::scripted::with_scripted;

fn question(changes: &Value) -> Value {
    let messages = json!([{"role": "user", "content": "hi"}]);
    merged(
        json!({"model": "chat", "input": messages, "messages": messages, "max_tokens": 2, "max_output_tokens": 2}),
        changes,
    )
}

#[test]
fn they_are_routed_by_the_bodys_model_and_refused_in_their_own_shapes() {
    let (front, (_server, endpoint)) = (Front::start("--default-namespace team"), real("--served-name chat"));
    front.add("only", endpoint);
    let streamed = question(&json!({"stream": true}));
    for (route, first) in [(RESPONSES, "response.created"), ("/team/v1/messages", "message_start")] {
        assert_eq!(Vec::from_iter(Server::named_events(front.post(route, &streamed)))[0]["type"], first);
    }
    let json = |route, changes| front.post(route, &question(&changes)).json::<Value>().unwrap();
    assert!(json("/v1/messages/count_tokens", json!({}))["input_tokens"].as_u64() > Some(0));
    let types = [RESPONSES, MESSAGES].map(|route| json(route, json!({"model": "other"}))["error"]["type"].take());
    assert_eq!(types, ["model_not_found", "not_found_error"]);
}

#[test]
fn a_named_error_event_is_retried_and_the_gateways_own_is_named_too() {
    let (front, replica) = with_scripted("--default-namespace team");
    let asked = send(front.request(MESSAGES, &question(&json!({}))));
    replica.next().begin_events(&["event: error\n", "data: {\"error\":{\"code\":503}}\n\n", ""]);
    replica.next().begin_events(&["event: message_stop\n", "data: {\"type\":\"message_stop\"}\n\n", ""]);
    assert_eq!(Vec::from_iter(Server::named_events(asked.join().unwrap())), [json!({"type": "message_stop"})]);

    for (route, pointer) in [(RESPONSES, "/code"), (MESSAGES, "/error/reason")] {
        let (asked, call) =
            (send(front.request(route, &question(&json!({})))), replica.next().begin_events(&[":\n\n"]));
        let response = asked.join().unwrap();
        drop(call);
        (0..2).for_each(|_| drop(replica.next()));
        let events = Vec::from_iter(Server::named_events(response));
        assert!(events.len() == 1 && events[0].pointer(pointer).unwrap() == "replica_failed", "{events:?}");
    }
}

#[test]
fn the_gateway_answers_a_preflight_itself_once_it_has_origins() {
    let front = Front::start("--cors-origin *");
    let preflight =
        front.client.request(http::Method::OPTIONS, format!("http://{}/team/chat{MESSAGES}", front.address));
    let response = preflight.header("origin", "https://app.example").send().unwrap();
    assert!(response.status() == 200 && response.headers()["access-control-allow-origin"] == "*");
}
