//! What must hold for any request. The tiny models' output is noise, full of broken characters, which suits these.

use std::cell::Cell;
use std::thread;

use plimsoll_tests::models::{RAGGED, TIED, merged, tiny};
use plimsoll_tests::server::{CHAT, COMPLETIONS, Server};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::{Value, json};

use crate::openapi::Place;
use crate::{column, items, text, tgi};

fn runner(cases: u32) -> TestRunner {
    TestRunner::new(ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })
}

fn joined(events: &[Value], pointer: &str) -> String {
    column(events, pointer).iter().map(text).collect()
}

/// Checks every dialect, whole and streamed, against the text that has no stop strings.
fn assert_stops(server: &Server, base: &Value, cuts: &[(Index, usize)]) {
    let unstopped = server.complete(base)["text"].take();
    let characters: Vec<char> = text(&unstopped).chars().chain(['é']).collect();
    let cut =
        |(start, length): &(Index, usize)| characters[start.index(characters.len())..].iter().take(*length).collect();
    let stops: Vec<String> = cuts.iter().map(cut).collect();
    let first =
        stops.iter().filter_map(|stop| text(&unstopped).find(stop).map(|start| (start + stop.len(), start))).min();
    let [before, through] =
        first.map_or([text(&unstopped); 2], |(end, start)| [start, end].map(|at| &text(&unstopped)[..at]));

    for (keep, wanted) in [(false, before), (true, through)] {
        let request = merged(base.clone(), &json!({"stop": stops, "no_stop_trim": keep}));
        assert_eq!(server.complete(&request)["text"], wanted);
        assert_eq!(joined(&server.stream(COMPLETIONS, &request).collect::<Vec<_>>(), "/choices/0/text"), wanted);

        let sglang = json!({"text": base["prompt"], "sampling_params": request});
        assert_eq!(server.answer("/generate", &sglang)["text"], wanted);
        let texts = column(&server.stream("/generate", &sglang).collect::<Vec<_>>(), "/text");
        assert!(texts.iter().all(|so_far| wanted.starts_with(text(so_far))) && texts[texts.len() - 1] == wanted);

        let chat = merged(request, &json!({"messages": [{"role": "user", "content": "東京"}]}));
        let deltas = joined(&server.stream(CHAT, &chat).collect::<Vec<_>>(), "/choices/0/delta/content");
        assert_eq!(server.answer(CHAT, &chat)["choices"][0]["message"]["content"], deltas);
    }
    let tgi = json!({"inputs": base["prompt"], "parameters": merged(base.clone(), &json!({"stop": stops}))});
    assert_eq!(server.answer("/generate", &tgi)["generated_text"], through);
    assert_eq!(tgi::events(server, "/generate_stream", &tgi).pop().unwrap()["generated_text"], through);
}

#[test]
fn streamed_and_whole_text_are_the_same_and_end_at_the_first_stop() {
    for name in [RAGGED, TIED] {
        let server = Server::serve(&tiny(name), "");
        let cases = (any::<u32>(), any::<bool>(), vec((any::<Index>(), 1..4usize), 0..3));
        let check = |(seed, is_whole_characters, cuts): (u32, bool, Vec<_>)| {
            let mut base =
                json!({"prompt": "ok 🙂", "seed": seed, "temperature": 2, "max_tokens": 24, "max_new_tokens": 24});
            if is_whole_characters {
                // Each of these takes several tokens.
                let regex = "[aé東🙂]{20}";
                base = merged(base, &json!({"regex": regex, "grammar": {"type": "regex", "value": regex}}));
            }
            assert_stops(&server, &base, &cuts);
            Ok(())
        };
        runner(16).run(&cases, check).unwrap();
    }
}

/// The body of the answer, if it was refused. It may be refused only as the client's fault.
fn refusal(server: &Server, place: &Place, changes: &[(String, Value)]) -> Option<String> {
    let request = place.with(changes.iter().map(|(name, value)| (name, value.clone())));
    let response = server.post_raw(place.route, request.to_string());
    let (status, body) = (response.status().as_u16(), response.text().unwrap());
    assert!(matches!(status, 200 | 400 | 404 | 422) && !body.contains("internal_error"), "{request}: {body}");
    (status != 200).then_some(body)
}

/// Sends each extreme alone, and then together those that were served alone. Returns how many of these were served.
fn send_extremes(server: &Server, place: &Place) -> usize {
    let kinds = json!([
        [0, 1, -1, 2, -2, 20, 21, 47, 100, 0.01, 1e-5, 1e-45, 3e38, 1e308, u32::MAX, u64::MAX, i64::MIN],
        [true, false],
        ["", "é\u{0}", "a".repeat(256)],
        [[], [0], [u32::MAX], [""], [[]]],
        [{}, {"0": 100, "2": -100}],
        [null],
    ]);
    let mut accepted = Vec::new();
    for (name, kind) in place.parameters.iter().flat_map(|name| items(&kinds).iter().map(move |kind| (name, kind))) {
        for (index, value) in items(kind).iter().enumerate() {
            let change = [(name.clone(), value.clone())];
            match refusal(server, place, &change) {
                // The first of a kind is its plainest. If the type of that is wrong, no other would get further.
                Some(body) if index == 0 && body.contains("invalid type") => break,
                None if !value.is_null() => accepted.extend(change),
                _ => {}
            }
        }
    }
    let served = Cell::new(0);
    let check = |changes: Vec<_>| {
        served.update(|served| served + usize::from(refusal(server, place, &changes).is_none()));
        Ok(())
    };
    runner(40).run(&vec(select(accepted), 2..8), check).unwrap();
    served.get()
}

#[test]
fn no_extreme_of_any_parameter_fails_the_server() {
    let server = &Server::serve(&tiny(TIED), "--max-context 48 --threads 1");
    let served: usize = thread::scope(|scope| {
        let send = |place| scope.spawn(move || send_extremes(server, &place));
        let senders: Vec<_> = Place::all(server).into_iter().map(send).collect();
        senders.into_iter().map(|sender| sender.join().unwrap()).sum()
    });
    assert!(served > 150, "only {served} reached the worker");
    let report = server.await_report("nothing is held", |report| report["kv"]["usedTokens"] == 0);
    assert_eq!((&report["restarts"], &report["requests"]["waiting"]), (&json!(0), &json!(0)));
}
