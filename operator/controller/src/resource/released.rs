//! What the released operator stored must open whole, and keep its pins.

use plimsoll_api::{EngineUpdate, PinnedEngine};
use serde_json::{Value, json};

use crate::fixtures::{engine, object};
use crate::pin::{Given, Pin};
use crate::resource::model::{LAST_APPLIED, ModelResource};
use crate::resource::validate::validate;
use crate::status::Findings;

fn stored() -> Vec<Value> {
    let list: Value = serde_yaml::from_str(include_str!("../../../../tests/released/resources-87d105b.yaml")).unwrap();
    assert_eq!(list["items"].as_array().unwrap().len(), 7);
    list["items"].as_array().unwrap().clone()
}

/// What this operator, which has another image and words pods differently, pins for `model`.
fn pinned_now(model: &ModelResource, has_deployment: bool) -> PinnedEngine {
    let Findings { engine: pinned, recovery, .. } = Findings::remembered(model);
    let deployed = pinned.as_ref().filter(|_| has_deployment).map(|pinned| &*pinned.template);
    let given = Given { pinned: pinned.as_ref(), deployed, offered: &engine(), update: EngineUpdate::Pinned };
    Pin::new(&validate(model).unwrap(), &recovery, given).choose(Default::default()).pinned
}

#[test]
fn a_stored_resource_keeps_its_whole_status_its_remedies_and_its_pods() {
    for resource in stored() {
        let model: ModelResource = object(resource.clone());
        assert_eq!(json!(model.status), resource["status"]);
        let remembered = Findings::remembered(&model);
        assert_eq!((&remembered.model, &remembered.recovery), (&model.status.model, &model.status.recovery));
        assert_eq!(Some(pinned_now(&model, true)), model.status.engine);
        assert!(remembered.api_key.is_none_or(|status| status.verifier.is_none()));
    }
}

#[test]
fn a_backup_of_it_that_is_applied_keeps_its_commit_and_its_engine() {
    for backup in stored() {
        let metadata = json!({"annotations": {LAST_APPLIED: backup.to_string()}});
        let mut restored: ModelResource = object(json!({"metadata": metadata, "spec": backup["spec"]}));
        crate::runtime::slim::model(&mut restored);
        assert_eq!(json!(Findings::remembered(&restored).model), backup["status"]["model"]);
        let engine = json!(pinned_now(&restored, false));
        assert!(["image", "cudaImage", "interface"].iter().all(|it| engine[it] == backup["status"]["engine"][it]));
        // That engine listens on IPv4 only.
        assert_eq!(crate::children::service(&restored, false).spec.unwrap().ip_family_policy, None);
    }
}
