//! The back end's one allocation, handed out as the layout describes it.

use std::io;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};
use std::rc::Rc;

use bytemuck::Pod;
use memmap2::{MmapMut, MmapRaw};
use plimsoll_plan::{Buffer, BufferKind, Bytes, Layout};
use plimsoll_protocol::{Failure, Reason};

use crate::matrix::Rows;
use crate::pool::Pool;

const PAGE: usize = 4 << 10;
const HUGE_PAGE: usize = 2 << 20;
/// A row is too little work for a task of its own.
const ROWS_A_TASK: usize = 8;

/// What is done to a row of activations, given its index, just before it is used.
pub(crate) type Prepare<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// Zeros in huge pages, each of which is in memory.
pub(crate) fn touched_memory(size: Bytes, pool: &mut Pool) -> io::Result<MmapMut> {
    let mut memory = MmapMut::map_anon(size.as_usize())?;
    // Only advice: small pages work too, a little more slowly.
    #[cfg(target_os = "linux")]
    let _ = memory.advise(memmap2::Advice::HugePage);
    pool.for_chunks(&mut memory, HUGE_PAGE, |_, chunk| {
        // SAFETY: the pointer comes from a reference. The write is volatile because it changes no value.
        chunk.iter_mut().step_by(PAGE).for_each(|byte| unsafe { std::ptr::write_volatile(byte, 0) });
    });
    Ok(memory)
}

/// The memory, and the buffers that nobody has taken yet.
pub(crate) struct Arena {
    memory: Rc<MmapRaw>,
    untaken: Vec<Buffer>,
}

impl Arena {
    /// Every page is touched now. If the memory is not really there, that shows before the first request.
    pub(crate) fn new(layout: &Layout, pool: &mut Pool) -> Result<Self, Failure> {
        let memory = touched_memory(layout.total(), pool).map_err(|error| {
            Failure::new(Reason::HostMemoryTooSmall, format!("cannot allocate the planned {}: {error}", layout.total()))
        })?;
        Ok(Self { memory: Rc::new(memory.into()), untaken: layout.buffers().to_vec() })
    }

    /// Each buffer can be taken once, so no two regions overlap.
    pub(crate) fn take<T: Pod>(&mut self, kind: impl Into<BufferKind>) -> Region<T> {
        let kind = kind.into();
        let index = self.untaken.iter().position(|buffer| buffer.kind == kind).expect("each buffer is taken once");
        let buffer = self.untaken.swap_remove(index);
        assert_eq!(buffer.value_size.as_usize(), size_of::<T>(), "{kind:?} was laid out for another type");
        assert!(buffer.offset.as_usize().is_multiple_of(align_of::<T>()));
        assert!((buffer.offset + buffer.stride() * buffer.copies).as_usize() <= self.memory.len());
        Region { memory: Rc::clone(&self.memory), buffer, values: PhantomData }
    }
}

/// One buffer of the arena. Indexing gives one of its matrices.
pub(crate) struct Region<T> {
    memory: Rc<MmapRaw>,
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
        // Whole huge pages are whole pages on any processor, and hold nothing of the regions beside it.
        let start = self.buffer.offset.as_usize().next_multiple_of(HUGE_PAGE);
        let end = (self.buffer.offset + self.buffer.total()).as_usize() / HUGE_PAGE * HUGE_PAGE;
        if start < end {
            // SAFETY: the range is within this region, and `self` is borrowed uniquely, so nothing refers to it.
            _ = unsafe { self.memory.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, start, end - start) };
        }
    }

    fn matrix(&self, copy: usize) -> *mut [T] {
        assert!(copy < self.copies());
        let start =
            self.memory.as_mut_ptr().wrapping_add((self.buffer.offset + self.buffer.stride() * copy).as_usize());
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
