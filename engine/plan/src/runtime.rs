//! The allowances for what a GPU holds beside the layout's buffers. They are estimates, which start-up measures.

use plimsoll_model::Program;

use crate::{Bytes, ComputeCapability};

/// The allowance for a CUDA context. The driver cannot tell it from the memory of other processes.
pub const CONTEXT_ON_DEVICE: Bytes = Bytes::mib(576);
/// Stays free on the device: the driver rounds allocations up, and does not promise that all of the rest can be had.
pub const MARGIN: Bytes = Bytes::mib(256);
/// The kernels and cuBLASLt.
const LIBRARIES: Bytes = Bytes::mib(128);
/// About twenty graphs, each with ten nodes a layer, at 10 KiB a node.
const GRAPHS_PER_LAYER: Bytes = Bytes::mib(2);
/// A graph also has a cost that does not depend on the model's depth.
const LEAST_FOR_GRAPHS: Bytes = Bytes::mib(32);
/// NCCL's buffers grow with its channels, and it opens more of those the faster the link is.
const NCCL_OVER_PCIE: Bytes = Bytes::mib(576);
/// A user of NCCL reports 544 MB on each of two A100s, and 688 MB on more.
const NCCL_OVER_NVLINK: Bytes = Bytes::mib(768);
/// The buffers of NVLink SHARP, which sums inside the switch among more than two GPUs.
const NVLS: Bytes = Bytes::mib(256);
/// Smaller cards of the data-centre architectures do not come on an NVLink board.
const LEAST_NVLINK_CARD: Bytes = Bytes::mib(32 << 10);

/// What one GPU holds beside the layout's buffers, as allowed for or as measured.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RuntimeMemory {
    /// The context, the kernels, cuBLASLt and NCCL.
    pub driver: Bytes,
    /// The decode graphs.
    pub graphs: Bytes,
}

impl RuntimeMemory {
    /// The allowance for each card of this `capability` and `memory` that runs `program`.
    pub(crate) fn allowance(program: &Program, capability: ComputeCapability, memory: Bytes) -> Self {
        let has_nvlink = matches!(capability.0, 80 | 90..120) && memory >= LEAST_NVLINK_CARD;
        let nccl = match program.shard.gpus {
            ..=1 => Bytes(0),
            _ if !has_nvlink => NCCL_OVER_PCIE,
            3.. if capability.0 >= 90 => NCCL_OVER_NVLINK + NVLS,
            _ => NCCL_OVER_NVLINK,
        };
        Self { driver: CONTEXT_ON_DEVICE + LIBRARIES + nccl, graphs: graph_budget(program) }
    }

    /// Both parts.
    pub fn total(self) -> Bytes {
        self.driver + self.graphs
    }
}

/// What the decode graphs may take of each GPU, whatever the driver and its libraries have taken.
pub fn graph_budget(program: &Program) -> Bytes {
    // Adapters double the nodes, and a model that pools never decodes.
    let layers = program.layers.len() * if program.adapted.terms.is_empty() { 1 } else { 2 };
    program.output_layer().map_or(Bytes(0), |_| (GRAPHS_PER_LAYER * layers).max(LEAST_FOR_GRAPHS))
}
