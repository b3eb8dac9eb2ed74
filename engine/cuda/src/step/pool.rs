//! Launches the pooling, and the dense layers on it.

use plimsoll_model::{Columns, Dense, Pool, Pooling, Value};

use crate::driver::{Address, Argument, Function, Module};
use crate::error::Result;
use crate::step::launch::{Launcher, SMALL_BLOCK, WARP};

/// Those of `kernels/pool.cu`.
pub(crate) struct PoolKernels {
    pool: Function,
    dense: Function,
}

impl PoolKernels {
    pub(crate) fn new(module: &Module) -> Result<Self> {
        Ok(Self { pool: module.function("pool")?, dense: module.function("dense")? })
    }
}

impl Launcher<'_> {
    fn pool_kernels(&self) -> &PoolKernels {
        self.kernels.pool.as_ref().expect("the program pools")
    }

    /// Gives each sample request its vector.
    pub(crate) fn pool(&self, Pool { normalize, pooling, dense, .. }: &Pool) -> Result {
        if self.counts.sample_requests == 0 {
            return Ok(());
        }
        normalize.iter().try_for_each(|normalize| self.gather_norm(normalize, &(0..self.counts.sample_requests)))?;
        pooling.iter().enumerate().try_for_each(|(index, &pooling)| self.reduce(pooling, index))?;
        dense.iter().try_for_each(|dense| self.dense(dense))
    }

    /// Fills one of the parts of each pooled vector.
    pub(crate) fn reduce(&self, pooling: Pooling, part: usize) -> Result {
        let (hidden, (normed, width)) =
            (self.program.hidden, self.columns(plimsoll_model::Operand::from(Value::Normed)));
        let (pooled, pitch) = self.columns(Columns { operand: Value::Pooled.into(), first: part * hidden });
        // A decoder's last norm has gathered the last rows.
        let requests = if self.program.is_encoder() { self.sample_request(0) } else { Address::NULL };
        let arguments: [&dyn Argument; _] =
            [&requests, &self.rows, &(pooling as usize), &normed, &hidden, &width, &pooled, &pitch];
        let grid = [self.counts.sample_requests, hidden.div_ceil(SMALL_BLOCK), 1];
        self.pool_kernels().pool.launch(self.queue, grid, SMALL_BLOCK, &arguments)
    }

    pub(crate) fn dense(&self, &Dense { weights, bias, activation, input, output }: &Dense) -> Result {
        let (matrix, [input, output]) = (self.arena.buffer(weights), [input, output].map(|it| self.columns(it)));
        let arguments: [&dyn Argument; _] = [
            &self.arena.param(weights),
            &self.arena.param(bias),
            &(activation as usize),
            &matrix.width,
            &matrix.rows,
            &input.0,
            &input.1,
            &output.0,
            &output.1,
        ];
        let grid = [self.counts.sample_requests, matrix.rows.div_ceil(SMALL_BLOCK / WARP), 1];
        self.pool_kernels().dense.launch(self.queue, grid, SMALL_BLOCK, &arguments)
    }
}
