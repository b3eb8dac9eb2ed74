//! Reads why a pod has no node. The scheduler says it only in prose, which autoscalers repeat:
//! `0/3 nodes are available: 2 Insufficient memory, 1 node(s) had untolerated taint {a: b}. preemption: ...`.

use crate::children::DISK;

/// What keeps a pod off some nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Obstacle {
    ClaimNotFound,
    /// A claim is unbound, or another pod has it to itself.
    ClaimUnavailable,
    InsufficientGpu,
    InsufficientMemory,
    InsufficientDisk,
    /// A selector, an affinity, a taint or a volume's zone.
    Placement,
}

/// The obstacles that a message gives, each with its number of nodes, or 0 if it has none.
pub(super) struct Obstacles(Vec<(Obstacle, u32)>);

impl Obstacles {
    pub fn parse(message: &str) -> Self {
        Self(message.split(". ").flat_map(|sentence| sentence.split([',', ';'])).filter_map(clause).collect())
    }

    pub fn has(&self, obstacle: Obstacle) -> bool {
        self.0.iter().any(|(found, _)| *found == obstacle)
    }

    pub fn nodes_with(&self, obstacle: Obstacle) -> u32 {
        self.0.iter().find(|(found, _)| *found == obstacle).map_or(0, |(_, nodes)| *nodes)
    }
}

/// The message without its part about pre-emption, which mostly repeats the rest.
pub(super) fn summary(message: &str) -> &str {
    message.split(". ").next().unwrap_or(message).trim_end_matches('.')
}

fn clause(text: &str) -> Option<(Obstacle, u32)> {
    let lacks = |resource: &str| text.contains(&format!("Insufficient {resource}"));
    // The only extended resource that the operator asks for is a GPU, by any name.
    let lacks_gpu = text.split_once("Insufficient ").is_some_and(|(_, resource)| resource.contains('/'));
    let obstacle = if text.contains("persistentvolumeclaim") && text.contains("not found") {
        Obstacle::ClaimNotFound
    } else if text.contains("PersistentVolumeClaim") {
        Obstacle::ClaimUnavailable
    } else if lacks_gpu || text.contains("cannot allocate all claims") {
        Obstacle::InsufficientGpu
    } else if lacks("memory") {
        Obstacle::InsufficientMemory
    } else if lacks(DISK) {
        Obstacle::InsufficientDisk
    } else if ["didn't", "taint", "conflict"].iter().any(|word| text.contains(word)) {
        Obstacle::Placement
    } else {
        return None;
    };
    Some((obstacle, text.split(' ').find_map(|word| word.parse().ok()).unwrap_or(0)))
}

#[cfg(test)]
mod tests {
    use super::Obstacle::*;
    use super::*;

    #[test]
    fn each_clause_gives_an_obstacle_and_its_nodes() {
        let message = "0/9 nodes are available: 2 Insufficient memory, 1 Insufficient cpu, 4 Insufficient nvidia.com/gpu, \
                       3 node(s) had untolerated taint {a.io/b: c}. preemption: 0/9 nodes are available: \
                       9 No preemption victims found for incoming pod.";
        assert_eq!(Obstacles::parse(message).0, [(InsufficientMemory, 2), (InsufficientGpu, 4), (Placement, 3)]);
        assert!(summary(message).ends_with("taint {a.io/b: c}"));
    }

    #[test]
    fn a_claim_keeps_a_pod_off_every_node() {
        let found = |why: &str| Obstacles::parse(&format!("0/1 nodes are available: {why}.")).0;
        assert_eq!(found("persistentvolumeclaim \"c\" not found"), [(ClaimNotFound, 0)]);
        assert_eq!(found("pod has unbound immediate PersistentVolumeClaims"), [(ClaimUnavailable, 0)]);
    }
}
