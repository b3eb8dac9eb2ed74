//! What the ranks exchange in a step. With one GPU, each of these does nothing.
//!
//! A message has a bucket of rows, as a product does. So it has one of a few sizes, and warm-up can send them all.

use plimsoll_plan::BufferKind::{self, *};

use crate::batch::{bucket, buckets};
use crate::decoder::Decoder;
use crate::error::Result;
use crate::launch::Launcher;

impl Decoder {
    /// Only the rank that has a token's row has looked it up. The first norm is taken again, of the sum.
    pub(crate) fn sum_embeddings(&self, launch: &Launcher, rows: usize) -> Result {
        if self.peers.is_none() {
            return Ok(());
        }
        self.sum(Residual, rows)?;
        launch.clear_projected()?;
        launch.add_norm(0)
    }

    /// Adds up the ranks' parts of a projection, or of the residual stream.
    pub(crate) fn sum(&self, kind: BufferKind, rows: usize) -> Result {
        let Some(peers) = &self.peers else { return Ok(()) };
        let buffer = self.arena.buffer(kind);
        peers.sum(self.arena.address(kind), bucket(rows, buffer.rows) * buffer.width)
    }

    /// Gives every rank whole rows of logits, by way of the sampler's scratch. They then all draw the same tokens.
    pub(crate) fn gather_logits(&self, launch: &Launcher, rows: usize) -> Result {
        let Some(peers) = &self.peers else { return Ok(()) };
        let part = self.logits_part(rows);
        peers.gather(self.arena.address(Logits), self.arena.address(Sampler), part)?;
        launch.join_logits(rows, part, peers.ranks())
    }

    /// How many values this rank has of `rows` of logits.
    fn logits_part(&self, rows: usize) -> usize {
        bucket(rows, self.arena.buffer(Logits).rows) * self.arena.buffer(Head).rows
    }

    /// NCCL chooses an algorithm by the size of a message, and takes memory for each when it is first used.
    /// That waits for the GPUs, so nothing else is left running.
    pub(crate) fn prepare_exchanges(&self, wait: impl Fn() -> Result) -> Result {
        let (Some(peers), arena) = (&self.peers, &self.arena) else { return Ok(()) };
        for rows in buckets(arena.buffer(Projected).rows) {
            self.sum(Projected, rows).and_then(|()| wait())?;
        }
        for rows in buckets(arena.buffer(Logits).rows) {
            peers
                .gather(arena.address(Logits), arena.address(Sampler), self.logits_part(rows))
                .and_then(|()| wait())?;
        }
        Ok(())
    }
}
