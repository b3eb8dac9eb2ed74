//! What the cluster autoscaler or Karpenter has said of a pod that has no node. They say it only in events.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use plimsoll_plan::Bytes;
use tokio::sync::Mutex;

use super::scheduler::{Obstacle, Obstacles};
use crate::children::{DISK, ENGINE};
use crate::status::cause::{Cause, Reason, in_words};
use crate::status::shortened;

/// One list serves all of a namespace's pods for this long, since the API server reads every event to answer it.
const FRESH_FOR: Duration = Duration::from_secs(3);
const ABOUT_PODS: &str = "involvedObject.kind=Pod,source!=kubelet,source!=default-scheduler";
const KARPENTERS_DEFAULT_DISK: Bytes = Bytes::mib(17 << 10);
const PAGE: u32 = 250;
const MAX_PAGES: usize = 20;

/// By namespace, when it was listed and the latest verdict on each pod's uid.
#[derive(Default)]
pub(crate) struct Verdicts(Mutex<HashMap<String, (Instant, Latest)>>);

type Latest = HashMap<String, (Option<Timestamp>, Verdict)>;

struct Verdict {
    cause: Cause,
    is_karpenters: bool,
}

impl Verdicts {
    pub async fn on(&self, client: &Client, pod: &Pod) -> Option<Cause> {
        let namespace = pod.namespace()?;
        if self.is_due(&namespace).await {
            match list(client, &namespace).await {
                Ok(latest) => drop(self.0.lock().await.insert(namespace.clone(), (Instant::now(), latest))),
                Err(error) => tracing::warn!(error = in_words(&error), "cannot list events"),
            }
        }
        let known = self.0.lock().await;
        known.get(&namespace)?.1.get(&pod.uid()?).map(|(_, verdict)| verdict.for_pod(pod))
    }

    /// True for one caller at a time. The others, and that one if its list fails, go by the last list.
    async fn is_due(&self, namespace: &str) -> bool {
        let mut known = self.0.lock().await;
        if known.get(namespace).is_some_and(|(listed, _)| listed.elapsed() < FRESH_FOR) {
            return false;
        }
        let last = known.remove(namespace).map(|(_, last)| last).unwrap_or_default();
        known.retain(|_, (listed, _)| listed.elapsed() < FRESH_FOR * 20);
        known.insert(namespace.into(), (Instant::now(), last));
        true
    }
}

impl Verdict {
    /// With what to change, where the download's room on the node's disk is likely to be what no node has.
    fn for_pod(&self, pod: &Pod) -> Cause {
        let Cause { reason, message } = &self.cause;
        let Some(disk) = disk_request(pod).filter(|_| *reason == Reason::NoNodeGroupFits) else {
            return self.cause.clone();
        };
        let advice = if self.is_karpenters && disk > KARPENTERS_DEFAULT_DISK {
            "On AWS, a node has 17Gi for that unless its EC2NodeClass has larger blockDeviceMappings"
        } else if Obstacles::parse(message).has(Obstacle::InsufficientDisk) {
            "Give a node group a disk that large. On EKS, a group at zero also needs the tag \
             k8s.io/cluster-autoscaler/node-template/resources/ephemeral-storage"
        } else {
            return self.cause.clone();
        };
        let asked = format!("The pod asks for {disk} of ephemeral-storage, for its download");
        Cause::new(*reason, format!("{message}. {asked}. {advice}. With spec.model.cacheClaim it needs none"))
    }
}

fn disk_request(pod: &Pod) -> Option<Bytes> {
    let engine = pod.spec.as_ref()?.containers.iter().find(|it| it.name == ENGINE)?;
    engine.resources.as_ref()?.requests.as_ref()?.get(DISK)?.0.parse().ok()
}

async fn list(client: &Client, namespace: &str) -> Result<Latest, kube::Error> {
    let (events, mut latest) = (Api::<Event>::namespaced(client.clone(), namespace), Latest::new());
    let mut params = ListParams::default().fields(ABOUT_PODS).limit(PAGE);
    for _ in 0..MAX_PAGES {
        let page = events.list(&params).await?;
        page.items.iter().for_each(|event| note(&mut latest, event));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            break;
        }
    }
    Ok(latest)
}

fn note(latest: &mut Latest, event: &Event) {
    let times = [
        event.series.as_ref().and_then(|series| series.last_observed_time.as_ref()).map(|time| time.0),
        event.last_timestamp.as_ref().map(|time| time.0),
        event.event_time.as_ref().map(|time| time.0),
        event.creation_timestamp().map(|time| time.0),
    ];
    let time = times.into_iter().flatten().next();
    if let Some((uid, verdict)) = event.involved_object.uid.clone().zip(verdict(event))
        && latest.get(&uid).is_none_or(|(last, _)| *last <= time)
    {
        latest.insert(uid, (time, verdict));
    }
}

fn verdict(event: &Event) -> Option<Verdict> {
    let sources =
        [event.source.as_ref().and_then(|source| source.component.as_ref()), event.reporting_component.as_ref()];
    let is_karpenter =
        sources.into_iter().flatten().any(|source| source.contains("karpenter") || source == "eks-auto-mode/compute");
    let said = event.message.as_deref().unwrap_or_default();
    let failed = (Reason::ScaleUpFailed, "The autoscaler could not add a node");
    let (reason, meaning) = match event.reason.as_deref()? {
        "TriggeredScaleUp" | "Nominated" => (Reason::WaitingForScaleUp, "A node is on its way"),
        // Only GKE's autoscaler has this reason. The open-source one says that the group is backing off.
        "FailedScaleUp" => failed,
        "NotTriggerScaleUp" if said.contains("in backoff after failed scale-up") => failed,
        "NotTriggerScaleUp" => (Reason::NoNodeGroupFits, "The autoscaler has no node group for it"),
        // Schedulers use this reason too.
        "FailedScheduling" if is_karpenter => (Reason::NoNodeGroupFits, "Karpenter has no NodePool for it"),
        _ => return None,
    };
    let cause = Cause::new(reason, format!("{meaning}: {}", shortened(said.trim_end_matches('.'), 640)));
    Some(Verdict { cause, is_karpenters: is_karpenter })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, object};

    fn latest(events: &[(i64, &str, &str)]) -> Option<Reason> {
        let mut latest = Latest::new();
        for (second, source, reason) in events {
            let event = json!({
                "metadata": {}, "involvedObject": {"uid": "u"}, "lastTimestamp": at(*second),
                "source": {"component": source}, "reason": reason,
            });
            note(&mut latest, &object(event));
        }
        latest.get("u").map(|(_, verdict)| verdict.cause.reason)
    }

    /// Of a pod that asks for `disk`, as the cache keeps it.
    fn told(source: &str, reason: &str, message: &str, disk: &str) -> Cause {
        let event = json!({"metadata": {}, "involvedObject": {}, "source": {"component": source}, "reason": reason, "message": message});
        let engine = json!({"name": ENGINE, "resources": {"requests": {DISK: disk}}});
        let mut pod = object(json!({"metadata": {}, "spec": {"containers": [engine]}}));
        crate::runtime::slim::pod(&mut pod);
        verdict(&object(event)).unwrap().for_pod(&pod)
    }

    #[test]
    fn a_group_that_backs_off_has_failed_to_give_a_node() {
        let said = "pod didn't trigger scale-up: 1 node(s) had untolerated taint, 1 in backoff after failed scale-up";
        assert_eq!(told("cluster-autoscaler", "NotTriggerScaleUp", said, "1Gi").reason, Reason::ScaleUpFailed);
    }

    #[test]
    fn a_disk_that_is_too_small_or_not_known_is_named_with_what_to_change() {
        let of_groups = |why| told("cluster-autoscaler", "NotTriggerScaleUp", why, "1Gi").message;
        assert!(of_groups("1 Insufficient ephemeral-storage").contains("node-template/resources/ephemeral-storage"));
        assert!(of_groups("1 max node group size reached").ends_with("reached"));
        let of_pools =
            |disk| told("karpenter", "FailedScheduling", "no instance type has enough resources", disk).message;
        assert!(of_pools("40Gi").contains("40.00 GiB") && of_pools("40Gi").contains("blockDeviceMappings"));
        assert!(of_pools("16Gi").ends_with("enough resources"));
    }

    #[test]
    fn an_autoscalers_latest_word_stands() {
        let (asked, failed) =
            ((1, "cluster-autoscaler", "TriggeredScaleUp"), (2, "cluster-autoscaler", "FailedScaleUp"));
        assert_eq!(latest(&[asked, (3, "volcano", "FailedScheduling")]), Some(Reason::WaitingForScaleUp));
        assert_eq!(latest(&[failed, asked]), Some(Reason::ScaleUpFailed));
        assert_eq!(latest(&[(1, "karpenter", "FailedScheduling")]), Some(Reason::NoNodeGroupFits));
    }
}
