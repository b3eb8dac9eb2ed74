//! The forms that both back ends keep quantised weights in: integers of 4 bits and of [8](int8), and small
//! [floats](float). This crate is arithmetic: it does no I/O.
//!
//! A 4-bit weight is `(quant - zero) * scale`. A matrix is cut into *panels* of 16 outputs. A panel is a run of *vectors*
//! of 16 words, a word for each output:
//!
//! ```text
//! panel  = group, group, ...
//! group  = header, quants, quants, ...    as many vectors of quants as the group has eights of inputs
//! header = the scale as an f32, with the zero point in its low 4 bits
//! quants = 8 inputs; from the lowest nibble up, 0 2 4 6 1 3 5 7
//! ```
//!
//! So a kernel reads one stream from end to end. The order of the nibbles lets one mask take two neighbouring inputs
//! as the halves of a word, which is how tensor cores want them. Memory that is all zeros holds weights of zero.

pub mod float;
mod format;
pub mod int8;
mod scheme;

pub use format::WeightFormat;
pub use scheme::{Scheme, Stored, Tile, Window};

/// The outputs of a panel.
pub const PANEL: usize = 16;
/// The quants in a word.
pub const QUANTS: usize = 8;
/// The nibble that holds each input of a word.
pub const NIBBLE: [u32; QUANTS] = [0, 4, 1, 5, 2, 6, 3, 7];

/// A word for each output of a panel.
pub type Vector = [u32; PANEL];

/// The vectors that `inputs` take in a panel, when they are whole groups.
#[inline]
pub const fn vectors(inputs: usize, group: usize) -> usize {
    inputs / QUANTS + inputs / group
}

/// The largest magnitude among `values`, or NaN if one of them is.
#[inline(always)]
pub fn largest_magnitude(values: &[f32]) -> f32 {
    // Magnitudes sort as their bits do, with NaN last.
    f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
}

/// The integer nearest to `value`, which must be within its range. Unlike `round`, this vectorises on any processor.
#[inline(always)]
pub fn nearest_quant(value: f32) -> i16 {
    // Adding this leaves no bits for a fraction, so it rounds, and the low bits hold the quant.
    const ROUND: f32 = 12_582_912.0;
    (value + ROUND).to_bits() as i16
}

/// An output's word in a header. No bit of an `f16` or `bf16` scale is lost.
#[inline]
pub fn header(scale: f32, zero: u32) -> u32 {
    scale.to_bits() & !15 | zero
}

/// The scale in a header's word.
#[inline]
pub fn scale(header: u32) -> f32 {
    f32::from_bits(header & !15)
}

/// One weight of a panel, the slow way.
pub fn weight(panel: &[Vector], group: usize, output: usize, input: usize) -> f32 {
    let own = &panel[vectors(input / group * group, group)..];
    let quant = own[1 + input % group / QUANTS][output] >> (4 * NIBBLE[input % QUANTS]) & 15;
    (quant as f32 - (own[0][output] & 15) as f32) * scale(own[0][output])
}
