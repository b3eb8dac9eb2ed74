//! GEMMs at their full size. The weights repeat along the outputs and the input along the rows, so the host has few sums
//! to take and little to send. Both periods are prime, so that no tile looks like its neighbour.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use fastrand::Rng;
use plimsoll_model::{GemmKind, WeightFormat};
use plimsoll_packed::float::Float;
use plimsoll_packed::{PANEL, header, int8, vectors};
use plimsoll_plan::Buffer;

use super::values::{Tolerance, decode, encode, from_fp8, random, random_rows, read, repeat, rounding, to_fp8};
use super::{SelfTest, reference};
use crate::error::Result;
use crate::gemm::{Epilogue, Gemm, INPUT_GROUP, Tiling};
use crate::step::batch::bucket;
use crate::step::projection::GemmBuffers;
use crate::tuning::variants::{Operation, Variant};

const ROW_PERIOD: usize = 7;
/// The first that tells one expert from the next.
const PANEL_PERIODS: [usize; 3] = [5, 11, 13];
/// The rows of the largest tile, and those of one mma.
const TILE_ROWS: usize = 128;
const FRAGMENT_ROWS: usize = 8;
/// Every byte of the output is this beforehand, which in any format is about 3.
const FILLER: u8 = 0x40;
/// For a sum of about 1 in `f32`, for each thousand terms. Tensor cores round towards zero.
const SLACK: f64 = 1e-4;
/// The same however many terms there are, on FP8 tensor cores, which add with about 13 bits.
const W8A8_SLACK: f64 = 2e-3;

/// The weights and the input that are on the device, by what they must give.
pub(crate) struct KnownGemm {
    projection: GemmKind,
    /// By row and output, for one period of each.
    sums: Vec<Vec<f64>>,
    /// About how large they are.
    magnitude: f64,
    /// Whole rows, after the epilogue.
    results: OnceCell<Vec<Vec<f64>>>,
}

impl SelfTest<'_> {
    pub(crate) fn write_gemm(&self, projection: GemmKind) -> Result<KnownGemm> {
        let (rng, format) = (&mut Rng::with_seed(7), self.decoder.weight_format(projection));
        let (inputs, activation) = (self.decoder.gemm(projection, 1).inputs, self.decoder.kernels.formats.activation);
        // A power of two that makes the sums about 1. Scales have so few bits that 16 bits hold every weight exactly.
        let largest = 2f32.powi(2 - inputs.ilog2().div_ceil(2) as i32);
        self.write_gemm_of(projection, 1.0, |vector| match format {
            WeightFormat::Dense => {
                bytemuck::pod_read_unaligned(&encode(activation, random(rng, 2, largest.into()).into_iter()))
            }
            WeightFormat::Int4 { group } if vector % vectors(group, group) == 0 => {
                header(rng.i32(-15..=15) as f32 / 128.0 * largest, rng.u32(..16))
            }
            WeightFormat::Int8 if vector % int8::GROUP_VECTORS == 0 => {
                (2f32.powi(rng.i32(-8..=-6)) * largest).to_bits()
            }
            WeightFormat::Float(float) => {
                let (is_channel, power) =
                    (float.has_channel() && vector + 1 == float.vectors(inputs), 2f32.powi(rng.i32(-2..=0)));
                // Exponents of up to 7, so that no weight in 8 bits is over 2.
                match (vector < float.quant_vectors(inputs), float) {
                    (true, _) => rng.u32(..) & if float.bits() == 8 { 0xbfbf_bfbf } else { !0 },
                    (false, Float::Mxfp4) => {
                        u32::from_le_bytes([(); 4].map(|()| (largest.to_bits() >> 23) as u8 - rng.u8(2..5)))
                    }
                    (false, Float::Nvfp4) if !is_channel => rng.u32(..) & 0x0f0f_0f0f | 0x2020_2020,
                    (false, _) => (power * largest * if float.bits() == 8 { 2.0 } else { 1.0 }).to_bits(),
                }
            }
            WeightFormat::Int4 { .. } | WeightFormat::Int8 => rng.u32(..),
        })
    }

    /// Fills the first layer's matrix and its input. `word` gives the words of a panel, each by the index of its vector.
    pub(crate) fn write_gemm_of(
        &self,
        projection: GemmKind,
        magnitude: f64,
        mut word: impl FnMut(usize) -> u32,
    ) -> Result<KnownGemm> {
        let (arena, GemmBuffers { weights, input, experts, .. }) =
            (&self.decoder.arena, self.decoder.gemms[&projection]);
        let Gemm { inputs, outputs, input_pitch, .. } = self.decoder.gemm(projection, 1);
        let row_size = |buffer: &Buffer| buffer.value_size * buffer.width;

        let mut rows = random_rows(&mut Rng::with_seed(8), ROW_PERIOD.min(arena.buffer(input).rows), inputs, 1.0);
        if matches!(self.decoder.weight_format(projection), WeightFormat::Float(Float::Fp8 | Float::Fp8Block)) {
            rows.iter_mut().flat_map(|row| row.chunks_mut(INPUT_GROUP)).enumerate().for_each(make_exact_in_fp8);
        }
        // A last group or stage reaches past the inputs, where anything may lie.
        rows.iter_mut().for_each(|row| row.resize(input_pitch, f64::NAN));
        self.write_rows(input, 0, 0, &rows)?;
        repeat(
            self.stream,
            arena.address(input),
            row_size(arena.buffer(input)) * rows.len(),
            arena.buffer(input).size(),
        )?;

        let period =
            PANEL_PERIODS.into_iter().find(|period| experts.is_none() || !(outputs / PANEL).is_multiple_of(*period));
        let panels = period.unwrap_or(PANEL_PERIODS[0]).min(arena.buffer(weights).rows / PANEL);
        let panel_size = row_size(arena.buffer(weights)) * PANEL;
        let mut sums = vec![Vec::new(); rows.len()];
        for index in 0..panels {
            let panel: Vec<u32> = (0..panel_size.as_usize() / size_of::<u32>()).map(|at| word(at / PANEL)).collect();
            self.stream.write(arena.row(weights, 0, index * PANEL), &panel)?;
            for output in 0..PANEL {
                let own = self.weights_of(projection, &panel, output, inputs);
                sums.iter_mut().zip(&rows).for_each(|(sums, row)| sums.push(reference::dot(&own, row)));
            }
        }
        repeat(self.stream, arena.address(weights), panel_size * panels, arena.buffer(weights).size())?;
        Ok(KnownGemm { projection, sums, magnitude, results: OnceCell::new() })
    }

    fn weights_of(&self, projection: GemmKind, panel: &[u32], output: usize, inputs: usize) -> Vec<f64> {
        match self.decoder.weight_format(projection) {
            WeightFormat::Dense => {
                let own = &panel[output * inputs / 2..][..inputs / 2];
                decode(self.decoder.kernels.formats.activation, bytemuck::cast_slice(own))
            }
            format => {
                (0..inputs).map(|input| format.weight(panel.as_chunks().0, inputs, output, input).into()).collect()
            }
        }
    }

    /// What a `row` of the input gives, with the weights of an `expert` if there are any, where the output held `before`.
    pub(super) fn finish(
        &self,
        known: &KnownGemm,
        row: usize,
        (expert, biases): (usize, &[f64]),
        before: f64,
    ) -> Vec<f64> {
        let (Gemm { outputs, epilogue, .. }, sums) =
            (self.decoder.gemm(known.projection, 1), &known.sums[row % known.sums.len()]);
        let mut whole: Vec<f64> =
            sums.iter().copied().cycle().skip(expert * outputs % sums.len()).take(outputs).collect();
        whole.iter_mut().zip(biases.iter().skip(expert * outputs)).for_each(|(sum, bias)| *sum += bias);
        match epilogue {
            Epilogue::Accumulate => whole.into_iter().map(|sum| sum + before).collect(),
            Epilogue::Swiglu => {
                let (gate, inner) = (self.decoder.program().gate, outputs / self.decoder.program().gate.inputs());
                reference::gated(gate, &whole[..inner], &whole[outputs - inner..])
            }
            Epilogue::Store | Epilogue::StoreF32 => whole,
        }
    }

    pub(super) fn tolerance(&self, known: &KnownGemm, ours: Option<Tiling>) -> Tolerance {
        let Gemm { inputs, epilogue, .. } = self.decoder.gemm(known.projection, 1);
        let format = self.locate(self.decoder.gemms[&known.projection].output, 0, 0).2;
        let slack = SLACK * (inputs as f64 / 1000.0).max(1.0)
            + if ours.is_some_and(|it| it.is_w8a8) { W8A8_SLACK } else { 0.0 };
        let Tolerance { relative, absolute } = Tolerance::of(format, slack * known.magnitude);
        // In SwiGLU each half magnifies the other's error, and after cuBLASLt both have been rounded.
        let rounded = if ours.is_some() { 0.0 } else { rounding(format) };
        match epilogue {
            Epilogue::Swiglu => {
                Tolerance { relative: relative + 3.0 * rounded, absolute: 4.0 * absolute + 2.0 * rounded }
            }
            Epilogue::Store | Epilogue::StoreF32 | Epilogue::Accumulate => Tolerance { relative, absolute },
        }
    }

    pub(crate) fn check_gemm(&self, known: &KnownGemm, variant: Variant, rows: usize) -> Result {
        let (decoder, projection) = (self.decoder, known.projection);
        let Gemm { output_pitch, .. } = decoder.gemm(projection, rows);
        let (output, most_rows) = (decoder.gemms[&projection].output, decoder.most_rows(projection));
        let (start, _, format) = self.locate(output, 0, 0);
        let (row_size, ours) =
            (format.size() * output_pitch, if let Variant::Tiled(it, _) = variant { Some(it) } else { None });
        let first_untouched = if ours.is_some() { rows } else { bucket(rows, most_rows) };
        self.stream.fill(start, row_size * most_rows.min(first_untouched + 1), FILLER)?;
        let filler = decode(format, &[FILLER; size_of::<f32>()])[0];

        decoder.project(&decoder.launcher(decoder.batcher.decoding(0)), projection, variant, 0, rows)?;

        let tolerance = self.tolerance(known, ours);
        let expected = known
            .results
            .get_or_init(|| (0..known.sums.len()).map(|row| self.finish(known, row, (0, &[]), filler)).collect());
        for row in if self.is_strict { (0..rows).collect() } else { sampled(rows) } {
            let expected = &expected[row % expected.len()];
            let got = read(self.stream, start + row_size * row, format, expected.len())?;
            self.compare(
                format_args!("row {row} of {rows} of {}", Operation::Gemm(projection)),
                &got,
                expected,
                tolerance,
            )?;
        }
        if first_untouched == most_rows {
            return Ok(());
        }
        let after: Vec<u8> = self.stream.read(start + row_size * first_untouched, row_size.as_usize())?;
        self.ensure(after.iter().all(|&byte| byte == FILLER), || format!("a row past the last of {rows} was written"))
    }
}

/// Makes a group of inputs one that quantising leaves as it is, with another scale than its neighbours have.
fn make_exact_in_fp8((index, group): (usize, &mut [f64])) {
    group[index % group.len()] = 1.0;
    group.iter_mut().for_each(|value| *value = from_fp8(to_fp8(*value * 448.0)) / f64::from(512 << (index % 3)));
}

/// The rows that are read back: the last, and one for each fragment of a tile, in different lanes and different tiles.
fn sampled(rows: usize) -> BTreeSet<usize> {
    let (tiles, fragments) = ((rows / TILE_ROWS).max(1), TILE_ROWS / FRAGMENT_ROWS);
    let row = |index: usize| index * tiles / fragments * TILE_ROWS + index * FRAGMENT_ROWS + index % FRAGMENT_ROWS;
    // A small step has too few fragments for that to reach every lane.
    let lanes = 0..if rows < TILE_ROWS / 2 { FRAGMENT_ROWS } else { 0 };
    (0..fragments).map(row).chain(lanes).chain([rows - 1]).filter(|&row| row < rows).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sampled_rows_reach_every_fragment_and_every_lane_of_a_tile() {
        for rows in crate::step::batch::buckets(8192) {
            let reached = |of: fn(usize) -> usize| sampled(rows).into_iter().map(of).collect::<BTreeSet<_>>().len();
            assert_eq!(reached(|row| row % TILE_ROWS / FRAGMENT_ROWS), rows.min(TILE_ROWS).div_ceil(FRAGMENT_ROWS));
            assert_eq!(reached(|row| row % FRAGMENT_ROWS), rows.min(FRAGMENT_ROWS));
        }
    }
}
