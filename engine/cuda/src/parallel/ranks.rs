//! A thread for each GPU, and the one that directs them.
//!
//! NCCL can deadlock a thread that launches graphs on several GPUs. And when one GPU fails, the others wait in a
//! collective for ever, so the thread that reports the failure must be none of theirs.

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use plimsoll_protocol::{DeviceFailure, DevicePhase, Failure, Reason};

use crate::Gpu;
use crate::error::during;
use crate::parallel::peers::Link;

/// How often the directing thread looks up while it waits.
const TICK: Duration = Duration::from_millis(50);
/// How long healthy GPUs may take to finish the two steps that are queued, once they no longer wait for each other.
const TIME_TO_DRAIN: Duration = Duration::from_secs(4);
/// How long after all the others a GPU must still be busy, to be the one that hangs.
const TIME_TO_FOLLOW: Duration = Duration::from_millis(750);

static HAS_GIVEN_UP: AtomicBool = AtomicBool::new(false);

/// Makes a back end on several GPUs stop waiting for them. Within 5 s, it fails and names the one that hangs.
/// Any thread may call it, and it holds for the rest of the process.
pub fn give_up() {
    HAS_GIVEN_UP.store(true, Ordering::Relaxed);
}

type Job<T> = Box<dyn FnOnce(&Gpu, &mut Option<T>) + Send>;
/// A rank, and how its job ended.
type Reply<R> = (usize, thread::Result<Result<R, Failure>>);

/// Each thread owns a `T`, which never leaves it.
pub(crate) struct Ranks<T> {
    gpus: Vec<Gpu>,
    link: Option<Arc<Link>>,
    threads: Vec<(SyncSender<Job<T>>, JoinHandle<()>)>,
    /// Set by a failure among several, after which any of them may be stuck.
    failure: Option<Failure>,
}

impl<T: 'static> Ranks<T> {
    pub(crate) fn start(
        gpus: Vec<Gpu>,
        link: Option<Arc<Link>>,
        make: impl Fn(&Gpu) -> Result<T, Failure> + Send + Sync + 'static,
    ) -> Result<Self, Failure> {
        let spawn = |gpu: &Gpu| {
            // Room for a job, and for the one that finds out why it does not end.
            let ((sender, jobs), gpu) = (mpsc::sync_channel::<Job<T>>(2), gpu.clone());
            let thread = thread::Builder::new().name(format!("gpu-{}", gpu.rank())).spawn(move || {
                let mut state = None;
                jobs.into_iter().for_each(|job| job(&gpu, &mut state));
            });
            let problem = |error| Failure::new(Reason::EngineError, format!("cannot start a thread: {error}"));
            Ok((sender, thread.map_err(problem)?))
        };
        let threads = gpus.iter().map(spawn).collect::<Result<_, Failure>>()?;
        let mut ranks = Self { gpus, link, threads, failure: None };
        let answers = ranks.send(move |gpu, state| {
            during(DevicePhase::Opening, || gpu.enter())?;
            make(gpu).map(|made| *state = Some(made))
        });
        ranks.collect(DevicePhase::LoadingKernels, &answers, || {})?;
        Ok(ranks)
    }

    /// Runs `job` on every rank at once. It returns when all are done, or at the first failure.
    pub(crate) fn each<R: Send + 'static>(
        &mut self,
        phase: DevicePhase,
        job: impl Fn(&mut T) -> crate::error::Result<R> + Send + Sync + 'static,
    ) -> Result<Vec<R>, Failure> {
        self.each_watched(phase, job, || {})
    }

    /// The same, with a call to `on_tick` every so often.
    pub(crate) fn each_watched<R: Send + 'static>(
        &mut self,
        phase: DevicePhase,
        job: impl Fn(&mut T) -> crate::error::Result<R> + Send + Sync + 'static,
        on_tick: impl FnMut(),
    ) -> Result<Vec<R>, Failure> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let answers = self.send(move |_, state| during(phase, || job(state.as_mut().expect("every rank has started"))));
        self.collect(phase, &answers, on_tick)
    }

    fn send<R: Send + 'static>(
        &self,
        job: impl Fn(&Gpu, &mut Option<T>) -> Result<R, Failure> + Send + Sync + 'static,
    ) -> Receiver<Reply<R>> {
        let (job, (reply, answers)) = (Arc::new(job), mpsc::sync_channel(self.threads.len()));
        for (rank, (jobs, _)) in self.threads.iter().enumerate() {
            let (job, reply) = (Arc::clone(&job), reply.clone());
            let job: Job<T> = Box::new(move |gpu, state| {
                // Moved, so that what it shares with the caller is let go before the reply.
                _ = reply.send((rank, panic::catch_unwind(AssertUnwindSafe(move || job(gpu, state)))));
            });
            jobs.send(job).expect("a rank's thread lasts as long as its jobs");
        }
        answers
    }

    fn collect<R>(
        &mut self,
        phase: DevicePhase,
        answers: &Receiver<Reply<R>>,
        mut on_tick: impl FnMut(),
    ) -> Result<Vec<R>, Failure> {
        let mut results: Vec<Option<R>> = self.gpus.iter().map(|_| None).collect();
        while results.iter().any(Option::is_none) {
            let outcome = match answers.recv_timeout(TICK) {
                Ok((rank, Ok(answer))) => answer.map(|result| results[rank] = Some(result)),
                Ok((rank, Err(panic))) => {
                    self.fail(Failure::new(Reason::EngineError, format!("the thread of GPU {rank} panicked")));
                    panic::resume_unwind(panic)
                }
                Err(_) => self.check_link(phase).map(|()| on_tick()),
            };
            outcome.inspect_err(|failure| self.fail(failure.clone()))?;
        }
        Ok(results.into_iter().flatten().collect())
    }

    fn fail(&mut self, failure: Failure) {
        self.failure = self.link.is_some().then_some(failure);
    }

    fn check_link(&self, phase: DevicePhase) -> Result<(), Failure> {
        let Some(link) = &self.link else { return Ok(()) };
        // SAFETY: the ranks keep their ends until this is dropped, and for ever after a failure, which an abort is.
        if let Some((rank, error)) = unsafe { link.broken() } {
            return during(phase, || self.gpus[rank].enter().and(Err(error)));
        }
        if !HAS_GIVEN_UP.load(Ordering::Relaxed) {
            return Ok(());
        }
        // SAFETY: as above.
        unsafe { link.abort() };
        Err(stalled(phase, &self.still_busy()))
    }

    /// While one GPU hangs they all look alike. Once the link is aborted, the others finish.
    fn still_busy(&self) -> Vec<&Gpu> {
        let answers = self.send(|gpu, _| during(DevicePhase::Running, || gpu.stream.wait()));
        let (mut busy, deadline) = (self.gpus.iter().collect::<Vec<_>>(), Instant::now() + TIME_TO_DRAIN);
        let patience = |busy: usize| if busy == 1 { TIME_TO_FOLLOW } else { deadline - Instant::now() };
        while let Ok((rank, _)) = answers.recv_timeout(patience(busy.len())) {
            busy.retain(|gpu| gpu.rank() != rank);
        }
        busy
    }
}

fn stalled(phase: DevicePhase, busy: &[&Gpu]) -> Failure {
    let names: Vec<String> = busy.iter().filter_map(|gpu| Some(gpu.identity()?.to_string())).collect();
    let (message, gpu) = match busy {
        [] => (format!("the GPUs stalled while {phase}, in the link between them and not in their own work"), None),
        [gpu] => (format!("{} hung while {phase}, and the others waited for it", names[0]), Some(gpu.rank() as u32)),
        _ => (format!("{} hung while {phase}", names.join(" and ")), None),
    };
    let device = DeviceFailure { phase, requested_bytes: None, free_bytes: None, gpu };
    Failure::new(Reason::WorkerStalled, message).on(device)
}

impl<T> Drop for Ranks<T> {
    fn drop(&mut self) {
        let threads = std::mem::take(&mut self.threads);
        if self.failure.is_some() {
            // Freeing anything would wait for the GPUs. The end of the process frees it all.
            return std::mem::forget(threads);
        }
        // All are told first, since a rank may wait for the others as it disconnects.
        let threads: Vec<JoinHandle<()>> = threads.into_iter().map(|(_, thread)| thread).collect();
        threads.into_iter().for_each(|thread| _ = thread.join());
    }
}
