use std::sync::Arc;

use plimsoll_api::{PlanFigures, Warning};
use plimsoll_plan::{Bytes, HostLimit, Plan, Sizing};
use plimsoll_protocol::Reason as Kind;
use serde_json::json;

use super::*;
use crate::fixtures::{at, model, object, pod, pod_state, ready, smollm2};
use crate::observe::{Fleet, PodState, Replica};
use crate::status::cause::{Cause, Reason};

fn plan() -> Plan {
    plimsoll_plan::plan(&smollm2().config.model().unwrap(), &Sizing::default(), HostLimit::Unknown).unwrap().plan
}

fn planned() -> Findings {
    Findings { planned: Some(figures::of(&plan(), Bytes(0))), replicas: Some(1), ..Findings::default() }
}

/// One replica, which serves unless there is a `cause`.
fn fleet(cause: Option<Cause>, plan: Option<Plan>) -> Fleet {
    let scheduled = json!({"conditions": [{"type": "PodScheduled", "status": "True"}]});
    let pod = Arc::new(pod("p", "t", if cause.is_some() { scheduled } else { ready() }));
    Fleet { is_deployed: true, current: vec![Replica { pod, plan, cause }], ..Fleet::default() }
}

fn because(reason: Reason) -> Option<Cause> {
    Some(Cause::new(reason, "why"))
}

/// Ready, Fits, Scheduled, Reconciling and Stalled.
fn conditions(findings: Findings, halt: Option<Cause>, fleet: &Fleet) -> Vec<String> {
    let status = Summary::new(&model(json!({})), findings, halt, fleet, &[], at(0)).status;
    status.conditions[..5].iter().map(|condition| format!("{} {}", condition.status, condition.reason)).collect()
}

/// Makes a pass as far as the status, stores it, and returns the reasons of its events.
fn pass(model: &mut ModelResource, findings: Findings, fleet: &Fleet, second: i64) -> Vec<String> {
    pass_over(model, findings, fleet, &[], second)
}

fn pass_over(
    model: &mut ModelResource,
    mut findings: Findings,
    fleet: &Fleet,
    pods: &[PodState],
    second: i64,
) -> Vec<String> {
    (findings.pending_events, findings.counted) = crate::recover::count(&model.status, pods, at(second));
    let summary = Summary::new(model, findings, None, fleet, pods, at(second) + std::time::Duration::from_millis(500));
    let events = events::between(model, &summary);
    assert_eq!(summary.status, object(json!(summary.status)), "it must equal its stored self");
    model.status = summary.status;
    events.into_iter().map(|event| event.reason).collect()
}

#[test]
fn a_model_that_serves() {
    let expected = ["True Serving", "True Planned", "True Scheduled", "False Serving", "False Serving"];
    assert_eq!(conditions(planned(), None, &fleet(None, None)), expected);
}

#[test]
fn a_model_that_is_being_inspected() {
    let expected = ["False Inspecting", "Unknown NotPlanned", "Unknown NoPods", "True Inspecting", "False Inspecting"];
    assert_eq!(conditions(Findings::default(), because(Reason::Inspecting), &Fleet::default()), expected);
}

#[test]
fn an_edit_that_does_not_fit_is_stalled_while_the_old_pods_serve() {
    let halt = because(Reason::DoesNotFit(Kind::HostMemoryTooSmall));
    let expected =
        ["True Serving", "False HostMemoryTooSmall", "True Scheduled", "False DoesNotFit", "True DoesNotFit"];
    assert_eq!(conditions(planned(), halt, &fleet(None, None)), expected);
}

#[test]
fn waiting_for_a_gpu_is_not_a_stall() {
    let waiting = conditions(planned(), None, &fleet(because(Reason::InsufficientGpu), None));
    assert_eq!(waiting[2..], ["False InsufficientGpu", "True InsufficientGpu", "False InsufficientGpu"]);
}

#[test]
fn on_an_undescribed_gpu_the_pod_decides_whether_it_fits() {
    let fits = |fleet: Fleet| {
        let findings = Findings { planned: Some(PlanFigures::default()), ..planned() };
        conditions(findings, None, &fleet).swap_remove(1)
    };
    assert_eq!(fits(fleet(because(Reason::Starting), None)), "Unknown GpuNotDescribed");
    assert_eq!(fits(fleet(None, Some(plan()))), "True Measured");
    assert_eq!(
        fits(fleet(because(Reason::DoesNotFit(Kind::DeviceMemoryTooSmall)), None)),
        "False DeviceMemoryTooSmall"
    );
}

#[test]
fn a_model_at_zero_is_ready() {
    let summary = Summary::new(
        &model(json!({})),
        Findings { replicas: Some(0), ..planned() },
        None,
        &Fleet::default(),
        &[],
        at(0),
    );
    let ready = summary.status.condition("Ready").unwrap();
    assert_eq!((&*ready.status, &*ready.reason, summary.outlook), ("True", "ScaledToZero", None));
}

#[test]
fn at_rest_nothing_changes_even_if_a_report_is_missed() {
    let mut model = model(json!({}));
    pass(&mut model, planned(), &fleet(None, Some(plan())), 0);
    let before = model.status.clone();
    assert!(pass(&mut model, planned(), &fleet(None, None), 60).is_empty());
    assert_eq!(model.status, before);
}

#[test]
fn each_change_gives_one_event_and_progress_gives_none() {
    let mut model = model(json!({}));
    let warned = || Findings { warnings: vec![Warning { reason: "Odd".into(), message: "m".into() }], ..planned() };
    let downloading = |message: &str| fleet(Some(Cause::new(Reason::Downloading, message)), None);
    assert_eq!(pass(&mut model, warned(), &downloading("5%"), 0), ["Odd", "Planned", "Downloading"]);
    assert!(pass(&mut model, warned(), &downloading("10%"), 1).is_empty());
    assert_eq!(pass(&mut model, warned(), &fleet(None, None), 2), ["Serving"]);

    let since = |type_| model.status.condition(type_).unwrap().last_transition_time.0;
    assert_eq!((since("Fits"), since("Ready")), (at(0), at(2)));
}

#[test]
fn pressure_and_an_oom_each_come_with_one_event_and_go_again() {
    let mut model = model(json!({}));
    let mut look = |report: &serde_json::Value, second| {
        let events =
            pass_over(&mut model, planned(), &fleet(None, None), &[pod_state(ready(), report.clone())], second);
        let holding = model.status.conditions[5..].iter().filter(|condition| condition.status == "True");
        (events.join(" "), holding.map(|condition| condition.reason.clone()).collect::<String>())
    };
    look(&json!({}), 0);
    let pressed = json!({"pressure": "High", "shortage": {"reason": "KvCacheFull", "message": "m"}});
    let oom = json!({"instance": "a", "ooms": [{"number": 1, "kind": "Device", "time": at(4), "phase": "Serving"}]});
    for (report, second, events, holding) in [
        (&pressed, 1, "KvCacheFull", "KvCacheFull"),
        (&pressed, 2, "", "KvCacheFull"),
        (&json!({}), 3, "PressureCleared", ""),
        (&oom, 4, "DeviceOutOfMemory", "DeviceOutOfMemory"),
        (&oom, 603, "", "DeviceOutOfMemory"),
        (&oom, 604, "", ""),
    ] {
        assert_eq!(look(report, second), (events.into(), holding.into()), "at second {second}");
    }
    assert_eq!(model.status.oom.count, 1);
}

#[test]
fn a_kernel_that_fell_back_is_one_event_and_a_warning_for_as_long_as_its_pod_lasts() {
    let mut model = model(json!({}));
    let mut look = |pods: &[PodState]| {
        let events = pass_over(&mut model, planned(), &fleet(None, None), pods, 0);
        assert_eq!(model.status.condition("Ready").unwrap().status, "True");
        (events.join(" "), Vec::from_iter(model.status.warnings.iter().map(|it| it.message.clone())))
    };
    let reporting = |warnings: &[&str]| [pod_state(ready(), json!({"kernels": {"warnings": warnings}}))];
    let (fell_back, silent) = (reporting(&["gemm_a failed.", "gemm_b failed"]), [pod_state(ready(), json!(null))]);
    let message = "The pod p on the node n serves with slower kernels: gemm_a failed; gemm_b failed. \
                   Check the node's GPU and its driver";
    assert!(look(&reporting(&[])).1.is_empty());
    for gone in [&[][..], &[pod_state(json!({"phase": "Failed"}), json!(null))], &reporting(&[])] {
        assert_eq!(look(&fell_back), ("KernelFellBack".into(), vec![message.into()]));
        assert_eq!([look(&silent), look(&fell_back)], [0; 2].map(|_| (String::new(), vec![message.into()])));
        assert!(look(gone).1.is_empty());
    }
}

#[test]
fn long_text_is_cut_between_characters() {
    assert_eq!(shortened("ééééé", 8), "éé...");
}
