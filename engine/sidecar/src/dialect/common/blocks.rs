//! An answer as a list of blocks, each of reasoning, of text or of one call. Both of the agents' APIs stream a block's
//! start, its pieces and its end, and never have two open at once.

use fastrand::Rng;

use crate::request::Nonce;
use crate::text::markup::ChatFormat;
use crate::text::{Call, Delta, Piece};

#[derive(PartialEq, Eq)]
pub(crate) enum Kind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub(crate) struct Block {
    pub kind: Kind,
    /// So far. That of a call is its arguments.
    pub text: String,
}

pub(crate) enum Step<'a> {
    Start,
    More(&'a str),
    /// With whether it is the answer's last block.
    End {
        is_last: bool,
    },
}

pub(crate) struct Blocks {
    pub all: Vec<Block>,
    format: ChatFormat,
    call_ids: Rng,
    has_reasoning: bool,
}

impl Blocks {
    /// Unless it `has_reasoning`, any is left out.
    pub(crate) fn new(format: ChatFormat, nonce: Nonce, has_reasoning: bool) -> Self {
        Self { all: Vec::new(), format, call_ids: nonce.call_ids(), has_reasoning }
    }

    /// Those of a whole answer.
    pub(crate) fn of(&self, whole: &Delta) -> Vec<Block> {
        let mut blocks = Self { all: Vec::new(), call_ids: self.call_ids.clone(), ..*self };
        blocks.add(whole, |_, _, _| {});
        blocks.all
    }

    /// Tells `follow` each step that `delta` makes, with the index of its block.
    pub(crate) fn add(&mut self, delta: &Delta, mut follow: impl FnMut(usize, &Block, Step)) {
        let mut tell = |all: &[Block], step: Step| {
            if let Some(last) = all.last() {
                follow(all.len() - 1, last, step);
            }
        };
        for piece in delta.pieces() {
            let (kind, text) = match piece {
                Piece::Reasoning(_) if !self.has_reasoning => continue,
                Piece::Reasoning(text) => (Some(Kind::Reasoning), text),
                Piece::Text(text) => (Some(Kind::Text), text),
                Piece::Call(Call { name, arguments, .. }) => (
                    name.clone().map(|name| Kind::Call { id: self.format.new_call_id(&mut self.call_ids), name }),
                    &**arguments,
                ),
            };
            if let Some(kind) = kind.filter(|kind| self.all.last().is_none_or(|last| last.kind != *kind)) {
                tell(&self.all, Step::End { is_last: false });
                self.all.push(Block { kind, text: String::new() });
                tell(&self.all, Step::Start);
            }
            self.all.last_mut().into_iter().for_each(|last| last.text += text);
            tell(&self.all, Step::More(text));
        }
        if delta.finish.is_some() {
            tell(&self.all, Step::End { is_last: true });
        }
    }
}
