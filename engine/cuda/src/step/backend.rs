//! Runs steps, one ahead of the host: in a steady decode, a step is two graph launches and one wait.

use std::ops::Range;
use std::sync::Arc;

use plimsoll_model::{LoraBlock, Operand};
use plimsoll_plan::BufferKind::{Alternatives, Sampled, StepInputs};
use plimsoll_plan::{Bytes, MAX_TOP_LOGPROBS};
use plimsoll_protocol::{DevicePhase, Failure, Reason, TokenId};
use plimsoll_scheduler::{Backend, SampleOutput, Step};

use crate::driver::arena::Arena;
use crate::driver::{Graph, Pinned, Stream, free_memory};
use crate::error::Result;
use crate::parallel::ranks::Ranks;
use crate::start::rank::Rank;
use crate::step::batch::{Batcher, LaunchCounts, pack_sampling};
use crate::step::decoder::Decoder;
use crate::step::records::Scored;
use crate::tuning::variants::{Choices, Operation};

type Top = [Scored; MAX_TOP_LOGPROBS];

/// A step's own pinned memory: for its records on the way in, and then for its results.
struct Mailbox {
    pinned: Pinned,
    /// Where the tokens and the alternatives go. The records come after them.
    alternatives_at: usize,
    records_at: usize,
    has_alternatives: bool,
    /// In a model that pools, what comes in place of the tokens, and how many values of it are on their way.
    pooled: Option<(Operand, usize)>,
}

impl Mailbox {
    fn new(stream: Stream, decoder: &Decoder) -> Result<Self> {
        let pooled = decoder.program().pool().map(|pool| pool.output);
        let [sampled, alternatives, records] = [pooled.map_or(Sampled, Into::into), Alternatives, StepInputs]
            .map(|kind| decoder.arena.buffer(kind).size());
        Ok(Self {
            pinned: Pinned::new(stream, sampled + alternatives + records)?,
            alternatives_at: sampled.as_usize(),
            records_at: (sampled + alternatives).as_usize(),
            has_alternatives: false,
            pooled: pooled.map(|output| (output, 0)),
        })
    }

    fn send(&mut self, step: &Step, counts: LaunchCounts, batcher: &Batcher, arena: &Arena) -> Result {
        let length = batcher.pack(step, counts, &mut self.pinned.bytes()?[self.records_at..]);
        self.pinned.upload(self.records_at..self.records_at + length, arena.address(StepInputs))
    }

    /// Sends the sample requests again, now with all of their masks.
    fn send_sampling(&mut self, step: &Step, counts: LaunchCounts, arena: &Arena) -> Result {
        let parts = pack_sampling(step, counts, &mut self.pinned.bytes()?[self.records_at..]);
        parts.into_iter().filter(|part| !part.is_empty()).try_for_each(|Range { start, end }| {
            let to = arena.address(StepInputs) + Bytes(start as u64);
            self.pinned.upload(self.records_at + start..self.records_at + end, to)
        })
    }

    /// Queues the copies of the results that `step` has asked for.
    fn request(&mut self, step: &Step, arena: &Arena) -> Result {
        let (count, results) =
            (step.sample_requests.len(), arena.buffer(self.pooled.map_or(Sampled, |it| it.0.into())));
        self.pooled.iter_mut().for_each(|(_, values)| *values = count * results.width);
        if count > 0 {
            self.pinned
                .download(0..(results.value_size * results.width * count).as_usize(), arena.address(results.kind))?;
        }
        let last = step
            .sample_requests
            .iter()
            .rposition(|sample_request| self.pooled.is_none() && sample_request.logprobs > Some(0));
        self.has_alternatives = last.is_some();
        if let Some(last) = last {
            let part = self.alternatives_at..self.alternatives_at + (last + 1) * size_of::<Top>();
            self.pinned.download(part, arena.address(Alternatives))?;
        }
        self.pinned.mark()
    }

    /// Waits for the step to end. Returns its vectors, if the model pools.
    fn receive(&mut self, outputs: &mut [SampleOutput]) -> Result<Vec<f32>> {
        let (sampled, alternatives) = self.pinned.bytes()?[..self.records_at].split_at(self.alternatives_at);
        if let Some((_, values)) = &mut self.pooled {
            return Ok(bytemuck::cast_slice(sampled)[..std::mem::take(values)].to_vec());
        }
        let (sampled, alternatives): (&[Scored], &[Top]) =
            (bytemuck::cast_slice(sampled), bytemuck::cast_slice(alternatives));
        for ((output, sampled), top) in outputs.iter_mut().zip(sampled).zip(alternatives) {
            (output.token, output.logprob) = (TokenId::try_from(sampled.token).ok(), sampled.logprob);
            if self.has_alternatives {
                output.top = top.map(|scored| (scored.token as TokenId, scored.logprob));
            }
        }
        Ok(Vec::new())
    }
}

/// For decode steps of up to so many `sequences`. The head is apart, so that it can wait for masks.
struct Graphs {
    sequences: usize,
    layers: Graph,
    head: Graph,
}

/// All of one GPU's part of the back end but its KV cache.
pub(crate) struct Runner {
    /// That of the latest step, and that of the one before.
    mailboxes: [Mailbox; 2],
    /// Smallest first.
    graphs: Vec<Graphs>,
    /// How the latest step was launched, while its head is yet to be: its counts, and the index of its graphs.
    unsampled: Option<(LaunchCounts, Option<usize>)>,
    pub decoder: Decoder,
    pub choices: Choices,
    pub stream: Stream,
}

impl Runner {
    pub(crate) fn new(stream: Stream, decoder: Decoder) -> Result<Self> {
        let mailboxes = [Mailbox::new(stream, &decoder)?, Mailbox::new(stream, &decoder)?];
        Ok(Self { mailboxes, graphs: Vec::new(), unsampled: None, decoder, choices: Choices::default(), stream })
    }

    /// Adds graphs for decode steps of up to `sequences`, which must be more than any earlier one has.
    pub(crate) fn capture(&mut self, sequences: usize) -> Result {
        let Self { decoder, choices, .. } = self;
        let counts = decoder.batcher.decoding(sequences);
        let layers = self.stream.capture(|| decoder.enqueue_layers(choices, counts, decoder.program().layers.len()))?;
        let head = self.stream.capture(|| decoder.enqueue_head(choices, counts))?;
        self.graphs.push(Graphs { sequences, layers, head });
        Ok(())
    }

    /// Queues `step`, from a graph if one fits, or else through the first `layers` layers.
    pub(crate) fn start(&mut self, step: &Step, layers: usize) -> Result {
        let (mailbox, Decoder { arena, batcher, .. }) = (&mut self.mailboxes[0], &self.decoder);
        let counts = batcher.counts(step, self.choices.get(Operation::Prefill, step.tokens.len()));
        let graphs = self.graphs.iter().position(|graphs| counts.tiles == 0 && counts.rows <= graphs.sequences);
        let counts = graphs.map_or(counts, |index| batcher.decoding(self.graphs[index].sequences));
        mailbox.send(step, counts, batcher, arena)?;
        if step.defers_sampling {
            // Or writing the masks would wait for the layers.
            mailbox.pinned.mark()?;
        }
        match graphs {
            Some(index) => self.graphs[index].layers.launch()?,
            None => self.decoder.enqueue_layers(&self.choices, counts, layers)?,
        }
        self.unsampled = Some((counts, graphs));
        if step.defers_sampling { Ok(()) } else { self.sample(step) }
    }

    /// Queues the head of the latest step, and the copies of its results.
    fn sample(&mut self, step: &Step) -> Result {
        let (counts, graphs) = self.unsampled.take().expect("its layers are queued");
        let (mailbox, arena) = (&mut self.mailboxes[0], &self.decoder.arena);
        if step.defers_sampling {
            mailbox.send_sampling(step, counts, arena)?;
        }
        match graphs {
            Some(index) => self.graphs[index].head.launch()?,
            None => self.decoder.enqueue_head(&self.choices, counts)?,
        }
        mailbox.request(step, arena)
    }

    /// Queues `step`, and waits for the first `sample_requests` outputs of the step before.
    fn run(&mut self, step: &Step, sample_requests: usize) -> Result<(Vec<SampleOutput>, Vec<f32>)> {
        self.mailboxes.swap(0, 1);
        if !step.tokens.is_empty() {
            self.start(step, self.decoder.program().layers.len())?;
        }
        let mut outputs = vec![SampleOutput::default(); sample_requests];
        self.mailboxes[1].receive(&mut outputs).map(|pooled| (outputs, pooled))
    }
}

pub(crate) struct CudaBackend {
    pub ranks: Ranks<Rank>,
    /// The vectors of the step that was last answered, one row for each of its sample requests, and their pitch.
    pub pooled: (Vec<f32>, usize),
    pub is_shared: bool,
}

impl Backend for CudaBackend {
    fn run(&mut self, step: &Arc<Step>, outputs: &mut [SampleOutput]) -> Result<(), Failure> {
        // Not borrowed, since this returns at one rank's failure, while the others may still be reading it.
        let (step, sample_requests) = (Arc::clone(step), outputs.len());
        let all = self.ranks.each(DevicePhase::Running, move |rank| rank.runner.run(&step, sample_requests))?;
        let (all, mut pooled): (Vec<_>, Vec<_>) = all.into_iter().unzip();
        self.pooled.1 = pooled[0].len().checked_div(sample_requests).unwrap_or(0);
        self.pooled.0 = pooled.swap_remove(0);
        outputs.copy_from_slice(&all[0]);
        // Each has fed its own tokens to the next step, so one that differs would spoil every answer unseen.
        let differs = |own: &Vec<SampleOutput>| own.iter().zip(&all[0]).any(|(own, first)| own.token != first.token);
        match all.iter().position(differs) {
            None => Ok(()),
            Some(rank) => {
                let problem = format!("GPU 0 and GPU {rank} sampled different tokens from the same logits");
                Err(Failure::new(Reason::DeviceFault, problem))
            }
        }
    }

    fn sample(&mut self, step: &Arc<Step>) -> Result<(), Failure> {
        let step = Arc::clone(step);
        self.ranks.each(DevicePhase::Running, move |rank| rank.runner.sample(&step)).map(drop)
    }

    fn pooled(&self) -> (&[f32], usize) {
        (&self.pooled.0, self.pooled.1)
    }

    fn write_adapter(&mut self, block: LoraBlock) -> Result<(), Failure> {
        let write = move |rank: &mut Rank| {
            (rank.index == block.shard).then(|| rank.runner.decoder.write_adapter(&block)).transpose()
        };
        self.ranks.each(DevicePhase::Running, write).map(drop)
    }

    fn runs_ahead(&self) -> bool {
        true
    }

    fn free_device_memory(&mut self) -> Result<Option<Bytes>, Failure> {
        // Nothing more is allocated, so a model that fills the rest of the card must not make this one unready.
        if self.is_shared {
            return Ok(None);
        }
        Ok(self.ranks.each(DevicePhase::Running, |_| free_memory())?.into_iter().min())
    }
}
