//! The link between the GPUs that share a model.

use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};
use std::thread;

use plimsoll_plan::Dtype;
use plimsoll_protocol::{DevicePhase, Failure, Reason};

use crate::driver::{Address, Stream};
use crate::error::{Error, Result, unavailable};
use crate::parallel::nccl::{Handle, Nccl, UniqueId};

/// What the ranks have in common.
pub(crate) struct Link {
    nccl: &'static Nccl,
    id: UniqueId,
    communicators: Vec<OnceLock<Handle>>,
    meeting: Mutex<Meeting>,
    has_met: Condvar,
}

#[derive(Default)]
struct Meeting {
    /// Of all the ranks, since the start.
    arrivals: usize,
    is_aborted: bool,
}

impl Link {
    /// Loads NCCL.
    pub(crate) fn new(ranks: usize) -> Result<Arc<Self>, Failure> {
        let nccl = Nccl::get()?;
        let id = nccl.unique_id().map_err(|error| match error {
            Error::Call { call, status } => unavailable(format!("NCCL cannot start: {call} gave {status}")),
            other => other.during(DevicePhase::Connecting),
        })?;
        let communicators = vec![OnceLock::new(); ranks];
        Ok(Arc::new(Self { nccl, id, communicators, meeting: Mutex::default(), has_met: Condvar::new() }))
    }

    /// Every rank must call it, each in its own thread.
    pub(crate) fn connect(self: &Arc<Self>, rank: usize, stream: Stream) -> Result<Peers> {
        let communicator = self.nccl.connect(self.id, rank, self.communicators.len())?;
        self.communicators[rank].get_or_init(|| communicator);
        Ok(Peers { link: Arc::clone(self), communicator, stream })
    }

    /// A rank whose collectives will never end, and why.
    ///
    /// # Safety
    ///
    /// No [`Peers`] of this link may have been dropped, nor the link aborted.
    pub(crate) unsafe fn broken(&self) -> Option<(usize, Error)> {
        // SAFETY: as promised. Any thread may ask at any time.
        let error = |slot: &OnceLock<Handle>| unsafe { self.nccl.async_error(*slot.get()?) }.err();
        self.communicators.iter().enumerate().find_map(|(rank, slot)| Some((rank, error(slot)?)))
    }

    /// Releases every rank that waits for another, in a collective or on the host. The process must end soon after.
    ///
    /// # Safety
    ///
    /// As for [`Self::broken`], and none may be dropped afterwards.
    pub(crate) unsafe fn abort(&self) {
        self.meeting.lock().unwrap_or_else(PoisonError::into_inner).is_aborted = true;
        self.has_met.notify_all();
        for &communicator in self.communicators.iter().filter_map(OnceLock::get) {
            let nccl = self.nccl;
            // SAFETY: a rank starts no further collective, and one that is in a launch keeps its stream busy,
            // which NCCL waits for before it frees anything. That is why each has a thread.
            _ = thread::Builder::new().spawn(move || unsafe { nccl.abort(communicator) }.is_ok());
        }
    }

    /// Waits until every rank has come here as often as this one.
    fn meet(&self) -> Result {
        let mut meeting = self.meeting.lock().unwrap_or_else(PoisonError::into_inner);
        meeting.arrivals += 1;
        let all = meeting.arrivals.next_multiple_of(self.communicators.len());
        if meeting.arrivals == all {
            self.has_met.notify_all();
        }
        let met = self.has_met.wait_while(meeting, |meeting| meeting.arrivals < all && !meeting.is_aborted);
        drop(met);
        self.check_open()
    }

    fn check_open(&self) -> Result {
        match self.meeting.lock().unwrap_or_else(PoisonError::into_inner).is_aborted {
            true => Err(Failure::new(Reason::WorkerStalled, "the GPUs' link has been aborted").into()),
            false => Ok(()),
        }
    }
}

/// One rank's end of the link. It must outlive the graphs that use it.
pub(crate) struct Peers {
    link: Arc<Link>,
    communicator: Handle,
    stream: Stream,
}

impl Peers {
    pub(crate) fn ranks(&self) -> usize {
        self.link.communicators.len()
    }

    /// Replaces `count` values by their sums over the ranks. Every rank gets the same bits.
    pub(crate) fn sum(&self, values: Address, count: usize, format: Dtype) -> Result {
        // SAFETY: the communicator is alive.
        self.in_step(|nccl, on| unsafe { nccl.all_reduce(on, values, count, format) })
    }

    /// Puts each rank's `count` values in `f32` one after another.
    pub(crate) fn gather(&self, from: Address, to: Address, count: usize) -> Result {
        // SAFETY: the communicator is alive.
        self.in_step(|nccl, on| unsafe { nccl.all_gather(on, from, to, count) })
    }

    /// No rank queues past a collective until all have queued it. One that ran ahead could fill the driver's queue,
    /// and block there with a lock that the others need to catch up.
    fn in_step(&self, enqueue: impl FnOnce(&Nccl, (Handle, Stream)) -> Result) -> Result {
        self.link.check_open()?;
        enqueue(self.link.nccl, (self.communicator, self.stream))?;
        self.link.meet()
    }
}

impl Drop for Peers {
    fn drop(&mut self) {
        // SAFETY: the communicator is alive, and is not used again.
        _ = unsafe { self.link.nccl.destroy(self.communicator) };
    }
}
