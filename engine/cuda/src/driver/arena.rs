//! Device memory, handed out as the layout describes it.

use plimsoll_model::{Param, Program};
use plimsoll_plan::{Buffer, BufferKind, Bytes, Layout};

use crate::driver::{Address, Allocation, Stream};
use crate::error::Result;

pub(crate) struct Arena {
    /// With the address of each of its matrices.
    buffers: Vec<(Buffer, Vec<Address>)>,
    _allocations: Vec<Allocation>,
}

impl Arena {
    /// All but the KV cache. It is zeroed, which the weights' padding and the arrival counters rely on.
    pub(crate) fn fixed(stream: Stream, layout: &Layout, guard_buffers: bool) -> Result<Self> {
        let arena = Self::new(layout.buffers().iter().filter(|buffer| !buffer.kind.is_cache()), guard_buffers)?;
        arena.zero(stream).map(|()| arena)
    }

    pub(crate) fn zero(&self, stream: Stream) -> Result {
        let zero =
            |(buffer, copies): &(Buffer, Vec<_>)| copies.iter().try_for_each(|&at| stream.zero(at, buffer.size()));
        self.buffers.iter().filter(|(buffer, _)| buffer.size() > Bytes(0)).try_for_each(zero)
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
        Ok(Self { buffers, _allocations: allocations })
    }

    pub(crate) fn size(&self) -> Bytes {
        self.buffers.iter().map(|(buffer, _)| buffer.total()).sum()
    }

    pub(crate) fn has(&self, kind: impl Into<BufferKind>) -> bool {
        let kind = kind.into();
        self.buffers.iter().any(|(buffer, _)| buffer.kind == kind)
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
        self.buffers.iter().find(|(buffer, _)| buffer.kind == kind).expect("the arena has the buffer")
    }
}
