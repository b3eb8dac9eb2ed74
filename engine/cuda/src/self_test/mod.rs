//! The known-answer test that comes before Ready: every variant that will serve, at the model's own shapes, against
//! the host's arithmetic in `f64`. It works in the arena, whose contents it destroys, before the weights are there.

mod attention;
mod encoder;
mod exchange;
mod experts;
mod gemm;
mod launch;
mod lora;
mod noise;
mod pointwise;
mod pool;
mod recur;
pub(crate) mod reference;
mod rows;
pub(crate) mod sampler;
pub(crate) mod values;

use std::collections::HashSet;
use std::time::Instant;

pub(crate) use exchange::check_exchanges;
pub(crate) use noise::fill_with_noise;
use plimsoll_model::Param;
use plimsoll_plan::{BufferKind, Dtype};
use plimsoll_protocol::KernelReport;

use self::gemm::KnownGemm;
use self::values::{Tolerance, read, write};
use crate::driver::{Address, Stream};
use crate::error::{Error, Result};
use crate::step::decoder::Decoder;
use crate::tuning::rig::{Rig, Span};
use crate::tuning::variants::{Choices, Operation, Variant};

/// A broken kernel is wrong by far more than its rounding, and a false alarm would take a good card out of service.
const LENIENCY: f64 = 4.0;

pub(crate) struct SelfTest<'a> {
    pub rig: &'a Rig<'a>,
    decoder: &'a Decoder,
    stream: Stream,
    /// Whether every row is checked, and to no more than rounding explains.
    is_strict: bool,
}

/// What the card really runs. Many numbers of rows share one, and it is tested at the largest.
#[derive(PartialEq, Eq, Hash)]
enum Code {
    Ours(Variant),
    Algorithms(Vec<[u64; 8]>),
}

impl<'a> SelfTest<'a> {
    pub(crate) fn new(rig: &'a Rig<'a>) -> Self {
        Self { rig, decoder: rig.decoder, stream: rig.decoder.kernels.gpu.stream, is_strict: false }
    }

    #[cfg(test)]
    pub(crate) fn strict(rig: &'a Rig<'a>) -> Self {
        Self { is_strict: true, ..Self::new(rig) }
    }

    /// Tests `choices`. A variant that fails gives way to the plain one, with a warning. If that fails, so does this.
    pub(crate) fn run(&self, choices: &mut Choices, report: &mut KernelReport) -> Result {
        let (start, gpu) = (Instant::now(), &self.decoder.kernels.gpu);
        let mut passed = loop {
            let failed = report.failed.len();
            let passed = self
                .decoder
                .operations()
                .into_iter()
                .map(|operation| self.test(operation, choices, report))
                .sum::<Result<usize>>()?;
            // A kernel that has failed may have passed on an earlier matrix, where it must not serve either.
            if report.failed.len() == failed {
                break passed;
            }
        };
        if !gpu.computes() {
            tracing::warn!("THE SELF-TEST WAS SKIPPED: the kernels were launched, but {gpu} gives no results to check");
            passed = 0;
        }
        let milliseconds = start.elapsed().as_millis() as u64;
        tracing::info!(passed, milliseconds, "tested the kernels");
        report.self_test = plimsoll_protocol::SelfTest { passed, milliseconds };
        Ok(())
    }

    /// Returns how many variants passed.
    fn test(&self, operation: Operation, choices: &mut Choices, report: &mut KernelReport) -> Result<usize> {
        let known = if let Operation::Gemm(projection) = operation { Some(self.write_gemm(projection)?) } else { None };
        // Steps that have prefill use the plain decode kernel, as do those with more rows than any choice is for.
        let beyond = (operation == Operation::Decode).then_some(usize::MAX);
        let (mut waiting, mut passed): (Vec<_>, _) =
            (self.decoder.row_counts(operation).into_iter().chain(beyond).collect(), HashSet::new());
        while let Some(&rows) = waiting.last() {
            let variant = choices.get(operation, rows);
            let code = self.code(operation, variant, rows);
            // Kernels that run in turn are what all the other tests have had.
            let is_serial = (operation, variant) == (Operation::Launch, Variant::Plain);
            if variant != Variant::Plain && report.failed.contains(&self.decoder.kernel(operation, variant)) {
                choices.0.insert((operation, rows), Variant::Plain);
            } else if is_serial || passed.contains(&code) {
                waiting.pop();
            } else if let Err(error) = self.check(operation, variant, rows, known.as_ref(), choices) {
                self.decoder.rule_out(report, operation, variant, &self.rig.survive(operation, variant, error)?);
            } else {
                passed.insert(code);
            }
        }
        Ok(passed.len())
    }

    fn code(&self, operation: Operation, variant: Variant, rows: usize) -> Code {
        match (operation, variant) {
            (Operation::Gemm(projection), Variant::Plain | Variant::Cublaslt(_)) => {
                let algorithm = |(_, part)| self.decoder.blas.algorithm(part, variant.algorithm()).data;
                Code::Algorithms(self.decoder.parts(projection, rows).map(algorithm).collect())
            }
            _ => Code::Ours(variant),
        }
    }

    fn check(
        &self,
        operation: Operation,
        variant: Variant,
        rows: usize,
        known: Option<&KnownGemm>,
        choices: &Choices,
    ) -> Result {
        // Over two tiles of queries, after a prefix that ends within a block. With `wgmma` a turn has up to 128 keys.
        let prompt = (if variant == Variant::WgmmaPrefill { 133 } else { 37 }, 3 + 140 / self.decoder.batcher.group);
        let attention = |spans: &[Span], graph_rows| {
            self.distinct_attends().try_for_each(|layer| self.check_attention(variant, layer, spans, graph_rows))
        };
        match operation {
            Operation::Embed => self.check_embed(),
            Operation::Norm => self.check_norms(),
            Operation::Rope => self.check_rope(&[(13, 5), (47, 1)]),
            Operation::Swiglu => self.check_swiglu(),
            Operation::Sample => self.check_sampler(),
            Operation::Prefill => attention(&[prompt, (0, 2), (33, 1)], None),
            Operation::Decode => attention(&[(200, 1), (14, 3), (0, 1)], Some(8)),
            Operation::Gate | Operation::GroupNorm | Operation::EmbedLayers | Operation::ProjectHeads => {
                self.check_rows(operation)
            }
            Operation::EmbedInput | Operation::LayerNorm | Operation::Bidirectional | Operation::Activate => {
                self.check_rows(operation)
            }
            Operation::Pool => self.check_pool(),
            Operation::Lora => self.check_lora(),
            Operation::CapLogits => self.check_cap(),
            Operation::RecurStep => self.check_recur(&[1; 6], &[1; 2]),
            // Whole tiles and a part of one, a copy within a tile, and fewer rows than the convolution sees.
            Operation::RecurChunked => self.check_recur(&[35, 21, 2, 1], &[3, 1, 18]),
            Operation::Gemm(_) => {
                // cuBLASLt is given whole buckets, but our own kernel just the step's rows.
                let ragged = (matches!(variant, Variant::Tiled(..)) && rows > 3).then(|| rows - 3);
                let known = known.expect("its weights are written first");
                ragged.into_iter().chain([rows]).try_for_each(|rows| self.check_gemm(known, variant, rows))
            }
            // One row has its inputs split.
            Operation::Experts(own) => {
                let experts = self.decoder.experts_of(own);
                let tiling = self.decoder.expert_tiling(experts, variant);
                // W8A8 has scratch only for the rows that it serves.
                let rows = [1, (2 * tiling.rows + 3).min(if tiling.is_w8a8 { rows } else { usize::MAX })];
                rows.into_iter().try_for_each(|rows| self.check_experts(experts, variant, rows))
            }
            Operation::Launch => self.check_launch(variant, choices),
        }
    }

    /// Fails with `problem`, unless there are no results to judge.
    fn ensure(&self, holds: bool, problem: impl FnOnce() -> String) -> Result {
        if holds || !self.decoder.kernels.gpu.computes() { Ok(()) } else { Err(Error::WrongResult(problem())) }
    }

    fn leniency(&self) -> f64 {
        if self.is_strict { 1.0 } else { LENIENCY }
    }

    /// `got` must be `expected`, and then zeros.
    fn compare(&self, what: impl std::fmt::Display, got: &[f64], expected: &[f64], tolerance: Tolerance) -> Result {
        let mismatch = tolerance.times(self.leniency()).mismatch(got, expected);
        self.ensure(mismatch.is_none(), || format!("in {what}, {}", mismatch.unwrap_or_default()))
    }

    /// Where a row is, how wide it is, and what format it has.
    fn locate(&self, kind: impl Into<BufferKind>, copy: usize, row: usize) -> (Address, usize, Dtype) {
        let kind = kind.into();
        let (formats, arena) =
            (self.decoder.kernels.formats, if kind.is_cache() { &self.rig.cache } else { &self.decoder.arena });
        let format = match arena.buffer(kind).value_size == Dtype::F32.size() {
            true => Dtype::F32,
            false if kind.is_cache() => formats.cached,
            false => formats.activation,
        };
        (arena.row(kind, copy, row), arena.buffer(kind).width, format)
    }

    /// Writes rows from `first` on, and pads each with zeros.
    pub(crate) fn write_rows(
        &self,
        kind: impl Into<BufferKind>,
        copy: usize,
        first: usize,
        rows: &[Vec<f64>],
    ) -> Result {
        let (address, width, format) = self.locate(kind, copy, first);
        let values = rows.iter().flat_map(|row| row.iter().copied().chain(std::iter::repeat(0.0)).take(width));
        write(self.stream, address, format, values)
    }

    fn write_column(&self, param: Param, values: &[f64]) -> Result {
        write(self.stream, self.decoder.arena.param(param), Dtype::F32, values.iter().copied())
    }

    pub(crate) fn read_row(&self, kind: impl Into<BufferKind>, copy: usize, row: usize) -> Result<Vec<f64>> {
        let (address, width, format) = self.locate(kind, copy, row);
        read(self.stream, address, format, width)
    }

    /// A row must be `expected` as its format rounds that, give or take `slack`.
    fn compare_row(&self, kind: impl Into<BufferKind>, row: usize, expected: &[f64], slack: f64) -> Result {
        let kind = kind.into();
        let tolerance = Tolerance::of(self.locate(kind, 0, row).2, slack);
        self.compare(format_args!("row {row} of {kind:?}"), &self.read_row(kind, 0, row)?, expected, tolerance)
    }
}
