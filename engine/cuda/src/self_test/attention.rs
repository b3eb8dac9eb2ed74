//! RoPE, the write to the KV cache, and attention. Slots that no sequence has filled hold NaN.

use std::ops::Range;

use fastrand::Rng;
use plimsoll_model::{Attend, Heads, Latent};
use plimsoll_plan::BufferKind::{self, Keys, Rotation, Values};
use plimsoll_plan::{BLOCK_TOKENS, Dtype, Limits};
use plimsoll_scheduler::{Chunk, Step};

use super::pointwise::SLACK;
use super::values::{Tolerance, decode, encode, from_fp8, random, random_rows, read, rounding};
use super::{SelfTest, reference};
use crate::error::Result;
use crate::step::batch::LaunchCounts;
use crate::tuning::rig::{Span, step_within};
use crate::tuning::variants::Variant;

impl SelfTest<'_> {
    /// What attention multiplies in, and so keeps its queries in.
    fn query_format(&self) -> Dtype {
        let cached = self.decoder.kernels.formats.cached;
        if cached == Dtype::Fp8 { Dtype::F16 } else { cached }
    }

    fn attend_of(&self, layer: usize) -> &Attend {
        self.decoder.program().attends().find(|it| it.layer == layer).expect("the cache has the layer")
    }

    /// The first layer of the cache that has each size of heads.
    pub(super) fn distinct_attends(&self) -> impl Iterator<Item = usize> {
        let program = self.decoder.program();
        program.cache.distinct_heads().filter_map(|heads| Some(program.attends().find(|it| it.heads == heads)?.layer))
    }

    pub(crate) fn check_rope(&self, spans: &[Span]) -> Result {
        let (step, last) = (step_within(&self.rig.limits, spans), self.decoder.program().cache.layers - 1);
        self.distinct_attends().chain([last]).try_for_each(|layer| {
            let (attend, turned) = (self.attend_of(layer), self.write_heads(&step, layer)?);
            self.send_with_idle_row(&step)?.rotate_and_cache(attend)?;
            let format = attend.latent.map_or(self.query_format(), |_| self.decoder.kernels.formats.activation);
            for (row, turned) in turned.iter().enumerate() {
                let got =
                    read(self.stream, self.decoder.arena.row(attend.qkv, 0, row), format, attend.heads.query_width())?;
                self.compare(
                    format_args!("the queries of row {row}"),
                    &got,
                    &turned[..got.len()],
                    Tolerance::of(format, SLACK),
                )?;
            }
            self.each_cached_head(&step, layer, &turned, |_, _, _| Ok(()))
        })
    }

    /// With `graph_rows`, it is run as a graph for so many rows would be, and a span of several rows is a draft.
    pub(crate) fn check_attention(
        &self,
        variant: Variant,
        layer: usize,
        spans: &[Span],
        graph_rows: Option<usize>,
    ) -> Result {
        let (decoder, Limits { max_step_tokens, .. }) = (self.decoder, self.rig.limits);
        let mut step = step_within(&self.rig.limits, spans);
        step.drafted = if graph_rows.is_some() { step.tokens.len() - step.chunks.len() } else { 0 };
        let Some(rows) = graph_rows else {
            return self.attend(variant, layer, &step, decoder.batcher.counts(&step, variant));
        };
        let counts = decoder.batcher.decoding(rows.min(max_step_tokens.0));
        self.attend(variant, layer, &step, counts)?;
        // With no spare slots nothing is split, as in a large batch, and a warp takes many turns.
        self.attend(variant, layer, &step, LaunchCounts { decodes: step.tokens.len(), ..counts })
    }

    fn attend(&self, variant: Variant, layer: usize, step: &Step, counts: LaunchCounts) -> Result {
        let (decoder, attend, turned) = (self.decoder, self.attend_of(layer), self.write_heads(step, layer)?);
        let (group, dim, format) = (attend.heads.group(), attend.heads.head_dim, self.query_format());
        let sinks = random(&mut Rng::with_seed(5), attend.sinks.map_or(0, |_| attend.heads.heads), 8.0);
        attend.sinks.map(|param| self.write_column(param, &sinks)).transpose()?;
        self.write_rows(attend.attended, 0, 0, &vec![Vec::new(); counts.rows])?;
        self.rig.send(step, counts)?;
        decoder.launcher(counts).attend(attend, variant == Variant::FusedRope)?;

        let attended =
            (0..counts.rows).map(|row| self.read_row(attend.attended, 0, row)).collect::<Result<Vec<_>>>()?;
        // The weights are rounded on their way into the tensor cores.
        let (activation, rounded) = (decoder.kernels.formats.activation, |format, values: &[f64]| {
            decode(format, &encode(format, values.iter().copied()))
        });
        let tolerance = Tolerance::of(
            activation,
            rounding(format) * if attend.normalizes_values || attend.latent.is_some() { 2.0 } else { 1.0 },
        );
        self.each_cached_head(step, layer, &turned, |chunk, kv_head, [keys, values]| {
            let (own, sinks) =
                (kv_head * group * dim..(kv_head + 1) * group * dim, sinks.get(kv_head * group..).unwrap_or_default());
            chunk.rows.clone().zip(chunk.position..).try_for_each(|(row, position)| {
                let queries =
                    rounded(format, &rounded(attend.latent.map_or(format, |_| activation), &turned[row][own.clone()]));
                let seen = (position + 1).saturating_sub(attend.window.0)..position + 1;
                let mut expected = reference::attend(&queries, &keys[seen.clone()], &values[seen], dim, sinks);
                expected.chunks_mut(dim).for_each(|head| head[attend.latent.map_or(dim, |it| it.rank)..].fill(0.0));
                let what = format_args!("the attention of KV head {kv_head} at position {position}");
                self.compare(what, &attended[row][own.clone()], &expected, tolerance)
            })
        })?;
        let is_untouched = attended[step.tokens.len()..].iter().flatten().all(|&value| value == 0.0);
        self.ensure(is_untouched, || "an idle row was written".into())
    }

    /// Fills the cache up to the rows of `step`, and gives those their heads. Returns what the heads must become.
    fn write_heads(&self, step: &Step, layer: usize) -> Result<Vec<Vec<f64>>> {
        let (rng, program, attend) = (&mut Rng::with_seed(4), self.decoder.program(), self.attend_of(layer));
        let (shape, dim) = (attend.heads, attend.heads.head_dim);
        for (kind, scale) in [(Keys(attend.group), 2.0), (Values(attend.group), 1.0)]
            .into_iter()
            .filter(|(kind, _)| self.rig.cache.has(*kind))
        {
            for chunk in &step.chunks {
                for (&block, first) in step.table(chunk, attend.group).iter().zip((0..).step_by(BLOCK_TOKENS)) {
                    let filled = chunk.position.saturating_sub(first).min(BLOCK_TOKENS);
                    let mut pages = random_rows(rng, shape.kv_heads, filled * dim, scale);
                    pages.iter_mut().for_each(|page| page.resize(BLOCK_TOKENS * dim, f64::NAN));
                    self.write_rows(kind, attend.copy, block as usize * shape.kv_heads, &pages)?;
                }
            }
        }

        // Queries so large that a few keys take most of the weight, and one that is missed shows.
        let parts = [(shape.query_width(), 4.0), (shape.kv_width(), 2.0), (shape.kv_width(), 1.0)];
        let rows: Vec<_> =
            step.tokens.iter().map(|_| parts.map(|(width, scale)| random(rng, width, scale)).concat()).collect();
        let biases = random_rows(rng, shape.qkv_width(), 1, if attend.bias.is_some() { 0.25 } else { 0.0 });
        let norms = [4.0 / f64::from(attend.query_scale.max(1.0)).log2().round().exp2(), 2.0]
            .map(|scale| random(rng, dim, scale));
        let positions = || (0..rows.len()).map(|row| step.locate(row).1);
        self.write_rows(attend.qkv, 0, 0, &rows)?;
        self.write_rows(Rotation, 0, 0, &positions().flat_map(|at| self.rotations(at, 1.0)).collect::<Vec<_>>())?;
        attend.bias.map(|param| self.write_column(param, &biases.concat())).transpose()?;
        attend.qk_norm.map(|param| self.write_column(param, &norms.concat())).transpose()?;
        if let Some(latent) = &attend.latent {
            return self.write_latent(attend, latent, rows.iter().cloned().zip(positions()));
        }

        let turn = |(row, position): (&Vec<f64>, usize)| {
            let mut row = reference::add(row, &biases.concat());
            for (index, head) in row.chunks_mut(dim).take(shape.heads + shape.kv_heads).enumerate() {
                if attend.qk_norm.is_some() {
                    let scales = &norms[usize::from(index >= shape.heads)];
                    head.copy_from_slice(&reference::rms_norm(head, scales, program.norm_epsilon));
                }
                head.copy_from_slice(&reference::rotate(head, position, &program.ropes[attend.rope].frequencies));
            }
            row[..shape.query_width()].iter_mut().for_each(|query| *query *= f64::from(attend.query_scale));
            for head in row.chunks_mut(dim).skip(shape.heads + shape.kv_heads).filter(|_| attend.normalizes_values) {
                head.copy_from_slice(&reference::rms_norm(head, &vec![1.0; dim], program.norm_epsilon));
            }
            row
        };
        Ok(rows.iter().zip(positions()).map(turn).collect())
    }

    /// Puts the keys and the ends of the queries of some rows, each at a position, where latent attention takes them from.
    fn write_latent(
        &self,
        attend: &Attend,
        latent: &Latent,
        rows: impl Iterator<Item = (Vec<f64>, usize)>,
    ) -> Result<Vec<Vec<f64>>> {
        let (Heads { heads, head_dim, .. }, frequencies) =
            (attend.heads, &self.decoder.program().ropes[attend.rope].frequencies);
        let turn = |(index, (mut row, position)): (usize, (Vec<f64>, usize))| {
            let ends = row
                .chunks(head_dim)
                .take(heads)
                .flat_map(|head| [&vec![0.0; latent.queries.first], &head[latent.rank..]].concat());
            self.write_rows(latent.queries.operand, 0, index, &[ends.collect()])?;
            self.write_rows(
                latent.key.operand,
                0,
                index,
                &[[&vec![0.0; latent.key.first], &row[heads * head_dim..]].concat()],
            )?;
            for head in row.chunks_mut(head_dim).take(heads + 1) {
                let turned = reference::rotate_neighbours(&head[latent.rank..], position, frequencies);
                head[latent.rank..].copy_from_slice(&turned);
            }
            Ok(row)
        };
        rows.enumerate().map(turn).collect()
    }

    /// Checks what the step has cached, and hands `visit` each chunk's keys and values for each KV head, by position.
    fn each_cached_head(
        &self,
        step: &Step,
        layer: usize,
        turned: &[Vec<f64>],
        mut visit: impl FnMut(&Chunk, usize, [Vec<Vec<f64>>; 2]) -> Result,
    ) -> Result {
        let (cached, &Attend { heads: Heads { heads, kv_heads, head_dim }, group, copy, latent, .. }) =
            (self.decoder.kernels.formats.cached, self.attend_of(layer));
        let tolerance = Tolerance::of(cached, if cached == Dtype::Fp8 { from_fp8(1) / 2.0 } else { SLACK });
        for (chunk, kv_head) in step.chunks.iter().flat_map(|chunk| (0..kv_heads).map(move |head| (chunk, head))) {
            let check = |kind: BufferKind, head: usize| -> Result<_> {
                let page = |&block: &u32| self.read_row(kind, copy, block as usize * kv_heads + kv_head);
                let pages = step.table(chunk, group).iter().map(page).collect::<Result<Vec<_>>>()?;
                let mut slots: Vec<Vec<f64>> =
                    pages.iter().flat_map(|it| it.chunks(head_dim)).map(<[_]>::to_vec).collect();
                let own: Range<usize> = head * head_dim..(head + 1) * head_dim;
                for (row, position) in chunk.rows.clone().zip(chunk.position..) {
                    let what = format_args!("the cached {kind:?} of KV head {kv_head} at position {position}");
                    self.compare(what, &slots[position], &turned[row][own.clone()], tolerance)?;
                }
                let is_untouched = slots.drain(chunk.position + chunk.rows.len()..).flatten().all(f64::is_nan);
                self.ensure(is_untouched, || format!("{kind:?} were cached past the end of a sequence"))?;
                Ok(slots)
            };
            let keys = check(Keys(group), heads + kv_head)?;
            let values =
                if latent.is_some() { keys.clone() } else { check(Values(group), heads + kv_heads + kv_head)? };
            visit(chunk, kv_head, [keys, values])?;
        }
        Ok(())
    }
}
