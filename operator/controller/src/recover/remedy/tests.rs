use std::sync::Arc;

use plimsoll_api::labels;
use serde_json::{Value, json};

use super::*;
use crate::children::ENGINE;
use crate::fixtures::{at, model, object, pod_state, ready};
use crate::recover::capacity::Growth;

/// The second step down frees nothing, and nor does the last.
fn room() -> NodeCapacity {
    NodeCapacity {
        engine: Some(Growth { first: Bytes::mib(800), most: Bytes::mib(1400) }),
        sidecar: Growth { first: Bytes::mib(200), most: Bytes::mib(300) },
        worker_at_step: [700, 650, 650, 500, 500].map(Bytes::mib).into(),
    }
}

/// A pod that has been given all of `recovery`.
fn tended(recovery: &Recovery) -> PodState {
    let mut seen = pod_state(ready(), json!({}));
    let pod = Arc::make_mut(&mut seen.pod);
    pod.annotations_mut().insert(labels::STEP_DOWN.into(), recovery.steps_down.to_string());
    let container = |name, raised: Option<i64>, mib: i64| json!([{"name": name, "resources": {"limits": {"memory": raised.unwrap_or(mib << 20).to_string()}}}]);
    pod.spec = object(json!({
        "containers": container(ENGINE, recovery.engine_memory_bytes, 800),
        "initContainers": container(SIDECAR, recovery.sidecar_memory_bytes, 200),
    }));
    seen
}

/// The action for a kill at `second`, which is seen a second later.
fn kill(recovery: &mut Recovery, seen: &PodState, container: &str, second: i64) -> String {
    let mut pending_events = [PendingEvent::new(Kind::Host, seen, at(second), "Killed", "")];
    pending_events[0].incident.container = Some(container.into());
    respond(recovery, &mut pending_events, &[seen], room, at(second + 1));
    pending_events[0].incident.action.clone()
}

fn kills(recovery: &mut Recovery, container: &str, count: i64) -> Vec<String> {
    (1..=count).map(|nth| kill(recovery, &tended(recovery), container, nth * 10)).collect()
}

#[test]
fn the_limit_grows_then_the_plan_steps_down_and_then_the_user_is_told() {
    let mut recovery = Recovery::default();
    let expected = [
        "Raised its memory limit from 800Mi to 1200Mi",
        "Raised its memory limit from 1200Mi to 1400Mi",
        "Lowered the plan to step 1 of 4, which frees 50.0 MiB",
        "Lowered the plan to step 3 of 4, which frees 150.0 MiB",
        "Nothing is left to try. Raise spec.memory.growTo above 1400Mi, or lower what spec.limits sets",
    ];
    assert_eq!(kills(&mut recovery, ENGINE, 5), expected);
    assert!(exhausted(&recovery, &[], at(649)).unwrap().message.ends_with(expected[4]));
    assert_eq!(exhausted(&recovery, &[], at(650)), None);
}

#[test]
fn the_sidecars_limit_grows_by_itself() {
    let mut recovery = Recovery::default();
    let actions = kills(&mut recovery, SIDECAR, 2);
    assert_eq!(actions[0], "Raised its memory limit from 200Mi to 300Mi");
    assert!(actions[1].starts_with("Nothing is left"));
    assert_eq!((recovery.engine_memory_bytes, recovery.steps_down), (None, 0));
}

#[test]
fn a_kill_that_the_last_remedy_came_too_late_for_takes_no_further_step() {
    let mut recovery = Recovery::default();
    let untended = tended(&recovery);
    kill(&mut recovery, &untended, ENGINE, 10);
    let after_one = recovery.clone();
    kill(&mut recovery, &tended(&after_one), ENGINE, 10);
    assert_eq!(recovery, after_one);
    kill(&mut recovery, &untended, ENGINE, 20);
    assert_eq!(recovery, Recovery { in_template: true, ..after_one });
}

#[test]
fn a_raise_that_has_no_room_gives_way_to_steps_down() {
    let mut recovery = Recovery::default();
    kills(&mut recovery, ENGINE, 1);
    take_back(&mut recovery, "exceeded quota", &room(), at(1));
    assert_eq!((recovery.engine_memory_bytes, recovery.steps_down), (None, 1));
    let actions = kills(&mut recovery, ENGINE, 2);
    assert!(
        actions[0].starts_with("Lowered the plan to step 3") && actions[1].contains("exceeded quota"),
        "{actions:?}"
    );
}

#[test]
fn only_an_edit_other_than_of_replicas_adapters_or_the_weight_takes_the_remedies_back() {
    let stored = Recovery { steps_down: 2, ..in_force(&model(json!({}))) };
    let after = |spec: Value| {
        let mut edited = model(spec);
        edited.status.recovery = stored.clone();
        let Recovery { steps_down, resets, .. } = in_force(&edited);
        (steps_down, resets)
    };
    assert_eq!(after(json!({"replicas": 7})), (2, 0));
    assert_eq!(after(json!({"trafficWeight": 5, "adapters": [{"name": "sql", "uri": "hf://org/sql"}]})), (2, 0));
    assert_eq!(after(json!({"memory": {"growTo": "4Gi"}})), (0, 1));
}

#[test]
fn a_pod_beyond_repair_is_replaced_once_it_holds_nothing_and_only_so_often() {
    let mut recovery = Recovery::default();
    let mut look = |uid: &str, held: usize| {
        let mut seen = pod_state(json!({}), json!({"beyondRepair": "it faults", "heldRequests": held}));
        Arc::make_mut(&mut seen.pod).metadata.uid = Some(uid.into());
        respond(&mut recovery, &mut [], &[&seen], room, at(0));
        (recovery.replaced.len(), exhausted(&recovery, &[&seen], at(0)).is_some())
    };
    let looks = [look("a", 1), look("a", 0), look("a", 0), look("b", 0), look("c", 0), look("d", 0)];
    assert_eq!(looks, [(0, false), (1, false), (1, false), (2, false), (3, false), (3, true)]);
}
