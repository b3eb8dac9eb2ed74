//! Resources that share a name by weight.

use plimsoll_gateway::Listing;
use serde_json::{Value, json};

use crate::front::{Front, answerer, id, listing, send};
use crate::scripted::Scripted;

const CHAT: &str = "/team/v1/chat/completions";

fn turn(conversation: usize, turns: usize) -> Value {
    let messages = (0..turns).map(|turn| json!({"role": "user", "content": format!("{conversation} {turn}")}));
    json!({"model": "chat", "messages": Value::from_iter(messages)})
}

fn weigh(front: &Front, traffic_weight: Option<u32>) {
    front.gateway.directory.set_model(&id("team/next"), Some(Listing { traffic_weight, ..listing(&["chat"]) }));
}

fn add_canary(front: &Front) {
    front.gateway.directory.set_replica(&id("team/next"), "canary", Some(Scripted::start().always(200)));
}

#[test]
fn a_canary_gets_its_share_of_conversations_and_all_their_turns() {
    let front = Front::start("");
    front.add("stable", Scripted::start().always(200));
    add_canary(&front);
    let of_canary =
        |turns| Vec::from_iter((0..300).filter(|&it| answerer(front.post(CHAT, &turn(it, turns))) == "canary"));
    weigh(&front, Some(10));
    let first = of_canary(1);
    assert!((15..=45).contains(&first.len()) && of_canary(3) == first, "{first:?}");
    front.await_metric(&format!(r#"requests_total{{code="200"}} {}"#, 600 - 2 * first.len()));

    for (weight, wanted) in [(Some(100), "canary"), (Some(0), "stable"), (None, "stable")] {
        weigh(&front, weight);
        assert!((0..30).all(|it| answerer(front.post(CHAT, &turn(it, 1))) == wanted));
    }
    weigh(&front, Some(100));
    assert_eq!(answerer(front.post("/team/chat/v1/chat/completions", &turn(0, 1))), "stable");
}

#[test]
fn a_side_with_no_replica_is_passed_over_and_a_held_request_takes_the_first_to_have_one() {
    let front = Front::start("");
    weigh(&front, Some(50));
    let asked = Vec::from_iter((0..20).map(|it| send(front.request(CHAT, &turn(it, 1)))));
    let held = || front.gateway.held_requests().counts;
    plimsoll_tests::eventually("both sides hold some", || {
        (held().len() == 2 && held().values().sum::<u32>() == 20).then_some(())
    });
    front.gateway.directory.set_model(&id("team/next"), None);
    front.await_held(20);

    weigh(&front, Some(50));
    let later = Vec::from_iter((0..20).map(|it| send(front.request(CHAT, &turn(it, 1)))));
    plimsoll_tests::eventually("all are held", || (held().values().sum::<u32>() == 40).then_some(()));
    front.add("stable", Scripted::start().always(200));
    assert!(asked.into_iter().chain(later).all(|it| answerer(it.join().unwrap()) == "stable"));
}
