//! Views of matrices, and of memory that several threads write to different parts of.

use std::hint::black_box;
use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ops::Range;

use plimsoll_plan::LANES;

use crate::element::Element;

/// A slice whose parts go to different threads.
pub(crate) struct Shared<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the callers of `part`, `scatter` and `read` promise that nothing overlaps what is written.
unsafe impl<T: Send> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub(crate) fn new(values: &'a mut [T]) -> Self {
        Self { start: values.as_mut_ptr(), length: values.len(), borrow: PhantomData }
    }

    /// # Safety
    /// While the result lives, no other part may overlap it.
    #[allow(clippy::mut_from_ref)]
    pub(crate) unsafe fn part(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: it is in bounds, and the caller vouches that it is unique.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }

    /// Writes the first of `parts` at `place`, and the others every `stride` from there.
    ///
    /// # Safety
    /// Nothing else may use those places meanwhile.
    #[inline(always)]
    pub(crate) unsafe fn scatter<const N: usize>(&self, place: usize, stride: usize, parts: &[[T; N]])
    where
        T: Copy,
    {
        assert!(place + parts.len().saturating_sub(1) * stride + N <= self.length);
        for (index, &part) in parts.iter().enumerate() {
            // SAFETY: the last is in bounds, and the caller vouches that each is unique.
            unsafe { self.start.add(place + index * stride).cast::<[T; N]>().write(part) };
        }
    }

    /// # Safety
    /// While the result lives, no [`Self::part`] may overlap it.
    pub(crate) unsafe fn read(&self, range: Range<usize>) -> &[T]
    where
        T: Sync,
    {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: it is in bounds, and the caller vouches that nobody writes it.
        unsafe { std::slice::from_raw_parts(self.start.add(range.start), range.len()) }
    }
}

/// Stack for the widest tile. Clearing all of it would take longer than attending to a short context.
#[repr(align(64))]
pub(crate) struct Scratch<const N: usize>([MaybeUninit<f32>; N]);

impl<const N: usize> Scratch<N> {
    pub(crate) const EMPTY: Self = Self([MaybeUninit::uninit(); N]);

    pub(crate) fn zeros(&mut self, count: usize) -> &mut [f32] {
        self.0[..count].fill(MaybeUninit::new(0.0));
        // SAFETY: they were just written.
        unsafe { self.0[..count].assume_init_mut() }
    }

    /// `values` in whole vectors, which are a copy filled up with zeros if they were not.
    #[inline(always)]
    pub(crate) fn padded<'a>(&'a mut self, values: &'a [f32]) -> &'a [f32] {
        if values.len().is_multiple_of(LANES) {
            return values;
        }
        let whole = self.zeros(values.len().next_multiple_of(LANES));
        whole[..values.len()].copy_from_slice(values);
        whole
    }
}

/// Like `array::from_fn`, but always inlined: a call from a tile would send all of its sums to the stack and back.
#[inline(always)]
pub(crate) fn array<T: Copy, const N: usize>(filler: T, element: impl Fn(usize) -> T) -> [T; N] {
    let mut elements = [filler; N];
    for (index, place) in elements.iter_mut().enumerate() {
        *place = element(index);
    }
    elements
}

/// A loop of at most six turns, which is unrolled however long its body is. Rolled, it could not index registers.
#[inline(always)]
pub(crate) fn unrolled(turns: usize, mut body: impl FnMut(usize)) {
    assert!(turns <= 6);
    macro_rules! each {
        ($($turn:literal)*) => { $(if $turn < turns { body($turn) })* };
    }
    each!(0 1 2 3 4 5);
}

#[inline(always)]
pub(crate) fn slices<'a, T, const N: usize>(slice: impl Fn(usize) -> &'a [T]) -> [&'a [T]; N] {
    array(&[], slice)
}

/// Rows of `f32` to read: `width` values of each `stride`.
#[derive(Clone, Copy)]
pub(crate) struct Rows<'a> {
    pub values: &'a [f32],
    pub count: usize,
    pub width: usize,
    pub stride: usize,
}

impl<'a> Rows<'a> {
    /// All the rows in `values`.
    pub(crate) fn new(values: &'a [f32], width: usize, stride: usize) -> Self {
        Self { values, count: values.len() / stride, width, stride }
    }

    #[inline(always)]
    pub(crate) fn window(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let values = &self.values[rows.start * self.stride + columns.start..];
        Self { values, count: rows.len(), width: columns.len(), ..self }
    }

    /// The first rows, each cut to the width.
    #[inline(always)]
    pub(crate) fn first<const ROWS: usize>(self) -> [&'a [f32]; ROWS] {
        // Knowing that they are evenly spaced, the compiler would work out each from the last for every value.
        let rows: [_; ROWS] = black_box(slices(|row| &self.values[row * self.stride..]));
        slices(|row| &rows[row][..self.width])
    }
}

/// Rows of `f32` to write. Unlike a slice, it can be some of the columns of a matrix while another has the rest.
pub(crate) struct RowsMut<'a> {
    start: *mut f32,
    count: usize,
    width: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: through a shared reference there is only `alias`, whose callers promise not to overlap.
unsafe impl Sync for RowsMut<'_> {}

impl<'a> RowsMut<'a> {
    /// All the rows in `values`, whole.
    pub(crate) fn new(values: &'a mut [f32], stride: usize) -> Self {
        Self { start: values.as_mut_ptr(), count: values.len() / stride, width: stride, stride, borrow: PhantomData }
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    #[inline(always)]
    pub(crate) fn window(&mut self, rows: Range<usize>, columns: Range<usize>) -> RowsMut<'_> {
        // SAFETY: `self` is borrowed uniquely for as long as the window lives.
        unsafe { self.alias(rows, columns) }
    }

    /// # Safety
    /// While the result lives, no other window may overlap it.
    #[inline(always)]
    pub(crate) unsafe fn alias(&self, rows: Range<usize>, columns: Range<usize>) -> RowsMut<'_> {
        assert!(rows.end <= self.count && columns.end <= self.width);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start);
        RowsMut { start, count: rows.len(), width: columns.len(), ..*self }
    }

    #[inline(always)]
    pub(crate) fn vector(&mut self, row: usize, index: usize) -> &mut [f32; LANES] {
        assert!(row < self.count && (index + 1) * LANES <= self.width);
        // SAFETY: it is within the window, which `self` has to itself.
        unsafe { &mut *self.start.add(row * self.stride + index * LANES).cast() }
    }
}

/// A matrix in panels. A panel is 16 outputs: for each input in turn, it has their 16 weights as one vector.
#[derive(Clone, Copy)]
pub(crate) struct Panels<'a, E> {
    pub vectors: &'a [[E; LANES]],
    pub count: usize,
    /// Vectors from the start of one panel to the start of the next.
    pub stride: usize,
}

impl<'a, E: Element> Panels<'a, E> {
    /// All the panels in `values`, which have `inputs` each.
    pub(crate) fn new(values: &'a [E], inputs: usize) -> Self {
        let vectors = values.as_chunks().0;
        Self { vectors, count: vectors.len() / inputs, stride: inputs }
    }

    /// The weights of one output.
    pub(crate) fn output(self, output: usize) -> impl Iterator<Item = E> + 'a {
        let panel = &self.vectors[output / LANES * self.stride..][..self.stride];
        panel.iter().map(move |vector| vector[E::slot(output % LANES)])
    }
}

/// Writes `rows` into one panel, as its outputs from `first` on. It goes by blocks of inputs that stay in L1.
pub(crate) fn set_outputs<T: Copy, E: Element>(panel: &mut [E], first: usize, rows: &[T], convert: impl Fn(T) -> E) {
    const BLOCK: usize = 128;
    let vectors = panel.as_chunks_mut::<LANES>().0;
    let inputs = vectors.len();
    for (vectors, start) in vectors.chunks_mut(BLOCK).zip((0..).step_by(BLOCK)) {
        for (row, slot) in rows.chunks_exact(inputs).zip((first..LANES).map(E::slot)) {
            vectors.iter_mut().zip(&row[start..]).for_each(|(vector, &weight)| vector[slot] = convert(weight));
        }
    }
}
