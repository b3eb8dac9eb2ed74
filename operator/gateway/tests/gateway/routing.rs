//! Which model, and which of its replicas, a request reaches.

use plimsoll_gateway::Listing;
use plimsoll_tests::eventually;
use plimsoll_tests::models::merged;
use serde_json::{Value, json};

use crate::front::{COMPLETIONS, Front, answerer, assert_refused, id, listing, question, real};
use crate::scripted::Scripted;

#[test]
fn a_model_is_reached_by_its_path_or_its_name_and_never_from_another_namespace() {
    let front = Front::start("--default-namespace team");
    let (server, endpoint) = real("--served-name chat --served-name org/id");
    for (model, names) in [("team/chat", &["chat", "org/id"][..]), ("other/chat", &["chat"]), ("other/mine", &["mine"])]
    {
        front.gateway.directory.set_model(&id(model), Some(listing(names)));
        front.gateway.directory.set_replica(&id(model), &model.replace('/', "-"), Some(endpoint.clone()));
    }
    let ask = |path: &str, model: &str| front.post(path, &merged(question(), &json!({"model": model})));
    for (path, model, replica) in [
        (COMPLETIONS, "chat", "team-chat"),
        ("/team/v1/completions", "org/id", "team-chat"),
        ("/other/v1/completions", "chat", "other-chat"),
        ("/v1/completions", "chat", "team-chat"),
        ("/v1/completions", "org/id", "team-chat"),
        ("/v1/completions", "team/org/id", "team-chat"),
        ("/v1/completions", "other/chat", "other-chat"),
    ] {
        assert_eq!(answerer(ask(path, model)), replica, "{path} {model}");
    }
    let relayed: Value = ask("/v1/completions", "team/chat").json().unwrap();
    assert_eq!(relayed["choices"][0], server.complete(&question()));

    for (path, model) in
        [("/team/v1/completions", "mine"), ("/team/v1/completions", "other/chat"), ("/v1/completions", "mine")]
    {
        assert_refused(ask(path, model), 404, "in the namespace \"team\"");
    }
    assert_refused(ask("/team/mine/v1/completions", "mine"), 404, "no model \"mine\"");
    assert_refused(front.post("/team/v1/completions", &question()), 400, "model must be given");
    assert_refused(front.get("/team/v1/completions"), 405, "POST");
    assert_refused(front.get("/team"), 404, "/NAMESPACE/NAME");
    let tgi: Value = front.post("/team/none/generate", &json!({"inputs": "a"})).json().unwrap();
    assert_eq!((tgi["error"].is_string(), &tgi["error_type"]), (true, &json!("model_not_found")));

    let names = |path| {
        let list: Value = front.get(path).json().unwrap();
        Value::from_iter(list["data"].as_array().unwrap().iter().map(|card| card["id"].clone()))
    };
    assert_eq!([names("/v1/models"), names("/other/v1/models")], [json!(["chat", "org/id"]), json!(["chat", "mine"])]);
    assert_eq!(front.get("/team/v1/models/org%2Fid").json::<Value>().unwrap()["id"], "org/id");
}

#[test]
fn no_other_namespace_can_take_a_name_that_the_default_one_serves() {
    let front = Front::start("--hold-seconds 0");
    for (model, names, created) in [("default/a", &["a", "acme/tiny"][..], 2), ("acme/tiny", &["tiny"], 1)] {
        front.gateway.directory.set_model(&id(model), Some(Listing { created, ..listing(names) }));
        front.gateway.directory.set_replica(&id(model), &model.replace('/', "-"), Some(Scripted::start().always(200)));
    }
    let ask = |path: &str, model: &str| front.post(path, &json!({"model": model}));
    assert_eq!(answerer(ask("/v1/completions", "acme/tiny")), "default-a");
    assert_eq!(front.get("/v1/models/acme/tiny").json::<Value>().unwrap()["created"], 2);
    assert_eq!(answerer(ask("/acme/v1/completions", "tiny")), "acme-tiny");

    front.gateway.directory.set_replica(&id("default/a"), "default-a", None);
    assert_refused(ask("/v1/completions", "acme/tiny"), 503, "default/a has had no ready replica");
}

#[test]
fn a_resource_that_has_not_been_applied_takes_no_name_from_one_that_has() {
    let front = Front::start("--hold-seconds 0");
    let set = |model, listing| front.gateway.directory.set_model(&id(model), Some(listing));
    let newcomer = |is_pending| Listing { is_pending, created: 2, ..listing(&["a", "org/id"]) };
    set("default/b", Listing { created: 1, ..listing(&["a", "org/id"]) });
    front.gateway.directory.set_replica(&id("default/b"), "b-0", Some(Scripted::start().always(200)));
    let listed = || [0, 1].map(|at| front.get("/v1/models").json::<Value>().unwrap()["data"][at]["created"].take());
    let answers = || ["a", "org/id"].map(|name| front.post("/v1/completions", &json!({"model": name})));

    set("default/a", newcomer(true));
    assert_eq!(answers().map(answerer), ["b-0"; 2]);
    assert_eq!(listed(), [1, 1]);

    set("default/a", newcomer(false));
    answers().into_iter().for_each(|answer| assert_refused(answer, 503, "default/a has had no ready replica"));
    assert_eq!(listed(), [2, 2]);
}

#[test]
fn a_route_that_the_gateway_does_not_know_is_not_taken_for_a_model() {
    let front = Front::start("--default-namespace team");
    for path in ["/v1/moderations", "/team/v1/moderations", "/v1/audio/speech", "/v2/chat", "/v1beta/models", "/embed"]
    {
        let error = front.post(path, &json!({"model": "chat"})).json::<Value>().unwrap()["error"].take();
        assert_eq!((&error["code"], &error["type"]), (&json!(404), &json!("route_not_found")), "{error}");
        assert!(error["message"].as_str().unwrap().starts_with(&format!("there is no route {path}: ")), "{error}");
    }
    assert_refused(front.post("/team/v2-chat/generate", &json!({})), 404, "no model \"v2-chat\"");
    front.gateway.directory.set_model(&id("team/v2"), Some(listing(&["v2"])));
    front.gateway.directory.set_replica(&id("team/v2"), "only", Some(Scripted::start().always(200)));
    assert_eq!(answerer(front.post("/team/v2/generate", &json!({}))), "only");
}

fn opening(number: usize, rest: &str) -> Value {
    merged(question(), &json!({"prompt": format!("{number} {}{rest}", "the tide is in ".repeat(9))}))
}

#[test]
fn two_gateways_send_a_conversation_to_the_replica_that_has_it_cached() {
    let (fronts, replicas) = ([(); 2].map(|()| Front::start("")), [(); 2].map(|()| real("")));
    for front in &fronts {
        front.add("one", replicas[0].1.clone());
        front.add("other", replicas[1].1.clone());
    }
    let mut used = std::collections::BTreeSet::new();
    for number in 0..12 {
        used.insert(answerer(fronts[0].post(COMPLETIONS, &opening(number, ""))));
        for front in &fronts {
            let usage = front.post(COMPLETIONS, &opening(number, "and out")).json::<Value>().unwrap()["usage"].take();
            assert!(usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() >= 16, "{usage}");
        }
    }
    assert_eq!(used.len(), 2);
    fronts[0].await_metric("prefix_hits_total 12");
}

#[test]
fn a_replica_under_pressure_loses_its_conversations_to_another() {
    let (front, first) = (Front::start(""), Scripted::start());
    let report = first.report.clone();
    front.add("first", first.always(200));
    let ask = || answerer(front.post(COMPLETIONS, &opening(0, "")));
    ask();
    front.add("second", Scripted::start().always(200));
    assert_eq!([(); 8].map(|()| ask()), ["first"; 8]);

    *report.lock().unwrap() = json!({"state": "Serving", "pressure": "High"});
    eventually("the other is chosen", || (ask() == "second").then_some(()));
    assert_eq!([(); 8].map(|()| ask()), ["second"; 8]);
}
