//! Finds and reads a matrix in floats of 8 bits or 4, under the names that each tool gives its tensors.

use std::ops::Range;

use plimsoll_packed::float::{BLOCK, Float, StoredRow, e8m0};
use plimsoll_protocol::Failure;
use safetensors::Dtype::{self, BF16, F8_E4M3, F8_E8M0, F16, F32, U8};

use crate::files::invalid;
use crate::shards::{Extent, Shards};
use crate::weights::widen;

/// What follows the name of the matrix's own tensor.
const QUANTS: [&str; 3] = ["", "_packed", "_blocks"];
const SCALES: [&str; 3] = ["_scale_inv", "_scale", "_scales"];
/// modelopt's multiplies, and that of compressed-tensors divides.
const TENSOR_SCALES: [&str; 2] = ["_scale_2", "_global_scale"];
const WIDE: &[Dtype] = &[F32, BF16, F16, F8_E8M0];

#[derive(Clone, Copy, Debug)]
pub(crate) struct Floats {
    float: Float,
    pub quants: Extent,
    scales: Option<Extent>,
    /// With the rows that share one, and whether it divides.
    channel: Option<(Extent, usize, bool)>,
}

impl Floats {
    /// Whether the files have the matrix `name` in any such format.
    pub(crate) fn are_in(shards: &Shards, name: &str) -> bool {
        SCALES.iter().any(|suffix| shards.has(&format!("{name}{suffix}")))
    }

    /// The matrix `name`, which has so many `rows` and `inputs`.
    pub(crate) fn find(shards: &Shards, name: &str, float: Float, [rows, inputs]: [usize; 2]) -> Result<Self, Failure> {
        let find = |suffixes: &[&str], dtypes: &[Dtype], fits: &dyn Fn(&[usize]) -> bool, width| {
            let names = suffixes.iter().map(|suffix| format!("{name}{suffix}"));
            let own = names.clone().find(|name| shards.has(name)).or(names.clone().next()).unwrap_or_default();
            let shape = shards.shape(&own).unwrap_or_default();
            let extent = shards.require(&own, shape, dtypes)?;
            let problem = format!("{own} has the shape {shape:?}, which is not that of {rows} x {inputs} in {float:?}");
            if fits(shape) { Ok(extent.with_width(width)) } else { Err(invalid(shards.folder(), problem)) }
        };
        let count = |shape: &[usize]| shape.iter().product::<usize>();
        let (bytes, groups) = (inputs * float.bits() / 8, float.group().map_or(1, |group| inputs.div_ceil(group)));
        let quants =
            find(&QUANTS, &[if float.bits() == 8 { F8_E4M3 } else { U8 }], &|it| count(it) == rows * bytes, bytes)?;
        let (dtypes, scale_rows) = match float {
            Float::Fp8 | Float::Fp8Block => (WIDE, rows.div_ceil(BLOCK)),
            Float::Mxfp4 => (&[U8, F8_E8M0][..], rows),
            Float::Nvfp4 => (&[F8_E4M3][..], rows),
        };
        let fits = |shape: &[usize]| shape.last() == Some(&groups) && count(shape) == scale_rows * groups;
        let scales = float.group().map(|_| find(&SCALES, dtypes, &fits, groups)).transpose()?;

        let suffixes = if float == Float::Fp8 { &SCALES[..] } else { &TENSOR_SCALES };
        let channel =
            float.has_channel().then(|| find(suffixes, WIDE, &|it| rows.is_multiple_of(count(it)), 1)).transpose()?;
        let divides = float == Float::Nvfp4 && !shards.has(&format!("{name}{}", TENSOR_SCALES[0]));
        Ok(Self { float, quants, scales, channel: channel.map(|extent| (extent, rows / extent.values, divides)) })
    }

    /// Gives `visit` some `columns`, which start a group, of every `step`th of `rows`.
    pub(crate) fn read(
        &self,
        shards: &Shards,
        (rows, step): (Range<usize>, usize),
        columns: &Range<usize>,
        mut visit: impl FnMut(StoredRow),
    ) -> Result<(), Failure> {
        let (float, per) =
            (self.float, |range: &Range<usize>, size: usize| range.start / size..range.end.div_ceil(size));
        let quants = shards.read_all(&self.quants, &[rows.clone(), per(columns, 8 / float.bits())])?;
        let sharing = if float == Float::Fp8Block { BLOCK } else { 1 };
        let scales = match self.scales.zip(float.group()) {
            Some((extent, group)) => {
                let bytes = shards.read_all(&extent, &[per(&rows, sharing), per(columns, group)])?;
                if sharing == 1 {
                    bytes
                } else {
                    wide(&extent, &bytes).into_iter().flat_map(f32::to_le_bytes).collect()
                }
            }
            None => Vec::new(),
        };
        let channels = self.channel.map(|(extent, sharing, _)| {
            shards.read_all(&extent, &[per(&rows, sharing), 0..1]).map(|it| wide(&extent, &it))
        });
        let (channels, (_, of_one, divides)) = (channels.transpose()?, self.channel.unwrap_or((self.quants, 1, false)));
        let (of_quants, of_scales) = (quants.len() / rows.len(), scales.len() / per(&rows, sharing).len());
        for row in rows.clone().step_by(step) {
            let channel = channels.as_ref().map_or(1.0, |all| all[row / of_one - rows.start / of_one]);
            visit(StoredRow {
                float,
                quants: &quants[(row - rows.start) * of_quants..][..of_quants],
                scales: &scales[(row / sharing - rows.start / sharing) * of_scales..][..of_scales],
                channel: if divides { channel.recip() } else { channel },
            });
        }
        Ok(())
    }

    /// The weights of whole rows.
    pub(crate) fn decode(
        &self,
        shards: &Shards,
        rows: Range<usize>,
        columns: &Range<usize>,
    ) -> Result<Vec<f32>, Failure> {
        let (mut weights, all) = (Vec::new(), 0..self.quants.width * 8 / self.float.bits());
        self.read(shards, (rows, 1), &all, |row| {
            weights.extend(row.weights().skip(columns.start).take(columns.len()))
        })?;
        Ok(weights)
    }
}

fn wide(extent: &Extent, bytes: &[u8]) -> Vec<f32> {
    match extent.dtype {
        F8_E8M0 => bytes.iter().map(|&byte| e8m0(byte.into())).collect(),
        _ => widen(extent.float(), bytes),
    }
}
