//! Memory that runs short, and a GPU that fails.

use plimsoll_tests::server::Signal;
use serde_json::json;

use crate::harness::{GKE_LIBRARIES, Namespace, NodesGpus, SimulatedGpu, TINY, assert_says, list, until};

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn sustained_overload_raises_memory_pressure_and_the_pod_stays_ready() {
    let namespace = Namespace::with_tiny("overload");
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}, "limits": {"kvTokens": 512, "threads": 1}}));
    model.serves();
    model.reaches("MemoryPressure=False NoPressure");
    let readiness = model.pod().readiness();

    let message = model.api().under_load(24, 300, || model.reaches("MemoryPressure=True KvCacheFull"));
    assert_says(&message, &[&model.pod().name, "High"]);
    model.reaches("MemoryPressure=False NoPressure");
    assert_eq!(model.pod().readiness(), readiness);
    model.events("Warning KvCacheFull");
    model.events("Normal PressureCleared");
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn on_the_simulated_gpu_an_oom_shrinks_the_plan_a_neighbour_is_critical_and_faults_get_the_pod_replaced() {
    let namespace = Namespace::with_tiny("device");
    let gpu = SimulatedGpu::claim(&namespace);
    let _gpus = NodesGpus::take(1);
    let model =
        namespace.deploy("chat", json!({"model": {"uri": TINY}, "gpu": {}, "pod": gpu.pod(GKE_LIBRARIES, "12080")}));
    model.serves();
    let cache = || model.status()["plan"]["limits"]["kvTokens"].as_u64();
    let (first_cache, pod, api) = (until(cache, Option::is_some), model.pod(), model.api());

    gpu.set("fault", "out-of-memory");
    api.complete(8);
    assert_says(&model.reaches("OutOfMemory=True DeviceOutOfMemory"), &[&pod.name, "stepped down"]);
    until(cache, |now| now.is_some() && *now < first_cache);
    model.serves();

    let in_service = || {
        let slices = namespace.all("endpointslices");
        slices.iter().flat_map(|slice| list(&slice["endpoints"])).any(|it| it["conditions"]["ready"] == true)
    };
    until(in_service, |&is_in| is_in);
    gpu.set("neighbour", "4Gi");
    assert_says(&model.reaches("MemoryPressure=True DeviceMemoryLow"), &["Critical"]);
    model.reaches("Ready=False UnderPressure");
    until(in_service, |&is_in| !is_in);
    gpu.unset("neighbour");
    until(in_service, |&is_in| is_in);
    model.reaches("MemoryPressure=False NoPressure");
    assert_eq!(pod.container("engine")["restartCount"], 0);

    let report = pod.reporter();
    // A killed worker's successors each meet a fault as they warm up.
    gpu.set("fault", "illegal-address");
    pod.cgroup("engine").signal_worker(Signal::KILL);
    plimsoll_tests::eventually("the pod asks to be replaced", || {
        gpu.set("fault", "illegal-address");
        report().is_none_or(|report| report["beyondRepair"].is_string()).then_some(())
    });
    gpu.unset("fault");
    assert_says(&model.events("Warning ReplacingPod")[0], &[&pod.name, "the GPU has failed"]);
    until(|| model.pod_names(), |names| names.len() == 1 && names[0] != pod.name);

    let oom = model.status()["oom"].take();
    assert_eq!((&oom["count"], &oom["recent"][0]["kind"]), (&json!(1), &json!("Device")));
    assert_eq!(model.events("Warning DeviceOutOfMemory").len(), 1);
}
