//! The upgrade of a real install of the released commit. `scripts/test-upgrade` makes one, and runs this alone.

use serde_json::json;

use crate::gateway::{settles, url_of};
use crate::harness::{Api, Namespace, TINY, until};
use crate::keys::{ask, set_secret};
use crate::upgrade::upgrade_to;

#[test]
#[ignore = "needs an install of the released commit: run scripts/test-upgrade"]
fn an_upgrade_under_load_loses_no_request_and_no_pin() {
    let namespace = Namespace::with_tiny("released");
    set_secret(&namespace, "keys", json!({"key": "sesame"}));
    let spec = json!({"model": {"uri": TINY}, "limits": {"threads": 1}});
    let with = |more| plimsoll_tests::models::merged(spec.clone(), &more);
    let key = json!({"name": "keys"});
    let open = namespace.deploy("open", spec.clone());
    let keyed = namespace.deploy("keyed", with(json!({"apiKeySecret": key})));
    let autoscaling = json!({"minReplicas": 0, "idleSeconds": 5});
    let asleep = namespace.deploy("asleep", with(json!({"apiKeySecret": key, "autoscaling": autoscaling})));
    let (awake, all) = ([&open, &keyed], [&open, &keyed, &asleep]);
    awake.iter().for_each(|model| model.serves());
    assert_eq!(ask(&url_of(&asleep), "wrong"), 401);
    assert!(asleep.status()["apiKey"]["verifier"].is_string(), "the released operator is not what is installed");

    let state =
        || all.map(|model| (model.pod_names(), model.status()["engine"].take(), model.status()["model"].take()));
    let (before, answer) = (state(), open.api().complete(64));
    let upgrade = || {
        upgrade_to("--set=image.tag=dev");
        all.iter().for_each(|model| _ = model.events("Warning EnginePinned"));
        assert_eq!(state(), before);
        until(|| asleep.status()["apiKey"]["verifier"].take(), |verifier| verifier.is_null());
        assert_eq!(["wrong", "sesame"].map(|key| ask(&url_of(&asleep), key)), [401, 200]);

        for model in awake {
            // An edit that the released engine must be able to take, and then the new engine.
            for edit in [json!({"limits": {"maxContext": 400}}), json!({"engineUpdate": "Automatic"})] {
                let is_pinned = edit["limits"].is_object();
                model.edit(edit);
                settles(model, 1);
                let image = if is_pinned { "localhost/plimsoll:released" } else { "localhost/plimsoll:dev" };
                assert_eq!(model.pods()[0]["spec"]["containers"][0]["image"], image);
            }
            assert!(model.status()["model"]["fingerprint"].is_string());
        }
    };
    let ways_in = awake.into_iter().flat_map(|model| [model.api(), Api::new(url_of(model), &model.name)]);
    under_all(&Vec::from_iter(ways_in.map(|api| api.with_key("sesame"))), &upgrade);
    assert_eq!(open.api().complete(64), answer);
}

fn under_all(ways_in: &[Api], meanwhile: &dyn Fn()) {
    match ways_in {
        [] => meanwhile(),
        [first, rest @ ..] => first.under_load(1, 300, || under_all(rest, meanwhile)),
    }
}
