//! RoPE, the write to the KV cache, and attention. Slots that no sequence has filled hold NaN.

use std::ops::Range;

use fastrand::Rng;
use plimsoll_model::Value::{Attended, Qkv};
use plimsoll_model::{Attend, Heads};
use plimsoll_plan::BufferKind::{self, Keys, Rotation, Values};
use plimsoll_plan::{BLOCK_TOKENS, Dtype, Limits, Tokens};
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
        self.decoder.program().attends().nth(layer).expect("the cache has the layer")
    }

    pub(crate) fn check_rope(&self, spans: &[Span]) -> Result {
        let (step, layer) = (step_within(&self.rig.limits, spans), self.decoder.program().cache.layers - 1);
        let turned = self.write_heads(&step, layer)?;
        self.send_with_idle_row(&step)?.rotate_and_cache(self.attend_of(layer))?;
        let (width, format) = (self.decoder.heads().query_width(), self.query_format());
        for (row, turned) in turned.iter().enumerate() {
            let got = read(self.stream, self.decoder.arena.row(Qkv, 0, row), format, width)?;
            self.compare(
                format_args!("the queries of row {row}"),
                &got,
                &turned[..width],
                Tolerance::of(format, SLACK),
            )?;
        }
        self.each_cached_head(&step, layer, &turned, |_, _, _| Ok(()))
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
            return self.attend(variant, layer, &step, decoder.batcher.counts(&step, variant == Variant::WidePrefill));
        };
        let counts = decoder.batcher.decoding(rows.min(max_step_tokens.0));
        self.attend(variant, layer, &step, counts)?;
        // With no spare slots nothing is split, as in a large batch, and a warp takes many turns.
        self.attend(variant, layer, &step, LaunchCounts { decodes: step.tokens.len(), ..counts })
    }

    fn attend(&self, variant: Variant, layer: usize, step: &Step, counts: LaunchCounts) -> Result {
        let (decoder, turned) = (self.decoder, self.write_heads(step, layer)?);
        self.write_rows(Attended, 0, 0, &vec![Vec::new(); counts.rows])?;
        self.rig.send(step, counts)?;
        decoder.launcher(counts).attend(self.attend_of(layer), variant == Variant::FusedRope)?;

        let attended = (0..counts.rows).map(|row| self.read_row(Attended, 0, row)).collect::<Result<Vec<_>>>()?;
        let (dim, Tokens(window), format) =
            (decoder.heads().head_dim, self.attend_of(layer).window, self.query_format());
        // The weights are rounded on their way into the tensor cores.
        let tolerance = Tolerance::of(decoder.kernels.formats.activation, rounding(format));
        self.each_cached_head(step, layer, &turned, |chunk, kv_head, [keys, values]| {
            let own = kv_head * decoder.batcher.group * dim..(kv_head + 1) * decoder.batcher.group * dim;
            chunk.rows.clone().zip(chunk.position..).try_for_each(|(row, position)| {
                let queries = decode(format, &encode(format, turned[row][own.clone()].iter().copied()));
                let seen = (position + 1).saturating_sub(window)..position + 1;
                let expected = reference::attend(&queries, &keys[seen.clone()], &values[seen], dim);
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
        let (shape, dim) = (program.cache.heads, program.cache.heads.head_dim);
        for (kind, scale) in [(Keys(attend.group), 2.0), (Values(attend.group), 1.0)] {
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
        let norms = [4.0, 2.0].map(|scale| random(rng, dim, scale));
        let positions = || (0..rows.len()).map(|row| step.locate(row).1);
        self.write_rows(Qkv, 0, 0, &rows)?;
        self.write_rows(Rotation, 0, 0, &positions().flat_map(|at| self.rotations(at, 1.0)).collect::<Vec<_>>())?;
        attend.bias.map(|it| self.write_rows(it.role, it.copy, 0, &biases)).transpose()?;
        let column: Vec<_> = norms.iter().flatten().map(|&scale| vec![scale]).collect();
        attend.qk_norm.map(|it| self.write_rows(it.role, it.copy, 0, &column)).transpose()?;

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
            row
        };
        Ok(rows.iter().zip(positions()).map(turn).collect())
    }

    /// Checks what the step has cached, and hands `visit` each chunk's keys and values for each KV head, by position.
    fn each_cached_head(
        &self,
        step: &Step,
        layer: usize,
        turned: &[Vec<f64>],
        mut visit: impl FnMut(&Chunk, usize, [Vec<Vec<f64>>; 2]) -> Result,
    ) -> Result {
        let Heads { heads, kv_heads, head_dim } = self.decoder.heads();
        let (cached, &Attend { group, copy, .. }) = (self.decoder.kernels.formats.cached, self.attend_of(layer));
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
            visit(
                chunk,
                kv_head,
                [check(Keys(group), heads + kv_head)?, check(Values(group), heads + kv_heads + kv_head)?],
            )?;
        }
        Ok(())
    }
}
