//! Follows the reasoning that may come before a constraint begins. The masks and the sidecar's split into reasoning
//! and answer both come from here, so they cannot disagree.

use plimsoll_protocol::{Constraint, TokenId};

/// What a token of a constrained output belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// What opens or closes the reasoning.
    Markup,
    /// It is not constrained.
    Reasoning,
    /// It is.
    Answer,
}

/// How far an output has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// After this many tokens of the opening marker.
    Opening(usize),
    /// After this many of the closing marker. With none, the model is reasoning.
    Closing(usize),
    /// Within the constraint.
    Answering,
}

impl Default for Phase {
    fn default() -> Self {
        Self::Opening(0)
    }
}

/// What may come next.
pub(crate) enum Next<'a> {
    /// What the constraint allows, or one of these.
    AnswerOr(&'a [TokenId]),
    /// Any text, or this.
    TextOr(TokenId),
    Only(TokenId),
}

impl Phase {
    /// Moves past `token`.
    pub fn advance(&mut self, constraint: &Constraint, token: TokenId) -> Part {
        let is_markup = match self.next(constraint) {
            Next::AnswerOr(markers) => markers.contains(&token),
            Next::TextOr(marker) if marker != token => return Part::Reasoning,
            Next::TextOr(_) | Next::Only(_) => true,
        };
        *self = match self.settled(constraint) {
            Self::Opening(count) if is_markup => Self::Opening(count + 1),
            Self::Closing(count) if is_markup && !matches!(self.next(constraint), Next::AnswerOr(_)) => {
                Self::Closing(count + 1)
            }
            _ => Self::Answering,
        };
        if is_markup { Part::Markup } else { Part::Answer }
    }

    pub(crate) fn next(self, constraint: &Constraint) -> Next<'_> {
        let Constraint::AfterReasoning { opening, closing, line_breaks, .. } = constraint else {
            return Next::AnswerOr(&[]);
        };
        match self.settled(constraint) {
            Self::Opening(0) => Next::AnswerOr(&opening[..1]),
            Self::Opening(count) => Next::Only(opening[count]),
            Self::Closing(count) => match closing.get(count) {
                Some(&token) if count == 0 => Next::TextOr(token),
                Some(&token) => Next::Only(token),
                None => Next::AnswerOr(line_breaks),
            },
            Self::Answering => Next::AnswerOr(&[]),
        }
    }

    /// The end of the opening marker is the start of the reasoning.
    fn settled(self, constraint: &Constraint) -> Self {
        match constraint {
            Constraint::AfterReasoning { opening, .. } if self == Self::Opening(opening.len()) => Self::Closing(0),
            _ => self,
        }
    }
}
