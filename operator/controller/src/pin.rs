//! Keeps a model's pods as they are when the operator is upgraded.
//!
//! Keeping the image is not enough, since a new operator may word the same pod differently, or plan it a little
//! larger. So the template stays too, until something that it is made from changes.

use k8s_openapi::api::core::v1::PodTemplateSpec;
use plimsoll_api::{EngineUpdate, PinnedEngine, Recovery};

use crate::children::{digest, template_digest};
use crate::resource::model::ModelResource;
use crate::resource::validate::Valid;
use crate::runtime::options::Engine;
use crate::status::cause::Reason;

/// The oldest interface that can do what this spec asks.
fn least_interface(valid: &Valid) -> i32 {
    match valid.spec {
        spec if spec.task.is_some() || valid.sizing.gpu_access.is_some() || valid.adapter_claims.is_some() => 4,
        _ if valid.store().is_some() => 4,
        spec if spec.api_keys_secret.is_some() || spec.model.fingerprint.is_some() => 3,
        _ => 2,
    }
}

/// A digest of all that the pod template is made from.
pub(crate) fn inputs(model: &ModelResource, recovery: &Recovery, adapter_claims: Option<&[String]>) -> String {
    let spec = model.spec_digest(&[
        "replicas",
        "autoscaling",
        "disruptionBudget",
        "engineUpdate",
        "adapters",
        "trafficWeight",
    ]);
    let spec = adapter_claims.map(|claims| digest(&(&spec, claims))).or(spec);
    let raised = recovery.in_template.then_some((recovery.engine_memory_bytes, recovery.sidecar_memory_bytes));
    digest(&(spec, recovery.resets, raised))
}

/// What the operator was installed with, and what it finds.
pub(crate) struct Given<'a> {
    pub pinned: Option<&'a PinnedEngine>,
    /// The digest of the Deployment's template.
    pub deployed: Option<&'a str>,
    /// The operator's own images, and its policy for resources that have none.
    pub offered: &'a Engine,
    pub update: EngineUpdate,
}

/// The engine that inspects the model and serves it.
pub(crate) struct Pin {
    pub engine: Engine,
    /// Whether the pods stay as they are, on another engine than the one that this operator plans for.
    pub keeps_another_engine: bool,
    /// What is to be recorded, but for the template.
    record: PinnedEngine,
    /// The template that is deployed, if nothing that it was made from has changed.
    unedited: Option<String>,
}

pub(crate) struct PinDecision {
    /// Nothing, if the Deployment is to keep the template that it has.
    pub template: Option<PodTemplateSpec>,
    pub pinned: PinnedEngine,
}

impl Pin {
    pub fn new(valid: &Valid, recovery: &Recovery, Given { pinned, deployed, offered, update }: Given) -> Self {
        let (inputs, own_image) =
            (inputs(valid.model, recovery, valid.adapter_claims.as_deref()), &valid.spec.pod.image);
        let has_own_image = own_image.is_some();
        let stalled = valid.model.status.condition("Stalled");
        let cannot_pull = stalled.is_some_and(|it| it.reason == Reason::ImageUnavailable.to_string());
        let can_take_edit = |pinned: &PinnedEngine| {
            let has_flags = (least_interface(valid)..=offered.interface).contains(&pinned.interface);
            has_flags && pinned.own_image == *own_image && (has_own_image || !pinned.image.is_empty())
        };
        let kept = pinned
            // No upgrade changes an image of the user's, so none may change the flags that it is given.
            .filter(|_| has_own_image || valid.spec.engine_update.unwrap_or(update) == EngineUpdate::Pinned)
            // Mending the chart's values must mend a model that has never run. One that has waits for its registry.
            .filter(|pinned| !(pinned.is_untried && cannot_pull))
            .filter(|pinned| pinned.inputs == inputs || can_take_edit(pinned));

        let mut engine = Engine { interface: kept.map_or(offered.interface, |it| it.interface), ..offered.clone() };
        if let Some(kept) = kept.filter(|_| !has_own_image) {
            (engine.image, engine.cuda_image) = (kept.image.clone(), kept.cuda_image.clone());
        }
        // An image of the user's hides ours, and the day that it is removed they should not get a stale one.
        let [image, cuda_image] =
            [&engine.image, &engine.cuda_image].map(|image| if has_own_image { String::new() } else { image.clone() });
        let is_untried = pinned.is_none_or(|it| it.is_untried || (&it.image, &it.cuda_image) != (&image, &cuda_image));
        let unedited = kept.filter(|it| it.inputs == inputs && deployed == Some(&it.template));
        let is_another = has_own_image || (&engine.image, engine.interface) != (&offered.image, offered.interface);
        Self {
            keeps_another_engine: is_another && kept.is_some_and(|it| it.inputs == inputs),
            unedited: unedited.map(|it| it.template.clone()),
            record: PinnedEngine {
                image,
                cuda_image,
                own_image: own_image.clone(),
                interface: engine.interface,
                is_untried: is_untried && !has_own_image,
                adapter_claims: valid.adapter_claims.clone(),
                inputs,
                template: String::new(),
            },
            engine,
        }
    }

    /// `pod` is what this operator makes of the spec. If it comes out the same it is still applied, to undo drift.
    pub fn choose(self, pod: PodTemplateSpec) -> PinDecision {
        let made = pod.metadata.as_ref().and_then(template_digest).unwrap_or_default().to_owned();
        let template = self.unedited.unwrap_or_else(|| made.clone());
        PinDecision { template: (template == made).then_some(pod), pinned: PinnedEngine { template, ..self.record } }
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_api::labels;
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::{at, engine, model, object};
    use crate::resource::validate::validate;

    /// As an operator that offers `image` finds it.
    fn pin(model: &ModelResource, pinned: Option<&PinnedEngine>, image: &str) -> Pin {
        let (offered, deployed) = (&Engine { image: image.into(), ..engine() }, pinned.map(|it| &*it.template));
        let given = Given { pinned, deployed, offered, update: EngineUpdate::Pinned };
        Pin::new(&validate(model).unwrap(), &Recovery::default(), given)
    }

    /// A pass by that operator, which words its pods as `release` does.
    fn pass(model: &ModelResource, pinned: Option<&PinnedEngine>, image: &str, release: u32) -> PinDecision {
        let pin = pin(model, pinned, image);
        let template = digest(&(&pin.engine.image, release, &validate(model).unwrap().spec.limits));
        pin.choose(object(json!({"metadata": {"annotations": {labels::TEMPLATE: template}}})))
    }

    /// The image after an upgrade, and whether the pods are replaced.
    fn upgraded(pinned: &PinnedEngine, model: &ModelResource, release: u32) -> (String, bool) {
        let now = pass(model, Some(pinned), "new", release).pinned;
        (now.image, now.template != pinned.template)
    }

    fn first() -> PinnedEngine {
        pass(&model(json!({})), None, "old", 1).pinned
    }

    #[test]
    fn an_upgrade_replaces_no_pod_until_the_user_asks() {
        let after = |spec: Value, release| upgraded(&first(), &model(spec), release);
        assert_eq!(after(json!({}), 1), ("old".into(), false));
        assert_eq!(after(json!({"replicas": 3, "autoscaling": {}}), 2), ("old".into(), false));
        assert_eq!(after(json!({"limits": {"maxContext": 64}}), 2), ("old".into(), true));
        assert_eq!(after(json!({"engineUpdate": "Automatic"}), 1), ("new".into(), true));
    }

    #[test]
    fn a_newer_operators_plan_binds_only_pods_that_would_change() {
        let is_exempt = |spec: Value, image: &str| pin(&model(spec), Some(&first()), image).keeps_another_engine;
        assert!(is_exempt(json!({"replicas": 3}), "new") && !is_exempt(json!({}), "old"));
        assert!(
            !is_exempt(json!({"limits": {"maxContext": 64}}), "new")
                && !is_exempt(json!({"engineUpdate": "Automatic"}), "new")
        );
    }

    #[test]
    fn an_image_is_kept_through_edits_until_one_needs_a_flag_that_it_lacks() {
        let released = PinnedEngine { interface: 2, ..first() };
        let image = |pinned, spec: Value| pin(&model(spec), Some(pinned), "new").engine.image;
        assert_eq!(image(&released, json!({"model": {"uri": "hf://a/b"}, "apiKeySecret": {"name": "s"}})), "old");
        assert_eq!(image(&released, json!({"model": {"uri": "pvc://c", "fingerprint": "f"}})), "new");
        let (named_keys, current) = (json!({"apiKeysSecret": {"name": "s"}}), first());
        assert_eq!([image(&released, named_keys.clone()), image(&current, named_keys)], ["new", "old"]);
    }

    #[test]
    fn without_the_users_own_image_the_pods_get_the_operators_latest() {
        let own = pass(&model(json!({"pod": {"image": "own"}})), Some(&first()), "newer", 1).pinned;
        assert_eq!(upgraded(&own, &model(json!({"pod": {"image": "own"}})), 2), (String::new(), false));
        assert_eq!(upgraded(&own, &model(json!({})), 2), ("new".into(), true));
    }

    #[test]
    fn the_users_own_image_is_given_no_newer_flag_until_it_is_replaced() {
        let with_image = |image: &str, mut spec: Value| {
            model({
                spec["pod"] = json!({"image": image});
                spec
            })
        };
        let unedited = with_image("own", json!({}));
        let released = PinnedEngine { interface: 2, inputs: inputs(&unedited, &Recovery::default(), None), ..first() };
        let upgraded = pass(&unedited, Some(&released), "new", 2).pinned;
        let interface = |image, spec| pin(&with_image(image, spec), Some(&upgraded), "new").engine.interface;
        assert_eq!(interface("own", json!({"apiKeySecret": {"name": "s"}})), 2);
        assert_eq!(interface("own", json!({"engineUpdate": "Automatic"})), 2);
        assert_eq!(interface("own", json!({"apiKeysSecret": {"name": "s"}})), Engine::INTERFACE);
        assert_eq!(interface("newer", json!({})), Engine::INTERFACE);
    }

    #[test]
    fn a_template_that_comes_out_the_same_is_still_applied_so_that_drift_is_undone() {
        let applied = |release| pass(&model(json!({})), Some(&first()), "new", release).template.is_some();
        assert_eq!([applied(1), applied(2)], [true, false]);
    }

    #[test]
    fn an_image_that_cannot_be_pulled_is_let_go_only_if_it_has_never_served() {
        let mut stalled = model(json!({}));
        let condition = json!({"type": "Stalled", "status": "True", "reason": "ImageUnavailable", "message": "", "lastTransitionTime": at(0)});
        stalled.status.conditions = vec![object(condition)];
        assert_eq!(upgraded(&first(), &stalled, 1), ("new".into(), true));
        assert_eq!(upgraded(&PinnedEngine { is_untried: false, ..first() }, &stalled, 1), ("old".into(), false));
    }
}
