//! The protocol with a child: a [`Setup`] and its outcome, and then a [`Reply`] to each [`Command`].

use std::io::{self, BufReader, Read, Write};

use plimsoll_plan::{Bytes, GuideBudget};
use plimsoll_protocol::{Constraint, RequestId, TokenId, frame};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Coverage;
use crate::vocabulary::Vocabulary;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub vocabulary: Vocabulary,
    /// What the kernel holds it to.
    pub heap: Bytes,
    /// The part of that for grammars and matchers.
    pub room: Bytes,
    /// A check allows a mask less work, and compiles a schema just as it was given, so that errors quote it rightly.
    pub is_check: bool,
}

impl Setup {
    pub(crate) fn for_checks() -> Self {
        Self {
            vocabulary: Vocabulary::Bytes,
            heap: GuideBudget::GRAMMAR_CHECK,
            room: GuideBudget::GRAMMAR_CHECK,
            is_check: true,
        }
    }

    pub(crate) fn for_masks(vocabulary: Vocabulary, budget: GuideBudget) -> Self {
        Self { vocabulary, heap: budget.heap, room: budget.matchers, is_check: false }
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Command {
    Check(Constraint),
    Validate {
        schema: String,
        json: String,
    },
    /// With the output so far.
    Open(RequestId, Constraint, Vec<TokenId>),
    /// With the output that is new, if any is.
    Advance(RequestId, Vec<TokenId>),
    /// It alone has no reply.
    Close(RequestId),
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Reply {
    Passed(Coverage),
    /// How the JSON fails to match, if it does.
    Validated(Option<String>),
    Masked(Masked),
    /// The matcher is being rebuilt from a long output, which goes in slices so that other requests get their turns.
    Unfinished {
        /// Whether those others have evicted the slices before this one.
        was_evicted: bool,
    },
    Failed(String),
}

/// What may come next.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Masked {
    pub words: Vec<u32>,
    pub may_end: bool,
    pub footprint: Footprint,
}

/// What a request takes of the child's heap.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Footprint {
    /// Together with all others that have its constraint.
    pub shared: Bytes,
    pub own: Bytes,
}

/// Either end of the socket.
pub(crate) struct Channel<S> {
    socket: BufReader<S>,
    buffer: Vec<u8>,
}

impl<S: Read + Write> Channel<S> {
    pub(crate) fn new(socket: S) -> Self {
        Self { socket: BufReader::new(socket), buffer: Vec::new() }
    }

    pub(crate) fn socket(&mut self) -> &mut S {
        self.socket.get_mut()
    }

    pub(crate) fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        frame::encode(message, &mut self.buffer)?;
        self.socket.get_mut().write_all(&self.buffer)
    }

    pub(crate) fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        frame::read(&mut self.socket, &mut self.buffer)
    }
}
