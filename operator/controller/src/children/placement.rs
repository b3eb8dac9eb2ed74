//! Steers a pod to nodes with the card that `gpu.type` names, by labels that autoscalers know before a node exists.
//!
//! The cluster autoscaler ignores preferences, so the rule is a required one. Karpenter refuses to require a label that
//! it does not know, so each cloud has a term to itself, and the last term asks only for labels to be absent or different.

use k8s_openapi::api::core::v1::{Affinity, NodeSelectorRequirement, NodeSelectorTerm};
use plimsoll_plan::GpuType;

use crate::validate::Valid;

const GKE: &str = "cloud.google.com/gke-accelerator";
/// The prefixes of Karpenter's labels on AWS, and of EKS Auto Mode's.
const AWS: [&str; 2] = ["karpenter.k8s.aws", "eks.amazonaws.com"];
/// The cluster autoscaler's on AWS. An administrator chooses its values, usually from GKE's.
const AWS_GROUP: &str = "k8s.amazonaws.com/accelerator";
const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
/// From NVIDIA's GPU feature discovery, on any cluster.
const PRODUCT: &str = "nvidia.com/gpu.product";

/// What each source of labels calls a card, separated by spaces.
struct Names {
    card: &'static str,
    gke: &'static str,
    aws: &'static str,
    /// Azure's nodes tell their card only by their size.
    azure: &'static str,
    products: &'static str,
}

#[rustfmt::skip]
const NAMES: [Names; 10] = [
    Names { card: "t4", gke: "nvidia-tesla-t4", aws: "t4", products: "Tesla-T4",
        azure: "Standard_NC4as_T4_v3 Standard_NC8as_T4_v3 Standard_NC16as_T4_v3 Standard_NC64as_T4_v3" },
    Names { card: "a10g", gke: "", aws: "a10g", products: "NVIDIA-A10G", azure: "" },
    Names { card: "l4", gke: "nvidia-l4", aws: "l4", products: "NVIDIA-L4", azure: "" },
    Names { card: "rtx-4090", gke: "", aws: "", products: "NVIDIA-GeForce-RTX-4090", azure: "" },
    Names { card: "rtx-3090", gke: "", aws: "", products: "NVIDIA-GeForce-RTX-3090", azure: "" },
    Names { card: "a100-40gb", gke: "nvidia-tesla-a100", aws: "a100",
        products: "NVIDIA-A100-SXM4-40GB NVIDIA-A100-PCIE-40GB", azure: "Standard_ND96asr_v4" },
    Names { card: "l40s", gke: "", aws: "l40s", products: "NVIDIA-L40S", azure: "" },
    Names { card: "h100", gke: "nvidia-h100-80gb nvidia-h100-mega-80gb", aws: "h100",
        products: "NVIDIA-H100-80GB-HBM3 NVIDIA-H100-PCIe NVIDIA-H100-NVL",
        azure: "Standard_NC40ads_H100_v5 Standard_NC80adis_H100_v5 Standard_ND96isr_H100_v5" },
    Names { card: "a100-80gb", gke: "nvidia-a100-80gb", aws: "a100",
        products: "NVIDIA-A100-SXM4-80GB NVIDIA-A100-80GB-PCIe",
        azure: "Standard_NC24ads_A100_v4 Standard_NC48ads_A100_v4 Standard_NC96ads_A100_v4 Standard_ND96amsr_A100_v4" },
    Names { card: "h200", gke: "nvidia-h200-141gb", aws: "h200", products: "NVIDIA-H200",
        azure: "Standard_ND96isr_H200_v5" },
];

/// The user's affinity, narrowed to the card. If they have named a card or a machine themselves, that decides.
pub(super) fn affinity(valid: &Valid) -> Option<Affinity> {
    let pod = &valid.spec.pod;
    let Some(names) = valid.sizing.gpu_type.and_then(names_of) else { return pod.affinity.clone() };
    let mut affinity = pod.affinity.clone().unwrap_or_default();
    let nodes = affinity.node_affinity.get_or_insert_default();
    let terms =
        &mut nodes.required_during_scheduling_ignored_during_execution.get_or_insert_default().node_selector_terms;

    let required =
        terms.iter().flat_map(|term| term.match_expressions.iter().flatten()).filter(|it| it.operator == "In");
    let mut keys = required.map(|it| &it.key).chain(pod.node_selector.iter().flat_map(|labels| labels.keys()));
    if keys.any(|key| [GKE, AWS_GROUP, INSTANCE_TYPE, PRODUCT].contains(&&**key) || key.ends_with("/instance-gpu-name"))
    {
        return pod.affinity.clone();
    }
    if terms.is_empty() {
        terms.push(NodeSelectorTerm::default());
    }
    // Terms are alternatives, so each of theirs is paired with each of ours.
    let paired = terms.iter().flat_map(|theirs| {
        alternatives(names).into_iter().map(|ours| {
            let mut term = theirs.clone();
            term.match_expressions.get_or_insert_default().extend(ours);
            term
        })
    });
    *terms = paired.collect();
    Some(affinity)
}

fn names_of(card: GpuType) -> Option<&'static Names> {
    NAMES.iter().find(|names| names.card == card.name())
}

fn alternatives(names: &Names) -> Vec<Vec<NodeSelectorRequirement>> {
    let mut terms = Vec::new();
    let mut elsewhere = vec![rule(GKE, "DoesNotExist", "")];
    terms.extend((!names.gke.is_empty()).then(|| vec![rule(GKE, "In", names.gke)]));
    for prefix in AWS {
        let name = format!("{prefix}/instance-gpu-name");
        let mut term = vec![rule(&name, "In", names.aws)];
        // Both sizes of the A100 have one name there. The figure is in MiB.
        term.extend((names.card == "a100-80gb").then(|| rule(&format!("{prefix}/instance-gpu-memory"), "Gt", "60000")));
        terms.extend((!names.aws.is_empty()).then_some(term));
        elsewhere.push(rule(&name, "DoesNotExist", ""));
    }
    let others = |of: fn(&Names) -> &'static str| {
        NAMES.iter().filter(|other| other.card != names.card).map(of).collect::<Vec<_>>().join(" ")
    };
    elsewhere.extend([
        rule(AWS_GROUP, "NotIn", &others(|names| names.gke)),
        rule(INSTANCE_TYPE, "NotIn", &others(|names| names.azure)),
        rule(PRODUCT, "NotIn", &others(|names| names.products)),
    ]);
    terms.push(elsewhere);
    terms
}

fn rule(key: &str, operator: &str, values: &str) -> NodeSelectorRequirement {
    let values: Vec<_> = values.split_whitespace().map(String::from).collect();
    NodeSelectorRequirement {
        key: key.into(),
        operator: operator.into(),
        values: (!values.is_empty()).then_some(values),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::fixtures::model;
    use crate::validate::validate;

    fn terms(spec: Value) -> Vec<Value> {
        let mut affinity = json!(affinity(&validate(&model(spec)).unwrap()));
        let terms =
            affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"].take();
        terms.as_array().cloned().unwrap_or_default()
    }

    #[test]
    fn every_card_has_its_names_and_a_term_that_needs_no_label() {
        for card in GpuType::ALL {
            let last = alternatives(names_of(card).unwrap()).pop().unwrap();
            assert!(last.iter().all(|rule| matches!(&*rule.operator, "NotIn" | "DoesNotExist")), "{card}");
        }
    }

    #[test]
    fn each_of_the_users_terms_still_holds() {
        let zone = |name| json!({"key": "zone", "operator": "In", "values": [name]});
        let required =
            json!({"nodeSelectorTerms": [{"matchExpressions": [zone("a")]}, {"matchExpressions": [zone("b")]}]});
        let pod = json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}}});
        let firsts: Vec<_> = terms(json!({"gpu": {"type": "l4"}, "pod": pod}))
            .iter()
            .map(|it| it["matchExpressions"][0].clone())
            .collect();
        assert_eq!(firsts, [vec![zone("a"); 4], vec![zone("b"); 4]].concat());
    }

    #[test]
    fn nothing_is_added_without_a_type_or_over_the_users_own_choice_of_card() {
        assert!(terms(json!({"gpu": {"memory": "22Gi"}})).is_empty());
        assert!(terms(json!({"gpu": {"type": "l4"}, "pod": {"nodeSelector": {PRODUCT: "NVIDIA-A10G"}}})).is_empty());
    }
}
