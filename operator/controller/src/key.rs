//! Brings `status.apiKey` up to date when a gateway asks, by running a Job.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use plimsoll_api::{ApiKeyStatus, labels};
use plimsoll_protocol::KeyVerifier;

use crate::cause::Halt;
use crate::children::{self, HASHER};
use crate::context::Context;
use crate::job::{self, Attempt};
use crate::model::owns;
use crate::validate::Valid;

/// A failure here does not keep the model from serving.
pub(crate) async fn check(context: &Context, valid: &Valid<'_>, status: &mut Option<ApiKeyStatus>) {
    let Some(secret) = &valid.spec.api_key_secret else {
        *status = None;
        return;
    };
    let (model, source) = (valid.model, format!("{}/{}", secret.name, secret.key));
    status.take_if(|status| status.secret != source);
    let checked = status.as_ref().and_then(|status| status.check_time.clone());

    // Its name follows from the check before it, so one runs at a time, however many gateways ask.
    let name = format!("plimsoll-key-{}", children::digest(&(model.uid(), &source, &checked)));
    let attempts = job::attempts(context, model, labels::KEY_OF).into_iter().filter(|it| owns(model, &*it.job));
    let (current, spent): (Vec<_>, Vec<_>) = attempts.partition(|attempt| attempt.job.name_any() == name);
    for attempt in spent {
        // One that is left goes by itself, a little later.
        _ = job::delete(context, model, &attempt.job).await;
    }

    let asked = context.cache.held(Timestamp::now()).filter_map(|mut held| held.key_checks.remove(&model.path())).max();
    let outcome = match (current.first(), asked.filter(|asked| Some(asked) > checked.as_ref())) {
        (Some(attempt), _) => answer(attempt),
        (None, Some(asked)) => {
            let job = children::key_job(valid, &context.engine, secret, name, &asked);
            let refusal = job::start(context, model, &job).await.err().map(Halt::api("Job"));
            refusal.map(|refusal| (asked, Err(refusal.cause().message)))
        }
        (None, None) => None,
    };
    if let Some((asked, hashed)) = outcome {
        let failure = hashed.as_ref().err().map(|how| format!("The key in the Secret {source} was not hashed: {how}"));
        let verifier = hashed.ok().map(|verifier| verifier.to_string());
        *status = Some(ApiKeyStatus { secret: source, verifier, failure, check_time: Some(asked) });
    }
}

/// When it was asked for, and what came of it. Nothing, while it runs.
fn answer(attempt: &Attempt) -> Option<(Time, Result<KeyVerifier, String>)> {
    let asked = attempt.job.annotations().get(labels::ASKED)?.parse().ok()?;
    Some((Time(asked), attempt.last_words(HASHER, |message| message.parse().ok())?))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::fixtures::{at, engine, model, pod};
    use crate::validate::validate;

    fn job_for(pod: serde_json::Value) -> k8s_openapi::api::batch::v1::Job {
        let model = model(json!({"apiKeySecret": {"name": "keys"}, "gpu": {}, "pod": pod}));
        let valid = validate(&model).unwrap();
        children::key_job(&valid, &engine(), valid.spec.api_key_secret.as_ref().unwrap(), "j".into(), &Time(at(7)))
    }

    #[test]
    fn nothing_in_the_job_leads_to_a_gpu_node_or_to_the_models_service() {
        let placed =
            json!({"nodeSelector": {"pool": "gpu"}, "priorityClassName": "high", "runtimeClassName": "nvidia"});
        let job = job_for(placed);
        assert_eq!(job, job_for(json!({})));
        for word in [children::GPU, labels::MODEL, "persistentVolumeClaim"] {
            assert!(!json!(job).to_string().contains(word), "it has {word}");
        }
    }

    #[test]
    fn only_a_verifier_is_taken_as_one() {
        let answered = |code: i32, message: &str| {
            let ended = json!({"name": HASHER, "state": {"terminated": {"exitCode": code, "message": message}}});
            let pod = Some(pod("p", "", json!({"containerStatuses": [ended]})).into());
            answer(&Attempt { job: job_for(json!({})).into(), pod }).unwrap()
        };
        let verifier = KeyVerifier::new(b"key", "the-models-uid").unwrap();
        assert_eq!(answered(0, &verifier.to_string()), (Time(at(7)), Ok(verifier)));
        assert!(answered(1, "error: the API key is empty").1.unwrap_err().ends_with("the API key is empty"));
    }
}
