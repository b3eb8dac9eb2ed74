//! What the ranks exchange in a step. With one GPU, each of these does nothing.
//!
//! A message has a bucket of rows, as a GEMM does. So it has one of a few sizes, and warm-up can send them all.

use plimsoll_model::Value::{self, Logits, Normed, Projected, Squares};
use plimsoll_model::{Operand, Projection};
use plimsoll_plan::BufferKind::Sampler;
use plimsoll_plan::Dtype;

use crate::driver::{Address, Argument, Function, Module, Stream};
use crate::error::Result;
use crate::step::batch::{bucket, buckets};
use crate::step::decoder::Decoder;
use crate::step::launch::{SMALL_BLOCK, VECTOR};

/// A larger sum is bound by the link between the GPUs, so it goes in 16 bits.
pub(crate) const MOST_ROWS_IN_F32: usize = 256;

/// The kernels on either side of a collective.
pub(crate) struct Exchange {
    narrow: Function,
    widen: Function,
    join_logits: Function,
    stream: Stream,
    /// That of the activations, unless the model was trained in a format with more range.
    narrow_format: Option<Dtype>,
}

impl Exchange {
    pub(crate) fn new(pointwise: &Module, stream: Stream, narrow_format: Option<Dtype>) -> Result<Self> {
        Ok(Self {
            narrow: pointwise.function("narrow_rows")?,
            widen: pointwise.function("widen_rows")?,
            join_logits: pointwise.function("join_logits")?,
            stream,
            narrow_format,
        })
    }

    /// A thread takes a vector of one of `rows` of `width`, for each of `parts`.
    fn launch(&self, kernel: &Function, [rows, width, parts]: [usize; 3], arguments: &[&dyn Argument]) -> Result {
        kernel.launch(self.stream.into(), [rows, (width / VECTOR).div_ceil(SMALL_BLOCK), parts], SMALL_BLOCK, arguments)
    }
}

impl Decoder {
    /// Adds up the ranks' parts of a projection, or of the residual stream. A norm follows, so its output is spare.
    pub(crate) fn sum(&self, kind: Operand, rows: usize) -> Result {
        let (Some(peers), exchange, arena) = (&self.peers, &self.kernels.exchange, &self.arena) else { return Ok(()) };
        let (wide, spare, width) = (arena.address(kind), arena.address(Normed), arena.buffer(kind).width);
        let sent = bucket(rows, arena.buffer(kind).rows);
        let Some(format) = exchange.narrow_format.filter(|_| sent > MOST_ROWS_IN_F32 && kind.value != Squares) else {
            return peers.sum(wide, sent * width, Dtype::F32);
        };
        let convert =
            |kernel, from: Address, to: Address| exchange.launch(kernel, [rows, width, 1], &[&from, &width, &to]);
        convert(&exchange.narrow, wide, spare)?;
        peers.sum(spare, sent * width, format)?;
        convert(&exchange.widen, spare, wide)
    }

    /// Gives every rank whole rows of logits, by way of the sampler's scratch. They then all sample the same tokens.
    pub(crate) fn gather_logits(&self, rows: usize) -> Result {
        let (Some(peers), exchange, arena) = (&self.peers, &self.kernels.exchange, &self.arena) else { return Ok(()) };
        let (logits, parts, width) =
            (arena.address(Logits), arena.address(Sampler), self.gemm(Projection::Head.into(), rows).outputs);
        let part = bucket(rows, arena.buffer(Logits).rows) * width;
        peers.gather(logits, parts, part)?;
        exchange.launch(&exchange.join_logits, [rows, width, peers.ranks()], &[&parts, &part, &width, &logits])
    }

    /// NCCL chooses an algorithm by the size of a message, and takes memory for each when it is first used.
    /// That waits for the GPUs, so nothing else is left running.
    pub(crate) fn prepare_exchanges(&self) -> Result {
        if self.peers.is_none() {
            return Ok(());
        }
        let (sizes, stream) = (|kind: Value| buckets(self.arena.buffer(kind).rows), self.kernels.exchange.stream);
        for kind in [Projected, Squares].into_iter().filter(|&kind| self.arena.has(kind)) {
            sizes(kind).try_for_each(|rows| self.sum(kind.into(), rows).and_then(|()| stream.wait()))?;
        }
        let logits = self.arena.has(Logits).then(|| sizes(Logits));
        logits.into_iter().flatten().try_for_each(|rows| self.gather_logits(rows).and_then(|()| stream.wait()))
    }
}
