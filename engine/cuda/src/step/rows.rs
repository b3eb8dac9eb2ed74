//! Launches the small kernels that only some models have.

use plimsoll_model::{Columns, Gating, GroupNorm, Operand, ProjectHeads, Role, Squares, Value};

use crate::driver::{Address, Argument, Function, Module};
use crate::error::Result;
use crate::step::launch::{Launcher, SMALL_BLOCK, VECTOR, WARP};

const NORM_THREADS: usize = 256;
/// The rows and the outputs of a thread block of `project_heads`.
const HEAD_TILE: [usize; 2] = [32, 64];

/// Those of `kernels/rows.cu`.
pub(crate) struct RowKernels {
    group_norm: Function,
    gate: Function,
    embed_layers: Function,
    cap_logits: Function,
    project_heads: Function,
}

impl RowKernels {
    pub(crate) fn new(module: &Module) -> Result<Self> {
        Ok(Self {
            group_norm: module.function("group_norm")?,
            gate: module.function("gate")?,
            embed_layers: module.function("embed_layers")?,
            cap_logits: module.function("cap_logits")?,
            project_heads: module.function("project_heads")?,
        })
    }
}

impl Launcher<'_> {
    fn row_kernels(&self) -> &RowKernels {
        self.kernels.rows.as_ref().expect("the program has such an operation")
    }

    /// Where they start, and the width of their rows.
    pub(super) fn columns(&self, columns: impl Into<Columns>) -> (Address, usize) {
        let Columns { operand, first } = columns.into();
        let buffer = self.arena.buffer(operand);
        (self.arena.address(operand) + buffer.value_size * first, buffer.width)
    }

    /// A thread takes a vector of one of `rows` of `operand`, whose width comes before the `arguments`.
    pub(super) fn on_vectors(
        &self,
        kernel: &Function,
        operand: Operand,
        rows: usize,
        arguments: &[&dyn Argument],
    ) -> Result {
        let width = self.arena.buffer(operand).width;
        let grid = [rows, (width / VECTOR).div_ceil(SMALL_BLOCK), 1];
        kernel.launch(self.queue, grid, SMALL_BLOCK, &[&[&width as &dyn Argument], arguments].concat())
    }

    pub(crate) fn group_norm(&self, norm @ &GroupNorm { width, squares, .. }: &GroupNorm) -> Result {
        let places = [Some(norm.input), Some(norm.output), norm.add.map(Columns::from)].map(|columns| {
            columns.map_or(((Address::NULL, 0), 0), |it| (self.columns(it), usize::from(it.operand.value.is_f32())))
        });
        let column = |first| self.columns(Columns { operand: Value::Squares.into(), first });
        let (stored, summed, pitch, shards) = match squares {
            Squares::Own => (Address::NULL, Address::NULL, 0, 1),
            Squares::Store(at) => (column(at).0, Address::NULL, column(at).1, self.program.shard.gpus),
            Squares::Load(at) => (Address::NULL, column(at).0, column(at).1, 1),
        };
        let (scales, inverse) = (self.arena.param(norm.scales), ((width * shards) as f32).recip());
        let rest: [&dyn Argument; _] =
            [&width, &scales, &norm.scales_pitch, &inverse, &norm.epsilon, &stored, &summed, &pitch];
        let places = places.iter().flat_map(|((start, pitch), is_f32)| [start as &dyn Argument, pitch, is_f32]);
        let (grid, threads) = ([self.counts.rows, norm.groups, 1], width.next_multiple_of(WARP).min(NORM_THREADS));
        self.row_kernels().group_norm.launch(self.queue, grid, threads, &places.chain(rest).collect::<Vec<_>>())
    }

    pub(crate) fn gate(&self, &Gating { target, other, by }: &Gating) -> Result {
        let (other, pitch) = self.columns(other);
        let arguments: [&dyn Argument; _] = [&self.arena.address(target), &other, &pitch, &(by as usize)];
        self.on_vectors(&self.row_kernels().gate, target, self.counts.rows, &arguments)
    }

    pub(crate) fn embed_layers(&self, scale: f32) -> Result {
        let (table, inputs) = (self.arena.address(Role::LayerEmbedding), self.arena.address(Value::LayerInputs));
        let arguments: [&dyn Argument; _] =
            [&self.rows, &self.blocks(), &self.cached_tokens(), &table, &scale, &inputs];
        self.on_vectors(&self.row_kernels().embed_layers, Value::LayerInputs.into(), self.counts.rows, &arguments)
    }

    pub(crate) fn cap_logits(&self, cap: f32, rows: usize) -> Result {
        self.on_vectors(
            &self.row_kernels().cap_logits,
            Value::Logits.into(),
            rows,
            &[&cap, &self.arena.address(Value::Logits)],
        )
    }

    pub(crate) fn project_heads(
        &self,
        &ProjectHeads { weights, heads, operands, widths, pitches }: &ProjectHeads,
    ) -> Result {
        let ([input, output], rows) = (operands.map(|operand| self.columns(operand)), self.counts.rows);
        let arguments: [&dyn Argument; _] = [
            &self.arena.param(weights),
            &widths[0],
            &widths[1],
            &rows,
            &input.0,
            &input.1,
            &pitches[0],
            &output.0,
            &output.1,
            &pitches[1],
        ];
        let grid = [rows.div_ceil(HEAD_TILE[0]), widths[1].div_ceil(HEAD_TILE[1]), heads];
        self.row_kernels().project_heads.launch(self.queue, grid, SMALL_BLOCK, &arguments)
    }
}
