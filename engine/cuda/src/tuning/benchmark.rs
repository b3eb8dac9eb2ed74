//! Runs each variant of an operation by itself, for a benchmark to time it or to count what it moves.

use plimsoll_model::{Model, Op, Operand, Program, ProjectHeads, Projection, Value};
use plimsoll_plan::{Dtype, Layout, Limits, Processor, Quantization, Tokens};
use plimsoll_protocol::{DevicePhase, Failure};

use crate::compile::Formats;
use crate::error::{Result, during};
use crate::gemm::{Blas, Epilogue, Gemm};
use crate::self_test::fill_with_noise;
use crate::step::decoder::Decoder;
use crate::step::launch::Kernels;
use crate::tuning::rig::{LAYERS_OF_A_STEP, Rig, Span, Staged};
use crate::tuning::variants::{Choices, Operation};
use crate::{Gpu, Settings};

/// An operation on a step.
#[derive(Clone, Debug)]
pub struct Case {
    /// What to run.
    pub operation: Operation,
    /// For each sequence, its first position and its rows.
    pub spans: Vec<Span>,
}

impl Case {
    /// Those of all its sequences.
    pub fn rows(&self) -> usize {
        self.spans.iter().map(|(_, rows)| rows).sum()
    }

    fn contexts(&self) -> impl Iterator<Item = usize> {
        self.spans.iter().map(|(position, rows)| position + rows)
    }
}

/// A model's kernels, on made-up weights.
pub struct Benchmark<'a> {
    /// Where they run.
    pub gpu: &'a Gpu,
    /// The model. A few layers are enough to keep the card's caches cold.
    pub model: &'a Model,
    /// What its matrices are rounded to.
    pub quantize: Option<Quantization>,
    /// Whether its cache is in fp8.
    pub has_fp8_cache: bool,
    /// How to run.
    pub settings: &'a Settings,
}

/// One variant of a case, ready to run.
pub struct Measurement<'a> {
    /// The case.
    pub case: &'a Case,
    /// The kernel or the algorithm.
    pub variant: String,
    /// Whether it serves where nothing has been tuned.
    pub is_default: bool,
    /// The bytes that any kernel must read and write for it.
    pub least_bytes: usize,
    /// The multiplications and additions that it needs on tensor cores.
    pub flops: usize,
    staged: Staged<'a>,
}

impl Measurement<'_> {
    /// Runs it once, and waits.
    pub fn run(&self) -> Result<(), Failure> {
        during(DevicePhase::Running, || self.staged.run())
    }

    /// Times it, as tuning does.
    pub fn seconds(&self) -> Result<f64, Failure> {
        during(DevicePhase::Running, || self.staged.seconds(f64::INFINITY))
    }
}

impl Benchmark<'_> {
    /// Hands each variant of each of `cases` to `visit`.
    pub fn each(
        &self,
        cases: &[Case],
        mut visit: impl FnMut(Measurement) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let &Self { gpu, model, quantize, has_fp8_cache, settings } = self;
        let activation = gpu.card().capability.format_for(model.dtype);
        let formats = Formats { activation, cached: if has_fp8_cache { Dtype::Fp8 } else { activation }, quantize };
        let most = |of: fn(&Case) -> usize| cases.iter().map(of).max().unwrap_or(1);
        let limits = Limits::paged(
            Tokens(most(|case| case.contexts().max().unwrap_or(1))),
            most(|case| case.spans.len()),
            Tokens(most(Case::rows)),
            Tokens(most(|case| case.contexts().map(|keys| Tokens(keys).blocks().tokens().0).sum())),
        );
        let program = &model.program();
        let limits = limits.with_groups_of(&program.cache);
        let layout = Layout::new(program, &limits, Processor::Gpu, formats.cached, quantize);
        during(DevicePhase::Running, || {
            Blas::check(gpu)?;
            let kernels = Kernels::load(gpu, program, formats, settings)?;
            let mut decoder = Decoder::new(kernels, &layout, settings.guard_buffers)?;
            decoder.prepare_gemms()?;
            let (rig, choices) =
                (Rig::new(&decoder, &layout, &limits, settings)?, Choices::new(&decoder, |all| all[0]));
            for case @ &Case { operation, .. } in cases {
                fill_with_noise(&rig, operation)?;
                let (least_bytes, flops) = least_work(&decoder, case);
                for (index, variant) in decoder.candidates(operation, case.rows()).into_iter().enumerate() {
                    let staged = rig.stage(&choices, operation, variant, &case.spans)?;
                    let variant = decoder.name(operation, variant);
                    visit(Measurement { case, variant, is_default: index == 0, least_bytes, flops, staged })?;
                }
            }
            Ok(())
        })
    }
}

/// Its bytes and its flops, with every operand moved once.
fn least_work(decoder: &Decoder, case: &Case) -> (usize, usize) {
    let (program @ &Program { hidden, vocab, .. }, rows) = (decoder.program(), case.rows());
    let shape = program.attends().next().expect("a model has attention").heads;
    let (half, word) = (size_of::<u16>(), size_of::<f32>());
    let key_and_value =
        (2 - program.cache.latent.iter().len()) * shape.kv_width() * decoder.kernels.formats.cached.size().as_usize();
    let of = |operation| least_work(decoder, &Case { operation, ..case.clone() });
    match case.operation {
        Operation::Embed => (rows * hidden * (2 * half + word), 0),
        Operation::Norm => (rows * hidden * (word + half) + hidden * word, 0),
        Operation::Rope => (rows * ((shape.qkv_width() + shape.query_width()) * half + key_and_value), 0),
        Operation::Swiglu => (rows * 3 * decoder.arena.buffer(Value::GateUp).width / 2 * half, 0),
        Operation::Sample => (rows * vocab * word, 0),
        Operation::Prefill | Operation::Decode => {
            let pairs: usize = case.spans.iter().map(|(position, rows)| rows * position + rows * (rows + 1) / 2).sum();
            (of(Operation::Rope).0 + case.contexts().sum::<usize>() * key_and_value, 4 * pairs * shape.query_width())
        }
        Operation::CapLogits => (rows * 2 * vocab * word, 0),
        Operation::EmbedInput
        | Operation::LayerNorm
        | Operation::Bidirectional
        | Operation::Activate
        | Operation::Pool
        | Operation::Lora => {
            unreachable!("only a plain decoder's kernels are measured one by one")
        }
        Operation::Gate | Operation::GroupNorm | Operation::EmbedLayers | Operation::ProjectHeads => {
            let size = |operand: Operand| decoder.arena.buffer(operand).value_size.as_usize();
            match program.ops().find(|op| Operation::of(op) == Some(case.operation)) {
                Some(Op::Gate(it)) => (rows * 3 * decoder.arena.buffer(it.target).width * half, 0),
                Some(Op::GroupNorm(it)) => {
                    let value = size(it.input.operand) + size(it.output.operand) + it.add.map_or(0, size);
                    (rows * it.groups * it.width * value + decoder.arena.buffer(it.scales).size().as_usize(), 0)
                }
                Some(&Op::ProjectHeads(ProjectHeads { heads, widths: [inputs, outputs], .. })) => {
                    (heads * (inputs * outputs + rows * (inputs + outputs)) * half, 2 * rows * heads * inputs * outputs)
                }
                _ => (rows * 2 * decoder.arena.buffer(Value::LayerInputs).width * half, 0),
            }
        }
        Operation::RecurStep | Operation::RecurChunked => {
            let heads = decoder.linear_heads();
            let matrices = heads.key_dim * heads.value_width();
            let state = matrices * word + (heads.taps - 1) * heads.convolved_width() * half;
            let row = (heads.convolved_width() + 2 * heads.value_width()) * half;
            (case.spans.len() * 2 * state + rows * row, 6 * rows * matrices)
        }
        Operation::Gemm(projection) => {
            let Gemm { inputs, outputs, epilogue, .. } = decoder.gemm(projection, rows);
            let output = match epilogue {
                Epilogue::Store => outputs * half,
                Epilogue::StoreF32 => outputs * word,
                Epilogue::Accumulate => 2 * outputs * word,
                Epilogue::Swiglu => outputs / 2 * half,
            };
            let weights = outputs * word * decoder.weight_format(projection).words(inputs);
            (weights + rows * (inputs * half + output), 2 * rows * inputs * outputs)
        }
        Operation::Experts(variant) => {
            let experts = decoder.experts_of(variant);
            let (routes, count) = (rows * experts.top_k, experts.count);
            // So many experts get a row, on average, where each row chooses at random.
            let busy = count as f64 * (1.0 - (1.0 - (routes / rows) as f64 / count as f64).powi(rows as i32));
            experts.gemms().into_iter().fold((0, 0), |(bytes, flops), projection| {
                let Gemm { inputs, outputs, .. } = decoder.gemm(projection, 1);
                let weights = busy * (outputs * word * decoder.weight_format(projection).words(inputs)) as f64;
                (bytes + weights as usize + rows * hidden * (half + word) / 2, flops + 2 * routes * inputs * outputs)
            })
        }
        Operation::Launch => {
            let gemms = decoder.projections().filter(|it| it.projection != Projection::Head).map(Operation::Gemm);
            let layer = gemms
                .chain(program.experts().next().map(|_| Operation::Experts(0)))
                .chain([Operation::Norm, Operation::Decode, Operation::Norm])
                .map(of);
            let layers = LAYERS_OF_A_STEP.min(program.layers.len());
            layer.fold((0, 0), |(bytes, flops), part| (bytes + layers * part.0, flops + layers * part.1))
        }
    }
}
