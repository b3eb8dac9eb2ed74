//! A model with API keys. The tests play the operator, and run the real program of its Job.

use std::net::{SocketAddr, TcpListener};
use std::thread::JoinHandle;

use jiff::Timestamp;
use plimsoll_api::ApiKeys;
use plimsoll_gateway::{Endpoint, KeyChecker, KeyState, Listing};
use plimsoll_tests::eventually;
use plimsoll_tests::program::plimsoll;
use plimsoll_tests::server::Process;
use reqwest::blocking::Response;
use tempfile::TempDir;

use crate::front::{COMPLETIONS, Front, answerer, assert_refused, id, listing, question, send};
use crate::scripted::Scripted;

fn secret(name: &str) -> ApiKeys {
    ApiKeys { secret: name.into(), entry: None }
}

/// The spec asks for the Secret `keys`.
fn publish(front: &Front, is_asleep: bool, failed: Option<Timestamp>) {
    let key = Some(KeyState { keys: secret("keys"), failed });
    front.gateway.directory.set_model(&id("team/chat"), Some(Listing { is_asleep, key, ..listing(&["chat"]) }));
}

fn replica(keys: Option<&str>, status: u16) -> Endpoint {
    Endpoint { keys: keys.map(secret), ..Scripted::start().always(status) }
}

fn list_checker(front: &Front, name: &str, address: SocketAddr) {
    front.gateway.directory.set_checker(&id("team/chat"), name, Some(KeyChecker { address, keys: secret(name) }));
}

/// A pod that has mounted the Secret `name`, which holds `key`. As in a cluster, it is listed before it listens.
fn run_checker(front: &Front, name: &str, key: &str) -> (Process, TempDir) {
    let (folder, address) = (TempDir::new().unwrap(), TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap());
    std::fs::write(folder.path().join("alice"), key).unwrap();
    let mut command = plimsoll(&format!("check-keys --address {address} --seconds 600 --api-keys-dir"));
    let process = Process::start(command.arg(folder.path()));
    list_checker(front, name, address);
    (process, folder)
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
fn only_a_key_of_the_specs_secret_wakes_a_model() {
    let front = Front::start("");
    publish(&front, true, None);
    assert_refused(front.post(COMPLETIONS, &question()), 401, "Authorization: Bearer");

    let _of_an_earlier_spec = run_checker(&front, "earlier", "old");
    let old = ask(&front, "old");
    await_check(&front);
    let _checker = run_checker(&front, "keys", "right\n");
    assert_refused(old.join().unwrap(), 401, "needs its API key");
    assert_eq!(front.gateway.held_requests(), Default::default());

    let right = [ask(&front, "right"), send(front.request(COMPLETIONS, &question()).header("x-api-key", "right"))];
    front.await_held(2);
    front.add("woken", replica(Some("keys"), 200));
    assert_eq!(right.map(|asked| answerer(asked.join().unwrap())), ["woken"; 2]);
}

#[test]
fn a_replica_that_lacks_the_specs_keys_gets_no_request() {
    let front = Front::start("");
    front.add("open", replica(None, 200));
    assert_eq!(answerer(front.post(COMPLETIONS, &question())), "open");

    front.add("other", replica(Some("earlier"), 200));
    publish(&front, false, None);
    assert_refused(front.post(COMPLETIONS, &question()), 401, "needs its API key");
    let asked = ask(&front, "any");
    await_check(&front);
    front.add("new", replica(Some("keys"), 200));
    assert_eq!(answerer(asked.join().unwrap()), "new");
}

#[test]
fn a_key_that_cannot_be_checked_wakes_nothing_and_is_left_to_a_replica_if_one_is_coming() {
    let front = Front::start("");
    publish(&front, true, None);
    let asked = ask(&front, "any");
    publish(&front, false, Some(await_check(&front)));
    publish(&front, true, Some(Timestamp::now()));
    assert_refused(asked.join().unwrap(), 503, "cannot be checked: the resource's status.apiKey");

    publish(&front, true, None);
    list_checker(&front, "keys", Scripted::start().always(500).api);
    assert_refused(ask(&front, "any").join().unwrap(), 503, "NetworkPolicy");
    front.gateway.directory.set_checker(&id("team/chat"), "keys", None);

    publish(&front, false, None);
    let asked = ask(&front, "any");
    publish(&front, false, Some(await_check(&front)));
    front.add("recovered", replica(Some("keys"), 401));
    assert_eq!(asked.join().unwrap().text().unwrap(), r#"{"scripted":401}"#);
}
