//! Device memory, handed out as the layout describes it.

use plimsoll_model::{Param, Program};
use plimsoll_plan::{Buffer, BufferKind, Bytes, Layout};

use crate::driver::{Address, Allocation, Stream};
use crate::error::Result;

pub(crate) struct Arena {
    /// With the address of each of its matrices.
    buffers: Vec<(Buffer, Vec<Address>)>,
    _allocations: Vec<Allocation>,
    /// The arena that has its weights, if they are apart.
    weights: Option<Box<Arena>>,
}

/// The weights' buffers with one copy of each matrix. Vectors keep all of theirs, since one kernel may read several.
pub(crate) fn stand_in_buffers(layout: &Layout) -> impl Iterator<Item = Buffer> {
    layout.weight_buffers().map(|&buffer| match buffer.kind {
        BufferKind::Param(kind) if !kind.role.is_vector() => Buffer { copies: buffer.copies.min(1), ..buffer },
        _ => buffer,
    })
}

impl Arena {
    /// All but the KV cache. It is zeroed, which the weights' padding and the arrival counters rely on.
    pub(crate) fn fixed(stream: Stream, layout: &Layout, guard_buffers: bool) -> Result<Self> {
        let arena = Self::new(layout.buffers().iter().filter(|buffer| !buffer.kind.is_cache()), guard_buffers)?;
        arena.zero(stream).map(|()| arena)
    }

    /// The same round `weights`, which are zeroed too.
    pub(crate) fn around(stream: Stream, layout: &Layout, weights: Self) -> Result<Self> {
        let rest = layout.buffers().iter().skip(weights.buffers.len()).filter(|buffer| !buffer.kind.is_cache());
        let arena = Self { weights: Some(weights.into()), ..Self::new(rest, false)? };
        arena.zero(stream).map(|()| arena)
    }

    /// The weights alone, in memory that must outlive this.
    pub(crate) fn weights_at(start: Address, layout: &Layout) -> Self {
        let place = |it: &Buffer| (*it, (0..it.copies).map(|copy| start + it.offset + it.stride() * copy).collect());
        Self { buffers: layout.weight_buffers().map(place).collect(), _allocations: Vec::new(), weights: None }
    }

    /// Buffers for the weights in which all the layers share their matrices. They are enough to test the kernels on.
    pub(crate) fn stand_ins(layout: &Layout) -> Result<Self> {
        let mut end = Bytes(0);
        let place = |it: Buffer| Buffer {
            offset: {
                let next = end + it.total();
                std::mem::replace(&mut end, next)
            },
            ..it
        };
        let mut arena = Self::new(Vec::from_iter(stand_in_buffers(layout).map(place)).iter(), false)?;
        for ((buffer, addresses), whole) in arena.buffers.iter_mut().zip(layout.weight_buffers()) {
            (*buffer, *addresses) = (*whole, addresses.iter().copied().cycle().take(whole.copies).collect());
        }
        Ok(arena)
    }

    pub(crate) fn has_stand_ins(&self) -> bool {
        self.all().any(|(buffer, copies)| buffer.size() > Bytes(0) && copies.windows(2).any(|two| two[0].0 == two[1].0))
    }

    /// Frees the weights that it was made round, and has these in their place.
    pub(crate) fn replace_weights(&mut self, weights: Self) {
        self.weights = Some(weights.into());
    }

    fn all(&self) -> impl Iterator<Item = &(Buffer, Vec<Address>)> {
        self.weights.iter().flat_map(|weights| &weights.buffers).chain(&self.buffers)
    }

    pub(crate) fn zero(&self, stream: Stream) -> Result {
        let zero =
            |(buffer, copies): &(Buffer, Vec<_>)| copies.iter().try_for_each(|&at| stream.zero(at, buffer.size()));
        self.all().filter(|(buffer, _)| buffer.size() > Bytes(0)).try_for_each(zero)
    }

    /// A KV cache, which the kernels that use this arena find from now on. No slot is read before it is written.
    pub(crate) fn attach_cache(
        &self,
        stream: Stream,
        program: &Program,
        layout: &Layout,
        guard_buffers: bool,
    ) -> Result<Self> {
        use BufferKind::{CacheAddresses, CachedTokens, Keys, States, Values};
        let cache = Self::new(layout.buffers().iter().filter(|buffer| buffer.kind.is_cache()), guard_buffers)?;
        let layers = program.attends().filter(|it| it.caches).map(|it| {
            [Keys(it.group), it.latent.map_or(Values(it.group), |_| Keys(it.group))]
                .map(|kind| cache.copy(kind, it.copy))
        });
        let rest =
            [cache.address(CachedTokens)].into_iter().chain(program.recurs().map(|it| cache.copy(States, it.copy)));
        let addresses = layers.chain(rest.map(|address| [address, Address::NULL])).flatten().map(|address| address.0);
        stream.write(self.address(CacheAddresses), &addresses.collect::<Vec<_>>())?;
        Ok(cache)
    }

    fn new<'a>(buffers: impl Iterator<Item = &'a Buffer> + Clone, guard_buffers: bool) -> Result<Self> {
        let mut allocations = Vec::new();
        let mut allocate = |size| {
            if size == Bytes(0) {
                return Ok(Address::NULL);
            }
            allocations.push(Allocation::new(size)?);
            Ok(allocations[allocations.len() - 1].address())
        };
        let whole = if guard_buffers { None } else { Some(allocate(buffers.clone().map(Buffer::total).sum())?) };
        let start = buffers.clone().next().map_or(Bytes(0), |first| first.offset);
        let mut place = |buffer: &Buffer, copy: usize| match whole {
            Some(whole) => Ok(whole + (buffer.offset - start) + buffer.stride() * copy),
            None => allocate(buffer.size()),
        };
        let buffers = buffers
            .map(|buffer| Ok((*buffer, (0..buffer.copies).map(|copy| place(buffer, copy)).collect::<Result<_>>()?)))
            .collect::<Result<_>>()?;
        Ok(Self { buffers, _allocations: allocations, weights: None })
    }

    pub(crate) fn size(&self) -> Bytes {
        self.all().map(|(buffer, _)| buffer.total()).sum()
    }

    pub(crate) fn has(&self, kind: impl Into<BufferKind>) -> bool {
        let kind = kind.into();
        self.all().any(|(buffer, _)| buffer.kind == kind)
    }

    pub(crate) fn buffer(&self, kind: impl Into<BufferKind>) -> &Buffer {
        &self.find(kind.into()).0
    }

    /// Where a buffer's only matrix is.
    pub(crate) fn address(&self, kind: impl Into<BufferKind>) -> Address {
        self.copy(kind, 0)
    }

    pub(crate) fn copy(&self, kind: impl Into<BufferKind>, copy: usize) -> Address {
        self.find(kind.into()).1[copy]
    }

    /// Null for none.
    pub(crate) fn param(&self, param: impl Into<Option<Param>>) -> Address {
        param.into().map_or(Address::NULL, |Param { kind, copy }| self.copy(kind, copy))
    }

    pub(crate) fn row(&self, kind: impl Into<BufferKind>, copy: usize, row: usize) -> Address {
        let (buffer, addresses) = self.find(kind.into());
        addresses[copy] + buffer.value_size * buffer.width * row
    }

    fn find(&self, kind: BufferKind) -> &(Buffer, Vec<Address>) {
        self.all().find(|(buffer, _)| buffer.kind == kind).expect("the arena has the buffer")
    }
}
