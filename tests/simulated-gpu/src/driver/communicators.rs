//! NCCL's communicators: making them, what they take of a card, and ending them.

use std::collections::BTreeSet;

use super::{Collective, Driver, Format, Handle, Operation, Work, waiting::Awaited};
use crate::{
    error::{Code, Result, ensure},
    settings::{KIB, MIB, SETTINGS},
};

/// NCCL picks an algorithm by the size of a message, and connects each at its first use. These part the simulated ones.
const ALGORITHM_LIMITS: [u64; 2] = [64 * KIB, 4 * MIB];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Health {
    Sound,
    /// Its collectives never end, and it reports an asynchronous error.
    Broken,
    /// Its collectives end at once, with nothing done.
    Aborted,
}

/// One rank's end.
pub struct Communicator {
    /// From the unique id, which all the ranks share.
    pub clique: Handle,
    pub rank: usize,
    pub size: usize,
    pub device: usize,
    pub health: Health,
    pub stream: Option<Handle>,
    /// How many collectives have been asked for, in a capture or not.
    calls: u64,
    /// How many have been put on the stream, by themselves or in a graph, and how many of those have ended.
    pub launched: u64,
    pub ended: u64,
    connected: BTreeSet<(Operation, usize)>,
}

impl Driver {
    /// On the thread's card. It cannot be used until [`Self::await_clique`] has returned.
    pub fn create_communicator(&mut self, clique: Handle, rank: usize, size: usize) -> Result<Handle> {
        let device = self.current()?;
        ensure!(rank < size, InvalidValue, "rank {rank} of {size}");
        for other in self.communicators.0.values().filter(|other| other.clique == clique) {
            ensure!(other.size == size, InvalidValue, "rank {} counts {} ranks, not {size}", other.rank, other.size);
            ensure!(other.rank != rank, InvalidValue, "there are two of rank {rank}");
            ensure!(other.device != device, IllegalState, "ranks {} and {rank} are both on card {device}", other.rank);
        }
        let handle = Handle::fresh();
        self.charge(device, handle, SETTINGS.nccl_charge)?;
        let (health, connected) = (Health::Sound, BTreeSet::new());
        let made = Communicator {
            clique,
            rank,
            size,
            device,
            health,
            stream: None,
            calls: 0,
            launched: 0,
            ended: 0,
            connected,
        };
        self.communicators.0.insert(handle, made);
        self.has_news = true;
        Ok(handle)
    }

    pub fn await_clique(&mut self, communicator: Handle) -> Result {
        self.wait_for(Awaited::Clique(communicator))
    }

    /// Every rank's communicator in order, or `NotReady` if one is missing.
    pub(super) fn clique_of(&mut self, communicator: Handle) -> Result<Vec<Handle>> {
        let &mut Communicator { clique, size, .. } = self.communicators.get(communicator)?;
        let mut members = self.communicators.handles(|other| other.clique == clique);
        members.sort_by_key(|member| self.communicators.0[member].rank);
        if members.len() == size { Ok(members) } else { Err(Code::NotReady.into()) }
    }

    /// The communicator, unless it has been aborted, which frees the real one.
    pub fn communicator(&mut self, handle: Handle) -> Result<&mut Communicator> {
        let communicator = self.communicators.get(handle)?;
        ensure!(communicator.health != Health::Aborted, InvalidHandle, "the communicator has been aborted");
        Ok(communicator)
    }

    /// `addresses` are those to read and to write, and `count` is of the values that this rank gives.
    pub fn enqueue_collective(
        &mut self,
        handle: Handle,
        operation: Operation,
        addresses: [u64; 2],
        (count, format): (u64, Format),
        stream: Handle,
    ) -> Result {
        let (on, stream) = (self.device_of(stream)?, self.resolve(stream)?);
        let &mut Communicator { rank, size, device, calls, .. } = self.communicator(handle)?;
        self.check_same_device("the communicator", device, on)?;
        let ([from, to], is_captured) = (addresses, self.is_capturing(stream)?);
        let collective =
            Collective { communicator: handle, call: calls, is_captured, operation, count, format, from, to };
        collective.check(rank, size, device, &self.memory)?;

        let algorithm = (operation, ALGORITHM_LIMITS.partition_point(|&limit| limit < collective.bytes()));
        if !self.communicator(handle)?.connected.contains(&algorithm) {
            self.charge(device, handle, SETTINGS.nccl_connection_charge)?;
        }
        let communicator = self.communicator(handle)?;
        communicator.connected.insert(algorithm);
        communicator.calls += 1;
        self.submit(stream, Work::Collective(collective))
    }

    /// Notes the collectives in `work`, which is on its way into `stream`.
    pub(super) fn launch_collectives(&mut self, stream: Handle, work: &Work) -> Result {
        for collective in work.collectives() {
            let communicator = self.communicators.get(collective.communicator)?;
            let usual = *communicator.stream.get_or_insert(stream);
            ensure!(usual == stream, NotSupported, "a communicator in two streams is not simulated");
            communicator.launched += 1;
            self.has_news = true;
        }
        Ok(())
    }

    /// Such a call may wait for every card that has peer access, while one of those waits for this thread.
    pub(super) fn forbid_while_awaited(&self, device: usize, deed: &str) -> Result {
        let all = || self.communicators.0.values().filter(|communicator| communicator.health != Health::Aborted);
        for own in all().filter(|own| own.device == device) {
            if let Some(peer) = all().find(|peer| peer.clique == own.clique && peer.launched > own.launched) {
                let why =
                    format!("{deed} on card {device} can deadlock: card {} awaits it in a collective", peer.device);
                return Err(Code::IllegalState.because(why));
            }
        }
        Ok(())
    }

    pub(super) fn break_links(&mut self, device: usize) {
        let own = self.communicators.0.values_mut().filter(|communicator| communicator.device == device);
        own.for_each(|communicator| communicator.health = Health::Broken);
    }

    pub fn abort_communicator(&mut self, handle: Handle) -> Result {
        self.communicator(handle)?.health = Health::Aborted;
        self.has_news = true;
        self.refund(handle);
        Ok(())
    }

    /// Waits for the card, as freeing its buffers would.
    pub fn await_communicator(&mut self, handle: Handle) -> Result {
        let device = self.communicator(handle)?.device;
        self.wait_for(Awaited::Device(device))
    }

    pub fn destroy_communicator(&mut self, handle: Handle) -> Result {
        let is_held = self.captured_work().flat_map(Work::collectives).any(|held| held.communicator == handle);
        ensure!(!is_held, IllegalState, "destroying a communicator would wait for ever for a graph that uses it");
        self.communicators.remove(handle).map(|_| self.refund(handle))
    }
}
