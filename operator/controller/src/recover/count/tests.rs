use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::*;
use crate::fixtures::{at, pod_state};
use crate::recover::record;

/// The end of the container `id`, which ran for the ten seconds before second `10 * id`.
fn ended(id: i64, code: i32, reason: &str) -> Value {
    let (started, finished, id) = (at(id * 10 - 9), at(id * 10), format!("containerd://{id}"));
    let exit =
        json!({"exitCode": code, "reason": reason, "containerID": id, "startedAt": started, "finishedAt": finished});
    json!({"terminated": exit})
}

fn engine(restarts: i32, state: Value, last: Value) -> Value {
    json!({"containerStatuses": [{"name": "engine", "restartCount": restarts, "state": state, "lastState": last}]})
}

fn restarted(restarts: i32, last: Value) -> Value {
    engine(restarts, json!({"running": {}}), last)
}

fn reporting(instance: &str, ooms: &[(&str, i64)]) -> Value {
    let oom = |(number, &(kind, second)): (u32, &(&str, i64))| json!({"number": number, "kind": kind, "time": at(second), "phase": "Loading", "freeBytes": 9, "gpu": 2, "action": "a"});
    json!({"instance": instance, "ooms": (1..).zip(ooms).map(oom).collect::<Vec<_>>()})
}

/// Counts, stores, and returns the kinds that were new.
fn pass(status: &mut ModelDeploymentStatus, seen: PodState) -> Vec<Kind> {
    let (pending_events, counted) = count(status, &[seen], at(100));
    (status.oom, status.counted) = (record(&status.oom, &pending_events, [Kind::Host, Kind::Device]), counted);
    status.kills = record(&status.kills, &pending_events, [Kind::Eviction, Kind::Unknown]);
    pending_events.iter().map(|event| event.kind).collect()
}

fn kinds(pod_status: Value) -> Vec<Kind> {
    pass(&mut ModelDeploymentStatus::default(), pod_state(pod_status, json!({})))
}

#[test]
fn each_way_of_ending_is_told_apart() {
    let mut says_error = ended(1, 137, "Error");
    assert_eq!(kinds(restarted(1, says_error.clone())), [Kind::Unknown]);
    says_error["terminated"]["message"] = "loading\nerror: the kernel killed the worker for want of memory\n".into();
    assert_eq!(kinds(restarted(1, says_error)), [Kind::Host]);
    assert_eq!(kinds(restarted(1, ended(1, 2, "Error"))), []);
    assert_eq!(kinds(restarted(1, ended(1, 0, "OOMKilled"))), []);
    let sidecar = json!({"name": "sidecar", "restartCount": 0, "state": ended(1, 137, "OOMKilled")});
    assert_eq!(kinds(json!({"initContainerStatuses": [sidecar]})), [Kind::Host]);
}

#[test]
fn a_group_kill_that_the_runtime_calls_an_error_is_an_oom_if_the_sidecar_saw_it_coming() {
    let kinds = |code, second| {
        let seen = pod_state(restarted(1, ended(2, code, "Error")), reporting("a", &[("Host", second)]));
        pass(&mut ModelDeploymentStatus::default(), seen)
    };
    assert_eq!([kinds(137, 20), kinds(137, 21)], [[Kind::Host]; 2]);
    assert_eq!([kinds(137, 10), kinds(137, 30)], [[Kind::Unknown]; 2]);
    assert_eq!(kinds(1, 20), []);
}

#[test]
fn kills_with_no_cause_are_taken_for_ooms_from_the_third_on() {
    let mut status = ModelDeploymentStatus::default();
    let kill = |id| pass(&mut status, pod_state(restarted(id, ended(id.into(), 137, "Error")), json!({})))[0];
    assert_eq!([1, 2, 3, 4].map(kill), [Kind::Unknown, Kind::Unknown, Kind::Host, Kind::Host]);
    assert!(status.oom.recent[0].kind == "Host" && status.oom.recent[0].message.contains("most likely"));
}

#[test]
fn a_kill_is_counted_once_as_it_moves_through_the_pods_status() {
    let (mut status, kill) = (ModelDeploymentStatus::default(), |id| ended(id, 137, "OOMKilled"));
    let views = [
        engine(0, kill(1), json!({})),
        restarted(1, kill(1)),
        engine(1, kill(2), kill(1)),
        engine(1, json!({"waiting": {}}), kill(2)),
        restarted(2, kill(2)),
        // The node has restarted, and the count with it.
        restarted(0, kill(2)),
    ];
    let report = reporting("a", &[("Host", 10), ("Host", 20)]);
    assert_eq!(views.map(|view| pass(&mut status, pod_state(view, report.clone())).len()), [1, 0, 1, 0, 0, 0]);
    assert_eq!(status.oom.recent[0].phase.as_deref(), Some("Loading"));
}

#[test]
fn kills_that_no_operator_saw_are_learned_from_the_sidecar() {
    let mut status = ModelDeploymentStatus::default();
    pass(&mut status, pod_state(restarted(1, ended(1, 137, "OOMKilled")), json!({})));
    // The third exit was not an OOM, and the fifth has yet to reach the pod's status.
    let report = reporting("a", &[("Host", 10), ("Host", 20), ("Host", 40), ("Host", 50)]);
    let later = || pod_state(restarted(4, ended(4, 137, "OOMKilled")), report.clone());
    assert_eq!([pass(&mut status, later()).len(), pass(&mut status, later()).len()], [2, 0]);
    let times: Vec<_> = status.oom.recent.iter().map(|oom| oom.time.clone().unwrap()).collect();
    assert_eq!(times, [10, 20, 40].map(|second| Time(at(second))));
}

#[test]
fn a_device_oom_is_counted_once_for_each_run_of_the_sidecar() {
    let mut status = ModelDeploymentStatus::default();
    let (one, two) = ([("Device", 1)], [("Device", 1), ("Device", 2)]);
    let reports = [reporting("a", &one), Value::Null, reporting("a", &two), reporting("a", &one), reporting("b", &one)];
    assert_eq!(reports.map(|report| pass(&mut status, pod_state(json!({}), report)).len()), [1, 0, 1, 0, 1]);
    let first = &status.oom.recent[0];
    assert!((first.free_bytes, first.gpu) == (Some(9), Some(2)) && first.message.starts_with("GPU 2 of the pod"));
}

#[test]
fn an_eviction_is_not_also_a_kill_and_is_forgotten_in_time() {
    let mut evicted = engine(0, ended(1, 137, "Error"), json!({}));
    (evicted["phase"], evicted["reason"]) = ("Failed".into(), "Evicted".into());
    let (mut status, seen) = (ModelDeploymentStatus::default(), || pod_state(evicted.clone(), Value::Null));
    assert_eq!([pass(&mut status, seen()), pass(&mut status, seen())], [vec![Kind::Eviction], vec![]]);
    let (pending_events, counted) = count(&status, &[seen()], at(4000));
    assert!(pending_events.is_empty() && counted.is_empty());
}

#[test]
fn the_kill_that_ends_a_grace_period_is_not_counted() {
    let mut seen = pod_state(engine(1, ended(9, 137, "Error"), ended(1, 137, "Error")), Value::Null);
    let metadata = &mut Arc::make_mut(&mut seen.pod).metadata;
    (metadata.deletion_timestamp, metadata.deletion_grace_period_seconds) = (Some(Time(at(90))), Some(30));
    assert_eq!(pass(&mut ModelDeploymentStatus::default(), seen), [Kind::Unknown]);
}
