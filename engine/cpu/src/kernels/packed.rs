//! GEMMs with weights in 4 bits, or in floats of 8. They are widened in registers, and summed in the order that any other panels are.

use std::ops::Range;

use plimsoll_packed::float::{Float, INPUT_UNIT};
use plimsoll_packed::{NIBBLE, PANEL, QUANTS, Vector, scale, vectors};
use plimsoll_plan::LANES;

use super::matmul::Multiplier;
use super::sums::Sums;
use super::tile::{Factor, Output, multiply};
use crate::matrix::{Panels, Rows, RowsMut, array, slices};
use crate::simd::Simd;

const _: () = assert!(PANEL == LANES, "a vector of words widens into vectors of weights");

/// The inputs of a block: whole groups, which take half of the smallest L1.
const BLOCK: usize = 256;
/// How far ahead of its use a panel is asked for, in vectors.
const PREFETCH_DISTANCE: usize = 32;

#[repr(align(64))]
struct Block([[f32; LANES]; BLOCK]);

/// A matrix in one of the forms that `plimsoll_packed` describes.
#[derive(Clone, Copy)]
pub(crate) struct Packed<'a, Q> {
    vectors: &'a [Vector],
    /// Vectors in one panel.
    stride: usize,
    /// The input that a row's first value is for.
    from: usize,
    quants: Q,
}

pub(crate) trait Quants: Copy + Sync {
    /// Calls `take` with each of `inputs` in turn, each of the `panels`, and their weights. The inputs are whole groups.
    fn widen<S: Simd, const PANELS: usize>(
        self,
        simd: S,
        panels: [&[Vector]; PANELS],
        inputs: Range<usize>,
        take: impl FnMut(usize, usize, S::Vector),
    );

    /// A row has a multiple of this many inputs.
    fn unit(self) -> usize;
}

/// With the inputs of a group. With scales of 16 bits, nothing is rounded.
#[derive(Clone, Copy)]
pub(crate) struct Int4(pub usize);

impl Quants for Int4 {
    #[inline(always)]
    fn widen<S: Simd, const PANELS: usize>(
        self,
        simd: S,
        panels: [&[Vector]; PANELS],
        inputs: Range<usize>,
        mut take: impl FnMut(usize, usize, S::Vector),
    ) {
        let Self(group) = self;
        let (length, mut start) = (vectors(group, group), vectors(inputs.start, group));
        for input in inputs.step_by(group) {
            let groups: [&[Vector]; PANELS] = slices(|panel| &panels[panel][start..][..length]);
            let (mut scales, mut offsets) = ([simd.splat(0.0); PANELS], [simd.splat(0.0); PANELS]);
            for (panel, header) in groups.map(|group| &group[0]).into_iter().enumerate() {
                scales[panel] = simd.load(&header.map(scale));
                let negated = simd.mul_add(scales[panel], simd.splat(-1.0), simd.splat(0.0));
                offsets[panel] = simd.mul_add(simd.load_nibbles(header, 0), negated, simd.splat(0.0));
            }
            for (vector, input) in (1..length).zip((input..).step_by(QUANTS)) {
                for (panel, words) in groups.map(|group| &group[vector]).into_iter().enumerate() {
                    simd.prefetch(std::ptr::from_ref(words).wrapping_add(PREFETCH_DISTANCE).cast());
                    for (index, nibble) in NIBBLE.into_iter().enumerate() {
                        let quants = simd.load_nibbles(words, nibble);
                        take(input + index, panel, simd.mul_add(quants, scales[panel], offsets[panel]));
                    }
                }
            }
            start += length;
        }
    }

    fn unit(self) -> usize {
        self.0
    }
}

/// Floats of `BITS`, with the inputs of the matrix.
#[derive(Clone, Copy)]
pub(crate) struct Floats<const BITS: usize>(pub Float, pub usize);

impl<const BITS: usize> Quants for Floats<BITS> {
    #[inline(always)]
    fn widen<S: Simd, const PANELS: usize>(
        self,
        simd: S,
        panels: [&[Vector]; PANELS],
        inputs: Range<usize>,
        mut take: impl FnMut(usize, usize, S::Vector),
    ) {
        // Every format of these bits has the same quants, and one scale for a span.
        let (Self(float, all), alike, in_word) = (self, if BITS == 8 { Float::Fp8 } else { Float::Nvfp4 }, 32 / BITS);
        let span = if BITS == 8 { INPUT_UNIT } else { INPUT_UNIT / 2 };
        for first in inputs.step_by(span) {
            let scales: [_; PANELS] = array(
                simd.splat(0.0),
                #[inline(always)]
                |panel| simd.load(&float.scales(panels[panel], all, first)),
            );
            for input in (first..first + span).step_by(in_word) {
                for (panel, words) in panels.map(|panel| &panel[input / in_word]).into_iter().enumerate() {
                    simd.prefetch(std::ptr::from_ref(words).wrapping_add(PREFETCH_DISTANCE).cast());
                    for index in 0..in_word {
                        let quants = simd.load(&array(
                            0.0,
                            #[inline(always)]
                            |output| alike.quant(words[output], index),
                        ));
                        take(input + index, panel, simd.mul_add(quants, scales[panel], simd.splat(-0.0)));
                    }
                }
            }
        }
    }

    fn unit(self) -> usize {
        INPUT_UNIT
    }
}

impl<'a, Q: Quants> Packed<'a, Q> {
    /// All the panels in `words`, which have `width` for each output.
    pub(crate) fn new(words: &'a [u32], width: usize, quants: Q) -> Self {
        Self { vectors: words.as_chunks().0, stride: width, from: 0, quants }
    }

    /// [`Quants::widen`], for `PANELS` panels from `first` on, and inputs as a row counts them.
    #[inline(always)]
    fn widen<S: Simd, const PANELS: usize>(
        self,
        simd: S,
        first: usize,
        inputs: Range<usize>,
        mut take: impl FnMut(usize, usize, S::Vector),
    ) {
        let panels = slices::<_, PANELS>(|panel| &self.vectors[(first + panel) * self.stride..][..self.stride]);
        let inputs = self.from + inputs.start..self.from + inputs.end;
        self.quants.widen(
            simd,
            panels,
            inputs,
            #[inline(always)]
            |input, panel, weights| take(input - self.from, panel, weights),
        );
    }

    /// More rows share the cost of writing a block of weights out.
    fn by_blocks(self, simd: impl Simd, input: Rows, panels: Range<usize>, mut output: RowsMut, mode: Output) {
        let Block(block) = &mut Block([[0.0; LANES]; BLOCK]);
        for inputs in (0..input.width).step_by(BLOCK).map(|start| start..input.width.min(start + BLOCK)) {
            for (index, panel) in panels.clone().enumerate() {
                simd.vectorize(
                    #[inline(always)]
                    || {
                        self.widen::<_, 1>(
                            simd,
                            panel,
                            inputs.clone(),
                            #[inline(always)]
                            |input, _, weights| block[input % BLOCK] = simd.store(weights),
                        );
                    },
                );
                let weights = Panels::new(block[..inputs.len()].as_flattened(), inputs.len());
                let sums = output.window(0..input.count, index * LANES..(index + 1) * LANES);
                multiply(
                    simd,
                    input.window(0..input.count, inputs.clone()),
                    weights,
                    0..1,
                    sums,
                    mode.after(inputs.start),
                );
            }
        }
    }
}

/// Few rows take each weight straight from its register.
impl<Q: Quants> Factor for Packed<'_, Q> {
    /// With more, it pays to write the weights out first.
    const ROWS: usize = 4;
    /// A panel has its scales and offsets too.
    const REGISTERS: usize = 2;

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        self,
        simd: S,
        input: Rows,
        first: usize,
        mut output: RowsMut,
        mode: Output,
    ) {
        assert!(input.width.is_multiple_of(self.quants.unit()));
        let (rows, mut sums) = (input.first::<ROWS>(), Sums::<S, ROWS, PANELS>::new(simd, &mut output, mode));
        self.widen::<S, PANELS>(
            simd,
            first,
            0..input.width,
            // SAFETY: each row was cut to the inputs, and they are whole groups.
            #[inline(always)]
            |index, panel, weights| unsafe { sums.add(&rows, index, panel, weights) },
        );
        sums.store(&mut output);
    }
}

impl<Q: Quants> Multiplier for Packed<'_, Q> {
    fn panels(self) -> usize {
        self.vectors.len() / self.stride
    }

    fn multiply(self, simd: impl Simd, input: Rows, from: usize, panels: Range<usize>, output: RowsMut, mode: Output) {
        let rest = Self { from, ..self };
        match input.count {
            ..=Self::ROWS => multiply(simd, input, rest, panels, output, mode),
            _ => rest.by_blocks(simd, input, panels, output, mode),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use plimsoll_packed::{WeightFormat, header};

    use super::*;
    use crate::kernels::matmul::matmul;
    use crate::kernels::with_each_simd;
    use crate::pool::Pool;

    fn check(quants: impl Quants, format: WeightFormat, [rows, depth]: [usize; 2], packed: &[Vector]) {
        let (mut random, pool, stride) = (fastrand::Rng::with_seed(1), &mut Pool::new(3).unwrap(), format.words(depth));
        let plain: Vec<[f32; LANES]> = (packed.chunks(stride))
            .flat_map(|panel| (0..depth).map(move |input| from_fn(|output| format.weight(panel, depth, output, input))))
            .collect();
        let input: Vec<f32> = (0..rows * (depth + 3)).map(|_| random.f32() - 0.5).collect();
        let input = Rows::new(&input, depth, depth + 3);
        with_each_simd!(|simd| for mode in [Output::Replace, Output::Add] {
            let [mut got, mut wanted] = [(); 2].map(|()| vec![7.0; rows * packed.len() / stride * LANES]);
            matmul(simd, pool, input, Packed::new(packed.as_flattened(), stride, quants), &mut got, mode);
            matmul(simd, pool, input, Panels::new(plain.as_flattened(), depth), &mut wanted, mode);
            assert!(got == wanted, "{format} in {rows}x{depth}");
        });
    }

    #[test]
    fn a_gemm_is_to_the_bit_that_of_the_weights_in_f32() {
        let mut random = fastrand::Rng::with_seed(1);
        for (rows, depth, panels, group) in
            [(1, 96, 9, 32), (2, 32, 1, 32), (3, 384, 7, 128), (4, 576, 2, 64), (5, 288, 2, 32), (70, 2304, 5, 128)]
        {
            let mut word = |vector: usize| match vector % vectors(group, group) {
                0 => header(random.i32(-2047..2048) as f32 / 8192.0, random.u32(..16)),
                _ => random.u32(..),
            };
            let packed: Vec<Vector> =
                (0..panels * vectors(depth, group)).map(|vector| from_fn(|_| word(vector))).collect();
            check(Int4(group), WeightFormat::Int4 { group }, [rows, depth], &packed);
            for float in Float::ALL {
                // Read as any kind of scale, these bits are finite.
                let mask =
                    |vector| if vector % float.vectors(depth) < float.quant_vectors(depth) { !0 } else { 0x0707_0707 };
                let mut word = |mask: u32| {
                    random.u32(..) & mask | !mask & if float == Float::Mxfp4 { 0x7878_7878 } else { 0x3838_3838 }
                };
                let packed: Vec<Vector> =
                    (0..panels * float.vectors(depth)).map(|vector| from_fn(|_| word(mask(vector)))).collect();
                match float.bits() {
                    8 => check(Floats::<8>(float, depth), WeightFormat::Float(float), [rows, depth], &packed),
                    _ => check(Floats::<4>(float, depth), WeightFormat::Float(float), [rows, depth], &packed),
                }
            }
        }
    }
}
