//! The decoder: the work of one step, from the step's records to its tokens.

use std::collections::HashSet;

use plimsoll_plan::BufferKind::{self, *};
use plimsoll_plan::{Dtype, FUSED_ROWS, UNPACKED_ROWS};

use crate::arena::Arena;
use crate::batch::{Work, bucket, buckets};
use crate::blas::{Blas, Product};
use crate::error::Result;
use crate::launch::Kernels;
use crate::packed::Packed;
use crate::peers::Peers;

/// The weights, the input and the output of a product.
type Projection = [BufferKind; 3];

const QKV: Projection = [QkvWeights, Normed, Qkv];
const OUT: Projection = [OutWeights, Attended, Projected];
const GATE_UP: Projection = [GateUpWeights, Normed, GateUp];
const DOWN: Projection = [DownWeights, GateUp, Projected];
const HEAD: Projection = [Head, Normed, Logits];

pub(crate) struct Decoder {
    pub kernels: Kernels,
    pub blas: Blas,
    pub arena: Arena,
    /// The other GPUs that share the model, if there are any.
    pub peers: Option<Peers>,
}

impl Decoder {
    /// Queues a step through the first `layers` layers. Only a warm-up stops short of them all.
    pub(crate) fn enqueue(&self, work: Work, layers: usize) -> Result {
        let launch = self.kernels.on(&self.arena, work);
        launch.embed()?;
        self.sum_embeddings(&launch, work.rows)?;
        for layer in 0..layers {
            if layer > 0 {
                launch.add_norm(2 * layer)?;
            }
            self.project(QKV, layer, work.rows)?;
            launch.rotate_and_cache(layer)?;
            launch.attend(layer)?;
            self.project(OUT, layer, work.rows)?;
            self.sum(Projected, work.rows)?;
            launch.add_norm(2 * layer + 1)?;
            self.project(GATE_UP, layer, work.rows)?;
            launch.swiglu()?;
            self.project(DOWN, layer, work.rows)?;
            self.sum(Projected, work.rows)?;
        }
        let tile = self.arena.buffer(Logits).rows;
        for readouts in (0..work.readouts).step_by(tile).map(|first| first..work.readouts.min(first + tile)) {
            launch.gather_norm(&readouts)?;
            self.project(HEAD, 0, readouts.len())?;
            self.gather_logits(readouts.len())?;
            launch.read_out(&readouts)?;
        }
        Ok(())
    }

    /// Chooses the algorithm of every product that a step can have. Each runs once, for only then is its code loaded.
    pub(crate) fn prepare_products(&mut self) -> Result {
        for projection @ [weights, _, output] in [QKV, OUT, GATE_UP, DOWN, HEAD] {
            let (mut loaded, fused) = (HashSet::new(), self.packed(weights).map_or(0, |_| FUSED_ROWS));
            for rows in buckets(self.arena.buffer(output).rows).filter(|&rows| rows > fused) {
                let (mut parts, mut is_new) = (self.parts(projection, rows).map(|(_, part)| part), false);
                parts.try_for_each(|part| self.blas.prepare(part).map(|chosen| is_new |= loaded.insert(chosen)))?;
                if is_new {
                    self.project(projection, 0, rows)?;
                }
            }
        }
        Ok(())
    }

    /// The rows that fill up a bucket hold whatever was there before. They affect no other row.
    pub(crate) fn project(
        &self,
        projection @ [weights, input, output]: Projection,
        layer: usize,
        rows: usize,
    ) -> Result {
        let (arena, padded_rows) = (&self.arena, bucket(rows, self.arena.buffer(output).rows));
        let (matrix, input, whole) = (arena.copy(weights, layer), arena.address(input), arena.address(output));
        match self.packed(weights) {
            None => self.blas.multiply(self.product(projection, padded_rows), matrix, input, whole),
            Some(packed) if rows <= FUSED_ROWS => packed.multiply(self.product(projection, rows), matrix, input, whole),
            Some(packed) => self.parts(projection, padded_rows).try_for_each(|(first, part)| {
                let (unpacked, skipped) = (arena.address(Unpacked), arena.buffer(output).value_size * first);
                packed.unpack(part, arena.row(weights, layer, first), unpacked)?;
                self.blas.multiply(part, unpacked, input, whole + skipped)
            }),
        }
    }

    fn packed(&self, weights: BufferKind) -> Option<&Packed> {
        self.kernels.packed.as_ref().filter(|_| weights.is_projection())
    }

    fn product(&self, projection: Projection, rows: usize) -> Product {
        let [weights, input, output] = projection.map(|kind| self.arena.buffer(kind));
        // SwiGLU leaves its result in the first half of each row.
        let inputs = if input.kind == GateUp { input.width / 2 } else { input.width };
        let (outputs, is_wide) = (weights.rows, output.value_size == Dtype::F32.size());
        Product { rows, inputs, outputs, input_pitch: input.width, output_pitch: outputs, is_wide }
    }

    /// What cuBLASLt does of a product, each with its first output: all at once, or what the tile holds unpacked.
    fn parts(&self, projection: Projection, rows: usize) -> impl Iterator<Item = (usize, Product)> + use<> {
        let whole = self.product(projection, rows);
        let at_once = match self.packed(projection[0]) {
            Some(_) => self.arena.buffer(Unpacked).width / whole.inputs / UNPACKED_ROWS * UNPACKED_ROWS,
            None => whole.outputs,
        };
        let part = move |first| (first, Product { outputs: at_once.min(whole.outputs - first), ..whole });
        (0..whole.outputs).step_by(at_once).map(part)
    }
}
