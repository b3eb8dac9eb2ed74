//! Follows what may come before a constraint begins: reasoning, and the choice between an answer and tool calls. The
//! masks and the sidecar's split of the output both come from here, so they cannot disagree.

use plimsoll_protocol::{Constraint, TokenId};

/// What a token of a constrained output belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// What opens or closes the reasoning, or follows a [`Self::CallOpener`].
    Markup,
    /// It is not constrained.
    Reasoning,
    /// Nor is an answer whose constraint is only for its calls.
    Text,
    /// It is constrained.
    Answer,
    /// The first token of what opens the calls.
    CallOpener,
}

/// How far an output has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// After this many tokens of the opening marker.
    Opening(usize),
    /// After this many of the closing marker and its line break. With none, the model is reasoning.
    Closing(usize),
    /// Within the answer.
    Answering,
    /// After this many tokens of what opens the calls.
    Calling(usize),
}

impl Default for Phase {
    fn default() -> Self {
        Self::Opening(0)
    }
}

/// What may come next: any token of `part`, one of `markers`, or `call_opener`.
pub(crate) struct Next<'a> {
    /// If it is [`Part::Markup`], there are only the markers.
    pub part: Part,
    pub markers: &'a [TokenId],
    pub call_opener: Option<TokenId>,
}

impl Phase {
    /// Moves past `token`.
    pub fn advance(&mut self, constraint: &Constraint, token: TokenId) -> Part {
        let part = match self.next(constraint) {
            next if next.call_opener == Some(token) => Part::CallOpener,
            next if next.markers.contains(&token) => Part::Markup,
            next => next.part,
        };
        *self = match (self.settled(constraint), part) {
            (_, Part::CallOpener) => Self::Calling(1),
            (Self::Opening(count), Part::Markup) => Self::Opening(count + 1),
            (Self::Closing(count), Part::Markup) => Self::Closing(count + 1),
            (Self::Calling(count), Part::Markup) => Self::Calling(count + 1),
            (same @ Self::Calling(_), _) | (same, Part::Reasoning) => same,
            _ => Self::Answering,
        };
        part
    }

    pub(crate) fn next(self, constraint: &Constraint) -> Next<'_> {
        let [opening, closing, line_breaks]: [&[TokenId]; 3] = match constraint {
            Constraint::AfterReasoning { opening, closing, line_breaks, .. } => [opening, closing, line_breaks],
            _ => [&[]; 3],
        };
        let (call_opening, instead_of) = match constraint.answer() {
            Constraint::CallsOr { opening, instead_of, .. } => (&opening[..], *instead_of),
            _ => (&[][..], None),
        };
        let answer = if constraint.allows_any_text() { Part::Text } else { Part::Answer };
        let (part, markers) = match self.settled(constraint) {
            // Where the choice is within the markers, they cannot be left out.
            Self::Opening(0) if instead_of.is_none() => (answer, opening.get(..1).unwrap_or_default()),
            Self::Opening(count) => (Part::Markup, opening.get(count..=count).unwrap_or_default()),
            Self::Closing(0) if !closing.is_empty() => (Part::Reasoning, &closing[..1]),
            Self::Closing(count) if count < closing.len() => (Part::Markup, &closing[count..=count]),
            Self::Closing(count) if count == closing.len() => (answer, line_breaks),
            Self::Closing(_) | Self::Answering => (answer, &[][..]),
            Self::Calling(count) if count < call_opening.len() => (Part::Markup, &call_opening[count..=count]),
            Self::Calling(_) => (Part::Answer, &[][..]),
        };
        let may_call = match (self, instead_of) {
            (Self::Calling(_), _) => false,
            (_, Some(token)) => part == Part::Markup && markers == [token],
            (_, None) => part == Part::Text || (part == Part::Answer && self != Self::Answering),
        };
        Next { part, markers, call_opener: call_opening.first().copied().filter(|_| may_call) }
    }

    /// The part of `constraint` that the tokens of [`Part::Answer`] follow from here.
    pub(crate) fn followed(self, constraint: &Constraint) -> &Constraint {
        match constraint.answer() {
            Constraint::CallsOr { answer: Some(answer), .. } if !matches!(self, Self::Calling(_)) => answer,
            Constraint::CallsOr { calls, .. } => calls,
            answer => answer,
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
