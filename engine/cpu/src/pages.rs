//! Maps memory in huge pages, and makes sure that it is there.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

use crate::pool::Pool;

const PAGE: usize = 4 << 10;
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// What Linux can be told of some pages. None changes what they hold.
#[derive(Clone, Copy)]
#[repr(i32)]
enum Advice {
    HugePage = 14,
    /// Since 5.14.
    PopulateWrite = 23,
    /// Since 6.1. It gives shared memory huge pages, which by default nothing else does.
    Collapse = 25,
}

/// Zeros, from the start of a huge page. They take memory only once they are touched.
#[derive(Clone)]
pub(crate) struct Pages {
    mapping: Arc<MmapRaw>,
    skipped: usize,
    length: usize,
}

impl Pages {
    pub(crate) fn new(length: usize) -> io::Result<Self> {
        let mapping = MmapRaw::from(MmapMut::map_anon(length + 2 * HUGE_PAGE)?);
        let pages = Self { skipped: mapping.as_ptr().align_offset(HUGE_PAGE), mapping: mapping.into(), length };
        pages.advise(Advice::HugePage, 0..length);
        Ok(pages)
    }

    pub(crate) fn len(&self) -> usize {
        self.length
    }

    pub(crate) fn at(&self, offset: usize) -> *mut u8 {
        assert!(offset <= self.length);
        self.mapping.as_mut_ptr().wrapping_add(self.skipped + offset)
    }

    /// Returns whether the kernel took it. Small pages work too, a little more slowly.
    fn advise(&self, advice: Advice, range: Range<usize>) -> bool {
        // SAFETY: the range is within the mapping, and keeps its contents.
        cfg!(target_os = "linux")
            && unsafe { libc::madvise(self.at(range.start).cast(), range.len(), advice as i32) } == 0
    }

    /// Puts the start of `file` in place of the first `length` bytes.
    ///
    /// # Safety
    /// Nothing may refer to them, and no other process may use the file while this lives.
    pub(crate) unsafe fn share(&self, file: &File, length: usize) -> io::Result<()> {
        assert!(length <= self.length);
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: it replaces only pages of this mapping, which goes as a whole.
        match unsafe { libc::mmap(self.at(0).cast(), length, access, flags, file.as_raw_fd(), 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    /// Brings each page of `range` into memory, where `is_shared` says if [`Self::share`] has had it.
    ///
    /// # Safety
    /// It must hold zeros, and nothing may refer to it.
    pub(crate) unsafe fn touch(&self, pool: &mut Pool, range: Range<usize>, is_shared: bool) {
        // SAFETY: the caller vouches that nothing else uses the byte. The write is volatile because it changes no value.
        let touch = |offset| unsafe { self.at(offset).write_volatile(0) };
        for_huge_pages(pool, range, |part| {
            if is_shared {
                touch(part.start);
                self.advise(Advice::Collapse, part.clone());
            }
            part.step_by(PAGE).for_each(touch);
        });
    }

    /// Has another thread bring `range` into memory, while it is in use. Returns whether the kernel can.
    pub(crate) fn touch_later(&self, range: Range<usize>) -> bool {
        let (pages, mut parts) = (self.clone(), huge_pages(range));
        parts.next().is_none_or(|first| self.advise(Advice::PopulateWrite, first)) && {
            let touch = move || parts.for_each(|part| _ = pages.advise(Advice::PopulateWrite, part));
            std::thread::Builder::new().name("touch".into()).spawn(touch).is_ok()
        }
    }

    /// Gives the whole huge pages in `range` back to the kernel. They read as zeros, and are taken again as they are
    /// written.
    ///
    /// # Safety
    /// Nothing may refer to them.
    pub(crate) unsafe fn discard(&self, range: Range<usize>) {
        // Whole huge pages are whole pages on any processor.
        let (start, end) = (range.start.next_multiple_of(HUGE_PAGE), range.end / HUGE_PAGE * HUGE_PAGE);
        if start < end {
            // SAFETY: the range is within the mapping, and the caller vouches for the rest.
            unsafe { libc::madvise(self.at(start).cast(), end - start, libc::MADV_DONTNEED) };
        }
    }
}

/// `range`, cut where huge pages end.
fn huge_pages(range: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
    let Range { start, end } = range;
    let count = if start < end { end.div_ceil(HUGE_PAGE) } else { 0 };
    (start / HUGE_PAGE..count).map(move |page| start.max(page * HUGE_PAGE)..end.min((page + 1) * HUGE_PAGE))
}

pub(crate) fn for_huge_pages(pool: &mut Pool, range: Range<usize>, task: impl Fn(Range<usize>) + Sync) {
    let parts = Vec::from_iter(huge_pages(range));
    pool.run(parts.len(), &|index| task(parts[index].clone()));
}
