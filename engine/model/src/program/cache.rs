//! What a program keeps of a sequence.

use crate::{Heads, LinearHeads, Tokens};

/// Layers whose keys and values are kept by one policy. They share a pool of blocks, and a sequence's block table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheGroup {
    /// Every position is kept. It also has the token ids, so it is there even with no layer.
    Paged,
    /// What has left the window is freed.
    Window,
}

/// Keys and values in blocks, and perhaps a state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CacheSpec {
    /// The layers that have keys and values in it. An encoder has none.
    pub layers: usize,
    /// How many of them are in the window's group.
    pub window_layers: usize,
    /// The sizes of each group's layers. One that has none has the other's.
    pub heads: [Heads; 2],
    /// The longest window.
    pub window: Option<Tokens>,
    /// In latent attention, how much of the start of a key is also the value.
    pub latent: Option<usize>,
    /// The layers that keep a state instead, if any do.
    pub state: Option<StateSpec>,
}

/// The group of the layers that keep one size of a sequence, however long it is. That cannot be rewound.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateSpec {
    /// How many there are.
    pub layers: usize,
    /// Their sizes.
    pub heads: LinearHeads,
}

impl StateSpec {
    /// The `f32` values of one slot, in one layer.
    pub fn width(self) -> usize {
        self.heads.value_heads * self.heads.head_state()
    }
}

impl CacheSpec {
    /// The groups that have layers, with how many each has and their sizes.
    pub fn groups(self) -> impl Iterator<Item = (CacheGroup, usize, Heads)> + Clone {
        let all = [(CacheGroup::Paged, self.layers - self.window_layers), (CacheGroup::Window, self.window_layers)];
        let with_layers = all.into_iter().filter(|(_, layers)| *layers > 0);
        with_layers.map(move |(group, layers)| (group, layers, self.heads[group as usize]))
    }

    /// The sizes of its layers, each once.
    pub fn distinct_heads(self) -> impl Iterator<Item = Heads> + Clone {
        self.heads.into_iter().take(self.layers.min(if self.heads[0] == self.heads[1] { 1 } else { 2 }))
    }
}
