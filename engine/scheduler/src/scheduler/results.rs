//! Takes in what the back end and the guide have worked out.

use std::collections::BTreeMap;
use std::sync::Arc;

use plimsoll_protocol::{Event, RequestId};

use super::Scheduler;
use crate::sequence::Sequence;

impl Scheduler {
    /// Hands each chunk's outputs to its sequence, unless that has ended or been cancelled meanwhile.
    pub(super) fn settle(&mut self, (vectors, pitch): (&[f32], usize)) {
        let (mut taken, mut place, mut ended) = (0, 0, Vec::new());
        for index in 0..self.next.owners.len() {
            let (id, chunk) = (self.next.owners[index], &self.next.step.chunks[index]);
            let own = self.next.step.sample_requests[taken..]
                .iter()
                .take_while(|sample_request| sample_request.row < chunk.rows.end)
                .count();
            let outputs = &self.outputs[taken..taken + own];
            let vector = self.pooled.filter(|_| own > 0).map(|width| &vectors[taken * pitch..][..width]);
            taken += own;
            if self.next.late.binary_search(&id).is_ok() {
                continue;
            }

            // Both are in the order of their ids.
            place += self.running[place..].iter().take_while(|sequence| sequence.id < id).count();
            let running = self.running.get_mut(place).filter(|sequence| sequence.id == id);
            let Some(sequence) = running.or_else(|| self.waiting.get_mut(&id)) else { continue };
            let draft = self.next.step.draft(chunk);
            let accepted = draft
                .iter()
                .zip(outputs)
                .take_while(|&(&draft_token, sampled)| sampled.token == Some(draft_token))
                .count();
            self.drafted += draft.len() as u64;
            self.accepted += accepted as u64;
            let report = |event| {
                self.open_tokens += usize::from(matches!(event, Event::Output(_)));
                self.events.push((id, event));
            };
            let finish = match vector {
                Some(vector) => Some(sequence.settle_pooled(vector, &mut self.pools, report)),
                None => sequence.settle(chunk, outputs, draft.len() - accepted, &mut self.pools, report),
            };
            match finish {
                Some(finish) => {
                    self.events.push((id, Event::Finished(finish)));
                    ended.push(id);
                }
                None => self.guide.iter_mut().for_each(|guide| sequence.tell(guide.as_mut())),
            }
        }
        self.cancel_all(&mut ended);
    }

    /// Gives the step in flight the masks that follow from the step before. The device runs its layers meanwhile.
    pub(super) fn add_masks(&mut self) {
        self.hear_guide();
        let (step, late) = (Arc::make_mut(&mut self.in_flight.step), &mut self.in_flight.late);
        for sequence in self.running.iter_mut().filter(|sequence| sequence.awaits_mask) {
            match sequence.mask_or_rewind(&mut self.pools) {
                Some(logits_processor) => step.logits_processors.push(logits_processor),
                None => late.push(sequence.id),
            }
        }
        step.logits_processors.sort_unstable_by_key(|logits_processor| logits_processor.sample_request);
    }

    pub(super) fn hear_guide(&mut self) {
        let mut is_stalled = self.is_stalled;
        while let Some((name, answer)) =
            self.guide.as_mut().and_then(|guide| guide.next(std::mem::take(&mut is_stalled)))
        {
            let id = Sequence::id_in(name);
            let sequence = find(&mut self.running, &mut self.waiting, id);
            if let Some(finish) = sequence.and_then(|sequence| sequence.hear(name, answer)) {
                self.events.push((id, Event::Finished(finish)));
                self.cancel(id);
            }
        }
    }
}

fn find<'a>(
    running: &'a mut [Sequence],
    waiting: &'a mut BTreeMap<RequestId, Sequence>,
    id: RequestId,
) -> Option<&'a mut Sequence> {
    match running.binary_search_by_key(&id, |sequence| sequence.id) {
        Ok(place) => Some(&mut running[place]),
        Err(_) => waiting.get_mut(&id),
    }
}
