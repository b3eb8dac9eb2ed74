//! What passes between a client and a replica, and what happens when either fails.

use std::io::{BufRead, BufReader, Read};
use std::net::TcpStream;

use plimsoll_gateway::Stage;
use plimsoll_tests::server::{idle_connections, probe};
use plimsoll_tests::{PATIENCE, eventually};
use serde_json::{Value, json};

use crate::front::{COMPLETIONS, Front, answerer, assert_refused, question, real, send};
use crate::scripted::{Scripted, idle_client, with_scripted};

#[test]
fn a_request_arrives_as_it_was_sent_and_each_piece_of_its_answer_before_the_next_is_made() {
    let (front, replica) = with_scripted("");
    let request = front.request("/team/chat/generate?a=%20b", &question()).bearer_auth("key");
    let asked = send(request.header("x-request-id", "trace-7"));
    let call = replica.next().begin_stream();
    for line in ["POST /generate?a=%20b HTTP/1.1", "authorization: Bearer key", "x-request-id: trace-7"] {
        assert!(call.head.lines().any(|given| given == line), "{}", call.head);
    }
    assert_eq!(call.body, question().to_string());

    call.send("0\n");
    let response = asked.join().unwrap();
    assert_eq!(response.headers()["x-request-id"], "trace-7");
    for (number, line) in BufReader::new(response).lines().enumerate() {
        assert_eq!(line.unwrap(), number.to_string());
        call.send(&if number < 3 { format!("{}\n", number + 1) } else { String::new() });
    }
    front.await_metric(r#"requests_total{code="200"} 1"#);
    front.await_metric("buffered_bytes 0");
}

#[test]
fn a_client_that_leaves_closes_the_replicas_connection_before_or_after_its_answer_has_begun() {
    let (front, replica) = with_scripted("");
    let (client, call) = (idle_client(front.address, COMPLETIONS), replica.next());
    drop(client);
    call.await_close();

    let (mut client, call) = (idle_client(front.address, COMPLETIONS), replica.next().begin_stream());
    call.send("piece");
    assert!(client.read(&mut [0; 4096]).unwrap() > 0);
    drop(client);
    call.await_close();
    front.await_metric(r#"requests_total{code="499"} 2"#);
}

#[test]
fn no_request_fails_when_a_replica_is_dead_full_or_refusing_while_another_is_well() {
    let (front, (_well, endpoint)) = (Front::start(""), real(""));
    front.add("well", endpoint.clone());
    let mut dead = endpoint;
    // Nothing listens at the near end of a connection, and nothing else can while it is open.
    let held_open = TcpStream::connect(front.address).unwrap();
    (dead.api, dead.admin) = (held_open.local_addr().unwrap(), held_open.local_addr().unwrap());
    front.add("dead", dead);
    front.add("full", Scripted::start().always(429));
    front.add("refusing", Scripted::start().always(503));
    eventually("each has been tried", || {
        assert_eq!(answerer(front.post(COMPLETIONS, &question())), "well");
        let metrics = front.admin("/metrics").text().unwrap();
        let untried = metrics.lines().filter(|line| line.contains("cause=") && line.ends_with(" 0"));
        (untried.count() == 1).then_some(())
    });
}

#[test]
fn a_request_is_sent_again_until_its_answer_has_a_byte_and_never_after() {
    let (front, replica) = with_scripted("");
    let asked = front.ask();
    drop(replica.next());
    drop(replica.next().begin_stream());
    let call = replica.next().begin_stream();
    assert_eq!(call.body, question().to_string());
    call.send("half");
    let response = asked.join().unwrap();
    drop(call);
    assert!(response.text().is_err(), "half an answer looks whole");
    front.await_metric(r#"requests_total{code="502"} 1"#);
    front.await_metric(r#"retries_total{cause="broken_off"} 2"#);
}

#[test]
fn a_request_that_fails_three_times_or_finds_all_replicas_full_is_told_so() {
    let (front, replica) = with_scripted("");
    let asked = front.ask();
    (0..3).for_each(|_| drop(replica.next()));
    assert_refused(asked.join().unwrap(), 502, "broke off");

    for (status, times) in [(503, 3), (429, 1), (500, 1), (400, 1)] {
        let asked = front.ask();
        (1..=times).for_each(|time| replica.next().answer(status, &json!(time)));
        let response = asked.join().unwrap();
        assert_eq!((response.status().as_u16(), response.json::<Value>().unwrap()), (status, json!(times)));
    }
}

#[test]
fn a_body_past_either_limit_is_refused_and_gives_its_room_back() {
    let (front, replica) = with_scripted("--max-body 2Mi --max-buffered 3Mi");
    let of_size = |bytes| json!({"prompt": "a".repeat(bytes)});
    assert_refused(front.post(COMPLETIONS, &of_size(9 << 20)), 413, "2097152 bytes");
    let chunked = reqwest::blocking::Body::new(std::io::repeat(b' ').take(9 << 20));
    assert_refused(front.request(COMPLETIONS, &json!({})).body(chunked).send().unwrap(), 413, "2097152 bytes");

    let (asked, call) = (send(front.request(COMPLETIONS, &of_size(1800 << 10))), replica.next());
    assert_refused(front.post(COMPLETIONS, &of_size(1800 << 10)), 429, "for request bodies is full");
    call.answer(200, &json!({}));
    answerer(asked.join().unwrap());
    front.await_metric("buffered_bytes 0");
}

#[test]
fn probes_are_answered_whatever_idle_connections_are_open_and_no_request_is_cut() {
    let (front, replica) = with_scripted("--max-connections 2");
    let (asked, call) = (front.ask(), replica.next());
    for (address, route) in [(front.address.to_string(), "/health"), (front.admin.to_string(), "/readyz")] {
        let mut idle = idle_connections(&address, 1500);
        assert_eq!(probe(&address, route), 200);
        idle[0].set_read_timeout(Some(PATIENCE / 3)).unwrap();
        assert_eq!(idle[0].read(&mut [0]).unwrap(), 0, "the oldest has been closed");
    }
    call.answer(200, &json!({}));
    assert_eq!(answerer(asked.join().unwrap()), "only");
}

#[test]
fn a_gateway_that_lingers_is_unready_but_answers_and_asks_the_client_to_move_on() {
    let front = Front::start("--linger-seconds 3600");
    front.add("only", Scripted::start().always(200));
    assert!(!front.post(COMPLETIONS, &question()).headers().contains_key("connection"));
    let probes = || [front.admin("/readyz").status(), front.get("/health").status(), front.get("/").status()];
    assert_eq!(probes(), [200; 3]);
    assert_refused(front.post("/", &question()), 404, "there is no route /:");
    front.gateway.stage.send_replace(Stage::Lingering);
    assert_eq!(probes(), [503; 3]);
    let response = front.post(COMPLETIONS, &question());
    assert_eq!((response.status().as_u16(), &response.headers()["connection"]), (200, &"close".parse().unwrap()));
}

#[test]
fn a_gateway_that_drains_finishes_its_streams_and_its_held_requests_and_then_ends() {
    let (front, replica) = with_scripted("--linger-seconds 0");
    let (streaming, call) = (front.ask(), replica.next().begin_stream());
    call.send("before, ");
    let stream = streaming.join().unwrap();
    front.gateway.directory.set_replica(&crate::front::id("team/chat"), "only", None);
    let held = front.ask();
    front.await_held(1);
    // This leaves a connection that is open and idle.
    front.get("/health").text().unwrap();

    front.gateway.stage.send_replace(Stage::Lingering);
    eventually("it drains", || (*front.gateway.stage.borrow() == Stage::Draining).then_some(()));
    assert!(!front.serving.is_finished());
    front.add("next", Scripted::start().always(200));
    assert_eq!(answerer(held.join().unwrap()), "next");
    call.send("and after");
    call.send("");
    assert_eq!(stream.text().unwrap(), "before, and after");
    eventually("it ends", || front.serving.is_finished().then_some(()));
}
