//! Part of a GPU, as the real scheduler hands it out. No driver is here, so the test says what one would.

use serde_json::{Value, json};

use crate::harness::{NODE, Namespace, TINY, assert_says, list, text, until};

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_claim_goes_to_the_card_that_is_large_enough_and_consumes_only_its_plan() {
    let namespace = Namespace::with_tiny("dra");
    let (driver, version) = (format!("{}.example.com", namespace.name), "resource.k8s.io/v1");
    let card =
        |name, size| json!({"name": name, "allowMultipleAllocations": true, "capacity": {"memory": {"value": size}}});
    let devices = [card("small", "512Mi"), json!({"name": "other"}), card("large", "2560Mi")];
    let apply = |kind, name: &str, spec| {
        namespace.apply(&json!({"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}));
    };
    apply(
        "DeviceClass",
        &driver,
        json!({"selectors": [{"cel": {"expression": format!("device.driver == '{driver}'")}}]}),
    );
    // With consumable capacity, the scheduler of 1.34 refuses a card unless the first of its slice has the room too.
    for (device, index) in devices.iter().zip(0..) {
        let pool = json!({"name": "cards", "generation": 1, "resourceSliceCount": devices.len()});
        let slice = json!({"driver": driver, "nodeName": NODE, "pool": pool, "devices": [device]});
        apply("ResourceSlice", &format!("{index}.{driver}"), slice);
    }

    let model =
        namespace.deploy("chat", json!({"model": {"uri": TINY}, "replicas": 3, "gpu": {"deviceClass": driver}}));
    let allocated = || {
        let claims = namespace.all("resourceclaims");
        Vec::from_iter(
            claims.iter().flat_map(|claim| list(&claim["status"]["allocation"]["devices"]["results"])).cloned(),
        )
    };
    for result in until(allocated, |results: &Vec<Value>| results.len() == 2) {
        let mib: u32 = text(&result["consumedCapacity"]["memory"]).trim_end_matches("Mi").parse().unwrap();
        assert!(result["device"] == "large" && (1000..1280).contains(&mib), "{result}");
    }
    assert_says(&model.reaches("Scheduled=False InsufficientGpu"), &["cannot allocate all claims"]);
    model.scale(0);
}

#[test]
#[ignore = "needs the test cluster: run scripts/test-cluster"]
fn a_shared_resource_takes_the_place_of_the_whole_gpu() {
    let namespace = Namespace::with_tiny("sliced");
    let gpu = json!({"resourceName": "nvidia.com/gpu.shared", "memory": "2Gi"});
    let model = namespace.deploy("chat", json!({"model": {"uri": TINY}, "gpu": gpu}));
    assert_says(&model.reaches("Scheduled=False InsufficientGpu"), &["Insufficient nvidia.com/gpu.shared"]);
    let pod = model.pod().get()["spec"].take();
    let limits = &pod["containers"][0]["resources"]["limits"];
    assert!(limits["nvidia.com/gpu.shared"] == "1" && limits["nvidia.com/gpu"].is_null(), "{limits}");
    assert_says(&pod["initContainers"][0]["args"].to_string(), &["--gpu-access=shared", "--device-memory=2147483648"]);
}
