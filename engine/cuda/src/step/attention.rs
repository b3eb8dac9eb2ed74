//! Launches RoPE, the write to the KV cache, and attention, for heads of each size.

use plimsoll_model::{Attend, Heads, Latent, Program};
use plimsoll_plan::BufferKind::{Arrivals, Partials, Rotation};
use plimsoll_plan::{ComputeCapability, head_parts, is_wide};

use crate::compile::{Formats, Unit};
use crate::driver::{Address, Argument, Function, Module};
use crate::error::Result;
use crate::step::batch::{tile_heads, tile_queries};
use crate::step::launch::{Launcher, SMALL_BLOCK, VECTOR};
use crate::step::splits::slices;
use crate::tuning::variants::Variant;

/// The queries and the threads of a thread block of `wide_prefill`.
const WIDE_TILE: (usize, usize) = (32, 256);
const WGMMA_PREFILL_THREADS: usize = 384;

/// Those for heads of one size.
pub(crate) struct AttentionKernels {
    heads: Heads,
    /// `rotate_and_cache`, or `cache_latent`.
    cache: Function,
    prefill: Function,
    /// With twice the queries in a tile.
    pub large_prefill: Option<Function>,
    pub wgmma_prefill: Option<Function>,
    decode: Function,
    /// It does RoPE itself. Wide heads have none.
    pub fused_decode: Option<Function>,
}

impl AttentionKernels {
    pub(crate) fn load(
        program: &Program,
        heads: Heads,
        (formats, capability): (Formats, ComputeCapability),
        load: impl Fn(Unit) -> Result<Module>,
    ) -> Result<Self> {
        let modules =
            Unit::attention(program, heads, formats, capability).into_iter().map(load).collect::<Result<Vec<_>>>()?;
        let cache =
            modules[0].function(if program.cache.latent.is_some() { "cache_latent" } else { "rotate_and_cache" })?;
        let last = &modules[modules.len() - 1];
        if is_wide(&program.cache, heads) {
            let (prefill, decode) = (last.function("wide_prefill")?, last.function("wide_decode")?);
            return Ok(Self {
                heads,
                cache,
                prefill,
                large_prefill: None,
                wgmma_prefill: None,
                decode,
                fused_decode: None,
            });
        }
        let prefill =
            |name, is_large| modules[1].function(name)?.with_shared(prefill_shared_bytes(heads.head_dim, is_large));
        let has_large = capability >= ComputeCapability(80) && head_parts(heads.head_dim) == 1;
        let wgmma = wgmma_prefill_shared_bytes(heads.head_dim, capability)
            .map(|bytes| modules[2].function("attend_prefill_wgmma")?.with_shared(bytes));
        Ok(Self {
            heads,
            cache,
            prefill: prefill("attend_prefill", false)?,
            large_prefill: has_large.then(|| prefill("attend_prefill_large", true)).transpose()?,
            wgmma_prefill: wgmma.transpose()?,
            decode: last.function("attend_decode")?,
            fused_decode: Some(last.function("attend_decode_rope")?),
        })
    }

    pub(crate) fn of(all: &[Self], heads: Heads) -> &Self {
        all.iter().find(|it| it.heads == heads).expect("they were loaded for the program")
    }
}

/// The dynamic shared memory in which a prefill kernel keeps its tile of values, and the large one its queries too.
pub(crate) fn prefill_shared_bytes(head_dim: usize, is_large: bool) -> usize {
    const KEYS: usize = 64;
    let queries = if is_large { tile_queries(Variant::LargePrefill) * head_dim } else { 0 };
    (KEYS * (head_dim / head_parts(head_dim) + VECTOR) + queries) * size_of::<u16>()
}

/// The same for `attend_prefill_wgmma`, if it can serve: its queries, and five stages of keys or values.
pub(crate) fn wgmma_prefill_shared_bytes(head_dim: usize, capability: ComputeCapability) -> Option<usize> {
    let keys = 128 / head_parts(head_dim);
    (capability.has_wgmma() && [64, 128, 256].contains(&head_dim))
        .then_some((tile_queries(Variant::WgmmaPrefill) + 5 * keys) * head_dim * size_of::<u16>())
}

impl Launcher<'_> {
    pub(crate) fn rotate_and_cache(&self, attend @ &Attend { heads: shape, .. }: &Attend) -> Result {
        let (kernel, Heads { heads, kv_heads, head_dim }) =
            (&AttentionKernels::of(&self.kernels.attention, shape).cache, shape);
        let grid = |threads: usize| [self.counts.rows, threads.div_ceil(SMALL_BLOCK), 1];
        let Some(Latent { rank, key, queries, query_pitch }) = attend.latent else {
            let threads = (heads + 2 * kv_heads) * (head_dim / (2 * VECTOR)).next_power_of_two();
            return self.launch_on_heads(kernel, grid(threads), self.rows, attend, &[]);
        };
        let ([key, ends], rotation) =
            ([key, queries].map(|it| self.columns(it)), self.arena.row(Rotation, 0, attend.rope));
        let own: [&dyn Argument; _] = [
            &self.arena.address(attend.qkv),
            &rotation,
            &self.program.ropes.len(),
            &key.0,
            &key.1,
            &ends.0,
            &ends.1,
            &query_pitch,
        ];
        self.launch_on_cache(
            kernel,
            (grid((head_dim + heads * (head_dim - rank)) / VECTOR), SMALL_BLOCK),
            self.rows,
            attend,
            &own,
        )
    }

    /// Attention, for all the rows of the step. With `fuses_rope`, the step must have no prefill.
    pub(crate) fn attend(&self, attend @ &Attend { heads, .. }: &Attend, fuses_rope: bool) -> Result {
        let (Self { arena, counts, .. }, kernels) = (self, AttentionKernels::of(&self.kernels.attention, heads));
        let fused = kernels.fused_decode.as_ref().filter(|_| fuses_rope);
        if fused.is_none() {
            self.rotate_and_cache(attend)?;
        }
        let (window, qkv, attended) = (attend.window.0, arena.address(attend.qkv), arena.address(attend.attended));
        let (is_wide, parts, sinks) =
            (is_wide(&self.program.cache, heads), head_parts(heads.head_dim), arena.param(attend.sinks));
        let (tiles, decodes) = (self.rows + self.offsets.tiles, self.rows + self.offsets.decodes);
        let (partials, arrivals) = (arena.address(Partials), arena.address(Arrivals));

        if counts.tiles > 0 && is_wide {
            let group = tile_heads(&self.program.cache).group();
            let blocks = (tile_queries(counts.prefill) * heads.group()).div_ceil(group).div_ceil(WIDE_TILE.0);
            let grid = [counts.tiles * blocks, heads.kv_heads, 1];
            self.launch_on_cache(
                &kernels.prefill,
                (grid, WIDE_TILE.1),
                tiles,
                attend,
                &[&window, &qkv, &attended, &group, &blocks],
            )?;
        } else if counts.tiles > 0 {
            let usual = ([counts.tiles * parts, heads.kv_heads, 1], SMALL_BLOCK);
            let (kernel, geometry) = match (counts.prefill, &kernels.large_prefill, &kernels.wgmma_prefill) {
                (Variant::WgmmaPrefill, _, Some(it)) => {
                    (it, ([heads.kv_heads, counts.tiles, 1], WGMMA_PREFILL_THREADS))
                }
                (Variant::LargePrefill, Some(it), _) => (it, usual),
                _ => (&kernels.prefill, usual),
            };
            self.launch_on_cache(kernel, geometry, tiles, attend, &[&window, &qkv, &attended, &sinks])?;
        }
        if counts.decodes > 0 && is_wide {
            let (grid, own): (_, [&dyn Argument; _]) =
                ([counts.decodes, slices(heads), 1], [&window, &qkv, &attended, &partials, &arrivals]);
            self.launch_on_cache(&kernels.decode, (grid, SMALL_BLOCK), decodes, attend, &own)?;
        } else if counts.decodes > 0 {
            let (grid, own): (_, [&dyn Argument; _]) =
                ([counts.decodes * parts, slices(heads), 1], [&window, &partials, &arrivals, &attended, &sinks]);
            self.launch_on_heads(fused.unwrap_or(&kernels.decode), grid, decodes, attend, &own)?;
        }
        Ok(())
    }

    /// Launches a kernel on a layer of the cache, with its `own` arguments last.
    fn launch_on_cache(
        &self,
        kernel: &Function,
        (grid, threads): ([usize; 3], usize),
        records: Address,
        attend: &Attend,
        own: &[&dyn Argument],
    ) -> Result {
        let common: [&dyn Argument; _] =
            [&records, &self.blocks(), &self.cache(attend.layer), &(attend.group as usize)];
        kernel.launch(self.queue, grid, threads, &[&common, own].concat())
    }

    /// The same for one that can rotate and cache the heads of its `records`.
    fn launch_on_heads(
        &self,
        kernel: &Function,
        grid: [usize; 3],
        records: Address,
        attend: &Attend,
        own: &[&dyn Argument],
    ) -> Result {
        let Self { program, arena, .. } = self;
        let common: [&dyn Argument; _] = [
            &arena.address(attend.qkv),
            &arena.row(Rotation, 0, attend.rope),
            &arena.param(attend.bias),
            &arena.param(attend.qk_norm),
            &program.norm_epsilon,
            &attend.query_scale,
            &program.ropes.len(),
            &attend.heads.heads,
            &attend.heads.kv_heads,
            &usize::from(attend.normalizes_values),
            &usize::from(attend.caches),
        ];
        self.launch_on_cache(kernel, (grid, SMALL_BLOCK), records, attend, &[&common, own].concat())
    }
}
