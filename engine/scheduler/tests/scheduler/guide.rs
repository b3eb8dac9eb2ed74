//! A guide with no grammar, whose answers depend on all of the output and can come late.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use plimsoll_protocol::{Constraint, Finish, RequestId, TokenId};
use plimsoll_scheduler::{Allowed, Guide, Mask};

use crate::fake::{VOCAB, hash};

/// Text of exactly `length` tokens, or of any even length below that.
pub fn up_to(length: usize) -> Option<Constraint> {
    Some(Constraint::Regex(length.to_string()))
}

/// One that is too costly once the output has `length` tokens.
pub fn failing_at(length: usize) -> Option<Constraint> {
    Some(Constraint::Lark(length.to_string()))
}

/// The same constraint, but taking the room of `weight` others.
pub fn weighing(weight: usize, mut constraint: Option<Constraint>) -> Option<Constraint> {
    if let Some(Constraint::Regex(text) | Constraint::Lark(text)) = &mut constraint {
        *text += &" ".repeat(weight - 1);
    }
    constraint
}

fn weight(constraint: &Constraint) -> usize {
    let (Constraint::Regex(text) | Constraint::Lark(text)) = constraint else { panic!("{constraint:?}") };
    1 + text.matches(' ').count()
}

pub fn allowed(constraint: &Constraint, output: &[TokenId]) -> Result<Allowed, String> {
    let (Constraint::Regex(length) | Constraint::Lark(length)) = constraint else { panic!("{constraint:?}") };
    let is_last = output.len() == length.trim().parse::<usize>().unwrap();
    if is_last && matches!(constraint, Constraint::Lark(_)) {
        return Err("too costly".into());
    }
    let tokens = (0..VOCAB as TokenId).filter(|&token| !is_last && (u64::from(token) ^ hash(output)).is_multiple_of(8));
    Ok(Allowed { tokens: Mask::of(VOCAB, tokens), may_end: is_last || output.len().is_multiple_of(2) })
}

#[derive(Clone, Default)]
pub struct FakeGuide(pub Arc<Mutex<State>>);

#[derive(Default)]
pub struct State {
    pub open: BTreeMap<RequestId, (Constraint, Vec<TokenId>)>,
    /// By weight.
    pub most_open: Option<usize>,
    /// How many times each answer has to be asked for in vain.
    pub delay: usize,
    waited: usize,
    answers: VecDeque<(RequestId, Result<Allowed, Finish>)>,
}

impl State {
    fn fits(&self, constraint: &Constraint, closed: &[RequestId]) -> bool {
        let kept = self.open.iter().filter(|(id, _)| !closed.contains(id));
        let held: usize = kept.map(|(_, (constraint, _))| weight(constraint)).sum();
        held == 0 || self.most_open.is_none_or(|most| held + weight(constraint) <= most)
    }

    fn answer(&mut self, id: RequestId) {
        assert!(self.answers.iter().all(|(other, _)| *other != id), "{id:?} asked twice");
        let (constraint, output) = &self.open[&id];
        self.answers.push_back((id, allowed(constraint, output).map_err(Finish::ConstraintFailed)));
    }
}

impl Guide for FakeGuide {
    fn has_room_for(&self, constraint: &Constraint) -> bool {
        self.0.lock().unwrap().fits(constraint, &[])
    }

    fn closings_for(&self, constraint: &Constraint, open: &[RequestId]) -> Option<usize> {
        (0..=open.len()).find(|&count| self.0.lock().unwrap().fits(constraint, &open[..count]))
    }

    fn open(&mut self, id: RequestId, constraint: Constraint, output: Vec<TokenId>) {
        assert!(self.has_room_for(&constraint));
        let mut state = self.0.lock().unwrap();
        assert!(state.open.insert(id, (constraint, output)).is_none());
        state.answer(id);
    }

    fn advance(&mut self, id: RequestId, token: TokenId) {
        let mut state = self.0.lock().unwrap();
        let (constraint, output) = state.open.get_mut(&id).unwrap();
        assert!(
            allowed(constraint, output).unwrap().tokens.contains(token),
            "{id:?} sampled a token that is ruled out"
        );
        output.push(token);
        state.answer(id);
    }

    fn close(&mut self, id: RequestId) {
        self.0.lock().unwrap().open.remove(&id).unwrap();
    }

    fn next(&mut self, _: bool) -> Option<(RequestId, Result<Allowed, Finish>)> {
        let mut state = self.0.lock().unwrap();
        state.waited = if state.waited < state.delay { state.waited + 1 } else { 0 };
        if state.waited == 0 { state.answers.pop_front() } else { None }
    }
}
