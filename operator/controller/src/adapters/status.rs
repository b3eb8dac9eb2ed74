//! Works out where the pods find each adapter, and how it fares in them.

use plimsoll_api::{Adapter, AdapterStatus, Warning};
use plimsoll_protocol::{AdapterReport, AdapterState};

use crate::children::ADAPTERS_PATH;
use crate::observe::PodState;
use crate::resource::validate::{Source, Valid, source};
use crate::status::cause::{Cause, Reason};
use crate::status::figures::signed;
use crate::status::{messages, shortened};

const LOADING: &str = "Loading";
const READY: &str = "Ready";
const FAILED: &str = "Failed";
const MAX_MESSAGE: usize = 768;
const MAX_WARNINGS: usize = 8;

/// One for each adapter of the spec, with what `last` knew of it.
pub(crate) fn wanted(valid: &Valid, last: &[AdapterStatus]) -> Vec<AdapterStatus> {
    let status = |Adapter { name, uri }: &Adapter| {
        let known = last.iter().find(|it| (&it.name, &it.uri) == (name, uri));
        let commit = known.and_then(|it| it.commit.clone());
        let new = AdapterStatus {
            name: name.clone(),
            uri: uri.clone(),
            state: LOADING.into(),
            commit,
            ..AdapterStatus::default()
        };
        match locate(valid, &new) {
            Ok(source) => known
                .filter(|it| it.source.as_ref() == Some(&source))
                .cloned()
                .unwrap_or(AdapterStatus { source: Some(source), ..new }),
            Err(cause) => failed(new, &cause),
        }
    };
    valid.spec.adapters.iter().flatten().map(status).collect()
}

fn locate(valid: &Valid, AdapterStatus { name, uri, commit, .. }: &AdapterStatus) -> Result<String, Cause> {
    if valid.served_names().contains(name) {
        return Err(Cause::new(Reason::InvalidSpec, "That is a name of the model itself: give the adapter another"));
    }
    match source("uri", uri)? {
        Source::Remote(model) => Ok(model.pinned(commit.as_deref()).to_string()),
        Source::Claim { name, path } => match valid.own_claim_path(&name) {
            Some(root) => Ok(format!("{root}/{path}")),
            None if valid.adapter_claims.iter().flatten().any(|it| *it == name) => {
                Ok(format!("{ADAPTERS_PATH}/{name}/{path}"))
            }
            None => Err(Cause::new(Reason::ClaimNotFound, format!("The claim {name} does not exist, or is not bound"))),
        },
    }
}

fn failed(status: AdapterStatus, cause: &Cause) -> AdapterStatus {
    let (reason, message) = (Some(cause.reason.to_string()), Some(shortened(&cause.message, MAX_MESSAGE)));
    AdapterStatus { state: FAILED.into(), reason, message, ..status }
}

/// Takes in the pods' reports. While none can say, as when the model sleeps, a state stands.
pub(crate) fn hear(status: AdapterStatus, pods: &[PodState]) -> AdapterStatus {
    let Some(source) = status.source.clone() else { return status };
    let reports = Vec::from_iter(pods.iter().filter_map(|seen| {
        let own = seen.report()?.adapters.iter().find(|it| it.name == status.name && it.source == source);
        Some((seen.is_ready(), own))
    }));
    let (all, is_served) =
        (reports.iter().filter_map(|(_, own)| *own), |own: &AdapterReport| own.state == AdapterState::Ready);
    let ready = reports.iter().filter(|(is_ready, _)| *is_ready);
    let serving = ready.clone().filter(|(_, own)| own.is_some_and(is_served)).count();
    let status = AdapterStatus {
        ready_replicas: serving.try_into().unwrap_or(i32::MAX),
        rank: all.clone().find_map(|it| it.rank).map(signed).or(status.rank),
        ..status
    };
    let plain = |state: &str| AdapterStatus { state: state.into(), reason: None, message: None, ..status.clone() };
    match (all.clone().find_map(|it| it.failure.as_ref()), all.clone().find_map(|it| it.commit.clone()), ready.count())
    {
        (Some(failure), ..) => failed(status, &messages::failure(failure)),
        // It is ready once every replica has been told this commit.
        (_, commit @ Some(_), _) if status.commit.is_none() => AdapterStatus { commit, ..plain(LOADING) },
        (.., 0) => status,
        (.., ready) => plain(if ready == serving { READY } else { LOADING }),
    }
}

/// Whether the next pass would find nothing new, unless a pod has news. A claim that appears brings no pass.
pub(crate) fn is_settled(status: &AdapterStatus) -> bool {
    status.source.is_some()
}

pub(crate) fn warnings(all: &[AdapterStatus]) -> impl Iterator<Item = Warning> {
    let warning = |it: &AdapterStatus| {
        let message = format!("The adapter {} cannot be served. {}", it.name, it.message.as_ref()?);
        Some(Warning { reason: "AdapterFailed".into(), message })
    };
    all.iter().filter_map(warning).take(MAX_WARNINGS)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{model, pod_state, ready};
    use crate::resource::validate::validate;

    fn of(adapters: &[(&str, &str)], last: &[AdapterStatus]) -> Vec<AdapterStatus> {
        let model = model(
            json!({"adapters": Value::from_iter(adapters.iter().map(|(name, uri)| json!({"name": name, "uri": uri})))}),
        );
        wanted(&Valid { adapter_claims: Some(vec!["tuned".into()]), ..validate(&model).unwrap() }, last)
    }

    fn replica(status: &AdapterStatus, mut report: Value) -> PodState {
        (report["name"], report["source"]) = (json!(status.name), json!(status.source));
        pod_state(ready(), json!({"adapters": [report]}))
    }

    #[test]
    fn one_that_the_pods_cannot_reach_fails_alone() {
        let uris = [
            ("a", "pvc://models/a"),
            ("b", "pvc://tuned/b"),
            ("c", "pvc://gone/c"),
            ("d", "pvc://tuned/../d"),
            ("chat", "hf://o/n"),
        ];
        let found = Vec::from_iter(of(&uris, &[]).into_iter().map(|it| it.source.or(it.reason).unwrap()));
        assert_eq!(found, ["/models/a", "/adapters/tuned/b", "ClaimNotFound", "InvalidSpec", "InvalidSpec"]);
    }

    #[test]
    fn one_on_a_hub_is_ready_once_it_is_pinned_and_stays_so_until_its_uri_changes() {
        let (uri, commit) = ([("a", "hf://org/tuned")], "c0".repeat(20));
        let served = json!({"state": "Ready", "commit": commit, "rank": 8});
        let first = of(&uri, &[]).remove(0);
        let heard = hear(first.clone(), &[replica(&first, served.clone())]);
        let pinned = of(&uri, std::slice::from_ref(&heard)).remove(0);
        assert_eq!((&*heard.state, pinned.source.clone()), (LOADING, Some(format!("hf://org/tuned@{commit}"))));

        let both = [replica(&pinned, served.clone()), replica(&first, served)];
        assert_eq!(hear(pinned.clone(), &both).state, LOADING);
        let ready = hear(pinned, &both[..1]);
        assert_eq!((&*ready.state, ready.ready_replicas, ready.rank), (READY, 1, Some(8)));
        let asleep = hear(of(&uri, std::slice::from_ref(&ready)).remove(0), &[]);
        assert_eq!((&*asleep.state, asleep.ready_replicas), (READY, 0));
        assert_eq!(of(&[("a", "hf://org/tuned@v2")], &[ready])[0].commit, None);
    }
}
