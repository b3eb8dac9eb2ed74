//! One GPU's slice of each tensor.

use plimsoll_plan::BufferKind::*;
use plimsoll_plan::{Dtype, Share};

use crate::{Tensor, Weights, tensors};

impl Weights {
    /// What `share` needs of these weights, placed in its own layout. Nothing else of the files is read.
    pub fn share(&self, share: &Share) -> Self {
        let slice = |(whole, Tensor { place, .. }): (&Tensor, Tensor)| {
            let (rows, columns) = (0..whole.rows, 0..whole.width);
            let (rows, columns) = match place.kind {
                Embedding | Head => (share.tokens(), columns),
                QkvWeights | QkvBias if place.first_row == 0 => (share.queries(), columns),
                QkvWeights | QkvBias => (share.keys(), columns),
                OutWeights => (rows, share.queries()),
                GateUpWeights => (share.mlp(), columns),
                DownWeights => (rows, share.mlp()),
                _ => (rows, columns),
            };
            (!rows.is_empty() && !columns.is_empty()).then(|| Tensor { place, ..whole.part(rows, columns) })
        };
        let places = tensors::expected(&share.shape(), Dtype::F16);
        self.with_tensors(self.tensors().iter().zip(places).filter_map(slice).collect())
    }
}
