//! A model's replicas, taken together.

use std::cmp::Reverse;
use std::sync::Arc;

use k8s_openapi::api::core::v1::Pod;
use plimsoll_plan::Plan;

use super::diagnose::{has_node, is_ready};
use crate::status::cause::{Cause, Outlook, Reason};

#[derive(Debug, Default)]
pub(crate) struct Fleet {
    /// Whether the resource has its Deployment and Service.
    pub is_deployed: bool,
    /// The pods of the Deployment's template, oldest first.
    pub current: Vec<Replica>,
    /// The pods of earlier templates.
    pub old: Vec<Arc<Pod>>,
    /// Why the Deployment cannot create a pod.
    pub refusal: Option<Cause>,
    /// Whether the Deployment has made no progress within its deadline.
    pub is_overdue: bool,
    /// Whether an old pod holds requests, which the rollout waits for.
    pub is_paused: bool,
}

#[derive(Debug)]
pub(crate) struct Replica {
    pub pod: Arc<Pod>,
    /// The plan that its worker made.
    pub plan: Option<Plan>,
    /// Why it is not ready.
    pub cause: Option<Cause>,
}

impl Fleet {
    fn pods(&self) -> impl Iterator<Item = &Pod> {
        self.current.iter().map(|replica| &replica.pod).chain(&self.old).map(Arc::as_ref)
    }

    pub fn total(&self) -> usize {
        self.pods().count()
    }

    pub fn ready(&self) -> usize {
        self.pods().filter(|pod| is_ready(pod)).count()
    }

    pub fn all_have_nodes(&self) -> bool {
        self.pods().all(has_node)
    }

    pub fn causes(&self) -> impl Iterator<Item = &Cause> {
        self.current.iter().filter_map(|replica| replica.cause.as_ref())
    }

    /// The worst thing that keeps the fleet from being `wanted` ready pods of the current template.
    pub fn cause(&self, wanted: usize) -> Option<Cause> {
        let refusal = self.refusal.as_ref().filter(|_| self.current.len() < wanted);
        if let Some(worst) = refusal.into_iter().chain(self.causes()).min_by_key(|it| Reverse(it.reason.outlook())) {
            return Some(self.in_rollout(worst, wanted));
        }
        let count = self.current.len();
        if self.is_paused {
            Some(Cause::new(
                Reason::RollingOut,
                "It waits for an old pod, which holds requests while its worker restarts",
            ))
        } else if !self.old.is_empty() {
            Some(Cause::new(Reason::RollingOut, format!("Replicas of the latest spec: {count} of {wanted}")))
        } else if count != wanted {
            let reason = if count < wanted { Reason::Starting } else { Reason::RollingOut };
            Some(Cause::new(reason, format!("Going from {count} replicas to {wanted}")))
        } else {
            None
        }
    }

    /// What a new pod's cause means for the rollout, if there is one.
    fn in_rollout(&self, cause: &Cause, wanted: usize) -> Cause {
        let lacks_room = cause.reason.is_for_want_of_room();
        let old_pods_stay = self.old.iter().filter(|pod| is_ready(pod)).count() >= wanted.max(1);
        if lacks_room && old_pods_stay && !self.is_overdue {
            // It may be waiting for what an old pod holds, and would then wait for ever.
            let advice = "The old pod serves meanwhile. To give up its place now, delete its ReplicaSet";
            Cause::new(cause.reason, format!("{}. {advice}", cause.message))
        } else if self.is_overdue && !self.old.is_empty() && cause.reason.outlook() < Outlook::Stalled {
            Cause::new(Reason::RolloutStuck, format!("The rollout has made no progress for an hour: {}", cause.message))
        } else if old_pods_stay && !cause.reason.is_about_scheduling() && cause.reason.outlook() == Outlook::Progress {
            Cause::new(Reason::RollingOut, &cause.message)
        } else {
            cause.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixtures::{pod, ready};

    fn fleet(current: &[Option<Reason>], old: usize) -> Fleet {
        let serving = || Arc::new(pod("p", "t", ready()));
        let replica =
            |reason: &Option<_>| Replica { pod: serving(), plan: None, cause: reason.map(|it| Cause::new(it, "m")) };
        Fleet { current: current.iter().map(replica).collect(), old: vec![serving(); old], ..Fleet::default() }
    }

    #[test]
    fn it_is_settled_only_with_the_wanted_pods_and_no_others() {
        let reason = |fleet: Fleet, wanted| fleet.cause(wanted).map(|cause| cause.reason);
        assert_eq!(reason(fleet(&[None, None], 0), 2), None);
        assert_eq!(reason(fleet(&[], 0), 0), None);
        assert_eq!(reason(fleet(&[None], 0), 2), Some(Reason::Starting));
        assert_eq!(reason(fleet(&[None], 1), 1), Some(Reason::RollingOut));
        assert_eq!(reason(fleet(&[Some(Reason::Loading)], 1), 1), Some(Reason::RollingOut));
    }

    #[test]
    fn the_worst_replica_speaks_for_all() {
        let causes = [Some(Reason::Loading), Some(Reason::ImageUnavailable), Some(Reason::Unschedulable)];
        assert_eq!(fleet(&causes, 0).cause(3).unwrap().reason, Reason::ImageUnavailable);
    }

    #[test]
    fn a_rollout_with_no_spare_gpu_says_how_to_go_on() {
        assert!(fleet(&[Some(Reason::InsufficientGpu)], 1).cause(1).unwrap().message.contains("delete its ReplicaSet"));
        assert_eq!(fleet(&[Some(Reason::InsufficientGpu)], 0).cause(1).unwrap().message, "m");
        assert_eq!(fleet(&[Some(Reason::InsufficientGpu)], 1).cause(2).unwrap().message, "m");
    }

    #[test]
    fn a_rollout_past_its_deadline_is_stuck_for_the_new_pods_reason() {
        let late = |old| Fleet { is_overdue: true, ..fleet(&[Some(Reason::Loading)], old) }.cause(1).unwrap();
        assert_eq!((late(1).reason, late(0).reason), (Reason::RolloutStuck, Reason::Loading));
        assert!(late(1).message.ends_with(": m"));
    }
}
