//! Divides a step's rows among the running sequences.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use plimsoll_protocol::Owner;

use crate::sequence::Sequence;

/// The rows that prompts can have of a step, however many sequences decode. With a sequence for each row of the step,
/// a prompt would otherwise take a step for each of its tokens.
pub(crate) fn for_prompts(step_rows: usize, decoding: usize) -> usize {
    step_rows.saturating_sub(decoding).max(step_rows.div_ceil(4))
}

/// Replaces `rows` with how many each of `running` gets.
pub(crate) fn divide(running: &[Sequence], step_rows: usize, rows: &mut Vec<usize>) {
    rows.clear();
    rows.extend(running.iter().map(Sequence::rows_ready));
    if rows.iter().sum::<usize>() <= step_rows {
        return;
    }
    let decoding = rows.iter().filter(|&&rows| rows == 1).count();
    let prompts = rows.iter().enumerate().filter(|&(_, &rows)| rows > 1);
    let mut prompts: Vec<Prompt> =
        prompts.map(|(index, &wanted)| Prompt { index, owner: running[index].owner, wanted, given: 0 }).collect();
    let for_prompts = for_prompts(step_rows, decoding).min(wanted(&prompts));
    if decoding + for_prompts > step_rows {
        take_turns(running, step_rows - for_prompts, rows);
    }

    // A row each, the oldest first, since an equal part may round down to none.
    let first_rows = for_prompts.min(prompts.len());
    prompts[..first_rows].iter_mut().for_each(|prompt| prompt.give(1));
    prompts.sort_by_key(|prompt| prompt.owner);
    for (of_key, rows) in equal_parts(prompts.chunk_by_mut(|a, b| a.owner.key == b.owner.key), for_prompts - first_rows)
    {
        for (of_request, mut rows) in equal_parts(of_key.chunk_by_mut(|a, b| a.owner == b.owner), rows) {
            for prompt in of_request {
                let part = prompt.wanted.min(rows);
                prompt.give(part);
                rows -= part;
            }
        }
    }
    prompts.iter().for_each(|prompt| rows[prompt.index] = prompt.given);
}

struct Prompt {
    index: usize,
    owner: Owner,
    wanted: usize,
    given: usize,
}

impl Prompt {
    fn give(&mut self, rows: usize) {
        (self.wanted, self.given) = (self.wanted - rows, self.given + rows);
    }
}

fn wanted(prompts: &[Prompt]) -> usize {
    prompts.iter().map(|prompt| prompt.wanted).sum()
}

/// Max-min fairness: each group gets as many as any other, or all that it wants.
fn equal_parts<'a>(
    groups: impl Iterator<Item = &'a mut [Prompt]>,
    mut rows: usize,
) -> impl Iterator<Item = (&'a mut [Prompt], usize)> {
    let mut groups: Vec<_> = groups.collect();
    groups.sort_by_key(|group| wanted(group));
    (1..=groups.len()).rev().zip(groups).map(move |(left, group)| {
        let part = wanted(group).min(rows / left);
        rows -= part;
        (group, part)
    })
}

/// Leaves a row to only `room` of the sequences that decode: one of each key in turn, the last to sit out first.
fn take_turns(running: &[Sequence], room: usize, rows: &mut [usize]) {
    let mut decoding: Vec<usize> = (0..rows.len()).filter(|&index| rows[index] == 1).collect();
    decoding.sort_by_key(|&index| Reverse(running[index].last_missed));
    let mut seen = BTreeMap::new();
    let mut round = |index: usize| *seen.entry(running[index].owner.key).and_modify(|seen| *seen += 1).or_insert(0);
    let mut turns: Vec<(usize, usize)> = decoding.into_iter().map(|index| (round(index), index)).collect();
    turns.sort_by_key(|&(round, _)| round);
    turns[room..].iter().for_each(|&(_, index)| rows[index] = 0);
}
