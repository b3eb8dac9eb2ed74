//! What a sequence makes of its outputs.

use plimsoll_protocol::{Event, Finish, Scored};

use super::Sequence;
use crate::groups::Pools;
use crate::{Chunk, SampleOutput};

impl Sequence {
    /// Takes in the results of its chunk, but for the last `rejected` rows. Returns how it ended, if it has.
    pub(crate) fn settle(
        &mut self,
        chunk: &Chunk,
        outputs: &[SampleOutput],
        rejected: usize,
        pools: &mut Pools,
        mut report: impl FnMut(Event),
    ) -> Option<Finish> {
        let end = chunk.position + chunk.rows.len() - rejected;
        if rejected > 0 {
            self.take_back(end, pools);
        }
        let ending = outputs[..outputs.len() - rejected].iter().find_map(|output| self.read(output, &mut report));
        // A GPU masks by multiplying by zero, so a NaN can reach the chunk's earlier rows, which others must not get.
        if ending == Some(Finish::NotFinite) {
            return ending;
        }
        // If it was pre-empted while the chunk ran, it has no blocks to cache.
        self.tables.publish(pools, &self.tokens[..end.min(self.computed).min(self.tokens.len())]);
        let is_full = self.tokens.len() == self.longest.0 && end >= self.prompt_length;
        ending.or(is_full.then_some(Finish::Length)).or_else(|| self.constraint_ending())
    }

    /// Takes in the vector that its last chunk has given.
    pub(crate) fn settle_pooled(&mut self, vector: &[f32], pools: &mut Pools, mut report: impl FnMut(Event)) -> Finish {
        if !vector.iter().all(|value| value.is_finite()) {
            return Finish::NotFinite;
        }
        self.tables.publish(pools, &self.tokens[..self.computed]);
        report(Event::Pooled(vector.into()));
        Finish::Length
    }

    fn read(&mut self, output: &SampleOutput, mut report: impl FnMut(Event)) -> Option<Finish> {
        let Some(token) = output.token else { return Some(Finish::NotFinite) };
        let logprob = self.logprobs.map(|_| output.logprob);
        let scored = Scored { token, logprob, top: output.top[..self.logprobs.unwrap_or(0)].to_vec() };
        self.next_report += 1;
        if self.next_report <= self.prompt_length {
            report(Event::Prompt(scored));
            return None;
        }
        self.tokens.push(token);
        report(Event::Output(scored));
        self.rules.stops_at(token).then_some(Finish::StopToken)
    }
}
