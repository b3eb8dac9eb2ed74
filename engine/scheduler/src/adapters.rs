//! Which LoRA adapters are in the slots.
//!
//! Those that requests wait for go in one at a time, in order. They take free slots, then those of idle adapters, and
//! then those of adapters that have had their turn, whose sequences are pre-empted and wait in their own turn.

use std::sync::Arc;

use plimsoll_model::Slots;
use plimsoll_protocol::Adapter;

/// The steps that an adapter runs for before it gives way: long enough that loading it was worth while.
pub(crate) const TURN: usize = 128;

struct Entry {
    adapter: Arc<Adapter>,
    slots: Slots,
    is_loaded: bool,
    /// How many sequences use it.
    open: usize,
    /// The steps in which it has got on since it was loaded.
    steps: usize,
}

pub(crate) struct Adapters {
    /// Those that are in slots or are wanted. Each goes to the end as it joins the line, loads, or falls idle.
    entries: Vec<Entry>,
    free: u64,
    /// Whether the one that has slots and is not loaded has yet to be handed out.
    is_load_new: bool,
}

impl Adapters {
    pub(crate) fn new(slots: usize) -> Self {
        Self { entries: Vec::new(), free: (0..slots).map(|slot| 1 << slot).sum(), is_load_new: false }
    }

    fn place(&self, adapter: &Adapter) -> Option<usize> {
        self.entries.iter().position(|entry| entry.adapter.fingerprint == adapter.fingerprint)
    }

    fn move_to_end(&mut self, place: usize) -> &mut Entry {
        self.entries[place..].rotate_left(1);
        self.entries.last_mut().expect("it has been moved there")
    }

    /// Those of `adapter`, if it is loaded.
    pub(crate) fn slots(&self, adapter: &Adapter) -> Option<Slots> {
        self.place(adapter).map(|place| &self.entries[place]).filter(|entry| entry.is_loaded).map(|entry| entry.slots)
    }

    /// Counts a new sequence. Its folder is the latest that the files are known to be in.
    pub(crate) fn open(&mut self, adapter: &Arc<Adapter>) {
        let new = Entry { adapter: Arc::clone(adapter), slots: Slots(0), is_loaded: false, open: 0, steps: 0 };
        let entry = match self.place(adapter) {
            Some(place) => &mut self.entries[place],
            None => self.entries.push_mut(new),
        };
        (entry.adapter, entry.open) = (Arc::clone(adapter), entry.open + 1);
    }

    pub(crate) fn close(&mut self, adapter: &Adapter) {
        let Some(place) = self.place(adapter) else { return };
        self.entries[place].open -= 1;
        if self.entries[place].open == 0 && self.move_to_end(place).slots.is_empty() {
            self.entries.pop();
        }
    }

    /// Counts a step towards the turn of each adapter that has any of these slots.
    pub(crate) fn count_step(&mut self, Slots(advancing): Slots) {
        self.entries.iter_mut().filter(|entry| entry.slots.0 & advancing != 0).for_each(|entry| entry.steps += 1);
    }

    /// Gives the next in line its slots, if it can have them. Returns the adapters in use that have lost theirs.
    pub(crate) fn make_room(&mut self) -> Vec<Arc<Adapter>> {
        let next = self.entries.iter().find(|entry| entry.slots.is_empty()).filter(|_| self.loading().is_none());
        let Some(next) = next.map(|entry| Arc::clone(&entry.adapter)) else { return Vec::new() };

        let loaded = || self.entries.iter().filter(|entry| entry.is_loaded);
        let idle = loaded().filter(|entry| entry.open == 0);
        let (mut free, mut victims) = (self.free, Vec::new());
        for entry in idle.chain(loaded().filter(|entry| entry.open > 0 && entry.steps >= TURN)) {
            if (free.count_ones() as usize) < next.slots {
                free |= entry.slots.0;
                victims.push(Arc::clone(&entry.adapter));
            }
        }
        if (free.count_ones() as usize) < next.slots {
            return Vec::new();
        }
        victims.retain(|victim| self.evict(victim));
        let slots = Slots(Slots(free).iter().take(next.slots).map(|slot| 1 << slot).sum());
        self.place(&next).inspect(|&place| self.entries[place].slots = slots);
        (self.free, self.is_load_new) = (free & !slots.0, true);
        victims
    }

    /// Frees the slots of `adapter`. Returns whether it is still wanted, and so is last in line.
    fn evict(&mut self, adapter: &Adapter) -> bool {
        let Some(entry) = self.place(adapter).map(|place| self.entries.remove(place)) else { return false };
        self.free |= entry.slots.0;
        let wanted = (entry.open > 0).then_some(Entry { slots: Slots(0), is_loaded: false, steps: 0, ..entry });
        wanted.map(|entry| self.entries.push(entry)).is_some()
    }

    fn loading(&self) -> Option<usize> {
        self.entries.iter().position(|entry| !entry.slots.is_empty() && !entry.is_loaded)
    }

    pub(crate) fn take_load(&mut self) -> Option<(Arc<Adapter>, Slots)> {
        let place = self.loading().filter(|_| self.is_load_new)?;
        self.is_load_new = false;
        Some((Arc::clone(&self.entries[place].adapter), self.entries[place].slots))
    }

    /// Ends the load that is under way, and returns its adapter.
    pub(crate) fn finish_load(&mut self, has_succeeded: bool) -> Option<Arc<Adapter>> {
        let entry = self.move_to_end(self.loading()?);
        entry.is_loaded = true;
        let adapter = Arc::clone(&entry.adapter);
        if !has_succeeded {
            self.evict(&adapter);
        }
        Some(adapter)
    }
}
