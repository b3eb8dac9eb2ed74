//! Runs the Job that checks API keys when a gateway asks, and records in `status.apiKey` how it went.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use plimsoll_api::{ApiKeyStatus, labels};

use crate::children::{self, CHECKER};
use crate::resource::model::owns;
use crate::resource::validate::Valid;
use crate::runtime::context::Context;
use crate::runtime::job::{self, Attempt};
use crate::status::cause::Halt;

/// A failure here does not keep the model from serving.
pub(crate) async fn check(context: &Context, valid: &Valid<'_>, status: &mut Option<ApiKeyStatus>) {
    let model = valid.model;
    let Some(keys) = model.keys() else {
        *status = None;
        return;
    };
    let secret = keys.to_string();
    status.take_if(|status| status.secret != secret);
    let checked = status.as_ref().and_then(|status| status.check_time.clone());

    // Its name follows from the check before it, so one runs at a time, however many gateways ask.
    let name = format!("plimsoll-key-{}", children::digest(&(model.uid(), &secret, &checked)));
    let attempts = job::attempts(context, model, labels::KEY_OF).into_iter().filter(|it| owns(model, &*it.job));
    let (current, spent): (Vec<_>, Vec<_>) = attempts.partition(|attempt| attempt.job.name_any() == name);
    for attempt in spent {
        // One that is left goes by itself, a little later.
        _ = job::delete(context, model, &attempt.job).await;
    }

    let asked = context.cache.held(Timestamp::now()).filter_map(|mut held| held.key_checks.remove(&model.path())).max();
    let outcome = match (current.first(), asked.filter(|asked| Some(asked) > checked.as_ref())) {
        (Some(attempt), _) => outcome(attempt),
        (None, Some(asked)) => {
            let job = children::key_job(valid, &context.engine, keys, name, &asked);
            let refusal = job::start(context, model, &job).await.err().map(Halt::api("Job"));
            refusal.map(|refusal| (asked, Err(refusal.cause().message)))
        }
        (None, None) => None,
    };
    if let Some((asked, ended)) = outcome {
        let failure = ended.err().map(|how| format!("Keys were not checked against the Secret {secret}: {how}"));
        *status = Some(ApiKeyStatus { secret, verifier: None, failure, check_time: Some(asked) });
    }
}

/// When it was asked for, and how it ended. Nothing, while it runs.
fn outcome(attempt: &Attempt) -> Option<(Time, Result<(), String>)> {
    let asked = attempt.job.annotations().get(labels::ASKED)?.parse().ok()?;
    Some((Time(asked), attempt.outcome(CHECKER, |exit| (exit.exit_code == 0).then_some(()))?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, engine, model, pod};
    use crate::resource::validate::validate;

    fn job_for(pod: serde_json::Value) -> k8s_openapi::api::batch::v1::Job {
        let model = model(json!({"apiKeySecret": {"name": "keys"}, "gpu": {}, "pod": pod}));
        children::key_job(&validate(&model).unwrap(), &engine(), model.keys().unwrap(), "j".into(), &Time(at(7)))
    }

    #[test]
    fn nothing_in_the_job_leads_to_a_gpu_node_or_to_the_models_service() {
        let placed = json!({
            "nodeSelector": {"pool": "gpu"}, "priorityClassName": "high", "runtimeClassName": "nvidia", "image": "own",
        });
        let job = job_for(placed);
        assert_eq!(job, job_for(json!({})));
        for word in ["nvidia.com/gpu", labels::MODEL, "persistentVolumeClaim"] {
            assert!(!json!(job).to_string().contains(word), "it has {word}");
        }
    }

    #[test]
    fn a_job_that_fails_says_why() {
        let ended = |code: i32, message: &str| {
            let ended = json!({"name": CHECKER, "state": {"terminated": {"exitCode": code, "message": message}}});
            let pod = Some(pod("p", "", json!({"containerStatuses": [ended]})).into());
            outcome(&Attempt { job: job_for(json!({})).into(), pod }).unwrap()
        };
        assert_eq!(ended(0, ""), (Time(at(7)), Ok(())));
        assert!(ended(1, "error: there is no API key").1.unwrap_err().ends_with("there is no API key"));
    }
}
