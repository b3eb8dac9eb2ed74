//! Reads LoRA adapters on a thread of their own, and puts them into their slots between steps.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::thread;
use std::time::{Duration, Instant};

use plimsoll_checkpoint::AdapterFiles;
use plimsoll_model::{LoraBlock, Model, Program, Shard, Slots};
use plimsoll_protocol::{Adapter, Failure, Reason};
use plimsoll_scheduler::{Backend, Scheduler};

/// The most blocks that wait to be written. The plan counts on it.
const QUEUED_BLOCKS: usize = 4;
/// How long the sequences that run are held up between two steps.
const TIME_A_STEP: Duration = Duration::from_millis(10);

enum Message {
    Block(LoraBlock),
    Done(Result<(), Failure>),
}

pub(crate) struct AdapterLoader {
    /// That of each shard.
    programs: Arc<[Program]>,
    reading: Option<Receiver<Message>>,
}

impl AdapterLoader {
    pub(crate) fn new(model: &Model, gpus: usize) -> Self {
        let shards = (0..gpus).filter_map(|rank| Shard::new(model, rank, gpus).ok()).filter(|_| model.takes_adapters);
        Self { programs: shards.map(|shard| model.lower(shard)).collect(), reading: None }
    }

    /// Gets on with the adapter that `scheduler` wants. Only the back end's own failure is an error.
    pub(crate) fn advance(&mut self, scheduler: &mut Scheduler, backend: &mut dyn Backend) -> Result<(), Failure> {
        if let Some((adapter, slots)) = scheduler.take_load() {
            let ((sender, messages), programs) = (sync_channel(QUEUED_BLOCKS), Arc::clone(&self.programs));
            let read = move || _ = sender.send(Message::Done(read(&adapter, slots, &programs, &sender)));
            // If it cannot start, the channel closes, as it does after a panic.
            _ = thread::Builder::new().name("adapter".into()).spawn(read);
            self.reading = Some(messages);
        }
        let deadline = Instant::now() + TIME_A_STEP;
        while let Some((messages, left)) = self.reading.as_ref().zip(deadline.checked_duration_since(Instant::now())) {
            let outcome = match messages.recv_timeout(left) {
                Ok(Message::Block(block)) => {
                    backend.write_adapter(block)?;
                    continue;
                }
                Ok(Message::Done(outcome)) => outcome.map_err(|failure| failure.message),
                Err(RecvTimeoutError::Timeout) => break,
                Err(RecvTimeoutError::Disconnected) => Err("the thread that reads it has failed".into()),
            };
            scheduler.finish_load(outcome.inspect_err(|problem| tracing::warn!("cannot load an adapter: {problem}")));
            self.reading = None;
        }
        Ok(())
    }
}

fn read(adapter: &Adapter, slots: Slots, programs: &[Program], sender: &SyncSender<Message>) -> Result<(), Failure> {
    for program in programs {
        let files = AdapterFiles::open(&adapter.folder, program)?;
        files.read(program, slots, |block| _ = sender.send(Message::Block(block)))?;
        // Last, so that files that were overwritten meanwhile are caught too.
        if files.fingerprint()? != adapter.fingerprint {
            let problem = format!("the files in {} have changed since they were checked", adapter.folder.display());
            return Err(Failure::new(Reason::InvalidModel, problem));
        }
    }
    Ok(())
}
