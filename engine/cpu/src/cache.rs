//! The KV cache of one group, in whichever format it is kept.

use half::{bf16, f16};
use plimsoll_model::{Attend, CacheGroup, Heads};
use plimsoll_plan::{BufferKind, Dtype};
use plimsoll_scheduler::Step;

use crate::arena::{Arena, Prepare, Region};
use crate::fp8::Fp8;
use crate::kernels::attention::Attention;
use crate::kernels::paged::{Format, Pages, PagesMut, holds_in_integers};
use crate::matrix::Shared;
use crate::pool::Pool;
use crate::simd::Simd;

pub(crate) trait Cache {
    /// Prepares each of the step's rows of `qkv`, and stores its keys and values.
    fn write(&mut self, pool: &mut Pool, attend: &Attend, step: &Step, qkv: &mut Region<f32>, prepare: Prepare);
    fn attend(&self, pool: &mut Pool, copy: usize, attention: &Attention, output: &mut [f32]);
    /// Gives its pages back to the kernel.
    fn discard(&mut self);
}

/// Takes the cache's buffers from `arena`.
pub(crate) fn take<S: Simd>(
    simd: S,
    arena: &mut Arena,
    shape: Heads,
    group: CacheGroup,
    format: Dtype,
) -> Box<dyn Cache> {
    match format {
        // As for weights: the same bytes, and about the same precision.
        Dtype::F16 if S::PREFERS_INTEGERS && holds_in_integers(shape.head_dim) => {
            Stored::<_, i16>::take(simd, arena, shape, group)
        }
        Dtype::F16 => Stored::<_, f16>::take(simd, arena, shape, group),
        Dtype::Bf16 => Stored::<_, bf16>::take(simd, arena, shape, group),
        Dtype::F32 => Stored::<_, f32>::take(simd, arena, shape, group),
        Dtype::Fp8 => Stored::<_, Fp8>::take(simd, arena, shape, group),
    }
}

struct Stored<S, E> {
    simd: S,
    shape: Heads,
    keys: Region<E>,
    values: Region<E>,
}

impl<S: Simd, E: Format> Stored<S, E> {
    fn take(simd: S, arena: &mut Arena, shape: Heads, group: CacheGroup) -> Box<dyn Cache> {
        Box::new(Self {
            simd,
            shape,
            keys: arena.take(BufferKind::Keys(group)),
            values: arena.take(BufferKind::Values(group)),
        })
    }
}

impl<S: Simd, E: Format> Cache for Stored<S, E> {
    fn write(&mut self, pool: &mut Pool, attend: &Attend, step: &Step, qkv: &mut Region<f32>, prepare: Prepare) {
        let (keys, values) = (Shared::new(&mut self.keys[attend.copy]), Shared::new(&mut self.values[attend.copy]));
        let (simd, pages) = (self.simd, PagesMut { shape: self.shape, keys, values });
        qkv.for_rows(pool, step.tokens.len(), |row, qkv| {
            prepare(row, qkv);
            let (chunk, position) = step.locate(row);
            if attend.caches {
                // SAFETY: a block that is being filled belongs to one sequence, so no two rows of a step share a slot.
                unsafe { pages.write(simd, step.slot(chunk, attend.group, position), qkv) };
            }
        });
    }

    fn attend(&self, pool: &mut Pool, copy: usize, attention: &Attention, output: &mut [f32]) {
        let pages = Pages { shape: self.shape, keys: &self.keys[copy], values: &self.values[copy] };
        attention.attend(self.simd, pool, pages, output);
    }

    fn discard(&mut self) {
        self.keys.discard();
        self.values.discard();
    }
}
