//! How each scheme stores a matrix as three tensors, and how a tile of them is packed.

use std::array::from_fn;
use std::ops::Range;

use crate::{NIBBLE, PANEL, QUANTS, Vector, header, vectors};

/// A way to store a matrix of N outputs, K inputs and G groups.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scheme {
    /// Quants `[K, N/8]`, scales `[G, N]` and zeros `[G, N/8]`. A word's 8 outputs are in the order of [`NIBBLE`].
    Awq,
    /// Quants `[K/8, N]`, scales `[G, N]` and zeros `[G, N/8]`.
    Gptq {
        /// The first version of the format stores each zero point less 1. That is taken from the whole word, so a
        /// zero point of 0 borrows from the next.
        zeros_less_one: bool,
    },
    /// Quants `[N, K/8]`, scales `[N, G]` and zeros `[N/8, G]`.
    CompressedTensors {
        /// Then there are no zeros: each is 8.
        symmetric: bool,
    },
}

/// Part of a matrix: whole panels of outputs, and whole groups of inputs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Tile {
    pub outputs: Range<usize>,
    pub inputs: Range<usize>,
}

/// Some rows of a stored tensor, and some of their columns.
pub type Window = [Range<usize>; 2];

impl Scheme {
    /// How the names of the quants, the scales and the zeros end.
    pub fn suffixes(self) -> (&'static str, &'static str, Option<&'static str>) {
        match self {
            Self::Awq | Self::Gptq { .. } => ("qweight", "scales", Some("qzeros")),
            Self::CompressedTensors { symmetric } => {
                ("weight_packed", "weight_scale", (!symmetric).then_some("weight_zero_point"))
            }
        }
    }

    /// Where the quants, the scales and the zeros have `tile`, if `group` inputs share a scale.
    pub fn windows(self, tile: &Tile, group: usize) -> [Window; 3] {
        let per = |range: &Range<usize>, size: usize| range.start / size..range.end.div_ceil(size);
        let (outputs, inputs) = (|size| per(&tile.outputs, size), |size| per(&tile.inputs, size));
        let by_group = |quants| [quants, [inputs(group), outputs(1)], [inputs(group), outputs(QUANTS)]];
        match self {
            Self::Awq => by_group([inputs(1), outputs(QUANTS)]),
            Self::Gptq { .. } => by_group([inputs(QUANTS), outputs(1)]),
            Self::CompressedTensors { .. } => {
                [[outputs(1), inputs(QUANTS)], [outputs(1), inputs(group)], [outputs(QUANTS), inputs(group)]]
            }
        }
    }
}

/// The [`Scheme::windows`] of a tile, each a row after a row.
#[allow(missing_docs)]
pub struct Stored<'a> {
    pub scheme: Scheme,
    pub tile: &'a Tile,
    /// The inputs that share a scale on disk.
    pub group: usize,
    pub quants: &'a [u32],
    pub scales: &'a [f32],
    pub zeros: &'a [u32],
}

impl Stored<'_> {
    /// Writes the tile's panels, `stride` vectors apart. `group` must divide the stored one, whose header is repeated.
    pub fn pack(&self, group: usize, panels: &mut [Vector], stride: usize) {
        let Tile { outputs, inputs } = self.tile;
        let groups = inputs.end.div_ceil(self.group) - inputs.start / self.group;
        for first in (0..inputs.len()).step_by(group) {
            let stored_group = (inputs.start + first) / self.group - inputs.start / self.group;
            for panel in 0..outputs.len() / PANEL {
                let own = &mut panels[panel * stride + vectors(first, group)..][..vectors(group, group)];
                own[0] = from_fn(|lane| self.header(panel * PANEL + lane, stored_group, groups));
                for (vector, word) in own[1..].iter_mut().zip(first / QUANTS..) {
                    *vector = self.quants(panel * PANEL, word);
                }
            }
        }
    }

    fn header(&self, output: usize, group: usize, groups: usize) -> u32 {
        let (by_group, place) = (group * self.tile.outputs.len() + output, output % QUANTS);
        let (scale, zero) = match self.scheme {
            Scheme::Awq => (by_group, self.zeros[by_group / QUANTS] >> (4 * NIBBLE[place])),
            Scheme::Gptq { zeros_less_one } => {
                let ones = if zeros_less_one { 0x1111_1111 } else { 0 };
                (by_group, self.zeros[by_group / QUANTS].wrapping_add(ones) >> (4 * place))
            }
            Scheme::CompressedTensors { symmetric: true } => (output * groups + group, 8),
            Scheme::CompressedTensors { symmetric: false } => {
                (output * groups + group, self.zeros[output / QUANTS * groups + group] >> (4 * place))
            }
        };
        header(self.scales[scale], zero & 15)
    }

    /// For the panel that starts at `output`, the eight inputs that start at `8 * word`.
    fn quants(&self, output: usize, word: usize) -> Vector {
        let (outputs, inputs) = (self.tile.outputs.len(), self.tile.inputs.len());
        match self.scheme {
            Scheme::Awq => {
                let mut halves = [[0; QUANTS]; PANEL / QUANTS];
                for (input, nibble) in NIBBLE.into_iter().enumerate() {
                    let row = &self.quants[((QUANTS * word + input) * outputs + output) / QUANTS..];
                    (halves[0][nibble as usize], halves[1][nibble as usize]) = (row[0], row[1]);
                }
                let halves = halves.map(transpose);
                from_fn(|lane| halves[lane / QUANTS][NIBBLE[lane % QUANTS] as usize])
            }
            Scheme::Gptq { .. } => {
                let words = &self.quants[word * outputs + output..][..PANEL];
                from_fn(|lane| reorder(words[lane]))
            }
            Scheme::CompressedTensors { .. } => {
                from_fn(|lane| reorder(self.quants[(output + lane) * inputs / QUANTS + word]))
            }
        }
    }
}

/// Moves nibbles that are in order to their places in [`NIBBLE`].
pub(crate) fn reorder(word: u32) -> u32 {
    let swap = |word: u32, mask: u32, distance: u32| {
        let differing = (word >> distance ^ word) & mask;
        word ^ differing ^ differing << distance
    };
    swap(swap(word, 0x00f0_00f0, 4), 0x0000_ff00, 8)
}

/// Of a square of nibbles: its quarters change places, then their quarters, and then theirs.
fn transpose(mut words: [u32; QUANTS]) -> [u32; QUANTS] {
    for (distance, mask) in [(4, 0x0000_ffff), (2, 0x00ff_00ff), (1, 0x0f0f_0f0f)] {
        for pair in 0..QUANTS / 2 {
            let upper = pair / distance * 2 * distance + pair % distance;
            let differing = (words[upper] >> (4 * distance) ^ words[upper + distance]) & mask;
            words[upper] ^= differing << (4 * distance);
            words[upper + distance] ^= differing;
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::weight;

    #[test]
    fn awq_columns_that_hold_0_to_7_are_the_word_0x75316420() {
        let (tile, mut panel) = (&Tile { outputs: 0..16, inputs: 0..32 }, [[0; PANEL]; 5]);
        let (quants, zeros) = (&[0x7531_6420, 0].repeat(32), &[0, 0x7531_6420]);
        Stored { scheme: Scheme::Awq, tile, group: 32, quants, scales: &[0.5; 16], zeros }.pack(32, &mut panel, 5);
        for input in 0..32 {
            let weights: [f32; PANEL] = from_fn(|output| 2.0 * weight(&panel, 32, output, input));
            assert_eq!(weights, [0, 1, 2, 3, 4, 5, 6, 7, 0, -1, -2, -3, -4, -5, -6, -7].map(|quant| quant as f32));
        }
        assert_eq!(reorder(0x7654_3210), 0x7531_6420);
    }

    #[test]
    fn a_tile_of_any_scheme_that_starts_within_a_stored_group_keeps_every_weight() {
        let word = |row: usize, column: usize| fastrand::Rng::with_seed((row << 16 | column) as u64).u32(..);
        let nibble = |row, column, place: usize| (word(row, column) >> (4 * place) & 15) as f32;
        let scale = |row, column| (word(column + 999, row) % 2047) as f32 / 1024.0 - 1.0;
        let tile = &Tile { outputs: 32..80, inputs: 96..352 };
        for scheme in [false, true].into_iter().flat_map(|flag| {
            [Scheme::Awq, Scheme::Gptq { zeros_less_one: flag }, Scheme::CompressedTensors { symmetric: flag }]
        }) {
            let cells = |[rows, columns]: Window| rows.flat_map(move |row| columns.clone().map(move |at| (row, at)));
            let [quants, scales, zeros] = scheme.windows(tile, 128).map(cells);
            let quants = &quants.map(|(row, column)| word(row, column)).collect::<Vec<_>>();
            let scales = &scales.map(|(row, column)| scale(row, column)).collect::<Vec<_>>();
            let ones = if scheme == (Scheme::Gptq { zeros_less_one: true }) { 0x1111_1111 } else { 0 };
            let zeros = &zeros.map(|(row, column)| word(row + 500, column).wrapping_sub(ones)).collect::<Vec<_>>();
            let mut panels = [[0; PANEL]; 3 * 50];
            Stored { scheme, tile, group: 128, quants, scales, zeros }.pack(32, &mut panels, 50);

            for (n, k) in cells([tile.outputs.clone(), tile.inputs.clone()]) {
                let (g, awq) = (k / 128, [0, 4, 1, 5, 2, 6, 3, 7][n % 8]);
                let expected = match scheme {
                    Scheme::Awq => (nibble(k, n / 8, awq) - nibble(g + 500, n / 8, awq)) * scale(g, n),
                    Scheme::Gptq { .. } => (nibble(k / 8, n, k % 8) - nibble(g + 500, n / 8, n % 8)) * scale(g, n),
                    Scheme::CompressedTensors { symmetric } => {
                        let zero = if symmetric { 8.0 } else { nibble(n / 8 + 500, g, n % 8) };
                        (nibble(n, k / 8, k % 8) - zero) * scale(n, g)
                    }
                };
                assert_eq!(weight(&panels[(n - 32) / 16 * 50..], 32, n % 16, k - 96), expected, "{scheme:?} {n} {k}");
            }
        }
    }
}
