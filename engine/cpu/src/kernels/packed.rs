//! Products with 4-bit weights. A block of them is widened within L1, and multiplied as any other panels are.

use std::array::from_fn;
use std::ops::Range;

use plimsoll_packed::{LEVELS, NIBBLE, PANEL, Vector, scale, vectors};
use plimsoll_plan::LANES;

use super::matmul::{Multiplier, TASK_PANELS};
use super::tile::{Output, TILE_ROWS, multiply};
use crate::matrix::{Panels, Rows, RowsMut};
use crate::simd::Simd;

const _: () = assert!(PANEL == LANES, "a vector of words widens into vectors of weights");

/// The vectors of a block, which take half of the smallest L1.
const BLOCK: usize = 256;
/// How far ahead of its use a panel is asked for, in vectors.
const PREFETCH_DISTANCE: usize = 16;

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

    /// Fills `weights` with those of `panel`, from `first_input` on. With scales of 16 bits, nothing is rounded.
    fn widen(self, simd: impl Simd, panel: usize, first_input: usize, weights: &mut [[f32; LANES]]) {
        simd.vectorize(
            #[inline(always)]
            || {
                let (mut input, mut rest) = (first_input, weights.as_chunks_mut::<LEVELS>().0);
                while !rest.is_empty() {
                    let within = input % self.group;
                    let group = &self.vectors[panel * self.stride + vectors(input - within, self.group)..];
                    let scales = from_fn(|lane| scale(group[0][lane]));
                    let negated = simd.load(&from_fn(|lane| -scales[lane]));
                    let offsets = simd.mul_add(simd.load_nibbles(&group[0], 0), negated, simd.splat(0.0));
                    let (scales, count) = (simd.load(&scales), rest.len().min((self.group - within) / LEVELS));
                    let (own, later) = rest.split_at_mut(count);
                    for (weights, words) in own.iter_mut().zip(&group[1 + within / LEVELS..]) {
                        simd.prefetch(std::ptr::from_ref(words).wrapping_add(PREFETCH_DISTANCE).cast());
                        for (weights, nibble) in weights.iter_mut().zip(NIBBLE) {
                            *weights = simd.store(simd.mul_add(simd.load_nibbles(words, nibble), scales, offsets));
                        }
                    }
                    (input, rest) = (input + count * LEVELS, later);
                }
            },
        );
    }
}

impl Multiplier for Packed<'_> {
    fn panels(self) -> usize {
        self.vectors.len() / self.stride
    }

    fn multiply(self, simd: impl Simd, input: Rows, panels: Range<usize>, mut output: RowsMut, mode: Output) {
        let Block(block) = &mut Block([[0.0; LANES]; BLOCK]);
        // Few rows need several panels to keep enough sums in flight. Many are better off with long runs of one.
        let at_once = if input.count <= TILE_ROWS / 2 { TASK_PANELS } else { 1 };
        for start in (0..input.width).step_by(BLOCK / at_once) {
            let depth = (BLOCK / at_once).min(input.width - start);
            let (part, mode) = (input.window(0..input.count, start..start + depth), mode.after(start));
            for first in (0..panels.len()).step_by(at_once) {
                let count = at_once.min(panels.len() - first);
                let widened = &mut block[..count * depth];
                for (weights, panel) in widened.chunks_exact_mut(depth).zip(panels.start + first..) {
                    self.widen(simd, panel, start, weights);
                }
                let sums = output.window(0..input.count, first * LANES..(first + count) * LANES);
                multiply(simd, part, Panels::new(widened.as_flattened(), depth), sums, mode);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use plimsoll_packed::{header, weight};

    use super::*;
    use crate::kernels::matmul::matmul;
    use crate::kernels::with_each_simd;
    use crate::pool::Pool;

    #[test]
    fn a_product_is_to_the_bit_that_of_the_weights_in_f32() {
        let (mut random, pool) = (fastrand::Rng::with_seed(1), &mut Pool::new(3).unwrap());
        for (rows, depth, panels, group) in [(1, 96, 9, 32), (3, 384, 7, 128), (4, 576, 2, 64), (70, 1152, 5, 128)] {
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
