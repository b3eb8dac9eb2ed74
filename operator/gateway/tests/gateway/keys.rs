//! A sleeping model with an API key. The tests play the operator, and its Job.

use std::thread::JoinHandle;

use jiff::{SignedDuration, Timestamp};
use plimsoll_gateway::{KeyState, Listing};
use plimsoll_protocol::KeyVerifier;
use plimsoll_tests::eventually;
use reqwest::blocking::Response;

use crate::front::{COMPLETIONS, Front, answerer, assert_refused, id, listing, question, send};
use crate::scripted::Scripted;

/// The status, after a check at some time that found a key, or failed.
fn publish(front: &Front, is_asleep: bool, checked: Option<(Timestamp, Result<&str, &str>)>) {
    let hash = |key: &str| KeyVerifier::new(key.as_bytes(), "the-models-uid").unwrap();
    let key = Some(KeyState { checked: checked.map(|(time, key)| (time, key.map(hash).map_err(String::from))) });
    front.gateway.directory.set_model(&id("team/chat"), Some(Listing { is_asleep, key, ..listing(&["chat"]) }));
}

fn ask(front: &Front, key: &str) -> JoinHandle<Response> {
    send(front.request(COMPLETIONS, &question()).header("authorization", format!("bearer {key}")))
}

fn await_check(front: &Front) -> Timestamp {
    let held = eventually("a check is asked for", || {
        Some(front.gateway.held_requests()).filter(|it| !it.key_checks.is_empty())
    });
    assert!(held.counts.is_empty(), "a key that has not been checked counts as demand");
    held.key_checks["team/chat"].0
}

#[test]
fn only_the_right_key_wakes_a_model_that_has_never_run() {
    let front = Front::start("");
    publish(&front, true, None);
    assert_refused(front.post(COMPLETIONS, &question()), 401, "Authorization: Bearer");

    let wrong = ask(&front, "wrong");
    publish(&front, true, Some((await_check(&front), Ok("right\n"))));
    assert_refused(wrong.join().unwrap(), 401, "needs its API key");
    assert_eq!(front.gateway.held_requests(), Default::default());

    // The verifier is still fresh, so these need no Job.
    publish(&front, true, Some((Timestamp::now(), Ok("right"))));
    assert_refused(ask(&front, "also wrong").join().unwrap(), 401, "needs its API key");
    let right = ask(&front, "right");
    front.await_held(1);
    front.add("woken", Scripted::start().always(200));
    assert_eq!(answerer(right.join().unwrap()), "woken");
}

#[test]
fn after_a_rotation_in_its_sleep_the_new_key_wakes_it_and_the_old_does_not() {
    let front = Front::start("");
    publish(&front, true, Some((Timestamp::now() - SignedDuration::from_mins(1), Ok("old"))));
    let (old, new) = (ask(&front, "old"), ask(&front, "new"));
    publish(&front, true, Some((await_check(&front), Ok("new"))));
    assert_refused(old.join().unwrap(), 401, "needs its API key");
    front.await_held(1);
    front.add("woken", Scripted::start().always(200));
    answerer(new.join().unwrap());
}

#[test]
fn a_key_that_cannot_be_checked_wakes_nothing_and_is_left_to_a_replica_if_one_is_coming() {
    let front = Front::start("");
    publish(&front, true, Some((Timestamp::now(), Err("no Secret"))));
    assert_refused(ask(&front, "any").join().unwrap(), 503, "cannot be checked: no Secret");

    publish(&front, false, None);
    let asked = ask(&front, "any");
    publish(&front, false, Some((await_check(&front), Err("no Secret"))));
    publish(&front, true, Some((Timestamp::now(), Err("no Secret"))));
    assert_refused(asked.join().unwrap(), 503, "cannot be checked");

    publish(&front, false, None);
    let asked = ask(&front, "any");
    publish(&front, false, Some((await_check(&front), Err("no Secret"))));
    front.add("recovered", Scripted::start().always(401));
    assert_eq!(asked.join().unwrap().text().unwrap(), r#"{"scripted":401}"#);
}
