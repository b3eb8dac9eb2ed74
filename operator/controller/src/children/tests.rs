use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::batch::v1::Job;
use kube::ResourceExt;
use plimsoll_api::{ApiKeys, Recovery};
use plimsoll_plan::Bytes;
use serde_json::{Value, json};

use super::*;
use crate::children::platform::Platform;
use crate::fixtures::{engine, model, object, smollm2};
use crate::resource::validate::{Valid, validate};
use crate::resource::yaml::to_yaml;
use crate::runtime::options::Engine;
use crate::size::Needs;

/// Round figures, so that the snapshots do not follow the planner's.
const NEEDS: Needs = Needs {
    gpu_memory: None,
    engine_memory: Bytes::mib(800),
    sidecar_memory: Bytes::mib(200),
    host_memory: Some(Bytes::mib(870)),
    disk: None,
};

fn deployed(spec: Value, needs: &Needs, rollout: Rollout) -> Deployment {
    let model = model(spec);
    let valid = validate(&model).unwrap();
    deployment(
        &valid,
        model_pod(&valid, &engine(), &smollm2(), needs, &Recovery::default()),
        Some(valid.spec.replicas),
        rollout,
    )
}

fn field(spec: Value, pointer: &str) -> Value {
    json!(deployed(spec, &NEEDS, Rollout::Gradual)).pointer(pointer).cloned().unwrap_or_default()
}

fn job(spec: Value) -> Job {
    inspect_job(&validate(&model(spec)).unwrap(), &engine(), None, None)
}

fn with_everything() -> Value {
    json!({
        "model": {"uri": "hf://org/name", "tokenSecret": {"name": "hf"}},
        "replicas": 2,
        "apiKeySecret": {"name": "clients", "key": "search"},
        "memory": {"unreadyAt": "High"},
        "gpu": {"count": 2, "type": "l4"},
        "limits": {
            "maxContext": 4096, "maxSequences": 8, "maxStepTokens": 512, "kvTokens": 8192, "kvDtype": "f16",
            "quantize": "int8", "draftTokens": 0,
        },
        "resources": {"limits": {"memory": "8Gi", "cpu": 4}},
        "pod": {
            "nodeSelector": {"pool": "gpu"},
            "tolerations": [{"key": "spot", "operator": "Exists"}],
            "affinity": {
                "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": {}}]},
                "podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "zone"}]},
            },
            "topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}],
            "labels": {"team": "search", "plimsoll.dev/model": "other", "sidecar.istio.io/inject": "true"},
            "annotations": {"note": "kept"},
            "env": [
                {"name": "SSL_CERT_FILE", "value": "/trust/ca.crt"},
                {"name": "NVIDIA_VISIBLE_DEVICES", "value": "0"},
            ],
            "volumes": [{"name": "trust", "configMap": {"name": "trust"}}, {"name": "spare", "emptyDir": {}}],
            "volumeMounts": [{"name": "trust", "mountPath": "/trust"}],
            "priorityClassName": "high",
            "runtimeClassName": "nvidia",
            "serviceAccountName": "models",
            "securityContext": {"fsGroup": 2000},
            "imagePullSecrets": [{"name": "pull"}],
            "terminationGracePeriodSeconds": 600,
            "image": "example.com/plimsoll:other",
        },
    })
}

#[test]
fn a_cpu_model_on_a_claim() {
    insta::assert_snapshot!(to_yaml(&deployed(json!({}), &NEEDS, Rollout::Gradual)));
}

#[test]
fn a_gpu_model_from_the_hub_with_every_setting() {
    let needs = Needs { host_memory: None, disk: Some(Bytes::mib(300)), ..NEEDS };
    insta::assert_snapshot!(to_yaml(&deployed(with_everything(), &needs, Rollout::Gradual)));
}

#[test]
fn an_inspect_job_with_every_setting() {
    insta::assert_snapshot!(to_yaml(&job(with_everything())));
}

#[test]
fn a_service() {
    insta::assert_snapshot!(to_yaml(&service(&model(json!({})), false)));
}

#[test]
fn the_users_text_is_not_expanded() {
    let spec = json!({"model": {"uri": "pvc://c/$(HOME)"}, "servedNames": ["$(HF_TOKEN)"]});
    let args = field(spec, "/spec/template/spec/initContainers/0/args");
    assert_eq!((&args[1], &args[5]), (&json!("/models/$$(HOME)"), &json!("--served-name=$$(HF_TOKEN)")));
}

#[test]
fn only_the_sidecar_gets_the_api_keys_in_the_way_that_its_engine_takes_them() {
    for (field, interface) in [("apiKeySecret", 2), ("apiKeySecret", 3), ("apiKeysSecret", 3)] {
        let spec = json!({field: {"name": "clients"}});
        let (model, engine) = (model(spec.clone()), Engine { interface, ..engine() });
        let template = model_pod(&validate(&model).unwrap(), &engine, &smollm2(), &NEEDS, &Recovery::default());
        let (labels, pod) = (template.metadata.unwrap().labels.unwrap(), template.spec.unwrap());
        assert_eq!(ApiKeys::of_pod(&pod).as_ref(), Some(model.keys().unwrap()));
        assert_eq!(json!(pod.init_containers).to_string().contains("--api-keys-dir"), interface == 3);
        for other in [json!(pod.containers), json!(job(spec))].map(|other| other.to_string()) {
            assert!(!other.contains("clients") && !other.contains(ApiKeys::VOLUME), "{other}");
        }
        let fenced = service(&model, true).spec.unwrap().selector.unwrap();
        assert!(fenced.len() == 2 && fenced.iter().all(|(key, value)| labels[key] == *value));
    }
}

#[test]
fn scaling_leaves_the_pods_alone() {
    assert_eq!(field(json!({"replicas": 1}), "/spec/template"), field(json!({"replicas": 5}), "/spec/template"));
}

#[test]
fn remedies_change_the_template_only_if_they_must() {
    let model = model(json!({}));
    let pod =
        |recovery: &Recovery| json!(model_pod(&validate(&model).unwrap(), &engine(), &smollm2(), &NEEDS, recovery));
    let plain = pod(&Recovery::default());
    let in_place = Recovery { engine_memory_bytes: Some(1200 << 20), steps_down: 1, ..Recovery::default() };
    assert_eq!(pod(&in_place), plain);
    assert_ne!(pod(&Recovery { resets: 1, ..Recovery::default() }), plain);

    let raised = pod(&Recovery { in_template: true, ..in_place });
    assert_eq!(raised["spec"]["containers"][0]["resources"]["limits"]["memory"], "1200Mi");
    assert_eq!(raised["spec"]["initContainers"], plain["spec"]["initContainers"], "the worker would spend the raise");
}

#[test]
fn the_pods_download_to_the_cache_claim_and_the_job_does_not_need_it() {
    let spec = json!({"model": {"uri": "hf://org/name", "cacheClaim": "cache"}});
    let pod = field(spec.clone(), "/spec/template/spec");
    assert_eq!(pod["volumes"][0], json!({"name": "plimsoll-model", "persistentVolumeClaim": {"claimName": "cache"}}));
    assert_eq!(pod["securityContext"]["fsGroup"], 65532);
    assert_eq!(job(spec), job(json!({"model": {"uri": "hf://org/name"}})));
}

/// The pod of a spec, as an operator with `engine` makes it on `platform`.
fn pod_for(spec: Value, engine: &Engine, platform: Platform) -> Value {
    let model = model(spec);
    let valid = Valid { platform, ..validate(&model).unwrap() };
    json!(model_pod(&valid, engine, &smollm2(), &NEEDS, &Recovery::default()))["spec"].take()
}

#[test]
fn openshift_is_left_to_choose_the_caches_group() {
    let spec = json!({"model": {"uri": "hf://org/name", "cacheClaim": "cache"}});
    assert_eq!(pod_for(spec, &engine(), Platform::OpenShift)["securityContext"]["fsGroup"], Value::Null);
}

#[test]
fn an_image_for_one_architecture_keeps_its_pods_to_it() {
    let engine = Engine { architecture: Some("arm64".into()), ..engine() };
    let selector = |pod: Value| pod_for(json!({"pod": pod}), &engine, Platform::Other)["nodeSelector"].take();
    assert_eq!(selector(json!({"nodeSelector": {"pool": "a"}})), json!({"kubernetes.io/arch": "arm64", "pool": "a"}));
    assert_eq!(selector(json!({"image": "own"})), Value::Null);
    let job = json!(inspect_job(&validate(&model(json!({}))).unwrap(), &engine, None, None));
    assert_eq!(job["spec"]["template"]["spec"]["nodeSelector"], json!({"kubernetes.io/arch": "arm64"}));
}

#[test]
fn the_released_engine_stays_on_ipv4_and_so_does_its_service() {
    let pod = pod_for(json!({}), &Engine { interface: 2, ..engine() }, Platform::Other);
    assert_eq!(pod["initContainers"][0]["args"][2], "--host=0.0.0.0");
    let mut pinned = model(json!({}));
    pinned.status = object(json!({"engine": {"interface": 2}}));
    assert_eq!(service(&pinned, false).spec.unwrap().ip_family_policy, None);
}

#[test]
fn several_gpus_get_shared_memory_unless_the_user_has_mounted_some() {
    let mounts = |spec: Value| {
        field(spec, "/spec/template/spec/containers/0/volumeMounts").to_string().matches("/dev/shm").count()
    };
    let own = json!({"volumeMounts": [{"name": "own", "mountPath": "/dev/shm"}]});
    let specs = [json!({"gpu": {}}), json!({"gpu": {"count": 2}}), json!({"gpu": {"count": 2}, "pod": own})];
    assert_eq!(specs.map(mounts), [0, 1, 1]);
}

#[test]
fn a_short_grace_period_shortens_the_linger() {
    let linger = |grace: i64| {
        let spec = json!({"pod": {"terminationGracePeriodSeconds": grace}});
        field(spec, "/spec/template/spec/containers/0/lifecycle/preStop/sleep/seconds")
    };
    assert_eq!([linger(0), linger(2), linger(60)], [Value::Null, json!(1), json!(3)]);
}

#[test]
fn a_rollout_gives_up_a_pod_only_if_another_serves_or_it_is_down() {
    let unavailable =
        |spec, rollout| json!(deployed(spec, &NEEDS, rollout))["spec"]["strategy"]["rollingUpdate"].take();
    assert_eq!(unavailable(json!({"gpu": {}}), Rollout::Gradual)["maxUnavailable"], 0);
    assert_eq!(unavailable(json!({"gpu": {}, "replicas": 2}), Rollout::Gradual)["maxUnavailable"], 1);
    assert_eq!(unavailable(json!({"gpu": {}}), Rollout::OldPodsFirst)["maxUnavailable"], "100%");
}

#[test]
fn sizing_shares_a_job_and_placement_shares_only_its_answer() {
    let question = |job: &Job| job.labels()[labels::INSPECTION].clone();
    let plain = job(json!({}));
    assert_eq!(job(json!({"replicas": 3, "limits": {"maxContext": 64}})).name_any(), plain.name_any());

    let elsewhere = job(json!({"pod": {"nodeSelector": {"pool": "none"}}}));
    assert_ne!(elsewhere.name_any(), plain.name_any());
    assert_eq!(question(&elsewhere), question(&plain));

    let hub = json!({"uri": "hf://org/name"});
    let questions = [
        json!({}),
        json!({"model": {"uri": "pvc://other/smollm2"}}),
        json!({"model": hub}),
        json!({"model": {"uri": "hf://org/name", "tokenSecret": {"name": "hf"}}}),
        json!({"model": hub, "pod": {"env": [{"name": "HF_ENDPOINT", "value": "http://mirror"}]}}),
    ];
    let distinct = std::collections::BTreeSet::from(questions.map(|spec| question(&job(spec))));
    assert_eq!(distinct.len(), 5);
}
