//! Models on GPUs: a node that only says it has one, and pods on the simulated one.

use serde_json::json;

use crate::harness::{
    GKE_LIBRARIES, NODE, Namespace, NodesGpus, SimulatedGpu, TINY, assert_says, kubectl, list, text, until,
};

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_gpu_model_waits_with_the_reason_and_is_placed_when_a_node_offers_one() {
    let gpus = NodesGpus::take(0);
    let namespace = Namespace::with_tiny("gpu");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}, "gpu": {}}));
    assert_says(&model.reaches("Scheduled=False InsufficientGpu"), &["Unschedulable", "Insufficient nvidia.com/gpu"]);
    model.reaches("Reconciling=True InsufficientGpu");
    model.reaches("Fits=Unknown GpuNotDescribed");
    let pod = model.pods().remove(0);
    assert_eq!(pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"], "1");
    assert_eq!(pod["spec"]["containers"][0]["image"], "localhost/plimsoll:dev-cuda");
    assert!(list(&pod["spec"]["tolerations"]).iter().any(|toleration| toleration["key"] == "nvidia.com/gpu"));

    gpus.offer(1);
    model.reaches("Scheduled=True Scheduled");
    assert_eq!(text(&model.pods()[0]["spec"]["nodeName"]), NODE);
    // No device is behind the offer, and the engine must not fall back to the CPU.
    assert_says(&model.reaches("Stalled=True DeviceUnavailable"), &["libcuda.so.1"]);

    // The pod that is down gives up the only GPU to its successor.
    let first = model.pod_names();
    model.edit(json!({"gpu": {"type": "l4"}}));
    model.reaches("Fits=True Planned");
    model.reaches("Stalled=True DeviceUnavailable");
    assert_ne!(model.pod_names(), first);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_model_waits_for_its_card_shows_the_autoscalers_verdicts_and_says_if_it_finds_another() {
    let namespace = Namespace::with_tiny("card");
    let gpu = SimulatedGpu::claim(&namespace);
    let _gpus = NodesGpus::take(1);
    let label = |label: &str| {
        kubectl(&["label", "--overwrite", "node", NODE, &format!("cloud.google.com/gke-accelerator{label}")])
    };
    label("=nvidia-tesla-t4");
    let model = namespace
        .deploy("chat", json!({"model": {"uri": TINY}, "gpu": {"type": "l4"}, "pod": gpu.pod(GKE_LIBRARIES, "12080")}));
    assert_says(&model.reaches("Scheduled=False Unschedulable"), &["node affinity", "spec.gpu.type"]);

    for (source, reason, message, condition) in [
        ("karpenter", "FailedScheduling", "no instance type has enough resources", "NoNodeGroupFits"),
        ("cluster-autoscaler", "TriggeredScaleUp", "pod triggered scale-up: [{l4 0->1 (max: 4)}]", "WaitingForScaleUp"),
    ] {
        model.pod().hears_from_an_autoscaler(source, reason, message);
        assert_says(&model.reaches(&format!("Scheduled=False {condition}")), &[message]);
    }

    // The node arrives, with a label that promises more than its simulated card has.
    label("=nvidia-l4");
    model.reaches("Scheduled=True Scheduled");
    label("-");
    model.serves();
    assert_says(&model.reaches("Fits=True Measured"), &["4.00 GiB"]);
    assert_says(&model.events("Warning OtherGpu")[0], &["4.00 GiB", "22.06 GiB"]);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn the_driver_is_found_where_gke_and_the_container_toolkit_put_it_and_an_old_one_is_named() {
    let namespace = Namespace::with_tiny("driver");
    let gpu = SimulatedGpu::claim(&namespace);
    let _gpus = NodesGpus::take(2);
    let deploy = |name, pod| namespace.deploy(name, json!({"model": {"uri": TINY}, "gpu": {}, "pod": pod}));
    let gke = deploy("gke", gpu.pod(GKE_LIBRARIES, "12080"));
    let usual_path = format!("/usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let toolkit = deploy("toolkit", gpu.pod(&usual_path, "11080"));

    gke.serves();
    gke.reaches("Fits=True Measured");
    let log = namespace.kubectl(&["logs", &gke.pod().name, "--container=engine"]);
    assert!(log.contains("tested the kernels") && !log.contains("compiling"), "the image lacks a kernel: {log}");
    assert_eq!(gke.status()["plan"]["measured"]["device"]["budgetBytes"], 4u64 << 30);
    assert_says(&toolkit.reaches("Stalled=True DeviceUnavailable"), &["driver", "11.8"]);
    toolkit.edit(json!({"pod": gpu.pod(&usual_path, "12080")}));
    toolkit.serves();

    // A user's own library path hides the image's.
    let mut pod = gpu.pod(GKE_LIBRARIES, "12080");
    pod["env"][1] = json!({"name": "LD_LIBRARY_PATH", "value": "/usr/local/cuda/lib64"});
    toolkit.scale(0);
    gke.edit(json!({"pod": pod}));
    gke.serves();
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_gpu_that_computes_wrongly_never_serves_and_one_wrong_variant_gives_way_with_a_warning() {
    let namespace = Namespace::with_tiny("self-test");
    let gpu = SimulatedGpu::claim(&namespace);
    let _gpus = NodesGpus::take(2);
    // Only quantised weights are multiplied by the gemm_ kernels.
    let limits = json!({"quantize": "int8", "maxSequences": 2, "maxStepTokens": 32, "maxContext": 256});
    let deploy = |name, fault| {
        let pod = gpu.pod_with_fault(fault);
        namespace.deploy(name, json!({"model": {"uri": TINY}, "gpu": {}, "limits": limits, "pod": pod}))
    };
    let (wrong, slower) = (deploy("wrong", "wrong-result"), deploy("slower", "wrong-result=gemm_"));

    let (message, refused) = (wrong.reaches("Stalled=True DeviceSelfTestFailed"), wrong.pod());
    let report = refused.reports(|report| report["state"] == "Failed");
    let of_the_worker: String = text(&report["failure"]["message"]).trim_end_matches('.').chars().take(200).collect();
    assert_says(&message, &[&refused.name, NODE, &of_the_worker]);
    assert_says(&wrong.events("Warning DeviceSelfTestFailed")[0], &[&refused.name, NODE]);

    slower.serves();
    slower.api().complete(4);
    let warnings = || list(&slower.status()["warnings"]).to_vec();
    let (warning, pod) = (until(warnings, |all| all.len() == 1).remove(0), slower.pod());
    assert_eq!(warning["reason"], "KernelFellBack");
    assert_says(text(&warning["message"]), &[&pod.name, NODE, "gemm_"]);
    assert_eq!(slower.events("Warning KernelFellBack"), [text(&warning["message"])]);
    slower.scale(0);
    until(warnings, Vec::is_empty);

    // In all that time the other has not tried again, nor been replaced.
    wrong.reaches("Ready=False DeviceSelfTestFailed");
    assert_eq!(wrong.pod_names(), [&*refused.name]);
    assert_eq!((&refused.readiness()["status"], &refused.reports(|_| true)["restarts"]), (&json!("False"), &json!(0)));
}
