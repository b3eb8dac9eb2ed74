//! GEMMs at their full size. The weights repeat along the outputs and the input along the rows, so the host has few sums
//! to take and little to send. Both periods are prime, so that no tile looks like its neighbour.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use fastrand::Rng;
use plimsoll_model::Projection;
use plimsoll_packed::{PANEL, header, int8, vectors};
use plimsoll_plan::Buffer;

use super::values::{Tolerance, decode, encode, random, random_rows, read, repeat, rounding};
use super::{SelfTest, reference};
use crate::error::Result;
use crate::gemm::{Epilogue, Gemm, WeightFormat};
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

/// The weights and the input that are on the device, by what they must give.
pub(crate) struct KnownGemm {
    projection: Projection,
    /// By row and output, for one period of each.
    sums: Vec<Vec<f64>>,
    /// About how large they are.
    magnitude: f64,
    /// Whole rows, after the epilogue.
    results: OnceCell<Vec<Vec<f64>>>,
}

impl SelfTest<'_> {
    pub(crate) fn write_gemm(&self, projection: Projection) -> Result<KnownGemm> {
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
            _ => rng.u32(..),
        })
    }

    /// Fills the first layer's matrix and its input. `word` gives the words of a panel, each by the index of its vector.
    pub(crate) fn write_gemm_of(
        &self,
        projection: Projection,
        magnitude: f64,
        mut word: impl FnMut(usize) -> u32,
    ) -> Result<KnownGemm> {
        let (arena, GemmBuffers { weights, input, experts, .. }) =
            (&self.decoder.arena, self.decoder.gemms[&projection]);
        let Gemm { inputs, outputs, input_pitch, .. } = self.decoder.gemm(projection, 1);
        let row_size = |buffer: &Buffer| buffer.value_size * buffer.width;

        let mut rows = random_rows(&mut Rng::with_seed(8), ROW_PERIOD.min(arena.buffer(input).rows), inputs, 1.0);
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

    fn weights_of(&self, projection: Projection, panel: &[u32], output: usize, inputs: usize) -> Vec<f64> {
        let each = |weight: &dyn Fn(usize) -> f32| (0..inputs).map(|input| weight(input).into()).collect();
        match self.decoder.weight_format(projection) {
            WeightFormat::Dense => {
                let own = &panel[output * inputs / 2..][..inputs / 2];
                decode(self.decoder.kernels.formats.activation, bytemuck::cast_slice(own))
            }
            WeightFormat::Int4 { group } => {
                each(&|input| plimsoll_packed::weight(panel.as_chunks().0, group, output, input))
            }
            WeightFormat::Int8 => each(&|input| int8::weight(panel.as_chunks().0, output, input)),
        }
    }

    /// What a `row` of the input gives, with the weights of an `expert` if there are any, where the output held `before`.
    pub(super) fn finish(&self, known: &KnownGemm, row: usize, expert: usize, before: f64) -> Vec<f64> {
        let (Gemm { outputs, epilogue, .. }, sums) =
            (self.decoder.gemm(known.projection, 1), &known.sums[row % known.sums.len()]);
        let whole: Vec<f64> = sums.iter().copied().cycle().skip(expert * outputs % sums.len()).take(outputs).collect();
        match epilogue {
            Epilogue::Accumulate => whole.into_iter().map(|sum| sum + before).collect(),
            Epilogue::Swiglu => {
                reference::gated(self.decoder.program().gate, &whole[..outputs / 2], &whole[outputs / 2..])
            }
            Epilogue::Store | Epilogue::StoreF32 => whole,
        }
    }

    pub(super) fn tolerance(&self, known: &KnownGemm, is_ours: bool) -> Tolerance {
        let Gemm { inputs, epilogue, .. } = self.decoder.gemm(known.projection, 1);
        let format = self.locate(self.decoder.gemms[&known.projection].output, 0, 0).2;
        let Tolerance { relative, absolute } =
            Tolerance::of(format, SLACK * known.magnitude * (inputs as f64 / 1000.0).max(1.0));
        // In SwiGLU each half magnifies the other's error, and after cuBLASLt both have been rounded.
        let rounded = if is_ours { 0.0 } else { rounding(format) };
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
        let (row_size, is_ours) = (format.size() * output_pitch, matches!(variant, Variant::Tiled(..)));
        let first_untouched = if is_ours { rows } else { bucket(rows, most_rows) };
        self.stream.fill(start, row_size * most_rows.min(first_untouched + 1), FILLER)?;
        let filler = decode(format, &[FILLER; size_of::<f32>()])[0];

        decoder.project(&decoder.launcher(decoder.batcher.decoding(0)), projection, variant, 0, rows)?;

        let tolerance = self.tolerance(known, is_ours);
        let expected =
            known.results.get_or_init(|| (0..known.sums.len()).map(|row| self.finish(known, row, 0, filler)).collect());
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
