//! What a sequence makes of its readings.

use plimsoll_protocol::{Event, Finish, Scored};

use super::Sequence;
use crate::groups::Pools;
use crate::{Chunk, Reading};

impl Sequence {
    /// Takes in the results of its chunk, but for the last `rejected` rows. Returns how it ended, if it has.
    pub(crate) fn settle(
        &mut self,
        chunk: &Chunk,
        readings: &[Reading],
        rejected: usize,
        pools: &mut Pools,
        mut report: impl FnMut(Event),
    ) -> Option<Finish> {
        let end = chunk.position + chunk.rows.len() - rejected;
        if rejected > 0 {
            self.take_back(end, pools);
        }
        let ending = readings[..readings.len() - rejected].iter().find_map(|reading| self.read(reading, &mut report));
        // If it was pre-empted while the chunk ran, it has no blocks to offer.
        self.tables.publish(pools, &self.tokens[..end.min(self.computed).min(self.tokens.len())]);
        let is_full = self.tokens.len() == self.longest.0 && end >= self.prompt_length;
        ending.or(is_full.then_some(Finish::Length)).or_else(|| self.constraint_ending())
    }

    fn read(&mut self, reading: &Reading, mut report: impl FnMut(Event)) -> Option<Finish> {
        let Some(token) = reading.token else { return Some(Finish::NotFinite) };
        let logprob = self.logprobs.map(|_| reading.logprob);
        let scored = Scored { token, logprob, top: reading.top[..self.logprobs.unwrap_or(0)].to_vec() };
        self.next_report += 1;
        if self.next_report <= self.prompt_length {
            report(Event::Prompt(scored));
            return None;
        }
        self.tokens.push(token);
        report(Event::Output(scored));
        self.steerer.stops_at(token).then_some(Finish::StopToken)
    }
}
