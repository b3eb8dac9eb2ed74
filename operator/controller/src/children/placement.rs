//! Steers a pod to nodes with the card that `gpu.type` names, by labels that autoscalers know before a node exists.
//!
//! The cluster autoscaler ignores preferences, so the rule is a required one. Karpenter refuses to require a label that
//! it does not know, so each source of labels has a term to itself, and the last term, for a node that none of them
//! describes, asks only for labels to be absent or different.

use k8s_openapi::api::core::v1::{Affinity, NodeSelectorRequirement, NodeSelectorTerm, PodSpec};
use plimsoll_plan::GpuType;

use super::digest;
use crate::children::platform::Platform;
use crate::resource::validate::Valid;

const GKE: &str = "cloud.google.com/gke-accelerator";
const GKE_CLASS: &str = "cloud.google.com/compute-class";
/// The prefixes of Karpenter's labels on AWS, and of EKS Auto Mode's.
const AWS: [&str; 2] = ["karpenter.k8s.aws", "eks.amazonaws.com"];
const AWS_MEMORY: &str = "/instance-gpu-memory";
/// The cluster autoscaler's on AWS. An administrator chooses its values, usually from GKE's.
const AWS_GROUP: &str = "k8s.amazonaws.com/accelerator";
/// On every node of AKS.
const AKS: &str = "kubernetes.azure.com/cluster";
/// Karpenter's on Azure. It comes from the size's name, so the V100's sizes lack it, and its absence proves nothing.
const AKS_GPU: &str = "karpenter.azure.com/sku-gpu-name";
const INSTANCE_TYPE: &str = "node.kubernetes.io/instance-type";
/// From NVIDIA's GPU feature discovery, on any cluster.
const PRODUCT: &str = "nvidia.com/gpu.product";
/// From the same, where `nvidia.com/gpu` is a MIG slice.
const MIG_SLICES: &str = "nvidia.com/gpu.slices.gi";
/// Azure's sizes with a V100. A node group that is at zero may be known by nothing else.
const AZURE_V100: &str = "Standard_NC6s_v3 Standard_NC12s_v3 Standard_NC24s_v3 Standard_NC24rs_v3 Standard_ND40rs_v2";

/// What each source of labels calls a card, separated by spaces.
struct Names {
    card: &'static str,
    gke: &'static str,
    aws: &'static str,
    aks: &'static str,
    /// Without Karpenter, Azure's nodes tell their card only by their size.
    azure: &'static str,
    products: &'static str,
}

#[rustfmt::skip]
const NAMES: [Names; 10] = [
    Names { card: "t4", gke: "nvidia-tesla-t4", aws: "t4", aks: "T4", products: "Tesla-T4",
        azure: "Standard_NC4as_T4_v3 Standard_NC8as_T4_v3 Standard_NC16as_T4_v3 Standard_NC64as_T4_v3" },
    Names { card: "a10g", gke: "", aws: "a10g", aks: "", products: "NVIDIA-A10G", azure: "" },
    Names { card: "l4", gke: "nvidia-l4", aws: "l4", aks: "", products: "NVIDIA-L4", azure: "" },
    Names { card: "rtx-4090", gke: "", aws: "", aks: "", products: "NVIDIA-GeForce-RTX-4090", azure: "" },
    Names { card: "rtx-3090", gke: "", aws: "", aks: "", products: "NVIDIA-GeForce-RTX-3090", azure: "" },
    Names { card: "a100-40gb", gke: "nvidia-tesla-a100", aws: "a100", aks: "",
        products: "NVIDIA-A100-SXM4-40GB NVIDIA-A100-PCIE-40GB A100-SXM4-40GB A100-PCIE-40GB",
        azure: "Standard_ND96asr_v4" },
    Names { card: "l40s", gke: "", aws: "l40s", aks: "", products: "NVIDIA-L40S", azure: "" },
    Names { card: "h100", gke: "nvidia-h100-80gb nvidia-h100-mega-80gb", aws: "h100", aks: "H100",
        products: "NVIDIA-H100-80GB-HBM3 NVIDIA-H100-PCIe NVIDIA-H100-NVL",
        azure: "Standard_NC40ads_H100_v5 Standard_NC80adis_H100_v5 Standard_ND96isr_H100_v5" },
    Names { card: "a100-80gb", gke: "nvidia-a100-80gb", aws: "a100", aks: "A100",
        products: "NVIDIA-A100-SXM4-80GB NVIDIA-A100-80GB-PCIe A100-SXM4-80GB",
        azure: "Standard_NC24ads_A100_v4 Standard_NC48ads_A100_v4 Standard_NC96ads_A100_v4 Standard_ND96amsr_A100_v4" },
    Names { card: "h200", gke: "nvidia-h200-141gb", aws: "h200", aks: "H200", products: "NVIDIA-H200 NVIDIA-H200-NVL",
        azure: "Standard_ND96isr_H200_v5" },
];

/// Gives `pod` the user's affinity, narrowed to the card. If they have named a card or a machine themselves, that decides.
pub(super) fn set_gpu_affinity(valid: &Valid, pod: &mut PodSpec) {
    pod.affinity = valid.spec.pod.affinity.clone();
    let Some(names) = valid.sizing.gpu_type.and_then(names_of).filter(|_| !has_own_choice(valid)) else { return };
    if valid.platform == Platform::GkeAutopilot {
        // For a card that GKE lacks, its refusal lists those that it has.
        let card = names.gke.split_whitespace().next().map_or_else(|| format!("nvidia-{}", names.card), String::from);
        pod.node_selector.get_or_insert_default().insert(GKE.into(), card);
        return;
    }
    let nodes = pod.affinity.get_or_insert_default().node_affinity.get_or_insert_default();
    let terms =
        &mut nodes.required_during_scheduling_ignored_during_execution.get_or_insert_default().node_selector_terms;
    if terms.is_empty() {
        terms.push(NodeSelectorTerm::default());
    }
    // Terms are alternatives, so each of theirs is paired with each of ours.
    let paired = terms.iter().flat_map(|theirs| {
        alternatives(names, valid.sizing.device_memory.is_some() || valid.sizing.gpu_access.is_some()).into_iter().map(
            |ours| {
                let mut term = theirs.clone();
                term.match_expressions.get_or_insert_default().extend(ours);
                term
            },
        )
    });
    *terms = paired.collect();
}

fn required_terms(affinity: &mut Option<Affinity>) -> Option<&mut Vec<NodeSelectorTerm>> {
    let nodes = affinity.as_mut()?.node_affinity.as_mut()?;
    Some(&mut nodes.required_during_scheduling_ignored_during_execution.as_mut()?.node_selector_terms)
}

fn has_own_choice(valid: &Valid) -> bool {
    let (mut affinity, selector) = (valid.spec.pod.affinity.clone(), &valid.spec.pod.node_selector);
    // Any class but this one lists its own cards.
    let has_class = selector.iter().flatten().any(|(label, class)| label == GKE_CLASS && class != "Accelerator");
    let rules =
        required_terms(&mut affinity).into_iter().flatten().flat_map(|term| term.match_expressions.iter().flatten());
    let mut labels =
        rules.filter(|it| it.operator == "In").map(|it| &it.key).chain(selector.iter().flat_map(|it| it.keys()));
    has_class || labels.any(|label| names_a_card(label))
}

/// A digest of what the spec has asked of a pod's node. The rules for the card are left out, and the card's name stands
/// for them, so that the pods of two releases compare equal.
pub(crate) fn placement_digest(pod: &PodSpec) -> String {
    let flags = pod.init_containers.iter().flatten().flat_map(|container| container.args.iter().flatten());
    let flags: Vec<_> = flags.filter_map(|flag| flag.split_once('=')).collect();
    let card = flags.iter().find(|(flag, _)| *flag == "--gpu-type");
    let may_share = card.is_some() && flags.iter().any(|(flag, _)| ["--device-memory", "--gpu-access"].contains(flag));

    let mut affinity = pod.affinity.clone();
    let undescribed = rule(GKE, "DoesNotExist", "");
    let is_ours = |term: &NodeSelectorTerm| term.match_expressions.iter().flatten().any(|it| *it == undescribed);
    if let Some(terms) = required_terms(&mut affinity).filter(|terms| card.is_some() && terms.iter().any(is_ours)) {
        for rules in terms.iter_mut().flat_map(|term| &mut term.match_expressions) {
            rules.retain(|it| {
                !names_a_card(&it.key) && ![AKS, MIG_SLICES].contains(&&*it.key) && !it.key.ends_with(AWS_MEMORY)
            });
        }
        terms.dedup();
    }
    digest(&(&pod.node_selector, affinity, &pod.tolerations, card, may_share))
}

fn names_of(card: GpuType) -> Option<&'static Names> {
    NAMES.iter().find(|names| names.card == card.name())
}

fn names_a_card(label: &str) -> bool {
    let of_a_machine = ["/instance-gpu-name", "/sku-gpu-name", "/sku-name"];
    [GKE, AWS_GROUP, INSTANCE_TYPE, PRODUCT].contains(&label) || of_a_machine.iter().any(|end| label.ends_with(end))
}

/// A plan for the whole card would starve those that it is shared with, so that takes `gpu.memory`, or `may_share`.
fn alternatives(names: &Names, may_share: bool) -> Vec<Vec<NodeSelectorRequirement>> {
    let shared = names.products.split_whitespace().map(|it| format!("{it}-SHARED ")).collect::<String>();
    let [aws, eks] = AWS.map(|prefix| format!("{prefix}/instance-gpu-name"));
    let clouds =
        [(GKE, names.gke), (&aws, names.aws), (&eks, names.aws), (AKS_GPU, names.aks), (INSTANCE_TYPE, names.azure)];

    let mut terms = Vec::new();
    for (label, values) in clouds.into_iter().filter(|(_, values)| !values.is_empty()) {
        let mut term = vec![rule(label, "In", values), rule(MIG_SLICES, "DoesNotExist", "")];
        term.extend((!may_share).then(|| rule(PRODUCT, "NotIn", &shared)));
        // Both sizes of the A100 have one name on AWS. The figure is in MiB.
        if let Some(prefix) = label.strip_suffix("/instance-gpu-name").filter(|_| names.card == "a100-80gb") {
            term.push(rule(&format!("{prefix}{AWS_MEMORY}"), "Gt", "60000"));
        }
        terms.push(term);
    }
    terms.push(vec![rule(PRODUCT, "In", &format!("{} {}", names.products, if may_share { &shared } else { "" }))]);

    let others = |of: fn(&Names) -> &'static str| {
        NAMES.iter().filter(|other| other.card != names.card).map(of).collect::<Vec<_>>().join(" ")
    };
    let mut undescribed =
        Vec::from([GKE, &aws, &eks, AKS, AKS_GPU, PRODUCT].map(|label| rule(label, "DoesNotExist", "")));
    undescribed.extend([
        rule(AWS_GROUP, "NotIn", &others(|names| names.gke)),
        rule(INSTANCE_TYPE, "NotIn", &format!("{} {AZURE_V100}", others(|names| names.azure))),
    ]);
    terms.push(undescribed);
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
mod tests;
