use serde_json::{Value, json};

use super::*;
use crate::fixtures::{model, object};
use crate::resource::validate::validate;

fn placed(spec: Value, platform: Platform) -> PodSpec {
    let (model, mut pod) = (model(spec), PodSpec::default());
    set_gpu_affinity(&Valid { platform, ..validate(&model).unwrap() }, &mut pod);
    pod
}

fn terms(spec: Value) -> Vec<NodeSelectorTerm> {
    required_terms(&mut placed(spec, Platform::Other).affinity).cloned().unwrap_or_default()
}

/// What the scheduler makes of a node with these labels.
fn suits(spec: Value, node: &Value) -> bool {
    let holds = |rule: &NodeSelectorRequirement| {
        let (value, values) = (node[&rule.key].as_str(), rule.values.as_deref().unwrap_or_default());
        let is_in = values.iter().any(|it| Some(&**it) == value);
        match &*rule.operator {
            "In" => is_in,
            "NotIn" => !is_in,
            "DoesNotExist" => value.is_none(),
            "Gt" => value.map(|it| it.parse::<u32>().unwrap()) > values[0].parse().ok(),
            other => panic!("{other}"),
        }
    };
    terms(spec).iter().any(|term| term.match_expressions.iter().flatten().all(holds))
}

fn cards_for(node: &Value) -> String {
    let cards = GpuType::ALL.map(GpuType::name).into_iter();
    cards.filter(|card| suits(json!({"gpu": {"type": card}}), node)).collect::<Vec<_>>().join(" ")
}

#[test]
fn a_node_takes_only_the_card_that_its_labels_name() {
    for (node, cards) in [
        (json!({GKE: "nvidia-l4"}), "l4"),
        (json!({GKE: "nvidia-tesla-v100"}), ""),
        (json!({"karpenter.k8s.aws/instance-gpu-name": "a10g"}), "a10g"),
        (
            json!({"eks.amazonaws.com/instance-gpu-name": "a100", "eks.amazonaws.com/instance-gpu-memory": "40960"}),
            "a100-40gb",
        ),
        (json!({AKS: "c", AKS_GPU: "H100", INSTANCE_TYPE: "Standard_NC_of_next_year"}), "h100"),
        (json!({AKS: "c", INSTANCE_TYPE: "Standard_ND96asr_v4"}), "a100-40gb"),
        (json!({AKS: "c", INSTANCE_TYPE: "Standard_NV36ads_A10_v5"}), ""),
        (json!({INSTANCE_TYPE: "Standard_NC6s_v3"}), ""),
        (json!({PRODUCT: "NVIDIA-GeForce-RTX-4090"}), "rtx-4090"),
        (json!({PRODUCT: "Tesla-V100-SXM2-16GB"}), ""),
    ] {
        assert_eq!(cards_for(&node), cards, "{node}");
    }
}

#[test]
fn a_node_that_nothing_describes_takes_any_card() {
    assert_eq!(cards_for(&json!({INSTANCE_TYPE: "k3s"})).split(' ').count(), GpuType::ALL.len());
}

#[test]
fn part_of_a_card_is_not_taken_for_a_whole_one() {
    let shared = [json!({PRODUCT: "Tesla-T4-SHARED"}), json!({PRODUCT: "Tesla-T4-SHARED", AKS_GPU: "T4"})];
    for node in &shared {
        assert_eq!(cards_for(node), "");
        let suits_part_of = |card| suits(json!({"gpu": {"type": card, "memory": "4Gi"}}), node);
        assert_eq!(["t4", "l4"].map(suits_part_of), [true, false]);
    }
    let slice = "NVIDIA-A100-SXM4-40GB-MIG-1g.5gb";
    assert_eq!(cards_for(&json!({PRODUCT: slice})), "");
    assert_eq!(cards_for(&json!({PRODUCT: slice, MIG_SLICES: "1", GKE: "nvidia-tesla-a100"})), "");
}

#[test]
fn each_of_the_users_terms_still_holds() {
    let zone = |name| json!({"matchExpressions": [{"key": "zone", "operator": "In", "values": [name]}]});
    let required = json!({"nodeSelectorTerms": [zone("a"), zone("b")]});
    let pod = json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}});
    let suits = |(zone, card)| suits(json!({"gpu": {"type": "l4"}, "pod": pod}), &json!({"zone": zone, GKE: card}));
    let nodes = [("a", "nvidia-l4"), ("b", "nvidia-l4"), ("c", "nvidia-l4"), ("a", "nvidia-tesla-t4")];
    assert_eq!(nodes.map(suits), [true, true, false, false]);
}

#[test]
fn nothing_is_added_without_a_type_or_over_the_users_own_choice_of_card() {
    assert!(terms(json!({"gpu": {"memory": "22Gi"}})).is_empty());
    for label in [PRODUCT, AKS_GPU] {
        assert!(terms(json!({"gpu": {"type": "l4"}, "pod": {"nodeSelector": {label: "A10"}}})).is_empty());
    }
}

#[test]
fn autopilot_gets_one_node_selector_and_no_affinity() {
    let on_autopilot = |selector: Value| {
        json!(placed(json!({"gpu": {"type": "h100"}, "pod": {"nodeSelector": selector}}), Platform::GkeAutopilot))
    };
    for selector in [json!({}), json!({GKE_CLASS: "Accelerator"})] {
        assert_eq!(on_autopilot(selector), json!({"containers": [], "nodeSelector": {GKE: "nvidia-h100-80gb"}}));
    }
    assert_eq!(on_autopilot(json!({GKE_CLASS: "own"})), json!({"containers": []}));
}

#[test]
fn pods_have_one_placement_if_their_specs_ask_the_same_whichever_release_made_them() {
    let digest_of = |card: &str, affinity: Value| {
        let sidecar = json!({"name": "sidecar", "args": [format!("--gpu-type={card}")]});
        placement_digest(&object(json!({"containers": [], "initContainers": [sidecar], "affinity": affinity})))
    };
    let requiring = |terms: &[&[&NodeSelectorRequirement]]| {
        let terms = Value::from_iter(terms.iter().map(|rules| json!({"matchExpressions": rules})));
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}})
    };
    let now = |card: &str, own: NodeSelectorRequirement| {
        let spec = json!({"gpu": {"type": card}, "pod": {"affinity": requiring(&[&[&own]])}});
        digest_of(card, json!(placed(spec, Platform::Other).affinity))
    };
    let zone = |name| rule("zone", "In", name);
    let (named, absent) = (rule(GKE, "In", "nvidia-a100-80gb"), rule(GKE, "DoesNotExist", ""));
    let released = digest_of("a100-80gb", requiring(&[&[&zone("a"), &named], &[&zone("a"), &absent]]));
    assert_eq!(now("a100-80gb", zone("a")), released);
    assert_ne!(now("a100-80gb", zone("b")), released);
    assert_ne!(now("h100", zone("a")), released);
    assert_ne!(now("l4", rule(GKE, "In", "a")), now("l4", rule(GKE, "In", "b")));
}
