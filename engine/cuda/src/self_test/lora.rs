//! What LoRA adapters add, in a step that mixes them with the base.

use fastrand::Rng;
use plimsoll_model::{CacheGroup, Linear, Lora, Op, SLOT_RANK, Slots, Value};
use plimsoll_plan::BufferKind::{Adapters, CachedTokens};
use plimsoll_plan::Dtype;
use plimsoll_scheduler::{SampleRequest, Step, TokenSource};

use super::values::{Tolerance, random, read, repeat, rounding, write};
use super::{SelfTest, reference};
use crate::driver::Address;
use crate::error::Result;
use crate::step::batch::size;
use crate::tuning::rig::step_within;

/// The slots repeat so many values. It is a prime, so no two rows of a matrix are alike for long.
const PERIOD: usize = 1021;

/// A step, and the values in the slots.
struct Known {
    step: Step,
    period: Vec<f64>,
    slot_values: usize,
}

impl Known {
    fn row(&self, slot: usize, start: usize, count: usize) -> Vec<f64> {
        self.period.iter().cycle().skip((slot * self.slot_values + start) % PERIOD).take(count).copied().collect()
    }
}

impl SelfTest<'_> {
    pub(crate) fn check_lora(&self) -> Result {
        let (program, arena, format) =
            (self.decoder.program(), &self.decoder.arena, self.decoder.kernels.formats.activation);
        let (slots, mut step) = (arena.buffer(Adapters), step_within(&self.rig.limits, &[(0, 18), (0, 1), (0, 2)]));
        let period = random(&mut Rng::with_seed(15), PERIOD.min(slots.rows * slots.width), 0.125);
        write(self.stream, arena.address(Adapters), format, period.iter().copied())?;
        repeat(self.stream, arena.address(Adapters), size::<u16>(PERIOD), slots.size())?;
        // The first has two tiles, and the first slot and the last.
        let adapters = [1 | 1 << (slots.rows - 1), 0, if slots.rows > 2 { 2 } else { 0 }];
        step.chunks.iter_mut().zip(adapters).for_each(|(chunk, slots)| chunk.adapter = Slots(slots));
        let sampled = (0..step.tokens.len()).filter(|_| arena.has(Value::Logits));
        step.sample_requests =
            sampled.map(|row| SampleRequest { row, choice: TokenSource::Given(0), logprobs: None }).collect();

        let known = &Known { step, period, slot_values: slots.width };
        let mut ops = program.embed.iter().chain(program.layers[..program.distinct_layers()].iter().flatten());
        ops.try_for_each(|op| match op {
            Op::EmbedLora(lora) => self.check_embed_lora(known, lora),
            Op::Linear(linear) => self.check_term(known, linear),
            _ => Ok(()),
        })?;
        program.output_layer().map_or(Ok(()), |layer| self.check_term(known, &layer.head))
    }

    fn check_term(&self, known: &Known, &Linear { kind, input, output, lora, .. }: &Linear) -> Result {
        let (rows, Some(lora)) = (known.step.tokens.len(), &lora) else { return Ok(()) };
        let (gemm, operands, inputs) =
            (self.decoder.gemm(kind, rows), self.decoder.operands(kind, 0), self.fill(input, rows, 1.0)?);
        let (launch, sampled) =
            (self.send_with_idle_row(&known.step)?, (output.value == Value::Logits).then_some(0..rows));
        let shrunk = |row: usize, slot, rank| {
            reference::dot(&known.row(slot, lora.offset + rank * lora.inputs, lora.inputs), &inputs[row])
        };
        let place = (operands.output, gemm.output_pitch, self.locate(output, 0, 0).2);
        self.check_sum(known, lora, place, shrunk, || launch.lora(lora, gemm, operands, sampled.as_ref()))
    }

    fn check_embed_lora(&self, known @ Known { step, .. }: &Known, lora: &Lora) -> Result {
        let tokens = &self.decoder.program().tokens;
        // Every third is another GPU's.
        let own =
            |row: usize| (!row.is_multiple_of(3) && !tokens.is_empty()).then(|| tokens.len() - 1 - row % tokens.len());
        for row in 0..step.tokens.len() {
            let (chunk, position) = step.locate(row);
            let place =
                self.rig.cache.address(CachedTokens) + size::<i32>(step.slot(chunk, CacheGroup::Paged, position));
            self.stream.write(place, &[own(row).map_or(tokens.end, |own| tokens.start + own) as i32])?;
        }
        let shrunk =
            |row, slot, rank| own(row).map_or(0.0, |own| known.row(slot, lora.offset + own * SLOT_RANK + rank, 1)[0]);
        let launch = self.send_with_idle_row(step)?;
        self.check_sum(known, lora, self.locate(Value::Residual, 0, 0), shrunk, || launch.embed_lora(lora))
    }

    /// `launch` must add `B` times what `shrunk` gives for a row, a slot and a rank of any section, to an output of ones.
    fn check_sum(
        &self,
        known @ Known { step, .. }: &Known,
        lora: &Lora,
        (output, pitch, format): (Address, usize, Dtype),
        shrunk: impl Fn(usize, usize, usize) -> f64,
        launch: impl FnOnce() -> Result,
    ) -> Result {
        write(self.stream, output, format, [1.0].into_iter())?;
        repeat(self.stream, output, format.size(), format.size() * pitch * step.tokens.len())?;
        launch()?;
        (0..step.tokens.len()).filter(|&row| self.is_strict || row == 0 || row > 16).try_for_each(|row| {
            let (mut expected, mut error) = (vec![1.0; lora.outputs()], 0.0);
            for slot in step.locate(row).0.adapter.iter() {
                for section in 0..lora.sections {
                    let ranks =
                        Vec::from_iter((0..SLOT_RANK).map(|rank| shrunk(row, slot, section * SLOT_RANK + rank)));
                    error += ranks.iter().map(|value| value.abs() * 0.125).sum::<f64>();
                    let of_start = Vec::from_iter(
                        (0..PERIOD).map(|start| reference::dot(&known.row(slot, start, SLOT_RANK), &ranks)),
                    );
                    lora.section(section)
                        .for_each(|at| expected[at] += of_start[(lora.b().start + at * SLOT_RANK) % PERIOD]);
                }
            }
            // The ranks are rounded on their way into the tensor cores.
            let tolerance =
                Tolerance::of(format, error / lora.sections as f64 * rounding(self.decoder.kernels.formats.activation));
            let got = read(self.stream, output + format.size() * pitch * row, format, expected.len())?;
            self.compare(format_args!("row {row} of LoRA term {}", lora.index), &got, &expected, tolerance)
        })
    }
}
