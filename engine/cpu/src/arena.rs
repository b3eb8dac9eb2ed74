//! The back end's one allocation, handed out as the layout describes it.

use std::io;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};

use bytemuck::Pod;
use plimsoll_plan::{Buffer, BufferKind, Layout};

use crate::Loader;
use crate::kept::{Kept, arena_size};
use crate::matrix::Rows;
use crate::pages::Pages;
use crate::pool::Pool;
use crate::simd::Simd;

/// A row is too little work for a task of its own.
const ROWS_A_TASK: usize = 8;

/// What is done to a row of activations, given its index, just before it is used.
pub(crate) type Prepare<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// The memory, and the buffers that nobody has taken yet.
pub(crate) struct Arena {
    memory: Pages,
    untaken: Vec<Buffer>,
}

/// What an arena has in its weights' buffers.
pub(crate) enum Found<'a> {
    /// Those of the last worker.
    Weights,
    /// With the shared memory to seal once they are loaded, if there is any.
    Zeros(Option<Kept<'a>>),
}

impl Arena {
    pub(crate) fn new(layout: &Layout) -> io::Result<Self> {
        Ok(Self { memory: Pages::new(arena_size(layout))?, untaken: layout.buffers().to_vec() })
    }

    /// Touches every page. If the memory is not really there, that shows before the first request.
    pub(crate) fn touch<'a>(&mut self, simd: impl Simd, pool: &mut Pool, loader: &Loader<'a>) -> io::Result<Found<'a>> {
        assert_eq!(self.untaken.len(), loader.layout.buffers().len(), "no buffer has been taken");
        let memory = &self.memory;
        // SAFETY: nothing refers to the pages, and a keeper starts a worker only once the last has gone.
        let kept = loader.kept.map(|file| unsafe { Kept::map(file, memory, loader) }).transpose()?;
        let has_weights = kept.as_ref().map_or(Ok(false), |kept| kept.take_up(simd, pool))?;
        let (shared, end) = (kept.as_ref().map_or(0, |kept| kept.shared), memory.len());
        // SAFETY: they are zeros, and no buffer has been taken.
        let mut touch = |range, is_shared| unsafe { memory.touch(pool, range, is_shared) };
        if !has_weights {
            touch(0..shared, true);
            touch(shared..end, false);
            return Ok(Found::Zeros(kept));
        }
        tracing::info!("took up the weights of the last worker");
        // The last worker had this memory, and requests are waiting.
        if !memory.touch_later(shared..end) {
            touch(shared..end, false);
        }
        Ok(Found::Weights)
    }

    /// Each buffer can be taken once, so no two regions overlap.
    pub(crate) fn take<T: Pod>(&mut self, kind: impl Into<BufferKind>) -> Region<T> {
        let kind = kind.into();
        let index = self.untaken.iter().position(|buffer| buffer.kind == kind).expect("each buffer is taken once");
        let buffer = self.untaken.swap_remove(index);
        assert_eq!(buffer.value_size.as_usize(), size_of::<T>(), "{kind:?} was laid out for another type");
        assert!(buffer.offset.as_usize().is_multiple_of(align_of::<T>()));
        assert!((buffer.offset + buffer.stride() * buffer.copies).as_usize() <= self.memory.len());
        Region { memory: self.memory.clone(), buffer, values: PhantomData }
    }
}

/// One buffer of the arena. Indexing gives one of its matrices.
pub(crate) struct Region<T> {
    memory: Pages,
    buffer: Buffer,
    values: PhantomData<T>,
}

impl<T> Region<T> {
    pub(crate) fn copies(&self) -> usize {
        self.buffer.copies
    }

    pub(crate) fn rows(&self) -> usize {
        self.buffer.rows
    }

    pub(crate) fn width(&self) -> usize {
        self.buffer.width
    }

    /// Gives its pages back to the kernel. They read as zeros, and are taken again as they are written.
    pub(crate) fn discard(&mut self) {
        let Buffer { offset, .. } = self.buffer;
        // SAFETY: the range is this region's, and `self` is borrowed uniquely, so nothing refers to it.
        unsafe { self.memory.discard(offset.as_usize()..(offset + self.buffer.total()).as_usize()) };
    }

    fn matrix(&self, copy: usize) -> *mut [T] {
        assert!(copy < self.copies());
        let start = self.memory.at((self.buffer.offset + self.buffer.stride() * copy).as_usize());
        std::ptr::slice_from_raw_parts_mut(start.cast(), self.rows() * self.width())
    }
}

/// For activations, which are one matrix.
impl Region<f32> {
    /// The first `width` values of the first `rows` rows.
    pub(crate) fn input(&self, rows: usize, width: usize) -> Rows<'_> {
        Rows::new(&self[0][..rows * self.width()], width, self.width())
    }

    /// Calls `task` with each of the first `rows` rows, and its index.
    pub(crate) fn for_rows(&mut self, pool: &mut Pool, rows: usize, task: impl Fn(usize, &mut [f32]) + Sync) {
        let width = self.width();
        pool.for_chunks(&mut self[0][..rows * width], ROWS_A_TASK * width, |index, chunk| {
            chunk.chunks_exact_mut(width).zip(index * ROWS_A_TASK..).for_each(|(values, row)| task(row, values));
        });
    }

    /// Moves `rows`, which must rise, to the top.
    pub(crate) fn keep_rows(&mut self, rows: impl Iterator<Item = usize>) {
        let width = self.width();
        for (to, from) in rows.enumerate().filter(|(to, from)| to != from) {
            self[0].copy_within(from * width..(from + 1) * width, to * width);
        }
    }
}

impl<T: Pod> Index<usize> for Region<T> {
    type Output = [T];

    fn index(&self, copy: usize) -> &[T] {
        // SAFETY: `take` checked the bounds and the alignment, this region is their only owner, and any bits are a `T`.
        unsafe { &*self.matrix(copy) }
    }
}

impl<T: Pod> IndexMut<usize> for Region<T> {
    fn index_mut(&mut self, copy: usize) -> &mut [T] {
        // SAFETY: as in `index`, and `self` is borrowed uniquely.
        unsafe { &mut *self.matrix(copy) }
    }
}
