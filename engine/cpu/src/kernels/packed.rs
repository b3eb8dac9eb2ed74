//! Products with 4-bit weights. They are widened in registers, and summed in the order that any other panels are.

use std::ops::Range;

use plimsoll_packed::{NIBBLE, PANEL, QUANTS, Vector, scale, vectors};
use plimsoll_plan::LANES;

use super::matmul::Multiplier;
use super::sums::Sums;
use super::tile::{Factor, Output, multiply};
use crate::matrix::{Panels, Rows, RowsMut, slices};
use crate::simd::Simd;

const _: () = assert!(PANEL == LANES, "a vector of words widens into vectors of weights");

/// The inputs of a block: whole groups, which take half of the smallest L1.
const BLOCK: usize = 256;
/// How far ahead of its use a panel is asked for, in vectors.
const PREFETCH_DISTANCE: usize = 32;

#[repr(align(64))]
struct Block([[f32; LANES]; BLOCK]);

/// A matrix in the form that `plimsoll_packed` describes.
#[derive(Clone, Copy)]
pub(crate) struct Packed<'a> {
    vectors: &'a [Vector],
    /// Vectors in one panel.
    stride: usize,
    group: usize,
}

impl<'a> Packed<'a> {
    /// All the panels in `words`, which have `width` for each output.
    pub(crate) fn new(words: &'a [u32], width: usize, group: usize) -> Self {
        Self { vectors: words.as_chunks().0, stride: width, group }
    }

    /// Calls `take` with each of `inputs` in turn, each of `PANELS` panels from `first` on, and their weights.
    /// The inputs are whole groups. With scales of 16 bits, nothing is rounded.
    #[inline(always)]
    fn widen<S: Simd, const PANELS: usize>(
        self,
        simd: S,
        first: usize,
        inputs: Range<usize>,
        mut take: impl FnMut(usize, usize, S::Vector),
    ) {
        let (length, mut start) = (vectors(self.group, self.group), vectors(inputs.start, self.group));
        for input in inputs.step_by(self.group) {
            let groups: [&[Vector]; PANELS] =
                slices(|panel| &self.vectors[(first + panel) * self.stride + start..][..length]);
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
impl Factor for Packed<'_> {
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
        assert!(input.width.is_multiple_of(self.group));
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

impl Multiplier for Packed<'_> {
    fn panels(self) -> usize {
        self.vectors.len() / self.stride
    }

    fn multiply(self, simd: impl Simd, input: Rows, from: usize, panels: Range<usize>, output: RowsMut, mode: Output) {
        let rest = Self { vectors: &self.vectors[vectors(from, self.group)..], ..self };
        match input.count {
            ..=Self::ROWS => multiply(simd, input, rest, panels, output, mode),
            _ => rest.by_blocks(simd, input, panels, output, mode),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::array::from_fn;

    use plimsoll_packed::{header, weight};

    use super::*;
    use crate::kernels::matmul::matmul;
    use crate::kernels::with_each_simd;
    use crate::pool::Pool;

    #[test]
    fn a_product_is_to_the_bit_that_of_the_weights_in_f32() {
        let (mut random, pool) = (fastrand::Rng::with_seed(1), &mut Pool::new(3).unwrap());
        for (rows, depth, panels, group) in
            [(1, 96, 9, 32), (2, 32, 1, 32), (3, 384, 7, 128), (4, 576, 2, 64), (5, 288, 2, 32), (70, 1152, 5, 128)]
        {
            let stride = vectors(depth, group);
            let mut word = |vector: usize| match vector % vectors(group, group) {
                0 => header(random.i32(-2047..2048) as f32 / 8192.0, random.u32(..16)),
                _ => random.u32(..),
            };
            let packed: Vec<Vector> = (0..panels * stride).map(|vector| from_fn(|_| word(vector))).collect();
            let plain: Vec<[f32; LANES]> = (packed.chunks(stride))
                .flat_map(|panel| (0..depth).map(|input| from_fn(|output| weight(panel, group, output, input))))
                .collect();
            let input: Vec<f32> = (0..rows * (depth + 3)).map(|_| random.f32() - 0.5).collect();
            let input = Rows::new(&input, depth, depth + 3);
            with_each_simd!(|simd| for mode in [Output::Replace, Output::Add] {
                let [mut got, mut wanted] = [(); 2].map(|()| vec![7.0; rows * panels * LANES]);
                matmul(simd, pool, input, Packed::new(packed.as_flattened(), stride, group), &mut got, mode);
                matmul(simd, pool, input, Panels::new(plain.as_flattened(), depth), &mut wanted, mode);
                assert!(got == wanted, "{rows}x{depth}x{panels}");
            });
        }
    }
}
